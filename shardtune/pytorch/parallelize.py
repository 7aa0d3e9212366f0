"""The public function. It stands apart so that naming it does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardtune.common.extras import needing_torch
from shardtune.common.files import PathLike
from shardtune.options.values import Texts, checked, switch

if TYPE_CHECKING:
    import torch

    from shardtune.run import Run


def parallelize(
    model: torch.nn.Module,
    run: PathLike | Run,
    trial: int | None = None,
    *,
    compile: bool = False,
    weights: PathLike | None = None,
    device: torch.device | str | None = None,
    outputs: Sequence[str] | None = None,
) -> Any:
    """Shard `model` in place under the best plan of a run, or under that of `trial`, and return it.

    Call it on every rank, after `torch.distributed.init_process_group`. The values come from rank
    0's `model`, or from `weights`: a checkpoint, a Hugging Face folder or a safetensors file. With
    `weights`, the model may be on the meta device. `compile` hands the graphs to `torch.compile`.
    `device` is by default the current GPU under NCCL, and the CPU otherwise. `outputs` names what a
    training step returns besides its scalars: by default all outputs, if they fit the run's memory
    limit. docs/pytorch.md has a whole training loop.
    """
    with needing_torch("parallelize"):
        from shardtune.pytorch.build import build

    kept = checked("outputs", Texts | None, outputs)
    return build(model, run, trial, switch("compile", compile), weights, device, kept)
