"""Changes a module in place, so that it runs under the decisions of a run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import InputError, ModelError, OptionError, RunError
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.torch.arguments import Arguments, as_call
from opgraph.frontends.torch.tensors import owned_tensors, sharing_memory
from opgraph.frontends.torch.tracing import float_dtype
from opgraph.names import matching, some_of
from opgraph.training.step import LABELS, Training
from runtime.system.allocator import keep_freed_memory
from runtime.torch_backend.tensors import from_numpy
from shardtune.common.files import PathLike
from shardtune.pytorch.device import choose_device
from shardtune.pytorch.initial import initial_parts
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.module import HANDLE, Parallelized
from shardtune.pytorch.placement import Placement, broadcast
from shardtune.pytorch.planning.here import Wishes, plan_here, usual_dtype
from shardtune.pytorch.saving import Beginning, beginning_of, check_weights
from shardtune.pytorch.shards import shards_of, tensors_of
from shardtune.pytorch.steps.decisions import Decisions
from shardtune.pytorch.steps.step import Step
from shardtune.pytorch.tensors.parameters import adopt, shard, unshard
from shardtune.pytorch.tensors.sharded import Part, become
from shardtune.pytorch.trainers import transformers, trl
from shardtune.pytorch.world import World, current_world
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.runs.reader import RunFolder

if TYPE_CHECKING:
    from shardtune.run import Run

_KEPT_HEAP = 1 << 30
"""Bytes. Every step on a CPU frees its gradients and activations, and the next needs as many."""

Call = tuple[tuple[Any, ...], Mapping[str, Any]]
"""The positional and the keyword arguments of `forward`."""


@dataclass(frozen=True)
class Request:
    """The arguments of `parallelize`, checked."""

    run: PathLike | Run | None
    trial: int | None
    inputs: Any
    wishes: Mapping[str, Any]
    """Those of the fields of `Wishes` that were given."""
    compile: bool
    weights: PathLike | None
    device: torch.device | str | None
    outputs: tuple[str, ...] | None


def build(given: Any, request: Request) -> None:
    world = current_world()
    with world.calling("parallelize"), torch.enable_grad():
        if not transformers.is_trainer(given):
            call = None if request.inputs is None else as_call(request.inputs)
            _parallelized(given, given, call, request, world)
            return
        transformers.check_arguments(given)
        if HANDLE in vars(given.model):
            raise OptionError(
                "the trainer's model is parallelized already. Give it the plain model."
            )
        planned = trl.planned_part(given.model)
        if request.outputs is None and transformers.needs_only_the_loss(given):
            request = replace(request, outputs=())
        wishes = transformers.settings_of(given) | dict(request.wishes)
        request = replace(request, wishes=wishes, device=request.device or given.args.device)
        call = transformers.sample_call(given, planned)
        transformers.attach(given, _parallelized(given.model, planned, call, request, world))


def _undo_earlier(model: nn.Module) -> Beginning | None:
    """Make a module whole again that was parallelized before, and give how it began then."""
    earlier = vars(model).get(HANDLE)
    if earlier:
        earlier.uninstall()
    unshard(model)
    return earlier and earlier.beginning


def _parallelized(
    model: nn.Module, planned: nn.Module, call: Call | None, request: Request, world: World
) -> Parallelized:
    with world.together() as report:
        if not isinstance(model, nn.Module):
            raise ModelError(
                "`parallelize` takes a torch.nn.Module or a transformers.Trainer, not a "
                f"{type(model).__name__}."
            )
        if request.run is None and call is None:
            raise OptionError("`parallelize` needs `inputs`, a batch to plan for, or else a `run`.")
        folder = None if request.run is None else _folder_of(request.run)
        decisions = folder and _decisions_of(folder, request.trial, planned, world)
        stored = None if request.weights is None else StoredTensors.open(request.weights)
        if stored:
            check_weights(model, stored)
        plan = decisions and (decisions.plan.digest(), decisions.plan.rewrites)
        report.own = repr((plan, request.wishes, stored is None))
    if len(set(report.of_ranks)) > 1:
        raise RunError("the ranks were given different plans. Give each the same run and options.")
    device = choose_device(request.device, world)
    if device.type == "cpu":
        keep_freed_memory(_KEPT_HEAP)
    earlier = _undo_earlier(model)
    training = decisions.training if decisions else Training()
    options = training, world, device, request.compile, request.outputs
    parallelized = Parallelized(model, planned, *options)
    engine = parallelized.engine
    _share_buffers(model, world, device)
    if decisions:
        _freeze_as_searched(planned, decisions)
    else:
        assert call is not None
        found, batch, *_ = engine.find(*call, None)
        wishes = Wishes(**{"dtype": usual_dtype(planned, device), **request.wishes})
        decisions = plan_here(planned, found, batch, wishes, request.outputs, world, device)
    engine.decisions = decisions
    step = (
        engine.step_for(*call) if call else _made_up_step(parallelized, folder) if folder else None
    )
    _shard(model, parallelized, step, stored, is_real=call is not None)
    if stored and STEP_COUNTER in stored.shapes:
        engine.counter.value.copy_(from_numpy(stored.read(STEP_COUNTER)))
        engine.counter.note_loaded()
    parallelized.beginning = beginning_of(*parallelized.stored(), stored, earlier, world)
    parallelized.install()
    return parallelized


def _decisions_of(
    folder: RunFolder, trial: int | None, module: nn.Module, world: World
) -> Decisions:
    decisions = Decisions.of(folder, folder.runnable(trial))
    _check_world(world, folder, decisions.plan.devices)
    shapes = {name: each.shape for name, each in owned_tensors(module).items()}
    decisions.check_weights(type(module).__name__, shapes)
    return decisions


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


def _freeze_as_searched(model: nn.Module, decisions: Decisions) -> None:
    """`--freeze` and `--unfreeze` become the parameters' `requires_grad`, which users see."""
    if training := decisions.training:
        parameters = dict(model.named_parameters())
        for patterns, is_trained in ((training.freeze, False), (training.unfreeze, True)):
            for name in (name for pattern in patterns for name in matching([*parameters], pattern)):
                parameters[name].requires_grad_(is_trained)


