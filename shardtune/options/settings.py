"""The options that shape a search space, checked. They identify a run, with its model and data."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from opgraph.errors import OptionError
from opgraph.training.step import Training
from passes.compile import optional_passes
from shardtune.common.quantities import parse_bytes
from shardtune.options import choices
from strategy.cost.hardware import MAX_DEVICES, Hardware
from strategy.layouts.splits import Strategy


def one_of(option: str, value: Any, valid: Sequence[str]) -> str:
    if value not in valid:
        close = difflib.get_close_matches(str(value), valid, 1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise OptionError(f"{option} cannot be {value!r}. It takes {', '.join(valid)}.{hint}")
    return value


def whole(option: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{option} must be a whole number from {least}, not {value!r}.")
    return int(value)


def positive(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{option} must be a number above 0, not {value!r}.")
    return float(value)


def names(value: str | Collection[str]) -> tuple[str, ...]:
    """A repeatable option, in one order. A lone string is one name, not its letters."""
    return (value,) if isinstance(value, str) else tuple(sorted(set(value)))


def memory_bytes(value: str | int) -> int:
    try:
        size = parse_bytes(str(value))
    except ValueError as error:
        raise OptionError(f"--memory-limit is {value!r}: {error}. Write it like 2GiB.") from None
    return whole("--memory-limit in bytes", size)


@dataclass(frozen=True)
class Settings:
    devices: int
    dims: Mapping[str, int]
    dynamic: tuple[str, ...]
    sampler: str
    seed: int
    training: Training | None
    memory_limit: int | None
    pins: Mapping[str, Strategy]
    target: str | None
    with_passes: tuple[str, ...]
    without_passes: tuple[str, ...]
    device_profile: str
    transport: str
    cluster: Hardware | None
    predict_only: bool
    dtype: str

    def __post_init__(self) -> None:
        if self.devices > MAX_DEVICES:
            raise OptionError(f"--devices is {self.devices}, but the limit is {MAX_DEVICES}.")
        if self.cluster and self.devices > self.cluster.devices:
            has = self.cluster.devices
            raise OptionError(f"--devices is {self.devices}, but the cluster file has {has}.")
        one_of("--sampler", self.sampler, choices.SAMPLERS)
        one_of("--device-profile", self.device_profile, choices.DEVICE_PROFILES)
        one_of("--transport", self.transport, choices.TRANSPORTS)
        one_of("--dtype", self.dtype, choices.DTYPES)
        if self.target:
            one_of("--for", self.target, choices.TARGETS)
        if self.dtype != "float32" and not self.predict_only:
            raise OptionError("--dtype only prices plans, so it needs --predict-only.")
        self._check_passes()
        if self.training:
            one_of("--optimizer", self.training.optimizer, choices.OPTIMIZERS)
            if self.training.loss:
                one_of("--loss", self.training.loss, choices.LOSSES)

    def _check_passes(self) -> None:
        for option, given in (
            ("--with-pass", self.with_passes),
            ("--without-pass", self.without_passes),
        ):
            for name in given:
                one_of(option, name, optional_passes())
        for name in set(self.with_passes) & set(self.without_passes):
            raise OptionError(f"'{name}' is given to both --with-pass and --without-pass.")
