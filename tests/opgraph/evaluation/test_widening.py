"""Kernels on bfloat16 arrays."""

import tracemalloc

import numpy as np
import pytest

from opgraph.build.rewrite import in_float32
from opgraph.evaluation import widening
from opgraph.evaluation.evaluate import evaluate, kernel_call
from opgraph.ir.dtypes import BFLOAT16, LARGEST_BFLOAT16, stored_as
from opgraph.ops import lookup
from tests.support.onnx_files import normal
from tests.support.samples import one_node, sample_case, samples


def rounded_case(op, sample):
    """The sample with every float32 operand in bfloat16, but for statistics."""
    arrays = {
        name: x.astype(BFLOAT16) if x.dtype == "float32" and n not in op.float32_operands else x
        for n, (name, x) in enumerate(sample_case(op, sample)[1].items())
    }
    return one_node(op, arrays, **sample.attrs), arrays


@pytest.mark.parametrize("tile_bytes", [1, 1 << 20])
@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.kernel or op.expansion))
def test_the_result_is_that_of_float32_rounded_once(op, sample, tile_bytes, monkeypatch):
    monkeypatch.setattr(widening, "TILE_BYTES", tile_bytes)
    graph, arrays = rounded_case(op, sample)
    want = evaluate(in_float32(graph), arrays).outputs
    for name, got in evaluate(graph, arrays).outputs.items():
        assert got.dtype == graph.outputs[name].dtype
        half_a_digit = 2**-8 if got.dtype == BFLOAT16 else 1e-5
        np.testing.assert_allclose(got.astype(float), want[name], rtol=half_a_digit, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("MatMul", [(3, 500, 700), (700, 900)], {}),
        ("ReduceSum", [(4, 2000, 300)], {"axes": (0, 1)}),
        ("Attention", [(1, 8, 256, 128)] * 3, {}),
    ],
)
def test_large_operands_are_never_widened_whole(op, shapes, attrs):
    arrays = {f"x{n}": normal(*shape, seed=n).astype(BFLOAT16) for n, shape in enumerate(shapes)}
    graph = one_node(lookup(op), arrays, **attrs)
    (node,) = graph.nodes
    outputs = [np.empty(value.shape, value.dtype) for value in node.outputs]
    (call,) = kernel_call(node, list(arrays.values()), outputs, node.attrs)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * widening.TILE_BYTES
    want = evaluate(in_float32(graph), arrays).outputs["y0"]
    np.testing.assert_allclose(outputs[0].astype(float), want, rtol=2**-8, atol=1e-3)


def test_a_finite_weight_stays_finite():
    lowest = np.finfo("float32").min
    stored = stored_as(np.array([lowest, -np.inf, 1, np.nan], "float32"), BFLOAT16)
    np.testing.assert_array_equal(stored.astype(float), [-LARGEST_BFLOAT16, -np.inf, 1, np.nan])
