"""PyTorch devices on the tests' Gloo ranks: the real device, without Ray."""

import torch
import torch.distributed as dist

from opgraph.evaluation.inputs import bind_sizes
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import Backend, DeviceGroup, assemble
from runtime.torch_backend.device import TorchDevice
from tests.support.plans import case_plan

_DEVICE = []
"""In a rank's process, its device."""


def _start():
    _DEVICE[:] = [TorchDevice(torch.device("cpu"))]


def _call(method, arguments):
    if dist.get_rank() < len(arguments):
        return getattr(_DEVICE[0], method)(*arguments[dist.get_rank()])
    return None


class TorchPool:
    threads, devices_per_core, processor = 1, 1.0, "Gloo ranks"
    memory, room, link_bytes, backend = 1 << 33, 1 << 33, 0, Backend("torch")

    def __init__(self, ranks, size):
        self._ranks, self.size, self.hosts = ranks, size, ["here"] * size
        self.restart()

    def restart(self):
        self._ranks.run(self.size, _start)

    def call(self, method, arguments):
        results = self._ranks.run(self.size, _call, method.__name__, list(arguments))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results[: len(arguments)]

    def abort(self):
        pass

    def close(self):
        pass


def loaded(ranks, plan, size=None):
    """A group of `size` devices that holds the plan."""
    group = DeviceGroup(TorchPool(ranks, size or plan.devices))
    group.load(compile_plan(plan, "torch").job, plan.graph.weights)
    return group


def case_losses(ranks, name, mesh, seed, **choices):
    """An ONNX case's losses under a plan, and those that plain PyTorch gave."""
    plan, batch, want = case_plan(name, mesh, seed, **choices)
    steps = loaded(ranks, plan).run(batch, bind_sizes(plan.graph.inputs, batch), len(want))
    return [float(assemble(outputs[LOSS])) for outputs, _ in steps], want
