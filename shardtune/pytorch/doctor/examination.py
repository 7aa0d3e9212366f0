"""What the ranks of `shardtune doctor` do together. Each finding is reported as it is made."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opgraph.errors import Error
from runtime.group import DeviceGroup
from runtime.torch_backend.checks import without_tf32
from shardtune.api import search
from shardtune.common.quantities import format_bytes
from shardtune.models.oracle.comparison import FULL, HALF
from shardtune.options.cluster_file import format_cluster
from shardtune.pytorch.doctor.kernels import attention_errors, relative_error
from shardtune.pytorch.doctor.model import TinyModel, batch_of
from shardtune.pytorch.parallelize import parallelize
from shardtune.pytorch.planning import racing
from shardtune.pytorch.planning.ranks import RanksPool
from shardtune.pytorch.tensors.sharded import Distributed
from shardtune.pytorch.world import current_world
from shardtune.storage.runs.reader import RunFolder
from shardtune.trials.calibration import calibrate
from shardtune.version import VERSION
from strategy.cost.hardware import Hardware

_STEPS = 2
"""The first is checked against the module, and the second is a steady one."""


class Finding(NamedTuple):
    line: str
    passed: bool = True


def _plans(devices: int) -> dict[str, tuple[str, str]]:
    """The recipe and the dtype of each kind of plan that this many devices allow."""
    plans = {"data": (f"dp={devices}", "float32")}
    if devices > 1:
        plans["FSDP"] = f"dp={devices},zero=3,micro_batch=1,recompute=layers", "float32"
        plans["tensor"] = f"tp={devices}", "float32"
        plans["context"] = f"cp={devices}", "float32"
    if devices % 2 == 0:
        plans["pipeline"] = f"dp={devices // 2},pp=2,micro_batch=1", "float32"
    return plans | {"bfloat16": (f"dp={devices},zero=1", "bfloat16")}


@contextmanager
def _counting_waits(device: torch.device) -> Iterator[list[Any]]:
    """Afterwards, the list has an item for each time that the host waited for the GPU."""
    waits: list[Any] = []
    if device.type != "cuda":
        yield waits
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits += (each for each in caught or () if "synchronizing" in str(each.message))


class Examination:
    """Every rank of an initialised process group makes one. They share the `folder`."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder, self._world = device, folder, current_world()
        self._pool = RanksPool(self._world, device)

    def run(self, report: Callable[[Finding], object]) -> None:
        for line in self._machine():
            report(Finding(line))
        with DeviceGroup(self._pool) as group:
            hardware = calibrate(group)
            for line in _speeds(hardware):
                report(Finding(line))
            if self._device.type == "cuda":
                report(Finding("\nAttention in bfloat16, and its error:"))
                for name, kernel, error, most in attention_errors(self._device):
                    report(_verdict(f"{name:<22}{kernel:<12}{error:.1e}", error <= most))
            report(Finding("\nA tiny model under each kind of plan, against plain PyTorch:"))
            report(Finding(_row("plan", "error", "predicted", "measured", "predicted", "measured")))
            for name, (recipe, dtype) in _plans(self._world.size).items():
                try:
                    report(self._plan(name, recipe, dtype, hardware, group))
                except Error as error:  # All ranks raise these together, so they can go on.
                    report(_verdict(f"{name:<10}{error}", passed=False))

    def _machine(self) -> Iterator[str]:
        pool, libraries = self._pool, ("torch", "numpy", "ray")
        yield f"shardtune {VERSION}, Python {platform.python_version()}, {platform.platform()}"
        yield ", ".join(f"{name} {version(name)}" for name in libraries)
        if self._device.type != "cuda":
            yield f"{pool.size} CPU ranks over Gloo, on {pool.processor}"
            yield f"Memory for each: {format_bytes(pool.memory)}. Threads for each: {pool.threads}."
            return
        nccl = torch.cuda.nccl.version()
        yield f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
        own, gpu = self._device.index, torch.cuda.get_device_properties(self._device)
        others = [index for index in range(pool.size) if index != own]
        peers = [index for index in others if torch.cuda.can_device_access_peer(own, index)]
        yield from self._world.gather(
            f"GPU {own}: {gpu.name}, {format_bytes(gpu.total_memory)}, capability "
            f"{gpu.major}.{gpu.minor}, direct access to {peers or 'no other'}"
        )

    def _plan(
        self, name: str, recipe: str, dtype: str, hardware: Hardware, group: DeviceGroup
    ) -> Finding:
        world, out, batch = self._world, self._folder / name, batch_of(self._world.size, 0)
        with world.together(is_slow=True):
            if world.rank == 0:
                cluster = self._folder / "ranks.toml"
                cluster.write_text(format_cluster(hardware, "The ranks, as they were measured."))
                options: dict[str, Any] = {"recipes": [recipe], "dtype": dtype, "cluster": cluster}
                options |= {"backend": "torch", "predict_only": True, "trials": 1, "dynamic": []}
                model = TinyModel(world.size)
                search(model, world.size, inputs=batch, train=True, out=out, **options).close()
        error, waits = self._error_in_training(out)
        folder = RunFolder(out)
        predicted, arrays = folder.results.iloc[0], {n: x.numpy() for n, x in batch.items()}
        seconds = racing.timed(group, folder.plan(0), arrays).median
        peak = max(profile.peak_bytes for profile in group.profile())
        times = (f"{ms:.1f} ms" for ms in (predicted["predicted_ms"], 1e3 * seconds))
        peaks = map(format_bytes, (int(predicted["predicted_peak_bytes"]), peak))
        line = _row(name, f"{error:.1e}", *times, *peaks).strip()
        if waits:
            line += f", and the host waited for the GPU {waits} times in a steady step"
        precision = FULL if dtype == "float32" else HALF
        return _verdict(line, error <= precision.tolerance and not waits)

    def _error_in_training(self, run: Path) -> tuple[float, int]:
        """The worst relative error of the loss or a gradient, and the waits in the last step."""
        world, device = self._world, self._device
        plain, model = TinyModel(world.size).to(device), TinyModel(world.size)
        parallelize(model, run, 0, device=device)
        errors = []
        for step in range(_STEPS):
            batch = batch_of(world.size, step)
            own = {name: x.chunk(world.size)[world.rank] for name, x in batch.items()}
            with without_tf32(device):
                wanted = plain(**{name: x.to(device) for name, x in batch.items()})
                wanted.backward()
                with _counting_waits(device) as waits:
                    loss = model(**own)
                    loss.backward()
            pairs = [(loss.detach(), wanted.detach())]
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                assert isinstance(ours.grad, Distributed) and theirs.grad is not None
                pairs.append((ours.grad.full_tensor(), theirs.grad))
                ours.grad = theirs.grad = None
            errors += [relative_error(*pair) for pair in pairs]
        worst = torch.tensor(world.gather(errors)).max()  # Unlike Python's, it keeps a NaN.
        return float(worst), max(world.gather(len(waits)))


def _speeds(hardware: Hardware) -> Iterator[str]:
    yield (
        f"Measured: products {hardware.flops / 1e9:,.0f} GFLOP/s, "
        f"memory {hardware.memory_bandwidth / 1e9:,.1f} GB/s"
    )
    if hardware.devices > 1:
        link = hardware.within_host
        yield f"Links: {link.bandwidth / 1e9:,.2f} GB/s, latency {link.latency * 1e6:,.1f} us"


def _row(name: str, *cells: str) -> str:
    return f"{'':<8}{name:<10}" + "".join(f"{cell:>12}" for cell in cells)


def _verdict(line: str, passed: bool) -> Finding:
    return Finding(f"{'ok' if passed else 'FAILED':<8}{line}", passed)
