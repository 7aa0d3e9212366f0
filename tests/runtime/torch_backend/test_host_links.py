"""CPU ranks on one host exchange through shared memory, and others through Gloo."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.training.step import Training
from runtime.group import assemble
from runtime.torch_backend import host_links
from tests.support.overlap import chain
from tests.support.plans import assert_close, variant_plan
from tests.support.torch_pool import loaded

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


@pytest.mark.parametrize("hosts", ["aabb", "abcd"])
def test_a_plan_trains_alike_wherever_its_ranks_are(ranks, hosts):
    plan = variant_plan(chain(6, 6, 4), Training("mse"), (2, 2), 1)
    inputs = make_up(plan.graph)
    try:
        linked = ranks.run(4, connect, hosts)
        [(_, shards)] = loaded(ranks, plan).run(inputs, plan.graph.sizes, with_gradients=True)
    finally:
        ranks.run(4, forget)
    assert linked == [[a == b for b in hosts] for a in hosts]
    got = {name: assemble(each) for name, each in shards.items()}
    assert_close(got, evaluate(plan.graph, inputs).gradients)


def without_room_on_one_rank():
    full = mock.Mock(side_effect=OSError("no space left on device"))
    with mock.patch.object(host_links, "Ring", full if dist.get_rank() else host_links.Ring):
        linked = connect("aa")
    forget()
    return linked


def test_all_stay_with_gloo_if_one_has_no_shared_memory(ranks):
    assert ranks.run(2, without_room_on_one_rank) == [[True, False], [False, True]]
