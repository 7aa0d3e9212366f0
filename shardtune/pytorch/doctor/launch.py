"""Starts a process for each device, and passes on what they find."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from runtime.group import Backend
from runtime.system.host import usable_cores
from runtime.torch_backend.rendezvous import Rendezvous
from shardtune.options.doctor import DoctorOptions
from shardtune.pytorch.doctor.examination import Examination, Finding
from shardtune.training.devices import check_device_count

_CPU_RANKS = 2
_PATIENCE = 300
"""Seconds without a finding after which the ranks are taken to hang."""


def _rank(rank: int, size: int, accelerator: str, folder: Path, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the ranks.
    try:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // size)))
        device = torch.device("cuda", rank) if accelerator == "cuda" else torch.device("cpu")
        Rendezvous(None).join(str(folder / "store"), rank, size, device)
        Examination(device, folder).run(parent.send if rank == 0 else lambda finding: None)
        dist.destroy_process_group()
    except Exception:
        parent.send(Finding(f"FAILED  rank {rank}: {traceback.format_exc()}", passed=False))
        os._exit(1)  # An orderly exit could wait for the other ranks.


def examine(options: DoctorOptions) -> Iterator[Finding]:
    has_gpus = torch.cuda.is_available()
    accelerator = options.accelerator or ("cuda" if has_gpus else "cpu")
    size = options.devices or (torch.cuda.device_count() if accelerator == "cuda" else _CPU_RANKS)
    check_device_count(max(size, 1), "local", Backend("torch", accelerator))
    if not has_gpus:
        yield Finding("PyTorch sees no GPU, so only CPUs are tested.")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="shardtune-doctor-") as folder:
        running = {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                arguments = rank, size, accelerator, Path(folder), theirs
                process = context.Process(target=_rank, args=arguments, name=f"rank {rank}")
                process.start()
                running[ours] = process
                theirs.close()
            yield from _findings(running)
        finally:
            for process in running.values():
                process.kill()
                process.join()


def _findings(running: dict[Any, Any]) -> Iterator[Finding]:
    """Until all the processes have ended, or one has failed. They are given by their pipes."""
    while running:
        pipes: list[Any] = wait(list(running), _PATIENCE)
        if not pipes:
            yield Finding(f"FAILED  the ranks have been silent for {_PATIENCE} s.", passed=False)
            return
        for pipe in pipes:
            try:
                yield pipe.recv()
            except EOFError:
                process = running.pop(pipe)
                process.join()
                if process.exitcode:
                    line = f"FAILED  {process.name} ended with status {process.exitcode}."
                    yield Finding(line, passed=False)
                    return
