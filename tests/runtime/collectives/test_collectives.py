"""The contract of the collectives, over every kind of pool. It uses nothing but `DeviceGroup`."""

from functools import partial

import numpy as np
import pytest

from opgraph.ir.dtypes import BFLOAT16
from runtime.group import DeviceGroup
from tests.support.layouts import assert_moves, collectives, layout, move, terms_for
from tests.support.threads import ThreadPool, mail_links, shared_links, tcp_links

DEVICES = 6
POOLS = {
    # How to make a pool of a given size, and the most bytes that its links carry at once.
    "shared": (partial(ThreadPool, links=shared_links, capacity=4096), 4096),
    "mail": (partial(ThreadPool, links=mail_links, capacity=4096), 4096),
    "tcp": (partial(ThreadPool, links=tcp_links, capacity=4096), 4096),
}


@pytest.fixture(scope="module", params=POOLS)
def kind(request):
    return POOLS[request.param]


@pytest.fixture(scope="module")
def pool(kind):
    pool = kind[0](DEVICES)
    yield pool
    pool.close()


@pytest.fixture
def group(pool):
    return DeviceGroup(pool)


# The collective, the mesh, and the axes on rows, columns and pending before and after.
MOVES = {
    "all-reduce-of-two": ("AllReduce", (2,), [(), (), (0,)], [(), ()]),
    "all-reduce": ("AllReduce", (2, 3), [(), (), (0, 1)], [(), ()]),
    "all-reduce-in-subgroups": ("AllReduce", (3, 2), [(1,), (), (0,)], [(1,), ()]),
    "reduce-scatter": ("ReduceScatter", (3,), [(), (), (0,)], [(0,), ()]),
    "reduce-scatter-on-two-axes": ("ReduceScatter", (2, 3), [(), (), (0, 1)], [(1,), (0,)]),
    "reduce-scatter-in-subgroups": ("ReduceScatter", (2, 3), [(0,), (), (1,)], [(0,), (1,)]),
    "all-gather": ("AllGather", (2, 3), [(1, 0), ()], [(), ()]),
    "all-gather-in-subgroups": ("AllGather", (3, 2), [(1,), (0,)], [(1,), ()]),
    "broadcast": ("Broadcast", (2, 2), [(), (0,)], [(), (1,)]),
    "all-to-all": ("AllToAllv", (3,), [(0,), ()], [(), (0,)]),
    "all-to-all-in-subgroups": ("AllToAllv", (2, 3), [(0, 1), ()], [(0,), (1,)]),
    "all-to-all-of-unequal-axes": ("AllToAllv", (2, 3), [(0,), (1,)], [(1,), (0,)]),
    "send-and-receive": ("Receive", (2, 2), [(0,), (1,)], [(1,), (0,)]),
}
REDUCING = [name for name, (op, *_) in MOVES.items() if "Reduce" in op]


def layouts(name, rows, columns, reduction="sum"):
    """Columns that are a pair of factors have the inner one split."""
    _, mesh, *sides = MOVES[name]
    outer = [()] if isinstance(columns, tuple) else []
    return [
        layout(mesh, [rows, columns], by_rows, *outer, by_columns).with_pending(
            pending[0] if pending else (), reduction
        )
        for by_rows, by_columns, *pending in sides
    ]


@pytest.mark.parametrize(
    "shape",
    [(6, 12), (7, 5), (7, (3, 5)), (1, 2), (0, 3)],
    ids=["even", "uneven", "strided", "some-empty", "all-empty"],
)
@pytest.mark.parametrize("name", MOVES)
def test_every_rank_gets_its_box(group, name, shape):
    assert_moves(group, *layouts(name, *shape))
    op = MOVES[name][0]
    ran = [node.op.name for node in collectives(group.program)]
    assert ran == (["Send", op] if op == "Receive" else [op])


@pytest.mark.parametrize("name", MOVES)
def test_messages_larger_than_a_link_carries(group, kind, name):
    # Some forty loads in all, so that even a ninth of the tensor overfills a link's slots.
    assert_moves(group, *layouts(name, kind[1] // 100 + 1, (9, 113)))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize("name", REDUCING)
def test_reductions(group, name, reduction, dtype):
    assert_moves(group, *layouts(name, 7, 5, reduction), dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float64"])
@pytest.mark.parametrize("name", ["all-gather", "all-reduce"])
def test_dtypes(group, name, dtype):
    assert_moves(group, *layouts(name, 7, 5, "min"), dtype)


@pytest.mark.parametrize("rows", [7, 701], ids=["one-round", "two-rounds"])
@pytest.mark.parametrize("name", REDUCING)
def test_sums_go_in_rank_order_so_replicas_agree_bit_for_bit(group, name, rows):
    source, target = layouts(name, rows, 31)
    rng, shape = np.random.default_rng(0), terms_for(source).shape
    terms = (rng.normal(size=shape) * 10.0 ** rng.integers(-4, 5, shape)).astype("float32")
    in_order = terms.cumsum(axis=0)[-1:]
    for box, shard in move(group, source, target, terms):
        assert shard.tobytes() == box.take(in_order).tobytes()


@pytest.mark.parametrize("rows", [7, 701], ids=["one-round", "two-rounds"])
@pytest.mark.parametrize("name", REDUCING)
def test_bfloat16_terms_are_added_in_float32_and_rounded_once(group, name, rows):
    source, target = layouts(name, rows, 31)
    terms = np.random.default_rng(0).normal(size=terms_for(source).shape).astype(BFLOAT16)
    in_order = terms.astype("float32").cumsum(axis=0)[-1:].astype(BFLOAT16)
    for box, shard in move(group, source, target, terms):
        assert shard.tobytes() == box.take(in_order).tobytes()


@pytest.mark.parametrize("name", MOVES)
def test_later_steps_see_nothing_of_earlier_ones(group, name):
    source, target = layouts(name, 7, 5)
    terms = terms_for(source)
    move(group, source, target, terms)
    for outputs, _ in group.run({"x": -terms}, {}, steps=3):
        for box, shard in outputs["y0"]:
            np.testing.assert_array_equal(shard, box.take(-terms.sum(axis=0, keepdims=True)))
