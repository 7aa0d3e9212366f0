from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.ir.verify import verify
from opgraph.ops import OPERATORS
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.graph.expand import expand_composites, expand_for_sharding
from passes.manager import Pass, run_passes
from passes.program.fuse_kernels import fuse_kernels
from strategy.space.space import Request
from tests.support.layouts import collectives, picked_plan
from tests.support.plans import assert_close, make_space, run_plan, variant_plan
from tests.support.reference import mindspore_cases
from tests.support.samples import one_node, sample_case, samples


def ops(graph):
    return [node.op.name for node in graph.nodes]


def gelu_then_softmax(basic=False):
    b = Builder()
    with b.scope("first", basic=basic):
        hidden = b.input("x", (3, 7)).apply("Gelu")
    return b.finish({"y": hidden.apply("Softmax")})


def test_the_composites():
    losses = {"SquaredError", "CrossEntropy", "SoftmaxCrossEntropyWithLogits"}
    optimizers = {"SGD", "ApplyMomentum", "Adam", "AdamWeightDecay"}
    layers = {"Softmax", "LogSoftmax", "LayerNorm", "Gelu", "Sigmoid", "BiasAdd"}
    assert all(OPERATORS[name].expansion for name in losses | optimizers | layers)


@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.expansion))
def test_composite_becomes_tagged_primitives(op, sample):
    graph, _ = sample_case(op, sample)
    opened = expand_for_sharding(graph)
    if op.stays_whole:
        assert opened is graph
    opened = expand_composites(opened, lambda node: node.op.stays_whole)
    verify(opened)
    assert not any(node.op.expansion for node in opened.nodes)
    assert {(n.origin.composite, n.origin.instance) for n in opened.nodes} == {(op.name, op.name)}
    assert opened.outputs == graph.outputs


def test_only_listed_operators_are_expanded():
    assert ops(expand_for_sharding(gelu_then_softmax(), ["Softmax"]))[:2] == ["Gelu", "ReduceMax"]


def test_basic_node_is_left():
    assert ops(expand_for_sharding(gelu_then_softmax(basic=True)))[:2] == ["Gelu", "ReduceMax"]


def test_node_whose_expander_declines_is_left():
    def only_vectors(x):
        return x.apply("Max", 0) if x.rank == 1 else None

    picky, b = replace(OPERATORS["Relu"], name="Picky", expansion=only_vectors), Builder()
    graph = b.finish({"y": b.apply(picky, b.apply(picky, b.input("x", (2, 2))).reshape((4,)))})
    assert ops(expand_for_sharding(graph)) == ["Picky", "Reshape", "Constant", "Max"]


def test_fused_node_is_left():
    fused = fuse_kernels(gelu_then_softmax())
    assert "Fused" in ops(fused)
    assert expand_for_sharding(fused) is fused


def test_it_reports_whether_it_changed_anything():
    functions = {"none listed": lambda graph: expand_for_sharding(graph, ["Sigmoid"])}
    functions |= {"all": expand_for_sharding, "again": expand_for_sharding}
    passes = [Pass(name, function) for name, function in functions.items()]
    assert [s.changed for s in run_passes(gelu_then_softmax(), passes)] == [False, True, False]


def test_users_of_apply_momentum_read_item_1():
    b = Builder()
    var, accum, grad = (b.constant([value]) for value in (10, 2, 3))
    graph = b.finish({"y": -var.apply("ApplyMomentum", accum, 0.25, grad, 0.5)})
    assert evaluate(expand_for_sharding(graph), {}).outputs["y"] == -(10 - 0.25 * (2 * 0.5 + 3))


def test_expansion_opens_softmax_over_a_sharded_axis():
    x = np.random.default_rng(0).normal(1000, 30, (1, 7)).astype("float32")
    graph = one_node("Softmax", {"x": x})
    assert [each.parts for each in make_space(graph, (3,)).choices[0]] == [1]
    space = make_space(expand_for_sharding(graph), (3,))
    split = {variable: [len(each) - 1] for variable, each in enumerate(space.choices)}
    split |= {n: [0] for n, node in enumerate(space.graph.nodes) if node.op.name == "Reciprocal"}
    split |= {n: [1] for n, node in enumerate(space.graph.nodes) if node.op.name in ("Mul", "Sub")}
    plan = space.complete(Request(split))
    compiled = compile_plan(plan)

    moves = [(n.op.name, n.attrs["reduction"]) for n in collectives(compiled.program)]
    assert moves == [("AllReduce", "max"), ("AllReduce", "sum")]
    assert compiled.passes == ("expand",)
    fused = [n for n in compiled.program.graph.nodes if n.op.name == "Fused"]
    assert [ops(node.attrs["body"]) for node in fused] == [
        ["Sub", "Exp", "ReduceSum"],
        ["Reciprocal", "Mul"],
    ]
    assert_close(run_plan(plan, {"x": x})[0], {"y0": special.softmax(x, -1)})


