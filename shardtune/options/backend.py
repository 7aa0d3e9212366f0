"""Reads `--backend` and `--accelerator`, which `search` and `calibrate` share."""

from __future__ import annotations

from opgraph.errors import OptionError
from runtime.group import Backend
from shardtune.options import choices
from shardtune.options.values import one_of


def read_backend(library: str | None, accelerator: str | None, transport: str | None) -> Backend:
    """Without a `library`, it is numpy on a CPU and torch on a GPU."""
    accelerator = one_of("--accelerator", accelerator or "cpu", choices.ACCELERATORS)
    usual = "numpy" if accelerator == "cpu" else "torch"
    library = one_of("--backend", library or usual, choices.BACKENDS)
    if library == "numpy" and accelerator != "cpu":
        raise OptionError(f"--accelerator {accelerator} needs --backend torch: numpy has no GPUs.")
    if library == "torch" and transport not in (None, "auto"):
        raise OptionError(
            f"--transport {transport} is for --backend numpy. PyTorch's devices talk through "
            "torch.distributed."
        )
    return Backend(library, accelerator)
