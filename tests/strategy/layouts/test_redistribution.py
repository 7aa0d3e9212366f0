import random
from math import prod

import numpy as np
import pytest

from opgraph.ir.box import coordinates, group_of
from runtime.group import DeviceGroup
from strategy.layouts.layout import Layout
from strategy.layouts.redistribution import redistribute
from tests.support.layouts import assert_moves, layout, move, terms_for
from tests.support.reference import mindspore_cases
from tests.support.threads import ThreadPool


@pytest.fixture(scope="module")
def group():
    pool = ThreadPool(8)
    yield DeviceGroup(pool)
    pool.close()


def received(group):
    """The elements that each rank takes from others in the loaded program."""
    devices = group.pool._devices[: group.program.devices]
    return [device._bound.received_bytes // 4 for device in devices]


def on_square(rows=(), columns=(), pending=()):
    return layout((2, 2), [5, 7], rows, columns, pending=pending)


@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        (on_square((0,)), on_square((0,)), []),
        (on_square(), on_square((1,), (0,)), ["LocalSlice"]),
        (on_square((0, 1)), on_square((0,)), ["AllGather"]),
        (on_square((0,)), on_square((), (1,)), ["LocalSlice", "AllGather"]),
        (on_square((0,)), on_square((), (0,)), ["AllToAllv"]),
        (on_square((0,)), on_square((1,)), ["Broadcast"]),
        (on_square((0,), (1,)), on_square((1,), (0,)), ["Receive"]),
        (on_square(pending=(0, 1)), on_square(), ["AllReduce"]),
        (on_square(pending=(0,)), on_square((1,)), ["LocalSlice", "AllReduce"]),
        (on_square(pending=(0, 1)), on_square((1,)), ["ReduceScatter", "AllReduce"]),
        (on_square(), on_square(pending=(0,)), ["KeepFirst"]),
    ],
)
def test_the_cheapest_collective_is_named(source, target, ops):
    assert [step.op for step in redistribute(source, target)] == ops


def random_layout(rng, mesh, roles, reduction="sum"):
    """Roles 0 to 2 split a factor, 3 repeats and 4 is pending."""
    taken = [[] for _ in range(5)]
    for axis in rng.sample(range(len(mesh)), len(mesh)):
        taken[rng.randrange(roles)].append(axis)
    return layout(mesh, [5, (3, 2)], *map(tuple, taken[:3])).with_pending(taken[4], reduction)


@pytest.mark.parametrize("mesh", [(2, 2), (2, 3), (2, 2, 2)])
def test_a_rank_receives_exactly_what_it_lacks(group, mesh):
    rng = random.Random(0)
    for _ in range(60):
        source, target = (random_layout(rng, mesh, 4) for _ in range(2))
        assert_moves(group, source, target)
        for rank, count in enumerate(received(group)):
            have, want = (each.box.at(coordinates(mesh, rank)) for each in (source, target))
            assert count == prod(want.shape) - prod(want.overlap(have).shape), (source, target)


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize("mesh", [(2, 3), (2, 2, 2)])
def test_pending_reductions_reach_any_layout(group, mesh, reduction):
    rng = random.Random(1)
    for _ in range(50):
        source = random_layout(rng, mesh, 5, reduction)
        target = random_layout(rng, mesh, 5, rng.choice(["sum", "max", "min"]))
        terms = terms_for(source)
        whole = getattr(terms, reduction)(axis=0, keepdims=True)
        shards = move(group, source, target, terms)
        for rank, (box, _) in enumerate(shards):
            parts = [shards[member][1] for member in group_of(mesh, target.pending, rank)]
            total = getattr(np, target.reduction)(parts, axis=0)
            np.testing.assert_array_equal(total, box.take(whole), f"{source} to {target}")


def replay(plan, shape):
    """The shape that MindSpore's plan leaves on its rank, and the elements that it receives."""
    shape, count = list(shape), 0
    for step in plan:
        if step["op"] == "StridedSlice":
            shape = [end - begin for begin, end in zip(step["begin"], step["end"], strict=True)]
        else:
            assert step["op"] == "AllConcat"
            count += prod(shape) * (len(step["group"]) - 1)
            shape[step["axis"]] *= len(step["group"])
    return tuple(shape), count


@pytest.mark.parametrize("case", mindspore_cases("redistribution_sweep"))
def test_reaches_mindspores_layout_with_no_more_traffic(group, case):
    source, target = (
        Layout.from_tensor_map(case["dev_matrix"], case["shape"], case[key])
        for key in ("from_map", "to_map")
    )
    shape, theirs = replay(case["expected"], source.box.shape)
    assert_moves(group, source, target)
    assert target.box.shape == shape
    assert max(received(group)) <= theirs  # its plan is equally long on every rank
