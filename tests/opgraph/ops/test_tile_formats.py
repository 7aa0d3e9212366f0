"""Each format against a formula for the place of every element."""

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.ops.tile_formats import FORMATS, padded_to_4d
from tests.support.reference import mindspore_cases
from tests.support.samples import one_node, sample_case, samples

PLACES = {
    "DefaultFormat": lambda s, *index: index,
    "NHWC": lambda s, n, c, h, w: (n, h, w, c),
    "HWCN": lambda s, n, c, h, w: (h, w, c, n),
    "NC1HWC0": lambda s, n, c, h, w: (n, c // 16, h, w, c % 16),
    "NDC1HWC0": lambda s, n, c, d, h, w: (n, d, c // 16, h, w, c % 16),
    "FRACTAL_NZ": lambda s, n, c, h, w: (n, c, w // 16, h // 16, h % 16, w % 16),
    "FRACTAL_Z": lambda s, n, c, h, w: ((c // 16 * s[2] + h) * s[3] + w, n // 16, n % 16, c % 16),
    "FRACTAL_Z_3D": lambda s, n, c, d, h, w: (
        ((d * -(-s[1] // 16) + c // 16) * s[3] + h) * s[4] + w,
        *(n // 16, n % 16, c % 16),
    ),
    "FRACTAL_Z_C04": lambda s, n, c, h, w: (
        (j := (h * s[3] + w) * 4 + c) // 16,
        *(n // 16, n % 16, j % 16),
    ),
    "C1HWNCoC0": lambda s, n, c, h, w: (c // 16, h, w, n, c % 16, c % 16),
}


def counting(shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def stored(name, x):
    out = np.full(FORMATS[name].device_shape(x.shape), np.nan, x.dtype)
    FORMATS[name].store(x, out)
    return out


def fitted(name, n, c, h, w):
    depth = (2,) if FORMATS[name].host == "NCDHW" else ()
    return (n, min(c, 3) if name == "FRACTAL_Z_C04" else c, *depth, h, w)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(17, 18, 3, 2), (2, 3, 17, 33), (32, 16, 16, 16), (0, 3, 2, 2)])
def test_elements_lie_in_their_places_and_padding_is_zero(name, shape):
    x = counting(fitted(name, *shape))
    buffer = stored(name, x)
    expected = np.zeros_like(buffer)
    expected[PLACES[name](x.shape, *np.indices(x.shape))] = x
    np.testing.assert_array_equal(buffer, expected)
    np.testing.assert_array_equal(FORMATS[name].load(buffer, x.shape), x, strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_stacks_says_when_buffers_can_be_appended(name):
    pieces = [
        fitted(name, n, c, *size) for n in (3, 16) for c in (3, 17) for size in [(1, 1), (2, 3)]
    ]
    if FORMATS[name].host != "NCDHW":
        pieces += [(3, 3), (16, 3), (16, 17), (3, 2, 2), (16, 2, 2)] * (name != "FRACTAL_Z_C04")
    for piece in pieces:
        whole = counting((2 * piece[0], *piece[1:]))
        appended = np.concatenate([stored(name, half).ravel() for half in np.split(whole, 2)])
        exact = np.array_equal(appended, stored(name, whole).ravel())
        assert FORMATS[name].stacks(piece) == exact, piece


def test_a_short_shape_starts_at_the_channels():
    shapes = [padded_to_4d((5, 7, 9)[:rank]) for rank in range(4)]
    assert shapes == [(1, 1, 1, 1), (1, 5, 1, 1), (1, 5, 7, 1), (1, 5, 7, 9)]
    assert stored("NC1HWC0", counting((20, 3))).shape == (1, 2, 3, 1, 16)


@pytest.mark.parametrize("length", [1, 32])
def test_a_vector_keeps_its_shape_in_fractal_nz(length):
    x = counting((length,))
    np.testing.assert_array_equal(stored("FRACTAL_NZ", x), x, strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("FRACTAL_NZ", (5,), "multiple of 16"),
        ("NC1HWC0", (1, 2, 3, 4, 5), "too many axes"),
        ("FRACTAL_Z_C04", (2, 5, 1, 1), "up to 4 channels"),
        ("FRACTAL_Z_3D", (2, 5, 1, 1), "needs rank 5"),
        ("NCHW16", (2,), "no format 'NCHW16'"),
    ],
)
def test_a_shape_that_a_format_cannot_hold_is_refused(name, shape, message):
    b = Builder()
    with pytest.raises(ModelError, match=message):
        b.input("x", shape).apply("ToFormat", format=name)


def test_an_infinity_leaves_the_padding_of_a_product_zero():
    a, b = np.full((2, 3), np.inf, "float32"), counting((3, 5))
    buffers = {"a": stored("FRACTAL_NZ", a), "b": stored("FRACTAL_NZ", b)}
    attrs = {"formats": ("FRACTAL_NZ",) * 3, "shapes": (a.shape, b.shape, (2, 5))}
    graph = one_node("TiledMatMul", buffers, transpose_a=False, transpose_b=False, **attrs)
    expected = stored("FRACTAL_NZ", np.full((2, 5), np.inf, "float32"))
    np.testing.assert_array_equal(evaluate(graph, buffers).outputs["y0"], expected)


@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.name.startswith("Tiled")))
def test_a_tiled_product_is_the_plain_one_in_other_formats(op, sample):
    graph, buffers = sample_case(op, sample)
    attrs = dict(sample.attrs)
    (*formats, result), shapes = attrs.pop("formats"), attrs.pop("shapes")
    operands = zip(buffers.items(), formats, shapes, strict=False)
    hosts = {name: FORMATS[each].load(x, shape) for (name, x), each, shape in operands}
    plain = evaluate(one_node(op.name.removeprefix("Tiled"), hosts, **attrs), hosts).outputs["y0"]
    np.testing.assert_array_equal(evaluate(graph, buffers).outputs["y0"], stored(result, plain))


@pytest.mark.parametrize("case", mindspore_cases("formats"))
def test_reference_case(case):
    shape, expected = tuple(case["shape"]), case["expected"]
    if expected == "error":
        with pytest.raises(ModelError):
            padded_to_4d(shape)
    elif case["kind"] == "pad_to_4d":
        assert list(padded_to_4d(shape)) == expected
    else:
        x = np.reshape(case.get("data", counting(shape)), shape).astype("float32")
        buffer = stored(case["format"], x)
        assert buffer.ravel().tolist() == expected["flat"]
        assert list(buffer.shape) == expected.get("device_shape", list(buffer.shape))
        np.testing.assert_array_equal(FORMATS[case["format"]].load(buffer, shape), x)
