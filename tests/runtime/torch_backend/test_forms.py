"""Each operator, emitted as an fx graph, against its numpy kernel."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.ops import OPERATORS, channels_last, fused, tiled
from opgraph.ops.collectives import COMMUNICATION, WAIT
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES
from opgraph.ops.record import Operator
from opgraph.ops.user import user_operator
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.forms import FORMS
from runtime.torch_backend.forms.products import operand_gradient, weight_gradient
from runtime.torch_backend.tensors import from_numpy, to_numpy
from tests.support.plans import assert_close
from tests.support.samples import one_node, sample_case, samples

NUMPY_ONLY = {
    op
    for module in (channels_last, fused, tiled)
    for op in vars(module).values()
    if isinstance(op, Operator)
}
NUMPY_ONLY -= {op for op in OPERATORS.values() if op.name in FORMS}
"""Only passes that PyTorch's jobs leave out make these."""
TARGET = Target(Place((1,), 0), torch.device("cpu"), {})


def run(graph, tensors, owned=()):
    emitted = emit(graph.nodes, TARGET, {}, [v.name for v in graph.outputs.values()], owned)
    results, _ = emitted.module(dict(tensors))
    return dict(zip(graph.outputs, map(to_numpy, results), strict=True))


def test_every_operator_has_a_form_or_an_expansion():
    lacking = {op for op in OPERATORS.values() if op.name not in FORMS and not op.expansion}
    assert lacking - NUMPY_ONLY - set(COMMUNICATION) == {
        ACCUMULATE,
        JOIN_MICRO_BATCHES,
        WAIT,
    }
    assert FORMS.keys() <= OPERATORS.keys()


@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op not in NUMPY_ONLY))
def test_a_form_agrees_with_the_numpy_kernel(op, sample):
    graph, arrays = sample_case(op, sample)
    want = evaluate(graph, arrays).outputs
    tensors = {name: from_numpy(array) for name, array in arrays.items()}
    assert_close(run(graph, tensors), want, tolerance=1e-5)
    for name, array in arrays.items():
        np.testing.assert_array_equal(to_numpy(tensors[name]), array, "an operand was changed")
    # Operands that are laid out column by column, and that the form may overwrite.
    reverse = {name: list(range(x.ndim))[::-1] for name, x in tensors.items()}
    strided = {
        n: x.permute(reverse[n]).contiguous().permute(reverse[n]) for n, x in tensors.items()
    }
    assert_close(run(graph, strided, owned=strided.keys()), want, tolerance=1e-5)


def test_a_plugins_operator_runs_through_its_numpy_kernel():
    op = user_operator("acme.Cube", lambda x, by: x**3 * by, "...->...", "", None)
    x = np.arange(6, dtype="float32").reshape(2, 3)
    got = run(one_node(op, {"x": x}, by=2), {"x": from_numpy(x)})
    np.testing.assert_array_equal(got["y0"], x**3 * 2)


def test_a_value_is_overwritten_only_once_its_views_are_dead():
    b = Builder()
    doubled = b.input("x", (3, 3)) * 2
    view = doubled.transpose((1, 0))
    graph = b.finish({"y": (doubled + 1).apply("Exp") * view, "z": doubled.apply("Neg") + view})
    x = np.random.default_rng(0).random((3, 3), "float32")
    assert_close(run(graph, {"x": from_numpy(x)}), evaluate(graph, {"x": x}).outputs)
    module = emit(graph.nodes, TARGET, {}, [v.name for v in graph.outputs.values()]).module
    assert sum("out" in node.kwargs for node in module.graph.nodes) == 3


@pytest.mark.parametrize("stray", [0.0, 1.0, float("nan")])
def test_products_of_the_backward_pass_leave_out_only_rows_of_zeros(stray):
    g, x, w = torch.randn(3, 160, 160, generator=torch.Generator().manual_seed(0))
    g[::3], g[6, 100] = 0, stray
    with FlopCounterMode(display=False) as counter:
        got = operand_gradient(g, w), weight_gradient(g, x), weight_gradient(x, g)
    want = g @ w, g.T @ x, x.T @ g
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert counter.get_total_flops() == 6 * 160**2 * (160 if stray else 106)