def _shard(
    model: nn.Module,
    parallelized: Parallelized,
    step: Step | None,
    stored: StoredTensors | None,
    is_real: bool,
) -> None:
    """Place the parameters as the first job wants them, and check that job against the module."""
    engine, world = parallelized.engine, parallelized.engine.world
    if step:
        job = engine.job_for(step.capture, step.goal)
    else:
        with world.together():
            job = RankJob(engine.decisions.plan, world, engine.device, compile=False)
    parallelized.first_job = job
    inner = tensors_of(parallelized.planned)
    placements = {id(inner[name]): each for name, each in job.weights.items() if name in inner}
    _load(model, placements, stored, world, engine.device)
    adopt(model, world)
    try:
        if step and engine.check(step) and is_real:
            step.capture.checked.add(step.goal)
    except ModelError:
        if not stored:
            unshard(model)
        raise


def _made_up_step(parallelized: Parallelized, folder: RunFolder) -> Step | None:
    """A step on data like the search's, so that a module which cannot be captured is refused now.

    None if a run does not tell how the module was called, as when its input was a dataclass. The
    first call then shows that, and every first call is checked on its own data in any case.
    """
    engine, details = parallelized.engine, folder.description["model"]
    if "arguments" not in details:
        return None
    arguments, graph = Arguments.from_json(details["arguments"]), engine.decisions.plan.graph
    if arguments.form and arguments.form.containers:
        return None
    floats = float_dtype(engine.module)
    made_up = {name: from_numpy(array) for name, array in make_up(graph).items()}
    made_up = {name: x.to(floats) if x.is_floating_point() else x for name, x in made_up.items()}
    args, kwargs = arguments.call(made_up)
    training = engine.decisions.training
    with suppress(InputError):
        if training and training.loss and not args:
            return engine.step_for((), kwargs | {LABELS: made_up[LABELS]}, {})
        if engine.world.rank:  # Rank 0 brings all rows, so that the batch has the searched size.
            rows = next((x.shape[:1] for x in made_up.values() if x.ndim), None)
            made_up = {name: x[:0] if x.shape[:1] == rows else x for name, x in made_up.items()}
        return engine.step_for(*arguments.call(made_up))
    return None


@torch.no_grad()
def _share_buffers(model: nn.Module, world: World, device: torch.device) -> None:
    """Small buffers are built into the graph, so all ranks need rank 0's before the capture."""
    buffers = {n: x for n, x in tensors_of(model).items() if not isinstance(x, nn.Parameter)}
    kinds = world.gather({name: (x.shape, x.dtype, x.is_meta) for name, x in buffers.items()})
    for name, x in buffers.items():
        if world.size > 1 and all(each.get(name) == (x.shape, x.dtype, False) for each in kinds):
            values = x.to(device, copy=True, memory_format=torch.contiguous_format)
            broadcast(values, 0)
            _assign(x, values.to(x.device))


@torch.no_grad()
def _load(
    model: nn.Module,
    placements: Mapping[int, Placement],
    stored: StoredTensors | None,
    world: World,
    device: torch.device,
) -> None:
    """Give each tensor its first values. `placements` are by a tensor's `id`. The whole
    parameters are freed as their parts go in."""
    tensors = tensors_of(model)
    parameters = dict(model.named_parameters())
    # A change to one of two tensors that share their memory is a change to the other.
    sharing = {name for pair in sharing_memory(model) for name in pair}
    stay_whole = (tensors.keys() - parameters.keys()) | sharing
    stay_whole |= {name for name, x in parameters.items() if not x.is_floating_point()}
    stay_whole = set().union(*world.gather(stay_whole))

    def place(name: str, x: torch.Tensor) -> Placement:
        shape = tuple(x.shape)
        if name in stay_whole:
            return Placement.whole(shape, world.size)
        is_planned = id(x) in placements and placements[id(x)].shape == shape
        return placements[id(x)] if is_planned else Placement.spread(shape, world.size)

    with world.together():
        if moving := sorted(name for name in sharing if tensors[name].device != device):
            raise ModelError(
                f"{some_of(moving)} share their memory, which moving them to {device} would undo. "
                "Tie them as one tensor, or let them share it once they are on that device."
            )
    shards = shards_of(model, place)
    parts = initial_parts(model, owned_tensors(model), shards, stored, world, device)
    for name, x in tensors.items():
        if name in stay_whole:
            _assign(x, parts.pop(name))
        else:
            shard(parameters[name], Part(parts.pop(name), shards[name].placement, world, name))


def _assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """A tensor keeps its memory if it can, since other tensors may show the same."""
    if tensor.device != values.device:
        become(tensor, values)
    elif not torch.equal(tensor, values):
        tensor.detach().copy_(values)
