import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.errors import InputError, ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.dims import symbol


@pytest.fixture
def b():
    return Builder()


def test_fill_takes_a_tuple_or_an_integer_vector(b):
    x = b.input("x", ("n",))
    shapes = [("n", 2), (x.shape[0], 2), *(b.constant([x.shape[0], 2], t) for t in ("i4", "i8"))]
    graph = b.finish({str(i): b.fill(shape, 1.5) for i, shape in enumerate(shapes)})
    for y in evaluate(graph, {"x": np.zeros(3)}).outputs.values():
        np.testing.assert_array_equal(y, np.full((3, 2), 1.5, "float32"), strict=True)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (lambda b: b.constant([[2, 3]], "int64"), "must have rank 1, but it has rank 2"),
        (lambda b: b.constant(2, "int64"), "must have rank 1, but it has rank 0"),
        (lambda b: b.constant([], "int64"), "is empty"),
        (lambda b: b.constant([2, 3], "int16"), "int32 or int64, but it is int16"),
        (lambda b: b.constant([2, 3]), "int32 or int64, but it is float32"),
        (lambda b: b.input("size", (2,), "int64"), r"\('size'\) cannot be known"),
        (lambda b: (2, -3), "negative size"),
    ],
)
def test_each_bad_fill_shape_has_its_own_error(b, shape, message):
    with pytest.raises(ModelError, match=message):
        b.fill(shape(b), 1.0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.fill((2,), x), "value must be a scalar"),
        (lambda b, x: x @ x, r"MatMul 'layer.MatMul' of \(float32\[2, 3\], .*3 and 2 differ"),
        (lambda b, x: x + x.transpose((1, 0)), "do not broadcast"),
        (lambda b, x: x + x.cast("int64"), "one dtype"),
        (lambda b, x: x.cast("int64") * 0.5, "int64 cannot hold 0.5"),
        (lambda b, x: x.apply("Rellu"), "Did you mean Relu"),
        (lambda b, x: x.apply("Softmax", dim=1), "dim"),
        (lambda b, x: x.reshape((4, -1)), "6 elements do not fill"),
        (lambda b, x: x.reshape((-1, -1)), "negative size"),
        (lambda b, x: b.weight("x", (1,)), "two inputs or weights are named 'x'"),
        (lambda b, x: b.input("z", (-1, 3)), "negative size"),
        (lambda b, x: x + Builder().input("z", (3,)), "another builder"),
        (lambda b, x: b.input("z", (None, 4)), "whole number or a name, not None"),
        (lambda b, x: b.input("z", 4), "tuple of sizes, not 4"),
        (lambda b, x: b.weight("w", 64), "tuple of whole sizes, not 64"),
        (lambda b, x: b.weight("w", [1.5, 2.5]), "numpy array of values"),
        (lambda b, x: b.finish({"y": (x, x)}), "one tensor per name"),
        (lambda b, x: b.finish(x), "one tensor per name"),
    ],
)
def test_mistakes_are_explained(b, mistake, message):
    with pytest.raises(ModelError, match=message), b.scope("layer"):
        mistake(b, b.input("x", (2, 3)))


def test_a_dynamic_size_is_an_operand_on_either_side(b):
    x = b.input("x", ("n",))
    graph = b.finish({"y": symbol("n") * x + x / symbol("n")})
    assert evaluate(graph, {"x": np.full(2, 4.0)}).outputs["y"].tolist() == [10, 10]


def test_random_weights_follow_their_name_and_spread(b):
    for name in "ab":
        b.weight(name, (100, 200), mean=2.0)
    first, second = (weight.load() for weight in b.finish({}).weights.values())
    np.testing.assert_allclose([first.mean(), first.std()], [2, 0.1], rtol=0.02)
    np.testing.assert_array_equal(first, b.finish({}).weights["a"].load())
    assert not np.array_equal(first, second)


def test_index_out_of_range_names_the_node(b):
    with b.scope("embed"):
        y = b.weight("table", (5, 2)).apply("Gather", b.input("ids", (1,), "int64"))
    with pytest.raises(InputError, match=r"'embed\.Gather': index 5 is out of range"):
        evaluate(b.finish({"y": y}), {"ids": np.array([5])})


def test_sizes_go_by_name_and_an_axis_needs_no_tuple(b):
    x = b.input("x", ("n", 6)).reshape(("n", 2, 3)).sum(1).expand(("n", 4, 3))
    assert x.shape == (symbol("n"), 4, 3)
