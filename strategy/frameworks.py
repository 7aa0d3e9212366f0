"""Which recipes the settings of other training frameworks can express."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from strategy.recipe import Recipe


class Step(NamedTuple):
    """What a framework must accept besides the recipe."""

    optimizer: str
    micro_batches: int
    positions: int
    """Of a row."""
    inner_sizes: Collection[int]
    """The sizes within a layer that tensor parallelism splits."""
    experts: Collection[int] = ()
    """How many experts the layers have, if they have any."""


def _unequal_parts(recipe: Recipe, step: Step) -> str | None:
    for size in sorted(step.inner_sizes):
        if size % recipe.tp:
            return f"it needs tp={recipe.tp} to divide a layer's inner size of {size}"
    if recipe.virtual > 1 and step.micro_batches % recipe.pp:
        count = step.micro_batches
        return f"it interleaves only a multiple of {recipe.pp} micro-batches, not {count}"
    if recipe.cp > 1 and step.positions % (2 * recipe.cp):
        return f"it needs twice cp={recipe.cp} to divide the {step.positions} positions of a row"
    if recipe.sp and step.positions % (recipe.cp * recipe.tp):
        return f"with sp=on it needs tp times cp to divide the {step.positions} positions of a row"
    return None


def _partial_recomputation(recipe: Recipe) -> str | None:
    if recipe.recompute not in ("none", "layers") or recipe.recompute_layers:
        return "it recomputes either all layers, whole, or none"
    return None


def _megatron(recipe: Recipe, step: Step) -> str | None:
    if recipe.zero > 1 and recipe.pp > 1:
        return "it shards gradients and weights only without a pipeline"
    if recipe.ep > 1 and recipe.tp > 1 and not recipe.sp:
        return "it needs sp=on to combine ep with tp"
    if any(count % recipe.ep for count in step.experts):
        return f"it needs ep={recipe.ep} to divide the number of experts"
    if recipe.recompute == "cheap":
        return "it has no policy like recompute=cheap"
    if recipe.recompute_layers and (recipe.recompute != "layers" or recipe.virtual > 1):
        return "it recomputes some of a stage's layers only whole, and without interleaving"
    if step.optimizer == "nesterov":
        return "its SGD has no Nesterov momentum"
    if recipe.zero and not step.optimizer.startswith("adam"):
        return f"it shards the optimizer only for adam and adamw, not for {step.optimizer}"
    return _unequal_parts(recipe, step)


def _accelerate(recipe: Recipe, step: Step) -> str | None:
    if recipe.pp > 1:
        return "it trains no pipelines"
    if recipe.ep > 1:
        return "its config has no expert parallelism"
    if recipe.sp:
        return "its tensor parallelism has no sp=on"
    if recipe.tp * recipe.cp > 1 and (recipe.zero < 3 or recipe.degrees[0] * recipe.cp == 1):
        return "it has tp and cp only beside FSDP, which is zero=3 over several devices"
    if step.optimizer in ("momentum", "nesterov"):
        return f"Trainer's arguments have no optimizer like {step.optimizer}"
    return _partial_recomputation(recipe) or _unequal_parts(recipe, step)


def _torchtitan(recipe: Recipe, step: Step) -> str | None:
    if not step.optimizer.startswith("adam"):
        return f"its optimizers are adam and adamw, not {step.optimizer}"
    if step.experts and recipe.tp > 1:
        return "its tensor parallelism does not split experts"
    if recipe.ep > 1 and not recipe.zero:
        return "it deals experts out among the ranks that shard the state, so it needs zero"
    if any(count % recipe.ep for count in step.experts):
        return f"it needs ep={recipe.ep} to divide the number of experts"
    if recipe.zero == 2:
        return "it has no level like zero=2"
    if recipe.zero == 3 and recipe.pp > 1:
        return "its pipelines keep the gathered weights for the whole step, as zero=1 does"
    if recipe.cp > 1 and not recipe.zero:
        return "its context parallelism shards the state too, so it needs zero=1 or zero=3"
    if step.micro_batches < recipe.pp:
        return f"its pipeline needs {recipe.pp} micro-batches or more, not {step.micro_batches}"
    return _partial_recomputation(recipe) or _unequal_parts(recipe, step)


OBJECTIONS: dict[str, Callable[[Recipe, Step], str | None]] = {
    "megatron": _megatron,
    "accelerate": _accelerate,
    "torchtitan": _torchtitan,
}
"""For each framework, why its settings cannot say a recipe, or None if they can."""
