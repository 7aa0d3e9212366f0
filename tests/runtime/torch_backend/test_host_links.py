"""CPU ranks on one host exchange through shared memory, and others through Gloo."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from runtime.torch_backend import host_links
from tests.support.torch_pool import case_losses

CPU = torch.device("cpu")


def connect(hosts):
    """Pretend that the ranks are on these hosts, and tell who is linked with whom."""
    host_links._ENDPOINTS.clear()
    rank, size = dist.get_rank(), dist.get_world_size()
    with mock.patch.object(host_links, "_host", lambda: hosts[rank]):
        host_links.connect_host()
    return [host_links.are_linked(sorted({rank, other}), CPU) for other in range(size)]


def forget():
    host_links._ENDPOINTS.clear()


@pytest.mark.parametrize("hosts", ["aabb", pytest.param("abcd", marks=pytest.mark.slow)])
def test_a_plan_trains_alike_wherever_its_ranks_are(ranks, hosts):
    try:
        linked = ranks.run(4, connect, hosts)
        got, want = case_losses(ranks, "llama", (2, 2), seed=1)
    finally:
        ranks.run(4, forget)
    assert linked == [[a == b for b in hosts] for a in hosts]
    assert got == pytest.approx(want, rel=1e-4)


def without_room_on_one_rank():
    full = mock.Mock(side_effect=OSError("no space left on device"))
    with mock.patch.object(host_links, "Ring", full if dist.get_rank() else host_links.Ring):
        linked = connect("aa")
    forget()
    return linked


def test_all_stay_with_gloo_if_one_has_no_shared_memory(ranks):
    assert ranks.run(2, without_room_on_one_rank) == [[True, False], [False, True]]
