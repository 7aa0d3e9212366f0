"""The device of `--backend torch`, on Gloo ranks."""

import numpy as np
import pytest
import torch

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.errors import InputError
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import mlp
from opgraph.ops.collectives import COLLECTIVES
from opgraph.training.step import Training, training_step
from runtime.torch_backend import device
from runtime.torch_backend.checks import without_tf32
from runtime.torch_backend.peak_memory import peak_bytes
from runtime.torch_backend.stopwatch import Stopwatch
from runtime.transport.link import PeerLost
from tests.support.plans import data_parallel_plan, make_space, variant_plan
from tests.support.torch_pool import loaded


def test_a_profile_accounts_for_each_node_and_for_what_is_received(ranks):
    step = training_step(with_sizes(mlp(8, 16, 32, 1), {"batch": 8}), Training("mse"))
    group = loaded(ranks, data_parallel_plan(make_space(step, (2,))), 4)
    group.feed(make_up(step), {})
    nodes, timings = group.program.graph.nodes, group.time(2)
    assert timings.shape[:2] == (2, 2)
    assert ((timings[..., 1] > 0) & (timings[..., 1] < timings[..., 0])).all()
    reduced = [node.outputs[0] for node in nodes if node.op in COLLECTIVES]
    for profile in group.profile():
        for node, seconds in zip(nodes, profile.node_seconds, strict=True):
            assert seconds > 0 or node.op.name not in ("MatMul", "AllReduce"), node.name
        assert profile.received_bytes == sum(4 * np.prod(value.shape) for value in reduced)
        assert profile.weight_bytes.keys() == step.weights.keys()


def test_an_update_does_not_keep_the_old_weights_and_state(ranks):
    model = with_sizes(mlp(2, 128, 128, 8), {"batch": 2})
    plan = variant_plan(model, Training("mse", optimizer="adam"), (1,))
    group = loaded(ranks, plan, 4)
    group.feed(make_up(plan.graph), {})
    [profile] = group.profile()
    held = sum(profile.weight_bytes.values())
    assert held < profile.peak_bytes < 1.5 * held  # the gradients are a third of it


def test_a_bad_index_is_refused(ranks):
    b = Builder()
    rows = b.weight("table", (7, 4)).apply("Gather", b.input("ids", (4,), "int64"))
    group = loaded(ranks, data_parallel_plan(make_space(b.finish({"y": rows}), (2,))), 4)
    with pytest.raises(InputError, match="index 9 is out of range"):
        group.run({"ids": np.array([0, 1, 2, 9])}, {})


def test_the_peak_counts_memory_once_and_only_while_it_lives():
    weight = torch.ones(1000)

    def step():
        for _ in range(3):
            (weight * 2).view(10, 100).t().add_(1)
        return weight[:500] * 2, weight * 3

    assert peak_bytes(step, [weight], torch.device("cpu")) == 4 * 2500


def test_on_a_gpu_time_is_read_from_events(monkeypatch):
    """With a stand-in for CUDA's events, which tell the time only after the last has happened."""
    ticks, synchronized = iter(range(0, 100, 5)), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = next(ticks)

        def synchronize(self):
            synchronized.append(self.at)

        def elapsed_time(self, end):
            assert synchronized[-1] >= end.at
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    module = torch.fx.symbolic_trace(lambda x: x.neg().exp().abs())
    for node, name in zip(module.graph.nodes, ("", "a", "b", "a", ""), strict=True):
        node.meta["node"] = name
    stopwatch = Stopwatch(torch.device("cuda"), str)
    seconds = stopwatch.time(lambda: stopwatch.instrument(module)(torch.ones(1)))
    assert seconds == pytest.approx({None: 0.01, "a": 0.01, "b": 0.005})


def test_tf32_is_off_only_for_the_check(monkeypatch):
    # PyTorch's operator database, which other tests import, freezes these flags.
    monkeypatch.setattr(torch.backends.m, "flags_frozen", lambda: False)
    before = torch.backends.cudnn.conv.fp32_precision
    with without_tf32(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.parametrize(
    ("raised", "named"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), MemoryError),
        (torch.distributed.DistBackendError("NCCL error"), PeerLost),
        (RuntimeError("Connection closed by peer [127.0.0.1]:4242"), PeerLost),
        (RuntimeError("shapes cannot be multiplied"), RuntimeError),
    ],
)
def test_a_fault_that_is_not_the_plans_is_told_apart(raised, named):
    with pytest.raises((RuntimeError, MemoryError)) as caught, device._naming_faults():
        raise raised
    assert caught.type is named
