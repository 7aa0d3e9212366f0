import random
from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import Rewriter, in_float64
from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.ir.verify import verify
from opgraph.ops import OPERATORS
from opgraph.training.autodiff import gradients
from opgraph.training.step import Training, training_step
from passes.variants import expanded, prepare
from tests.support.differences import assert_gradients_match_differences
from tests.support.layouts import picked_plan
from tests.support.plans import assert_close, assert_matches_whole, make_space, run_plan
from tests.support.samples import sample_case, samples

RNG = np.random.default_rng


def test_every_gradient_rule_has_samples():
    assert [op for op in OPERATORS.values() if op.gradient and not op.samples] == []


def has_float_output(op, sample):
    return sample_case(op, sample)[0].outputs["y0"].is_float


def has_derivative(op):
    """RoundTo is a staircase that lets the gradient through. It is compared with PyTorch."""
    return op.gradient and op.name != "RoundTo"


@pytest.mark.parametrize(
    ("op", "sample"), [p for p in samples(has_derivative) if has_float_output(*p.values)]
)
def test_gradient_rule_matches_finite_differences(op, sample):
    assert_gradients_match_differences(*sample_case(op, sample))


def test_gradient_of_a_value_that_one_node_reads_twice():
    b = Builder()
    x = b.input("x", (3, 3))
    graph = b.finish({"y": (x @ x) * x})
    assert_gradients_match_differences(graph, {"x": RNG(0).normal(size=(3, 3))})


def test_tied_weight_gets_the_sum_of_both_uses():
    table, ids = RNG(0).normal(size=(5, 3)), np.array([4, 1, 4, 0])
    b = Builder()
    w = b.weight("table", table)
    logits = w.apply("Gather", b.input("ids", (4,), "int64")) @ w.transpose((1, 0))
    step = prepare(b.finish({"y": logits}), Training("mse"))[-1].graph
    labels = RNG(1).normal(size=(4, 5))

    got = evaluate(step, {"ids": ids, "labels": labels})

    g = 2 * (table[ids] @ table.T - labels) / labels.size
    want = g.T @ table[ids]
    np.add.at(want, ids, g @ table)
    np.testing.assert_allclose(got.gradients["table"], want)
    np.testing.assert_allclose(got.updates["table"], table - 0.01 * want)


def masked_attention(mask, live):
    """Rows that are not `live` count for nothing."""
    b = Builder()
    x = b.input("x", (4, 3), "float64")
    q, k, v = (x @ b.weight(n, RNG(ord(n)).normal(size=(3, 3))) for n in "qkv")
    p = (q.apply("MatMul", k, transpose_b=True) + b.constant(mask, "float64")).apply("Softmax")
    p = p.apply("IsNaN").apply("Where", 0, p) * b.constant(live, "float64")
    return b.finish({"y": p @ v})


@pytest.mark.parametrize("form", ["plain", "cleaned", "sharded"])
def test_gradients_survive_fully_masked_rows(form):
    mask = np.where(np.tri(4, k=-1), 0, -np.inf)
    harmless, live = mask.copy(), np.ones((4, 1))
    harmless[0], live[0] = 0, 0
    inputs = {"x": RNG(0).normal(size=(4, 3)), "labels": RNG(1).normal(size=(4, 3))}
    want = evaluate(training_step(masked_attention(harmless, live), Training("mse")), inputs)
    model = masked_attention(mask, np.ones((4, 1)))
    cleaned = prepare(model, Training("mse"))[-1].graph

    if form == "sharded":
        plan = picked_plan(make_space(expanded(cleaned), (2,)), lambda options: options[-1])
        by_weight = run_plan(plan, inputs)[2]
    else:
        step = cleaned if form == "cleaned" else training_step(model, Training("mse"))
        by_weight = evaluate(step, inputs).gradients

    assert all(np.isfinite(each).all() and each.any() for each in by_weight.values())
    assert_close(by_weight, want.gradients, tolerance=1e-12)


@pytest.mark.parametrize("mesh", [(2,), (2, 2), (2, 3)])
def test_trainable_fill_value_gets_its_gradient_under_every_strategy(mesh):
    b = Builder()
    filled = b.fill((12, 6), b.weight("value", np.array(0.5)))
    model = b.finish({"y": filled * b.input("x", (12, 6), "float64")})
    space = make_space(training_step(model, Training("mse")), mesh)
    x, labels = RNG(0).normal(size=(2, 12, 6))
    assert space.graph.nodes[0].op.name == "FillV2" and len(space.choices[0]) > 2

    for number, fill in enumerate(space.choices[0]):
        plan = picked_plan(space, lambda options, n=number: options[n % len(options)])
        plan = replace(plan, shardings=(fill, *plan.shardings[1:]))
        gradient = run_plan(plan, {"x": x, "labels": labels})[2]["value"]
        np.testing.assert_allclose(gradient, (2 * (0.5 * x - labels) * x).mean())


def test_backward_pass_is_valid_and_marked():
    b = Builder()
    model = in_float64(b.finish({"y": b.input("x", (3,)).apply("Tanh").sum().reshape(())}))
    rewriter = Rewriter(model)
    for node in model.nodes:
        rewriter.keep(node)
    (loss,) = rewriter.tensors(model.outputs.values())
    found = dict(gradients(rewriter, model.nodes, loss, {"x"}))
    graph = rewriter.result(gradients={"x": found["x"].value})
    verify(graph)
    assert graph.producers[found["x"].value.name].origin.phase == "backward"


def test_operator_without_a_gradient_rule_is_named():
    b = Builder()
    model = b.finish({"y": b.weight("w", (3,)).apply("GeluGrad", b.input("x", (3,)))})
    with pytest.raises(ModelError, match=r"GeluGrad .* no gradient rule.*--freeze"):
        training_step(model, Training("mse"))


def test_maximum_of_a_sum_over_two_mesh_axes_keeps_its_gradient():
    """The gradient looks for the maximum among the values, so both must be summed alike."""
    b = Builder()
    x = b.input("x", (12, 12))
    model = b.finish({"y": (x @ b.weight("w", (12, 4))).max([1])})
    space = make_space(training_step(model, Training("mse")), (2, 2))
    product = space.graph.nodes[0].outputs[0].name
    summed = next(each for each in space.choices[0] if each.outputs[0].pending == (0, 1))
    hub = max(space.held[product].port.layouts, key=lambda layout: len(layout.pending))
    inputs, rng = make_up(space.graph), random.Random(0)
    for _ in range(10):
        plan = picked_plan(space, rng.choice)
        shardings, held = (summed, *plan.shardings[1:]), {**plan.held, product: hub}
        assert_matches_whole(replace(plan, shardings=shardings, held=held), inputs)
