import re
from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.ir.graph import Origin, Phase
from opgraph.ir.text import format_graph
from opgraph.training.step import Training, training_step
from passes.graph.clean_up import clean_up
from tests.support.plans import MODELS, arrays, assert_close, load_case


def graph_of(function, shape=(2, 3, 4)):
    b = Builder()
    return b.finish({"y": function(b.input("x", shape))})


def calls(graph):
    """The graph's text, without names and types."""
    return [
        re.sub(r"%[^,)]+(, )?", "", line)
        for line in re.findall(r"= (\w+\(.*)", format_graph(graph))
    ]


def test_exported_transpose_of_keys_becomes_one_transpose():
    before = graph_of(
        lambda k: k.reshape((-1, 5, 4)).transpose((0, 2, 1)).reshape((k.shape[0], 3, 4, 5)),
        ("n", 3, 5, 4),
    )
    assert format_graph(before).splitlines() == [
        "input %x: float32[n, 3, 5, 4]",
        "%Reshape:0: float32[3*n, 5, 4] = Reshape(%x, shape=(3*n, 5, 4))",
        "%Transpose:0: float32[3*n, 4, 5] = Transpose(%Reshape:0, perm=(0, 2, 1))",
        "%Reshape.1:0: float32[n, 3, 4, 5] = Reshape(%Transpose:0, shape=(n, 3, 4, 5))",
        "output y = %Reshape.1:0",
    ]
    assert format_graph(clean_up(before)).splitlines() == [
        "input %x: float32[n, 3, 5, 4]",
        "%Reshape.1:0: float32[n, 3, 4, 5] = Transpose(%x, perm=(0, 1, 3, 2))",
        "output y = %Reshape.1:0",
    ]


def without_nans(p):
    return p.apply("IsNaN").apply("Where", 0, p)


SIMPLIFIED = {
    "reshapes-meet": (lambda x: x.reshape((6, 4)).reshape((24,)), ["Reshape(shape=(24,))"]),
    "reshapes-cancel": (lambda x: x.reshape((6, 4)).reshape((2, 3, 4)), []),
    "transposes-meet": (
        lambda x: x.transpose((1, 2, 0)).transpose((0, 2, 1)),
        ["Transpose(perm=(1, 0, 2))"],
    ),
    "transposes-cancel": (lambda x: x.transpose((1, 2, 0)).transpose((2, 0, 1)), []),
    "product-transposes": (
        lambda x: x.transpose((0, 2, 1)).apply("MatMul", x.transpose((0, 2, 1)), transpose_b=True),
        ["MatMul(transpose_a=True, transpose_b=False)"],
    ),
    "cube": (lambda x: x.apply("Pow", 3), ["Mul()", "Mul()"]),
    "fourth-power": (lambda x: x.apply("Pow", 4), ["Mul()", "Mul()"]),
    "times-one": (lambda x: 1 * -x, ["Neg()"]),
    "duplicates": (lambda x: -x + -x, ["Neg()", "Add()"]),
    "dead-code": (lambda x: (x * x.builder.weight("w", (4,)), -x)[1], ["Neg()"]),
    "masked-rows": (
        lambda x: without_nans(x.apply("Softmax")),
        ["Softmax(axis=2)", "PositivePart()"],
    ),
}
KEPT = {
    "nans-of-signed-values": without_nans,
    "zeros-of-two-signs": lambda x: (x / 0.0).apply("Min", x / -0.0),
    "one-that-broadcasts": lambda x: x * x.builder.constant([[[[1]]]]),
    "reshape-that-cuts": lambda x: x.reshape((3, 8)).transpose((1, 0)).reshape((24,)),
    "transposed-batch": lambda x: x.transpose((1, 0, 2)).apply(
        "MatMul", x.builder.weight("w", (4, 1))
    ),
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_simplified(name):
    function, expected = SIMPLIFIED[name]
    before = graph_of(function)
    after, inputs = clean_up(before), make_up(before)
    assert (calls(after), after.weights) == (expected, {})
    assert_close(evaluate(after, inputs).outputs, evaluate(before, inputs).outputs, tolerance=1e-6)


@pytest.mark.parametrize("name", KEPT)
def test_kept(name):
    graph = graph_of(KEPT[name])
    assert clean_up(graph) is graph


def test_backward_pass_does_not_fill_what_it_can_broadcast():
    model = graph_of(lambda x: x * x.builder.weight("w", (4,)))
    before = training_step(model, Training("mse"))
    after, inputs = clean_up(before), make_up(before)
    assert ["FillV2" in format_graph(graph) for graph in (before, after)] == [True, False]
    np.testing.assert_allclose(*(evaluate(g, inputs).gradients["w"] for g in (before, after)), 1e-6)


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_models_keep_their_outputs_and_a_second_run_changes_nothing(model):
    cleaned = clean_up(load_case(model, dynamic=True))
    assert clean_up(cleaned) is cleaned
    assert_close(evaluate(cleaned, arrays(model, "inputs")).outputs, arrays(model, "expected"))


def test_a_view_that_moves_behind_a_scaling_joins_its_phase():
    graph = graph_of(lambda x: x.reshape((24,)) * 0.5)
    *before, scaling = graph.nodes
    scaling = replace(scaling, origin=Origin(phase=Phase.UPDATE))
    nodes = clean_up(replace(graph, nodes=(*before, scaling))).nodes
    assert nodes[-1].op.name == "Reshape" and nodes[-1].origin.phase == Phase.UPDATE
