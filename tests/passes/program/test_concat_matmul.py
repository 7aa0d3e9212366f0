"""The rewrite alone, on graphs that one device runs whole."""

from itertools import product

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from passes.manager import checked
from passes.program.concat_matmul import concat_matmul
from passes.program.select_formats import select_formats
from tests.support.plans import assert_close
from tests.support.reference import mindspore_cases


def nodes_of(graph, op):
    return [node for node in graph.nodes if node.op.name == op]


def joined(b, outputs, **options):
    """The rewritten graph, which must compute what the original does."""
    graph = b.finish({f"y{index}": each for index, each in enumerate(outputs)})
    result = checked("concat-matmul", concat_matmul(graph, **options))
    rng = np.random.default_rng(0)
    inputs = {v.name: rng.normal(size=v.shape).astype(v.dtype) for v in graph.inputs}
    assert_close(evaluate(result, inputs).outputs, evaluate(graph, inputs).outputs)
    return result


def siblings(b, shared, shape, other_shapes, **transposes):
    x = b.input("x", shape)
    others = [b.weight(f"w{index}", tuple(each)) for index, each in enumerate(other_shapes)]
    pairs = [(x, other) if shared == "a" else (other, x) for other in others]
    return [b.apply("MatMul", *pair, **transposes) for pair in pairs]


def branches(b, widths=(2, 5)):
    return siblings(b, "a", (3, 4), [(4, width) for width in widths])


@pytest.mark.parametrize("case", mindspore_cases("matmul_concat"))
def test_reference_plans(case):
    b = Builder()
    transposes = {name: case[name] for name in ("transpose_a", "transpose_b")}
    products = siblings(b, case["shared"], case["shared_shape"], case["other_shapes"], **transposes)
    concat, matmul, split = joined(b, products).nodes
    assert case["expected"]["correct_plan"] == {
        "concat_axis": concat.attrs["axis"],
        "split_axis": split.attrs["axis"],
        "out_shape": list(matmul.outputs[0].shape),
        "split_sizes": list(split.attrs["sizes"]),
    }


@pytest.mark.parametrize("batches", [((), ()), ((2,), ()), ((), (2,)), ((3, 1), (3, 2))])
@pytest.mark.parametrize(("shared", "flip_a", "flip_b"), list(product("ab", [0, 1], [0, 1])))
def test_unequal_widths_on_either_side_with_any_transposes(shared, flip_a, flip_b, batches):
    def stored(side, batch, width):
        matrix, flip = ((width, 7), flip_a) if side == "a" else ((7, width), flip_b)
        return batch + (matrix[::-1] if flip else matrix)

    b = Builder()
    others = [stored("b" if shared == "a" else "a", batches[1], width) for width in (4, 2, 6)]
    shape = stored(shared, batches[0], 5)
    graph = joined(b, siblings(b, shared, shape, others, transpose_a=flip_a, transpose_b=flip_b))
    assert [node.op.name for node in graph.nodes] == ["Concat", "MatMul", "Split"]


@pytest.mark.parametrize(("least", "left"), [(2, 1), (3, 1), (4, 3)])
def test_minimum_number_of_branches(least, left):
    b = Builder()
    assert len(nodes_of(joined(b, branches(b, (2, 3, 4)), min_branches=least), "MatMul")) == left


def test_other_sides_and_transposes_are_not_siblings():
    b = Builder()
    x, u, v, w = b.input("x", (4, 4)), *(b.weight(name, (4, 4)) for name in "uvw")
    graph = b.finish({"p": x @ u, "q": v @ x, "r": x.apply("MatMul", w, transpose_b=True)})
    assert concat_matmul(graph) is graph


def test_basic_nodes_are_left():
    b = Builder()
    with b.scope("kept", basic=True):
        graph = b.finish(dict(zip("pq", branches(b), strict=True)))
    assert concat_matmul(graph) is graph


def test_each_group_has_its_own_axes():
    b = Builder()
    rows = [b.input(f"rows{count}", (count, 6)) for count in (2, 3)]
    w = b.weight("w", (6, 4))
    graph = joined(b, [*branches(b), *(each @ w for each in rows)])
    assert [node.attrs["axis"] for node in nodes_of(graph, "Split")] == [1, 0]


