"""Which GPU a rank takes, and the process groups that it makes."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from opgraph.build.builder import Builder
from runtime.group import DeviceGroup
from runtime.torch_backend.groups import process_group
from shardtune import OptionError
from shardtune.pytorch.device import choose_device
from shardtune.pytorch.planning.ranks import RanksPool
from shardtune.pytorch.world import World, current_world
from shardtune.trials.calibration import load_replicated
from strategy.cost.presets import datasheet_of
from tests.support.simulated_gpu import RECORD


def chosen(current, given=None):
    torch.cuda.set_device(current[dist.get_rank()])
    device = choose_device(given, current_world())
    assert device.index == torch.cuda.current_device()
    torch.cuda.set_device(dist.get_rank())
    return str(device)


def test_each_rank_takes_a_gpu_of_its_own(gpu_ranks):
    assert gpu_ranks.run(2, chosen, (0, 0)) == ["cuda:0", "cuda:1"]
    assert gpu_ranks.run(2, chosen, (0, 0), "cuda") == ["cuda:0", "cuda:1"]
    assert gpu_ranks.run(2, chosen, (1, 0)) == ["cuda:1", "cuda:0"]


@pytest.mark.parametrize(
    ("given", "words"),
    [("cuda:0", "would use the same GPU"), ("cuda:99", "no cuda:99"), ("cpu", "serves only")],
)
def test_a_device_that_cannot_work_is_refused_on_all_ranks(gpu_ranks, given, words):
    for error in gpu_ranks.run(2, chosen, (0, 1), given):
        assert isinstance(error, OptionError) and words in str(error)


@contextmanager
def another_world(folder, **options):
    """The ranks get a usual world back afterwards."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def join(name, **more):
        dist.destroy_process_group()
        dist.init_process_group(
            "nccl", f"file://{folder}/{name}", world_size=size, rank=rank, **more
        )

    join("other", **options)
    try:
        yield
    finally:
        join("usual", timeout=timedelta(minutes=4))


def groups_after_binding(folder):
    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    RECORD.splits = 0
    with another_world(folder, device_id=device, timeout=timedelta(seconds=123)):
        world, b = current_world(), Builder()
        with DeviceGroup(RanksPool(world, device)) as group:
            # As in calibration, a job leaves a rank idle.
            load_replicated(group, b.finish({"y": -b.input("x", (1,))}), (1,))
        pair, groups = process_group([0]), [(world._control, torch.device("cpu"))]
        groups += [(pair, device)] if world.rank == 0 else []
        timeouts = {each._get_backend(kind).options._timeout.seconds for each, kind in groups}
        return RECORD.splits, timeouts


def test_new_groups_have_the_worlds_timeout_and_split_nccl_on_all_ranks_alike(gpu_ranks, tmp_path):
    first, second = gpu_ranks.run(2, groups_after_binding, tmp_path)
    assert first == second and first[1] == {123}


def alone(folder):
    dist.destroy_process_group()
    try:
        return choose_device(None, World()).type
    finally:
        dist.init_process_group("nccl", f"file://{folder}/again", world_size=1, rank=0)


def test_one_process_without_a_group_takes_the_gpu(gpu_ranks, tmp_path):
    assert gpu_ranks.run(1, alone, tmp_path) == ["cuda"]


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("NVIDIA H100 80GB HBM3", (132, 989.4e12)),
        ("NVIDIA H100 PCIe", (114, 756e12)),
        ("NVIDIA A100-SXM4-40GB", (108, 312e12)),
        ("NVIDIA GeForce RTX 4090", (128, 165e12)),
        ("NVIDIA RTX A1000", (128, None)),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (128, None)),
    ],
)
def test_calibration_tells_the_variants_of_a_gpu_apart(name, figures):
    assert datasheet_of(name) == figures
