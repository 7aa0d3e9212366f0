"""Resolves a search's options into its settings. With the model and data, they identify a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opgraph.errors import OptionError
from opgraph.training.step import Training
from passes.compile import optional_passes
from shardtune.options.cluster_file import open_cluster
from shardtune.options.listing import options_of, read_options
from shardtune.options.search import PlanOptions, SearchOptions, TrainingOptions
from shardtune.options.values import adapter, not_among
from strategy.cost.hardware import MAX_DEVICES, MAX_MICRO_BATCHES, MAX_STAGES, Hardware
from strategy.frameworks import OBJECTIONS
from strategy.recipe import Recipe
from strategy.space.pins import parse_strategy


@dataclass(frozen=True)
class Settings(PlanOptions):
    """What a search is asked to do. Two searches share a run folder only if these are equal."""

    devices: int
    training: Training | None = None
    cluster: Hardware | None = None

    def __post_init__(self) -> None:
        """Refuse options that are valid alone but not together."""
        for flag, value, limit in (
            ("--devices", self.devices, MAX_DEVICES),
            ("--stages", self.stages, MAX_STAGES),
            ("--micro-batches", self.micro_batches, MAX_MICRO_BATCHES),
        ):
            if value and value > limit:
                raise OptionError(f"{flag} is {value}, but the limit is {limit}.")
        if self.cluster and self.devices > self.cluster.devices:
            has = self.cluster.devices
            raise OptionError(f"--devices is {self.devices}, but the cluster has {has}.")
        if self.recompute not in (None, "none") and not self.training:
            raise OptionError("--recompute is for training, so it needs --train.")
        if self.lora and not self.training:
            raise OptionError("--lora is for training, so it needs --train.")
        if self.lora and self.target in ("megatron", "torchtitan"):
            raise OptionError(f"--for {self.target} cannot express --lora. accelerate can.")
        if self.stages and self.devices % self.stages:
            raise OptionError(
                f"--stages is {self.stages}, which does not divide {self.devices} devices. "
                "Every stage needs as many devices as the others."
            )
        if self.is_for_recipes and not self.training:
            raise OptionError(f"--for {self.target} is for training, so it needs --train.")
        if self.is_for_recipes and self.schedule == "gpipe":
            raise OptionError(f"--for {self.target} cannot express the gpipe schedule.")
        if self.is_for_placements and (self.stages or 1) > 1:
            raise OptionError(f"--for {self.target} cannot express stages. Leave --stages out.")
        if self.backend == "numpy" and self.accelerator != "cpu":
            raise OptionError(
                f"--accelerator {self.accelerator} needs --backend torch: numpy has no GPUs."
            )
        if self.backend == "torch" and self.transport != "auto":
            raise OptionError(
                f"--transport {self.transport} is for --backend numpy. PyTorch's devices talk "
                "through torch.distributed."
            )
        if self.backend == "torch" and self.device_profile != "cpu":
            raise OptionError(
                f"--device-profile {self.device_profile} is for --backend numpy. PyTorch's "
                "kernels have their own dtypes and storage formats."
            )
        if self.accelerator != "cpu" and self.predict_only and not self.cluster:
            raise OptionError("to predict for GPUs without running, give their --cluster.")
        both = sorted(set(self.with_passes) & set(self.without_passes))
        if both:
            raise OptionError(f"'{both[0]}' is given to both --with-pass and --without-pass.")

    @property
    def is_for_placements(self) -> bool:
        """Whether the plan is for a framework that is told how to place each tensor."""
        return self.target is not None and not self.is_for_recipes

    @property
    def is_for_recipes(self) -> bool:
        """Whether the plan is for a framework that follows a recipe."""
        return self.target in OBJECTIONS

    def with_default_loss(self, loss: str | None) -> Settings:
        """These settings with the model's own loss, unless the user has chosen one."""
        if not self.training or self.training.loss:
            return self
        return replace(self, training=replace(self.training, loss=loss))


def _training(options: SearchOptions, given: Mapping[str, Any]) -> Training | None:
    listed = options_of(TrainingOptions)
    if options.train:
        return Training(**{name: getattr(options, name) for name in listed})
    needless = [each.flag for name, each in listed.items() if name in given and vars(options)[name]]
    if needless:
        raise OptionError(f"{needless[0]} is for training, so it needs --train.")
    return None


def _check_passes(options: SearchOptions) -> None:
    """The list of options cannot name the passes, since plugins add to them."""
    known = list(optional_passes())
    for field in ("with_passes", "without_passes"):
        for name in getattr(options, field):
            if name not in known:
                raise OptionError(f"{options_of(PlanOptions)[field].flag} {not_among(name, known)}")


def read_settings(given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Settings:
    """An option that is not `given` takes its value from `stored`, or else its default.

    `stored` has values from a run, in which the cluster is no longer a name but its figures.
    """
    values = dict(stored or {})
    figures = values.pop("cluster", None)
    values |= given
    options = read_options(SearchOptions, values)
    cluster = adapter(Hardware | None).validate_python(figures)
    if options.cluster is not None:
        cluster = open_cluster(options.cluster, options.devices)
    devices = options.devices or (cluster.devices if cluster else None)
    if not devices:
        raise OptionError("say how many devices there are, with --devices.")
    _check_passes(options)
    resolved = {name: getattr(options, name) for name in options_of(PlanOptions)}
    resolved["pins"] = {glob: parse_strategy(written) for glob, written in options.pins.items()}
    resolved["recipes"] = tuple(str(Recipe.parse(text)) for text in options.recipes)
    is_for_gpus = options.accelerator != "cpu" or (cluster and cluster.gpu and options.predict_only)
    if is_for_gpus and "backend" not in values:
        resolved["backend"] = "torch"
    return Settings(devices, _training(options, given), cluster, **resolved)