def test_unsupported_layouts_are_left_with_a_warning(caplog):
    b = Builder()
    graph = joined(b, siblings(b, "a", (3, 4), [(4, 2), (2, 4, 5), (4, 3)]))
    assert len(nodes_of(graph, "MatMul")) == 2
    assert caplog.messages == [
        "concat-matmul leaves the layout of 'MatMul.1' alone: no sibling has its batch dimensions."
    ]
    b = Builder()
    graph = b.finish(dict(zip("pq", branches(b), strict=True)))
    tiled = select_formats(graph, (1,), "ascend")
    assert concat_matmul(tiled) is tiled
    assert "stored as FRACTAL_NZ" in caplog.text


def test_a_branch_that_needs_its_sibling_is_left():
    b = Builder()
    x = b.input("x", (4, 4))
    graph = b.finish({"y": x @ (x @ b.input("w", (4, 4))).apply("Relu")})
    assert concat_matmul(graph) is graph


def test_groups_that_would_need_each_other_are_not_both_joined():
    b = Builder()
    x, y, u, v = (b.input(name, (4, 4)) for name in "xyuv")
    first, second = x @ u, y @ v
    assert len(nodes_of(joined(b, [x @ second, y @ first]), "MatMul")) == 3


def own(b, y, shape):
    return b.weight(f"{y.value.name}/side", shape)


FOLLOWERS = {
    "bias": (1, "Add", lambda b, y: y + own(b, y, y.shape[-1:])),
    "bias first": (1, "Sub", lambda b, y: own(b, y, y.shape[-1:]) - y),
    "bias after relu": (1, "Add", lambda b, y: y.apply("Relu") + own(b, y, y.shape[-1:])),
    "BiasAdd": (1, "BiasAdd", lambda b, y: y.apply("BiasAdd", own(b, y, y.shape[-1:]))),
    "gelu": (1, "Gelu", lambda b, y: y.apply("Gelu")),
    "constant addend": (1, "Add", lambda b, y: y + own(b, y, y.shape)),
    "varying addend": (2, "Add", lambda b, y: y + b.input(f"z{y.shape[-1]}", y.shape)),
    "own scalars": (2, "Mul", lambda b, y: y * own(b, y, ())),
    "own columns": (2, "Mul", lambda b, y: y * own(b, y, (3, 1))),
    "BiasAdd on rows": (2, "BiasAdd", lambda b, y: y.apply("BiasAdd", own(b, y, (3,)), axis=0)),
    "broadcast result": (2, "Add", lambda b, y: y + own(b, y, (2, *y.shape))),
    "softmax": (2, "Softmax", lambda b, y: y.apply("Softmax")),
    "reduction": (2, "ReduceSum", lambda b, y: y.sum([1])),
    "two readers": (2, "Relu", lambda b, y: y.apply("Relu") * y),
    "other attributes": (
        2,
        "Gelu",
        lambda b, y: y.apply("Gelu", approximate="tanh" if y.shape[-1] == 2 else "none"),
    ),
    "other positions": (
        2,
        "Sub",
        lambda b, y: y - own(b, y, (2,)) if y.shape[-1] == 2 else own(b, y, (5,)) - y,
    ),
}


@pytest.mark.parametrize(("left", "op", "follow"), FOLLOWERS.values(), ids=FOLLOWERS)
def test_followers_are_merged_only_where_valid(left, op, follow):
    b = Builder()
    products = siblings(b, "a", (3, 4), [(2, 4), (5, 4)], transpose_b=True)
    graph = joined(b, [follow(b, y) for y in products])
    assert (len(nodes_of(graph, "MatMul")), len(nodes_of(graph, op))) == (1, left)


def test_a_common_bias_is_not_joined_when_b_is_shared():
    b = Builder()
    bias = b.weight("bias", (5,))
    graph = joined(b, [y + bias for y in siblings(b, "b", (4, 5), [(5, 4), (5, 4)])])
    assert [node.op.name for node in graph.nodes] == ["Concat", "MatMul", "Add", "Split"]


def test_a_follower_that_needs_another_branch_is_left():
    b = Builder()
    p, q = branches(b, (5, 5))
    first = p + b.weight("bias", (1, 5))
    assert len(nodes_of(joined(b, [q + first.sum([0])]), "Add")) == 2


def test_a_product_that_is_an_output_is_kept():
    b = Builder()
    p, q = branches(b)
    assert len(nodes_of(joined(b, [p, p.apply("Relu"), q.apply("Relu")]), "Relu")) == 2
