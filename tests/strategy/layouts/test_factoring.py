import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.box import coordinates
from opgraph.ir.dims import symbol
from passes.graph.clean_up import clean_up
from passes.lower import lower
from strategy.layouts.factoring import factor_graph
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.plans import CASES, arrays, assert_matches_whole, load_case, make_space


def test_a_cut_spreads_to_everything_that_shares_the_dimension():
    b = Builder()
    y = (b.input("x", (4, 5)) @ b.weight("w", (5, 12)) + b.weight("bias", (12,))).apply("Relu")
    _, shapes = factor_graph(b.finish({"y": y.reshape((4, 3, 4))}))
    assert [shapes[name] for name in ("x", "w", "bias")] == [
        ((4,), (5,)),
        ((5,), (3, 4)),
        ((3, 4),),
    ]


def test_units_may_be_symbolic():
    b = Builder()
    rows = b.input("x", ("batch", "length", 3)).reshape((-1, 3)).apply("Relu")
    _, shapes = factor_graph(b.finish({"y": rows}))
    assert shapes[rows.value.name] == ((symbol("batch"), symbol("length")), (3,))


def test_cuts_that_contradict_each_other_still_give_right_results():
    b = Builder()
    x = b.input("x", (6,))
    space = make_space(b.finish({"a": x.reshape((2, 3)), "b": x.reshape((3, 2))}), (2,))
    assert max(map(len, space.choices)) > 1
    for variable, choices in enumerate(space.choices):
        for number in range(len(choices)):
            plan = space.complete(Request({variable: [number]}))
            assert_matches_whole(plan, {"x": np.arange(6, dtype="float32")})


def head_split(graph):
    """The plan of least traffic among those in which every Softmax has its heads split."""
    space = make_space(graph, (2,))
    allowed = {
        variable: [
            n for n, c in enumerate(space.choices[variable]) if c.strategy == ((1, 2, 1, 1),)
        ]
        for variable, node in enumerate(graph.nodes)
        if node.op.name == "Softmax"
    }
    assert allowed and all(allowed.values())
    return space.complete(Request(allowed, comm_weight=1e3)), len(allowed)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_split_heads_cost_one_reduction_per_layer_and_nothing_else(name, dynamic):
    model = CASES / "models" / f"{name}.onnx"
    plan, layers = head_split(clean_up(load_case(model, dynamic)))
    assert len(collectives(lower(plan))) == layers
    assert_matches_whole(plan, arrays(model, "inputs"))


def split_weights(graph):
    """The plan of least traffic in which every weight has a factor of its columns split."""
    space = make_space(graph, (2,))
    allowed = {
        end.variable: [n for n, each in enumerate(end.port.layouts) if each.splits == (1, 2)]
        for end in map(space.held.get, graph.weights)
    }
    plan = space.complete(Request(allowed, comm_weight=1e3))
    assert collectives(lower(plan)) == []
    return plan


def attend(q, k, v):
    return q.apply("MatMul", k, transpose_b=True).apply("Softmax") @ v


def test_fused_qkv_is_split_by_heads_within_each_part():
    b = Builder()
    fused = b.input("x", (1, 4)) @ b.weight("qkv", (4, 24))
    parts = fused.apply("Split", axis=1, sizes=(8, 8, 8))
    plan = split_weights(b.finish({"y": attend(*(part.reshape((2, 1, 4)) for part in parts))}))
    columns = plan.held["qkv"].box.at({"@0": 1}).take(np.tile(np.arange(24), (4, 1)))[0]
    assert columns.tolist() == [*range(4, 8), *range(12, 16), *range(20, 24)]


def test_nine_heads_that_share_three_are_split_by_groups():
    b = Builder()
    x = b.input("x", (5, 8))

    def heads(name, count):
        y = (x @ b.weight(name, (8, count * 64))).reshape((5, count, 64)).transpose((1, 0, 2))
        return y.reshape((count, 1, 5, 64)).expand((count, 9 // count, 5, 64)).reshape((9, 5, 64))

    graph = b.finish({"y": attend(heads("q", 9), heads("k", 3), heads("v", 3))})
    plan = split_weights(clean_up(graph))

    def widths(name):
        return [plan.held[name].box.at(coordinates((2,), rank)).shape[1] for rank in (0, 1)]

    assert (widths("q"), widths("k"), widths("v")) == ([384, 192], [128, 64], [128, 64])
    assert_matches_whole(plan, {"x": np.random.default_rng(0).normal(size=(5, 8)).astype("f")})