def test_run_of_primitives_is_one_named_kernel_whose_constants_are_inputs():
    graph = expand_for_sharding(gelu_then_softmax())
    plan = picked_plan(make_space(graph, (2,)), lambda options: options[0])
    program = compile_plan(plan).program.graph
    *constants, kernel = program.nodes
    assert (kernel.op.name, kernel.attrs["kernel"]) == ("Fused", "Gelu_Softmax")
    assert ops(program)[:-1] == ["Constant"] * 3
    assert set(kernel.inputs) == {*program.inputs, *(node.outputs[0] for node in constants)}
    assert "Constant" not in ops(kernel.attrs["body"])
    x = make_up(graph)["x"]
    assert_close(run_plan(plan, {"x": x})[0], {"y": special.softmax(x * special.ndtr(x), -1)})


def expanded_outputs(op, inputs, **attrs):
    arrays = {name: np.array(values, "float32") for name, values in inputs.items()}
    return evaluate(expand_for_sharding(one_node(op, arrays, **attrs)), arrays).outputs.values()


def test_dense_cross_entropy_has_no_clamp():
    inputs = {"logits": [[0, 70]], "labels": [[1, 0]]}
    loss, gradient = expanded_outputs("SoftmaxCrossEntropyWithLogits", inputs)
    np.testing.assert_allclose([*loss[0], *gradient[0]], [70, -1, 1])


@pytest.mark.parametrize(("nesterov", "step"), [(False, 3), (True, 3.5)])
def test_mindspores_adam_adds_epsilon_before_it_corrects_the_bias(nesterov, step):
    inputs = {"var": 20, "m": 2, "v": 0, "p1": 0.5, "p2": 0.75, "lr": 3, "b1": 0.5, "b2": 0.75}
    got = expanded_outputs("Adam", inputs | {"epsilon": 1, "grad": 4}, use_nesterov=nesterov)
    assert list(got) == [20 - step, 3, 4]


def records_a_defect(case):
    """MindSpore's CPU ignores `use_nesterov` in ApplyMomentum, and its expander clamps a loss."""
    if case["source"] == "real MindSpore run":
        return case["op"] == "ApplyMomentum" and case["attrs"]["use_nesterov"]
    return case["op"] == "SoftmaxCrossEntropyWithLogits"


@pytest.mark.parametrize("case", mindspore_cases("expanders"))
def test_mindspore_case(case):
    op, attrs = case["op"], case["attrs"]
    match op:
        case "ApplyMomentum":
            attrs = {**attrs, "with_accum": True}
        case "BiasAdd":
            attrs = {"axis": {"NCHW": 1, "NHWC": -1}[attrs["data_format"]]}
        case "GeLU":
            op, attrs = "Gelu", {"approximate": "tanh"}
        case "LayerNorm":
            attrs = {"axis": attrs["begin_norm_axis"], "epsilon": attrs["epsilon"]}
    pairs = zip(
        expanded_outputs(op, case["inputs"], **attrs), case["expected"].values(), strict=True
    )
    agree = [np.allclose(got.reshape(np.shape(want)), want, 1e-5, 1e-5) for got, want in pairs]
    assert all(agree) != records_a_defect(case)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_a_job_for_pytorch_has_its_updates_written_out(optimizer):
    b = Builder()
    model = b.finish({"y": (b.input("x", (4, 6)) @ b.weight("w", (6, 6))).apply("Gelu")})
    plan = variant_plan(model, Training("mse", optimizer=optimizer), (2,))
    job = compile_plan(plan, "torch").job
    composites = {node.op.name for node in job.program.graph.nodes if node.op.expansion}
    assert "Gelu" in composites and not composites & {"ApplyMomentum", "AdamWeightDecay"}
