"""The public function. It stands apart so that naming it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardtune.common.extras import needing_torch
from shardtune.common.files import PathLike

if TYPE_CHECKING:
    import torch

    from shardtune.pytorch.module import ShardedModule
    from shardtune.run import Run


def parallelize(
    model: torch.nn.Module,
    run: PathLike | Run,
    trial: int | None = None,
    *,
    compile: bool = False,
    weights: PathLike | None = None,
    device: torch.device | str | None = None,
) -> ShardedModule:
    """This rank's share of `model` under the best plan of a run, or under that of `trial`.

    Call it on every rank, after `torch.distributed.init_process_group`. The values come from rank
    0's `model`, or from `weights`: a checkpoint, a Hugging Face folder or a safetensors file. With
    `weights`, the model may be on the meta device. `compile` hands the graphs to `torch.compile`.
    `device` is by default the current GPU under NCCL, and the CPU otherwise. docs/pytorch.md has a
    whole training loop.
    """
    with needing_torch("parallelize"):
        from shardtune.pytorch.build import build

    return build(model, run, trial, compile, weights, device)
