"""The module that `parallelize` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from opgraph.errors import OptionError
from opgraph.evaluation.inputs import size_names
from opgraph.ir.region import Region
from opgraph.names import some_of
from shardtune.common.files import PathLike
from shardtune.options.values import whole
from shardtune.pytorch import saving
from shardtune.pytorch.executor import Executor
from shardtune.pytorch.shards import Shard


class ShardedModule(nn.Module):
    """One rank's share of a model. Its parameters have the model's names, and hold the parts that
    this rank updates, which may be empty.

    Every rank must call the same methods in the same order, except for `rows`.
    """

    def __init__(
        self,
        executor: Executor,
        shards: Mapping[str, Shard],
        parts: Mapping[str, torch.Tensor],
        names: Mapping[str, str],
        evaluate: Callable[[Mapping[str, Any]], Any],
        beginning: saving.Beginning,
    ) -> None:
        """`names` has every name of the model's tensors, in order, with each one's first name."""
        super().__init__()
        self._executor, self._world, self._evaluate = executor, executor.world, evaluate
        self._shards, self._parts, self._beginning = shards, parts, beginning
        for alias, name in names.items():
            self._register(alias, shards[name], parts[name])

    def _register(self, name: str, shard: Shard, part: torch.Tensor) -> None:
        """Straight into the tables, since a model may have a child called `load` or `rows`."""
        *path, leaf = name.split(".")
        owner: Any = self
        for step in path:
            owner = owner._modules.setdefault(step, nn.Module())
        (owner._parameters if shard.kind == "parameter" else owner._buffers)[leaf] = part
        if not shard.in_state_dict:
            owner._non_persistent_buffers_set.add(leaf)

    def _apply(self, fn: Any, recurse: bool = True) -> ShardedModule:
        """What `to`, `cuda` and `half` call."""
        probes = (torch.empty(0, dtype=x.dtype, device=x.device) for x in self._parts.values())
        if any(fn(probe) is not probe for probe in probes):
            raise OptionError(
                "a sharded module cannot be moved or cast. Give `parallelize` the `device`, and "
                "`search` the `dtype`."
            )
        return self

    def forward(self, **batch: Any) -> Any:
        """What the model returns for the whole batch, without gradients or dropout."""
        with torch.no_grad():
            return self._evaluate(batch)

    def train_step(self, **batch: Any) -> torch.Tensor:
        """Run the forward and the backward pass, add to each `.grad`, and return the loss.

        Every rank is given the same whole batch, and gets the whole batch's loss.
        """
        if not self._executor.graph.probes:
            raise OptionError("this plan is for inference. Search with train=True to train.")
        loss, gradients = self._executor.train(batch, dict(self._parts))
        for name, shard in self._shards.items():
            part = self._parts[name]
            if shard.trained and part.requires_grad:
                gradient = gradients.pop(name) if name in gradients else torch.zeros_like(part)
                part.grad = gradient if part.grad is None else part.grad.add_(gradient)
        return loss

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Scale the gradients so that the whole gradient's norm is at most `max_norm`, and return
        the norm that it had. A part that several ranks hold counts once."""
        if not (norm_type := float(norm_type)) > 0:
            raise OptionError(f"norm_type must be above 0, not {norm_type}.")
        counted = [
            part.grad
            for name, part in self._parts.items()
            if part.grad is not None
            and part.numel()
            and self._shards[name].placement.is_first_holder(self._world.rank)
        ]
        own = torch.nn.utils.get_total_norm(counted, norm_type)
        norm = own.to(self._executor.device, torch.float64)
        if self._world.size > 1 and math.isinf(norm_type):
            dist.all_reduce(norm, dist.ReduceOp.MAX)
        elif self._world.size > 1:
            dist.all_reduce(norm.pow_(norm_type))
            norm.pow_(1 / norm_type)
        torch.nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm.float())
        return norm.float()

    def rows(self, **sizes: int) -> dict[str, list[int]]:
        """For each input, the rows of the batch that this rank reads. It ignores what the others
        hold. Dynamic sizes, such as `batch=7`, default to those of the search."""
        graph = self._executor.graph
        for name, size in sizes.items():
            if name not in (dynamic := size_names(graph.inputs)):
                known = some_of(dynamic) or "none"
                raise OptionError(f"'{name}' is not a dynamic size of this plan. It has {known}.")
            whole(name, size)
        bound = {**graph.sizes, **sizes}
        boxes = {v.name: self._executor.input_box(v.name, bound) for v in graph.inputs if v.rank}
        return {
            name: list(Region.of(box).axes[0]) if box and 0 not in box.extents else []
            for name, box in boxes.items()
        }

    @torch.no_grad()
    def full_state_dict(self, rank: int | None = None) -> dict[str, torch.Tensor]:
        """The model's own state dict, whole and on the CPU. With `rank`, only that rank keeps it,
        and the others get an empty dict."""
        state: dict[str, torch.Tensor] = {}
        for name, shard in self._shards.items():
            if shard.in_state_dict:
                gathered = shard.placement.gather(self._parts[name].detach(), self._world.rank)
                if rank in (None, self._world.rank):
                    state |= dict.fromkeys(shard.names, gathered.to("cpu", copy=True))
        return state

    def save(
        self,
        folder: PathLike,
        optimizer: Optimizer | None = None,
        extra: Any = None,
        *,
        with_base: bool = False,
    ) -> None:
        """Write each rank's part of the weights, and of the optimizer's state, to a folder or URI
        that all ranks share. `extra` is plain data, such as the step and a scheduler's state.
        `with_base` also stores the frozen weights of a model that is mostly frozen."""
        state = self._shards, self._parts, optimizer, extra
        saving.save(folder, *state, self._world, self._beginning, with_base)

    def load(self, folder: PathLike, optimizer: Optimizer | None = None) -> Any:
        """Read what `save` wrote, under any plan and number of ranks, and return its `extra`."""
        return saving.load(folder, self._shards, self._parts, optimizer, self._world)
