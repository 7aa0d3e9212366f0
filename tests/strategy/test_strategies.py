import pytest

from opgraph.build.builder import Builder
from opgraph.ir.dims import symbol
from passes.lower import lower
from strategy.layouts.redistribution import redistribute
from strategy.layouts.sharding import candidates, on_own_matrix, settle
from strategy.layouts.splits import InvalidStrategy, Policy, counts_of
from tests.support.layouts import picked_plan, replicas
from tests.support.plans import make_space
from tests.support.strategies import factoring_of, generated, reason_of

STRICT, N = Policy(strict=True), symbol("n")


def fill(*shape):
    return factoring_of("FillV2", (), shape=shape)


def sharding_for(factoring, strategy, devices):
    return on_own_matrix(factoring, counts_of(factoring, strategy, devices, STRICT), devices)


@pytest.mark.parametrize(
    ("shape", "devices", "policy", "expected"),
    [
        ((4, 6), 4, STRICT, [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)]),
        ((4, 6), 4, Policy(True, all_devices=True), [(1, 1), (2, 2), (4, 1)]),
        ((10, 5), 10, STRICT, [(5, 1), (1, 5), (10, 1), (2, 5), (1, 1)]),
        ((7, 1), 6, Policy(), [(1, 1), (2, 1), (3, 1), (6, 1)]),
        ((2, N), 8, Policy(all_devices=True), [(1, 1), (1, 8), (2, 4), (4, 2)]),
    ],
)
def test_generation(shape, devices, policy, expected):
    found = generated(factoring_of("Relu", shape), devices, policy)
    assert found == [(counts,) for counts in expected]


def test_fill_is_always_strict_and_keeps_dynamic_dimensions_whole():
    assert generated(fill(N, 6, 5), 4, Policy()) == [((1, 1, 1), ()), ((1, 2, 1), ())]
    with pytest.raises(InvalidStrategy, match=r"dimension 0 of operand 0 is dynamic \('n'\)"):
        counts_of(fill(N, 6), ((2, 1), ()), 4, Policy())


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (((2, 1),), "input_count"),
        (((2,), (1, 1)), "rank"),
        (((0, 1), (1, 1)), "not_positive"),
        (((8, 1), (1, 1)), "not_divisible"),
        (((3, 1), (1, 1)), "not_power_of_two"),
        (((1, 2), (4, 1)), "factors_differ"),
        (((4, 4), (4, 1)), "devices_not_divisible"),
    ],
)
def test_invalid_strategy_gives_its_reason(strategy, reason):
    factoring = factoring_of("MatMul", (12, 4), (4, 6))
    assert reason_of(counts_of, factoring, strategy, 8, STRICT) == reason


def test_axis_that_an_operator_needs_whole_is_not_split():
    with pytest.raises(InvalidStrategy, match="needs dimension 1 of operand 0 whole"):
        counts_of(factoring_of("Softmax", (4, 4)), ((1, 2),), 2, Policy())


def test_matmul_on_its_own_matrix_has_repeats_on_the_right():
    factoring = factoring_of("MatMul", (4, 12), (6, 4), transpose_a=True, transpose_b=True)
    sharding = sharding_for(factoring, ((2, 3), (1, 2)), 12)
    (a, b), (out,) = sharding.inputs, sharding.outputs
    assert a.mesh == (3, 2, 1, 2)
    assert [a.tensor_map, b.tensor_map, out.tensor_map] == [[2, 3], [1, 2], [3, 1]]
    assert [a.box.shape, b.box.shape, out.box.shape] == [(2, 4), (6, 2), (4, 6)]
    assert (out.pending, replicas(a, 5), replicas(b, 2)) == ((1,), [4, 5], [2, 3, 6, 7, 10, 11])


def test_output_strategy_picks_the_collective():
    (out,) = sharding_for(factoring_of("MatMul", (12, 4), (4, 6)), ((3, 2), (2, 1)), 6).outputs
    for splits, op in {(3, 1): "AllReduce", (6, 1): "ReduceScatter"}.items():
        assert [step.op for step in redistribute(out, settle(out, splits))] == [op]
    with pytest.raises(InvalidStrategy, match="Only the first count may change"):
        settle(out, (3, 2))


def test_fill_has_an_empty_map_and_every_rank_as_mirror_for_its_value():
    out, value = sharding_for(fill(N, 12), ((1, 4), ()), 8).strategy_layouts
    assert (out.mesh, out.tensor_map, out.box.shape) == ((1, 4, 2), [2, 1], (N, 3))
    assert (value.tensor_map, replicas(value, 3)) == ([], list(range(8)))


def test_shape_that_two_fills_share_is_divided_once():
    b = Builder()
    b.input("x", (N,))
    shape = b.constant([N, 12], "int64")
    space = make_space(b.finish({"a": b.fill(shape, 1.0), "b": b.fill(shape, 2.0)}), (4,))
    nodes = lower(picked_plan(space, lambda options: options[-1])).graph.nodes
    assert [node.attrs["shape"] for node in nodes if node.op.name == "FillV2"] == [(N, 3)] * 2


def test_candidates_have_every_order_of_the_mesh_axes():
    found = candidates(factoring_of("Relu", (6, 6)), (2, 3), [False])
    assert found[0].parts == 1
    assert len(set(found)) == len(found) == 11
    axes = {each.inputs[0].axes for each in found}
    assert {((0,), (1,)), ((1,), (0,)), ((0, 1), ()), ((1, 0), ())} <= axes


@pytest.mark.parametrize(
    ("op", "passing"),
    [("Add", {(True, True)}), ("Mul", {(True, False), (False, True)}), ("Max", set())],
)
def test_pending_sum_passes_only_through_linear_inputs(op, passing):
    found = candidates(factoring_of(op, (4,), (4,)), (2,), [True, True])
    kinds = {tuple(bool(x.pending) for x in each.inputs) for each in found}
    assert kinds == {(False, False), *passing}
