"""DTensor refuses to redistribute into Partial, so no export may ask for that."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardtune
from shardtune.export.document import plan_document
from strategy.space.space import Request
from tests.support.plans import make_space


@pytest.fixture
def mesh():
    """Rank 0 of two. Its collectives move nothing, but DTensor's rules on placements all apply."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def placements(tensor):
    kinds = {"replicate": Replicate, "partial": Partial}
    return [Shard(p["dim"]) if "dim" in p else kinds[p["kind"]]() for p in tensor["placements"]]


@pytest.mark.parametrize("bias_is_split", [False, True])
def test_dtensor_follows_a_plan_that_adds_a_bias_to_a_pending_sum(bias_is_split, mesh):
    b = shardtune.Builder()
    x, w, bias = (b.input(name, (4, 4)) for name in ("x", "w", "bias"))
    space = make_space(b.finish({"y": x @ w + bias}), (2,))
    allowed = {
        variable: [number for number, each in enumerate(choices) if each.outputs[0].pending]
        for variable, choices in enumerate(space.choices)
    }
    held = space.held["bias"]
    splits = [bool(layout.used) for layout in held.port.layouts]
    allowed[held.variable] = [splits.index(bias_is_split)]
    document = plan_document(space.complete(Request(allowed)), "dtensor", 2)

    whole = DTensor.from_local(torch.ones(4, 4), mesh, [Replicate()])
    tensors = {t["name"]: whole.redistribute(mesh, placements(t)) for t in document["inputs"]}
    for change in document["activations"]:
        tensors[change["name"]] = tensors[change["name"]].redistribute(mesh, placements(change))
    assert ("bias" in [change["name"] for change in document["activations"]]) == bias_is_split
    assert (tensors["x"] @ tensors["w"] + tensors["bias"]).placements == (Partial(),)
