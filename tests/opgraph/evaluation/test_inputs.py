"""Which data and which dynamic sizes a graph accepts."""

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.errors import InputError, ModelError
from opgraph.evaluation.inputs import conform
from tests.support.onnx_files import imported, model_of, normal, outputs_of


def cast(array, dtype):
    b = Builder()
    return conform(b.finish({"y": b.input("x", (1,), dtype)}), {"x": array[None]})["x"]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(np.float64(1), "int64"), (np.float32(1), "bool"), (np.int32(-7), "f"), (np.True_, "f")],
)
def test_a_cast_that_loses_nothing_is_made(number, dtype):
    np.testing.assert_array_equal(cast(number, dtype), np.array([number], dtype), strict=True)


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        (np.float64(0.5), "int64"),
        (np.float64("nan"), "int64"),
        (np.float64(2**63), "int64"),
        (np.float64(2), "bool"),
        (np.int32(2**24 + 1), "float32"),
        (np.int64(2**53 + 1), "float64"),
        (np.int8(-1), "uint8"),
    ],
)
def test_a_cast_that_changes_a_value_is_refused(number, dtype):
    with pytest.raises(InputError, match=f"values that {dtype} cannot hold"):
        cast(number, dtype)


@pytest.mark.parametrize(
    ("body", "least", "cause"),
    [
        ("y = Conv(x, w)", 5, "window must fit"),
        ("y = Conv<strides=[2], pads=[1,0]>(x, w)", 4, "window must fit"),
        ("y = MaxPool<kernel_shape=[3]>(x)", 3, "window must fit"),
        ("y = AveragePool<kernel_shape=[3]>(x)", 3, "window must fit"),
        ("y, places = TopK(x, k)", 3, "takes the top 3"),
    ],
)
def test_a_dynamic_size_that_is_too_small_is_refused(body, least, cause, tmp_path):
    model = model_of(f"(float[1,2,n] x) => (float[] y) {{ {body} }}", w=normal(4, 2, 5), k=[3])
    graph = imported(model, tmp_path, n=8)
    assert outputs_of(graph, x=normal(1, 2, least))["y"].size
    with pytest.raises(InputError, match=f"at n = {least - 1}: .*{cause}"):
        outputs_of(graph, x=normal(1, 2, least - 1))
    with pytest.raises(InputError, match=cause):
        imported(model, tmp_path, n=least - 1)


def test_a_size_that_cannot_be_dynamic_is_named(tmp_path):
    model = model_of("(float[b,s] x) => (float[] y) { y = Reshape(x, to) }", to=[0, -1, 2])
    with pytest.raises(ModelError, match=r"drop --dynamic s\.$"):
        imported(model, tmp_path, b=4, s=6)
    with pytest.raises(ModelError, match=r"do not fill \[b, -1, 2\]\.$"):  # fixing s would not help
        imported(model, tmp_path, b=4, s=5)


def test_a_stride_of_zero_is_refused(tmp_path):
    text = "(float[1,2,8] x) => (float[] y) { y = Conv<strides=[0]>(x, w) }"
    with pytest.raises(ModelError, match="strides and dilations start at 1"):
        imported(model_of(text, w=normal(4, 2, 5)), tmp_path)
