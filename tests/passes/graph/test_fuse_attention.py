"""Attention is fused in whole models, and computes the same under any plan."""

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.builtin import BUILT_IN
from opgraph.training.step import Training, training_step
from passes.compile import compile_plan
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from strategy.space.space import Request
from tests.support.attention import assert_same_step, attention_nodes, fused, quadratic_values
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    assert_matches_whole,
    load_case,
    make_space,
    random_plan,
    run_plan,
)

TRANSFORMERS = {
    "bert": (False, 4, ("padding",)),
    "bert-legacy": (False, 4, ("padding",)),
    "gpt2": (True, 4, ("padding",)),
    "llama": (True, 2, ("padding",)),
    "mixtral": (True, 2, ("padding",)),
    "vit": (False, 4, ()),
}
"""Whether each is causal, its key heads, and its extra operands."""
SMALL = {"width": 24, "heads": 6, "kv_heads": 2, "hidden": 20, "layers": 1, "vocab": 19}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_onnx_exports_give_onnxruntimes_outputs(name, dynamic):
    path = CASES / "models" / f"{name}.onnx"
    graph = fused(load_case(path, dynamic))
    found = [
        (node.attrs["causal"], node.inputs[1].shape[1], node.attrs["operands"])
        for node in attention_nodes(graph)
    ]
    assert found == [TRANSFORMERS[name]] * 2
    assert not quadratic_values(graph)
    assert_close(evaluate(graph, arrays(path, "inputs")).outputs, arrays(path, "expected"))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_rows_that_see_no_key_match_at_other_sizes(name):
    """The finite mask gives them the mean of all values, and passes a gradient through it."""
    model = load_case(CASES / "models" / f"{name}.onnx", dynamic=True)
    inputs = {value.name: np.arange(3 * 7).reshape(3, 7) % 2 for value in model.inputs}
    inputs["input_ids"] = np.arange(3 * 7).reshape(3, 7)
    inputs["attention_mask"] = np.arange(7) >= np.array([[0], [3], [7]])
    assert_same_step(model, fused(model), inputs)


def built_in(name, sequence=9):
    sizes = {"batch": 3, "sequence": sequence}
    model = BUILT_IN[name].build(**{n: (SMALL | sizes)[n] for n in BUILT_IN[name].sizes})
    tokens = np.random.default_rng(0).integers(0, SMALL["vocab"], (3, sequence))
    return with_sizes(model, sizes), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_built_in_models_have_plain_causal_attention(name):
    model, inputs = built_in(name)
    (node,) = attention_nodes(fused(model))
    plain = {"operands": (), "causal": True, "window": 0, "offset": 0, "fill": -np.inf}
    assert plain.items() <= node.attrs.items()
    assert node.attrs["scale"] == 0.5
    assert_same_step(model, fused(model), {"input_ids": inputs["input_ids"]})


def step_of(model):
    return clean_up(training_step(fused(model), Training("causal-lm")))


@pytest.mark.parametrize(("seed", "mesh"), [(0, (2,)), (1, (3,)), (2, (4,)), (3, (2,))])
def test_a_step_is_the_same_under_random_plans(seed, mesh):
    model, inputs = built_in("llama")
    assert_matches_whole(random_plan(make_space(step_of(model), mesh), seed), inputs)


def test_a_long_causal_sequence_is_split_in_stripes(monkeypatch):
    monkeypatch.setattr("passes.graph.fuse_attention._STRIPED_FROM", 48)
    model, inputs = built_in("gpt", sequence=48)
    space = make_space(step_of(model), (2,))
    by_queries = {
        variable: [n for n, each in enumerate(choices) if each.inputs[0].splits == (1, 1, 2, 1)]
        for variable, (node, choices) in enumerate(
            zip(space.graph.nodes, space.choices, strict=True)
        )
        if node.op.name.startswith("Attention")
    }
    plan = space.complete(Request(by_queries))
    assert [str(plan.shardings[each].inputs[0]) for each in by_queries] == ["S(2.1)"] * 2
    assert_matches_whole(plan, inputs)


def test_a_query_that_sees_no_key_gives_nan_if_the_model_does():
    b = Builder()
    x = b.input("x", (2, 3, 5, 4)) * b.weight("w", (4,))
    keep = b.input("keep", (2, 1, 1, 5), "bool")
    scores = keep.apply("Where", x.apply("MatMul", x, transpose_b=True), -np.inf)
    model = b.finish({"y": scores.apply("Softmax") @ x})
    graph = fused(model)
    assert attention_nodes(graph)
    inputs = {"x": np.random.default_rng(0).normal(size=x.shape), "keep": np.ones(keep.shape, bool)}
    assert_same_step(model, graph, inputs)
    step = clean_up(training_step(graph, Training("mse")))
    assert_matches_whole(random_plan(make_space(step, (2,)), 0), {**inputs, "labels": inputs["x"]})
    inputs["keep"][1] = False
    y = evaluate(graph, inputs).outputs["y"]
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_an_untrained_bias_gets_no_gradient():
    b = Builder()
    x = b.input("x", (2, 3, 5, 4)) * b.weight("w", (4,))
    scores = x.apply("MatMul", x, transpose_b=True) + b.input("bias", (5, 5))
    step = clean_up(
        training_step(fused(b.finish({"y": scores.apply("Softmax") @ x})), Training("mse"))
    )
    assert [len(n.outputs) for n in step.nodes if n.op.name == "AttentionGrad"] == [3]


def test_heads_are_split_through_all_to_all_between_splits_of_the_sequence():
    """With the projections held to a split of the sequence, that is the solver's own choice."""
    b = Builder()
    x = b.input("x", (1, 512, 64))
    q, k, v = (
        (x @ b.weight(name, (64, 64))).reshape((1, 512, 4, 16)).transpose((0, 2, 1, 3))
        for name in "qkv"
    )
    mixed = q.apply("Attention", k, v, causal=True)[0].transpose((0, 2, 1, 3))
    graph = b.finish({"y": mixed.reshape(x.shape) @ b.weight("out", (64, 64))})
    space = make_space(graph, (4,))
    by_sequence = {
        variable: [n for n, each in enumerate(choices) if each.inputs[0].splits == (1, 4, 1)]
        for variable, (node, choices) in enumerate(zip(graph.nodes, space.choices, strict=True))
        if node.op.name == "MatMul"
    }
    plan = space.complete(Request(by_sequence))
    ops = [node.op.name for node in compile_plan(plan).program.graph.nodes]
    assert ops.count("AllToAllv") == 4
    inputs = {"x": np.random.default_rng(0).normal(size=x.shape)}
    assert_close(run_plan(plan, inputs)[0], evaluate(graph, inputs).outputs)


def test_a_pin_on_a_node_that_would_go_keeps_the_model_as_it_is():
    model = clean_up(built_in("gpt")[0])
    softmax = next(node.name for node in model.nodes if node.op.name == "Softmax")
    assert fuse_attention(model, pinned=[softmax]) is model
    assert attention_nodes(fuse_attention(model, pinned=["head.MatMul"]))
