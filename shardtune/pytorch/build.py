"""Makes a sharded module from a model and a run."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from opgraph.errors import ModelError, RunError
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.outputs import Rebuild
from opgraph.frontends.torch.tensors import held_tensors, named_tensors
from opgraph.frontends.torch.tracing import import_module
from opgraph.training.step import LABELS
from runtime.torch_backend.tensors import from_numpy
from shardtune.common.files import PathLike
from shardtune.pytorch.evaluation import GatheredOnUse, with_tensors
from shardtune.pytorch.executor import Executor
from shardtune.pytorch.initial import initial_parts, read_part, stored_name
from shardtune.pytorch.matching import check_module
from shardtune.pytorch.module import ShardedModule
from shardtune.pytorch.saving import beginning_of
from shardtune.pytorch.shards import Shard, shards_of
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.runs.reader import RunFolder

if TYPE_CHECKING:
    from shardtune.run import Run

Batch = Mapping[str, Any]


def build(
    model: nn.Module,
    run: PathLike | Run,
    trial: int | None,
    compile: bool,
    weights: PathLike | None,
    device: torch.device | str | None,
) -> ShardedModule:
    world = World()
    with world.together(1) as report:
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"`parallelize` takes a torch.nn.Module, not a {type(model).__name__}."
            )
        folder = _folder_of(run)
        plan = folder.plan(folder.runnable(trial))
        details = folder.description["model"]
        arguments = Arguments.from_json(details["arguments"]) if "arguments" in details else None
        place = world.default_device() if device is None else torch.device(device)
        executor = Executor(plan, arguments.constants if arguments else {}, world, place, compile)
        _check_world(world, folder, executor.devices)
        held, placements = held_tensors(model), executor.weights()
        check_module(model, held, plan.graph, placements, details.get("module"), folder.location)
        shards = shards_of(model, held, plan.graph, placements, world.size)
        stored = None if weights is None else StoredTensors.open(weights)
        parts = {
            name: _step_state(executor, name, shard, stored)
            for name, shard in shards.items()
            if shard.kind == "step state"
        }
        report.own = [zlib.crc32(f"{plan.digest()} {plan.rewrites} {weights is None}".encode())]
    if len({number for [number] in report.of_ranks}) > 1:
        raise RunError("the ranks were given different plans. Give each the same run and options.")
    executor.connect()
    own = {name: shard for name, shard in shards.items() if name not in parts}
    for name, part in initial_parts(model, held, own, stored, world, place).items():
        is_parameter = shards[name].kind == "parameter"
        parts[name] = nn.Parameter(part, held[name].trainable) if is_parameter else part
    if folder.training:
        evaluate = _own_forward(model, executor, shards, parts, bool(folder.training.loss))
    else:
        evaluate = _planned_forward(model, executor, parts, arguments, folder)
    names = {alias: each.name for alias, each in held.items()}
    beginning = beginning_of(shards, parts, stored, world)
    return ShardedModule(executor, shards, parts, names, evaluate, beginning)


def _folder_of(run: PathLike | Run) -> RunFolder:
    if isinstance(run, str | os.PathLike):
        return RunFolder(run)
    if not hasattr(run, "location"):
        raise RunError(f"`run` is a run's folder or a shardtune.Run, not a {type(run).__name__}.")
    return RunFolder(run.path, run.location)


def _check_world(world: World, folder: RunFolder, used: int) -> None:
    searched = folder.identity["devices"]
    if world.size in (searched, used):
        return
    if not world.joined:
        raise RunError(
            f"'{folder.location}' was made for {searched} devices. Start as many ranks, with "
            "torchrun or Ray Train, and call torch.distributed.init_process_group first."
        )
    raise RunError(
        f"'{folder.location}' was made for {searched} devices, but the world size is {world.size}. "
        f"Start {searched} ranks, or search again with devices={world.size}."
    )


def _step_state(
    executor: Executor, name: str, shard: Shard, stored: StoredTensors | None
) -> torch.Tensor:
    rank = executor.world.rank
    if stored and stored_name(stored, shard):
        part = read_part(stored, name, shard, rank)
    else:
        part = shard.placement.part_of(from_numpy(executor.graph.weights[name].load()), rank)
    return part.to(executor.device, shard.dtype).contiguous()


def _own_forward(
    model: nn.Module,
    executor: Executor,
    shards: Mapping[str, Shard],
    parts: Mapping[str, torch.Tensor],
    loss_is_outside: bool,
) -> Callable[[Batch], Any]:
    """For a training plan. It holds none of the model's own tensors, so they can be freed."""
    names = {id(tensor): name for name, tensor in reversed(list(named_tensors(model)))}
    world, device = executor.world, executor.device

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        name = names[id(tensor)]
        fetch = partial(shards[name].placement.gather, parts[name].detach(), world.rank)
        return GatheredOnUse(tensor, device, fetch)

    twin = with_tensors(model, stand_in)

    def forward(batch: Batch) -> Any:
        taken = {k: v for k, v in batch.items() if not (loss_is_outside and k == LABELS)}
        return twin(**executor.alike_everywhere(taken))

    return forward


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty


def _planned_forward(
    model: nn.Module,
    executor: Executor,
    parts: Mapping[str, torch.Tensor],
    arguments: Arguments | None,
    folder: RunFolder,
) -> Callable[[Batch], Any]:
    """For an inference plan, whose outputs are put into the containers that the model returns."""
    twin = with_tensors(model, _on_meta)

    @cache
    def rebuild() -> Rebuild:
        if arguments is None:
            return dict
        return import_module(twin, arguments, folder.identity["dims"], {}).rebuild

    return lambda batch: rebuild()(executor.infer(batch, dict(parts)))
