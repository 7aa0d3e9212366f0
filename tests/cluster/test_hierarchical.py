"""The collectives' contract again, on hosts whose links differ in kind and in capacity."""

from functools import partial

import numpy as np
import pytest

from runtime.collectives import hierarchical as two_level
from runtime.collectives.flat import Endpoint
from runtime.execution.device import Device
from runtime.group import DeviceGroup
from tests.runtime.collectives.test_collectives import MOVES, REDUCING, layouts
from tests.support.layouts import assert_moves, layout, move, terms_for
from tests.support.threads import ThreadPool, shared_links, tcp_links


class HostsOnThreads(ThreadPool):
    def __init__(self, hosts):
        self._names, self.crossed = hosts, []
        super().__init__(len(hosts), links=self._links)

    def _links(self, size, stop, _):
        near, far = shared_links(size, stop, 4096), tcp_links(size, stop, 10_000)
        for rank, links in enumerate(far):
            for peer, link in links.items():
                if self._names[rank] != self._names[peer]:
                    link.send = partial(self._count, link.send)
                    near[rank][peer] = link
        return near

    def _count(self, send, array):
        self.crossed.append(array.nbytes)
        send(array)

    def restart(self):
        super().restart()
        self._devices = [Device(Endpoint(*each[:2], self._names)) for each in self.endpoints]


@pytest.fixture(scope="module", params=["aaabbb", "aabbcc", "abbbbc"])
def group(request):
    with DeviceGroup(HostsOnThreads(request.param)) as group:
        yield group


@pytest.fixture(autouse=True)
def both_kinds_of_all_reduce(monkeypatch):
    monkeypatch.setattr(two_level, "_SMALL_BYTES", 1000)


@pytest.mark.parametrize("shape", [(7, (3, 5)), (1, 2), (0, 3), (101, (9, 113))], ids=str)
@pytest.mark.parametrize("name", MOVES)
def test_every_rank_gets_its_box(group, name, shape):
    assert_moves(group, *layouts(name, *shape))


@pytest.mark.parametrize("name", REDUCING)
def test_other_reductions(group, name):
    assert_moves(group, *layouts(name, 7, 5, "max"), "int64")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [7, 701])
def test_replicas_agree_bit_for_bit(group, rows, dtype):
    source, target = layouts("all-reduce", rows, 31)
    rng, shape = np.random.default_rng(0), terms_for(source).shape
    terms = (rng.normal(size=shape) * 10.0 ** rng.integers(-4, 5, shape)).astype(dtype)
    shards = [shard for _, shard in move(group, source, target, terms)]
    assert len({shard.tobytes() for shard in shards}) == 1
    exact = terms.astype(float)
    assert np.all(abs(shards[0].astype(float) - exact.sum(0)) <= 2**-7 * abs(exact).sum(0))


@pytest.mark.parametrize(
    ("hosts", "split", "pending", "wanted", "copies"),
    [
        ("aaabbb", (), (0,), (), 2),
        ("aabbcc", (), (0,), (), 4),
        ("aaabbb", (), (0,), (0,), 1),
        ("aaabbb", (0,), (), (), 1),
    ],
    ids=["all-reduce", "all-reduce-on-three-hosts", "reduce-scatter", "all-gather"],
)
def test_no_more_crosses_than_must(hosts, split, pending, wanted, copies):
    with DeviceGroup(HostsOnThreads(hosts)) as group:
        source = layout((6,), [600, 10], split, (), pending=pending)
        assert_moves(group, source, layout((6,), [600, 10], wanted, ()))
        assert sum(group.pool.crossed) == copies * 600 * 10 * 4
