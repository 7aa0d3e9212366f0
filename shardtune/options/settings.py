"""The options that shape a search space, checked. They identify a run, with its model and data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from opgraph.errors import OptionError
from opgraph.training.step import Training
from passes.compile import optional_passes
from shardtune.options import choices
from shardtune.options.backend import read_backend
from shardtune.options.cluster_file import open_cluster
from shardtune.options.values import memory_bytes, names, one_of, positive, switch, whole
from strategy.cost.hardware import MAX_DEVICES, Hardware
from strategy.layouts.splits import Strategy
from strategy.recipe import Recipe
from strategy.space.pins import parse_strategy

Check = Callable[[str, Any], Any]
"""Takes an option's flag and the value that the user gave, and returns the value to keep."""


def option(default: Any, check: Check, flag: str | None = None) -> Any:
    """A field of `Settings` that is read from the keyword of `search` with the same name."""
    return field(default_factory=lambda: default, metadata={"check": check, "flag": flag})


def choice(valid: Sequence[str]) -> Check:
    return partial(one_of, valid=valid)


def _sizes(flag: str, given: Mapping[str, int]) -> dict[str, int]:
    return {name: whole(f"{flag} {name}", size, least=0) for name, size in given.items()}


def _pins(flag: str, given: Mapping[str, Any]) -> dict[str, Strategy]:
    return {pattern: parse_strategy(strategy) for pattern, strategy in given.items()}


def _recipes(flag: str, given: Any) -> tuple[str, ...]:
    """In the order given, and each in its usual spelling."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise OptionError(f"{flag} takes text such as 'dp=4,tp=2', not {given!r}.")
    return tuple(str(Recipe.parse(text)) for text in texts)


def _passes(flag: str, given: Any) -> tuple[str, ...]:
    return tuple(one_of(flag, name, optional_passes()) for name in names(flag, given))


@dataclass(frozen=True)
class Settings:
    """What a search is asked to do. Two searches share a run folder only if these are equal.

    A run made before an option existed counts as having its default, so a default never changes.
    """

    devices: int
    dims: Mapping[str, int] = option({}, _sizes, "--dim")
    dynamic: tuple[str, ...] = option((), names)
    sampler: str = option("tpe", choice(choices.SAMPLERS))
    seed: int = option(0, partial(whole, least=0))
    training: Training | None = None
    memory_limit: int | None = option(None, memory_bytes)
    pins: Mapping[str, Strategy] = option({}, _pins, "--pin")
    target: str | None = option(None, choice(choices.TARGETS), "--for")
    with_passes: tuple[str, ...] = option((), _passes, "--with-pass")
    without_passes: tuple[str, ...] = option((), _passes, "--without-pass")
    device_profile: str = option("cpu", choice(choices.DEVICE_PROFILES))
    transport: str = option("auto", choice(choices.TRANSPORTS))
    cluster: Hardware | None = None
    predict_only: bool = option(False, switch)
    dtype: str = option("float32", choice(choices.DTYPES))
    micro_batches: int | None = option(None, whole)
    recompute: str | None = option(None, choice(choices.RECOMPUTE))
    stages: int | None = option(None, whole)
    schedule: str | None = option(None, choice(choices.SCHEDULES))
    recipes: tuple[str, ...] = option((), _recipes, "--recipe")
    backend: str = "numpy"
    accelerator: str = "cpu"

    def __post_init__(self) -> None:
        """Refuse options that are valid alone but not together."""
        if self.devices > MAX_DEVICES:
            raise OptionError(f"--devices is {self.devices}, but the limit is {MAX_DEVICES}.")
        if self.cluster and self.devices > self.cluster.devices:
            has = self.cluster.devices
            raise OptionError(f"--devices is {self.devices}, but the cluster has {has}.")
        if self.recompute not in (None, "none") and not self.training:
            raise OptionError("--recompute is for training, so it needs --train.")
        if self.stages and self.devices % self.stages:
            raise OptionError(
                f"--stages is {self.stages}, which does not divide {self.devices} devices. "
                "Every stage needs as many devices as the others."
            )
        if self.target == "megatron" and not self.training:
            raise OptionError("--for megatron is for training, so it needs --train.")
        if self.target == "megatron" and self.schedule == "gpipe":
            raise OptionError("--for megatron cannot express the gpipe schedule.")
        if self.is_for_placements and (self.stages or 1) > 1:
            raise OptionError(f"--for {self.target} cannot express stages. Leave --stages out.")
        if self.backend == "torch" and self.device_profile != "cpu":
            raise OptionError(
                f"--device-profile {self.device_profile} is for --backend numpy. PyTorch's "
                "kernels have their own dtypes and storage formats."
            )
        if self.accelerator != "cpu" and self.predict_only and not self.cluster:
            raise OptionError("to predict for GPUs without running, give their --cluster.")
        for name in set(self.with_passes) & set(self.without_passes):
            raise OptionError(f"'{name}' is given to both --with-pass and --without-pass.")

    @property
    def is_for_placements(self) -> bool:
        """Whether the plan is for a framework that is told how to place each tensor."""
        return self.target not in (None, "megatron")

    def with_default_loss(self, loss: str | None) -> Settings:
        """These settings with the model's own loss, unless the user has chosen one."""
        if not self.training or self.training.loss:
            return self
        return replace(self, training=replace(self.training, loss=loss))


_TRAINING_CHECKS: dict[str, Check] = {
    "loss": choice(choices.LOSSES),
    "loss_output": lambda flag, name: name,
    "optimizer": choice(choices.OPTIMIZERS),
    "lr": positive,
    "freeze": names,
    "unfreeze": names,
}
"""The keywords of `search` that become the fields of `Training`."""


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _training(keywords: Mapping[str, Any]) -> Training | None:
    given = {
        name: value
        for name, check in _TRAINING_CHECKS.items()
        if keywords[name] is not None and (value := check(_flag(name), keywords[name])) != ()
    }
    if keywords["train"]:
        return Training(**given)
    for name in given:
        raise OptionError(f"{_flag(name)} is for training, so it needs --train.")
    return None


def read_settings(keywords: Mapping[str, Any]) -> Settings:
    """Check the keywords of `search`. One that is None takes its default."""
    keywords = {**keywords, "target": keywords["for_"]}
    devices = None if keywords["devices"] is None else whole("--devices", keywords["devices"])
    cluster = None if keywords["cluster"] is None else open_cluster(keywords["cluster"], devices)
    if not (devices := devices or (cluster.devices if cluster else None)):
        raise OptionError("say how many devices there are, with --devices.")
    checked = {
        each.name: each.metadata["check"](each.metadata["flag"] or _flag(each.name), value)
        for each in fields(Settings)
        if each.metadata and (value := keywords[each.name]) is not None
    }
    is_for_gpus = cluster and cluster.gpu and checked.get("predict_only")
    library = keywords["backend"] or ("torch" if is_for_gpus else None)
    backend = read_backend(library, keywords["accelerator"], checked.get("transport"))
    checked |= {"backend": backend.library, "accelerator": backend.accelerator}
    return Settings(devices, training=_training(keywords), cluster=cluster, **checked)
