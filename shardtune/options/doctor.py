"""The options of `shardtune doctor`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from shardtune.options.listing import option
from shardtune.options.values import Count


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    devices: Count | None = option(None, "How many to test. By default all GPUs, or 2 CPU ranks.")
    accelerator: Literal["cpu", "cuda"] | None = option(None, "By default cuda, if there is a GPU.")
