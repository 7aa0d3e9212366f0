"""The public function. It stands apart so that naming it does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraph.errors import OptionError
from shardtune.common.extras import needing_torch
from shardtune.common.files import PathLike
from shardtune.options.listing import read_options
from shardtune.options.search import SearchOptions
from shardtune.options.values import Text, Texts, checked, switch

if TYPE_CHECKING:
    import torch

    from shardtune.run import Run


def parallelize(
    model: Any,
    run: PathLike | Run | None = None,
    trial: int | None = None,
    *,
    inputs: Any = None,
    recipe: str | None = None,
    memory_limit: str | int | None = None,
    dtype: str | None = None,
    optimizer: str | None = None,
    out: PathLike | None = None,
    compile: bool = False,
    weights: PathLike | None = None,
    device: torch.device | str | None = None,
    outputs: Sequence[str] | None = None,
) -> Any:
    """Shard a module in place, or the model of a built `transformers.Trainer`, and return what was
    given. Call it on every rank, after `torch.distributed.init_process_group`.

    With `run`, the plan is its best, or that of `trial`. Without, the plan is made here and now for
    `inputs`, which is one batch of this rank, as large as the largest. A trainer brings its own.
    `recipe`, `memory_limit`, `dtype`, `optimizer` and `out` then mean what they do in a search.

    The values come from rank 0's module, or from `weights`: a checkpoint, a Hugging Face folder or
    a safetensors file. With `weights`, the module may be on the meta device. `compile` hands the
    graphs to `torch.compile`. `device` is by default this rank's own GPU, and the CPU under Gloo
    or without a GPU. `outputs` names what a training step returns besides its scalars: by default
    all outputs, if they fit the memory limit. docs/how-to/ has whole scripts.
    """
    given = {"memory_limit": memory_limit, "dtype": dtype, "optimizer": optimizer, "out": out}
    given = {name: value for name, value in given.items() if value is not None}
    options = read_options(SearchOptions, given)
    wishes = {name: getattr(options, name) for name in given}
    if recipe is not None:
        wishes["recipe"] = checked("recipe", Text, recipe)
    if run is not None and wishes:
        raise OptionError(
            f"`{next(iter(wishes))}` is for making a plan, and the run has one. Leave one out."
        )
    if run is None and trial is not None:
        raise OptionError("`trial` names a plan of a run, so it needs `run`.")
    with needing_torch("parallelize"):
        from shardtune.pytorch.build import Request, build

    kept, compile = checked("outputs", Texts | None, outputs), switch("compile", compile)
    build(model, Request(run, trial, inputs, wishes, compile, weights, device, kept))
    return model
