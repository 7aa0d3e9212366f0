"""Plans for these ranks: measures them, searches by prediction, races, and stores an ordinary run.

Only rank 0 reads and writes the run, so the ranks need share no folder.
"""

from __future__ import annotations

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opgraph.build.rewrite import without_dead_code
from opgraph.errors import Error, OptionError, RunError
from opgraph.frontends.torch.arguments import as_arrays
from opgraph.frontends.torch.tensors import owned_tensors
from opgraph.ir.graph import Graph
from opgraph.serialize import Json, graph_from_json, graph_to_json
from opgraph.training.step import LOSS, with_stand_in_loss
from runtime.group import DeviceGroup
from shardtune.api import search
from shardtune.common.cache import cache_folder
from shardtune.common.files import PathLike
from shardtune.models.torch_model import CapturedModel
from shardtune.options.cluster_file import format_cluster
from shardtune.pytorch.planning import racing
from shardtune.pytorch.planning.ranks import RanksPool
from shardtune.pytorch.steps.batches import Batch
from shardtune.pytorch.steps.captures import Capture
from shardtune.pytorch.steps.decisions import Decisions
from shardtune.pytorch.world import World
from shardtune.report.progress import announcing
from shardtune.report.trial import TrialView
from shardtune.storage.location import locate
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked
from shardtune.trials.calibration import calibrate
from shardtune.version import VERSION
from strategy.cost.hardware import Hardware
from strategy.plan import Plan, plan_from_json, plan_to_json
from strategy.recipe import Recipe

_TRIALS = 4
"""The planner's best few candidates. More would only be predicted to be slower."""
_ALWAYS = ("fuse-collectives",)
"""There are too few trials to try this both ways, and DDP and FSDP2 fuse their collectives too."""


@dataclass(frozen=True)
class Wishes:
    """The options of `parallelize` that shape a plan. They mean what they do in a search."""

    recipe: str | None = None
    memory_limit: int | None = None
    dtype: str = "float32"
    optimizer: str = "adamw"
    out: PathLike | None = None


def usual_dtype(module: nn.Module, device: torch.device) -> str:
    """The precision in which PyTorch would do most of this module's work."""
    if torch.is_autocast_enabled(device.type):
        is_narrow = torch.get_autocast_dtype(device.type) == torch.bfloat16
    else:
        narrow = sum(x.numel() for x in module.parameters() if x.dtype == torch.bfloat16)
        is_narrow = 2 * narrow > sum(x.numel() for x in module.parameters())
    return "bfloat16" if is_narrow else "float32"


def plan_here(
    module: nn.Module,
    capture: Capture,
    batch: Batch,
    wishes: Wishes,
    kept: tuple[str, ...] | None,
    world: World,
    device: torch.device,
) -> Decisions:
    """The decisions of the run for this module, batch and machine, which is made unless it exists.
    `kept` names the outputs that a step must keep beside its loss."""
    pool, sizes = RanksPool(world, device), capture.sizes_for(batch.shapes) or {}
    shown = announcing("measuring the ranks and planning", world.rank == 0)
    with shown, torch.random.fork_rng(devices=[]), DeviceGroup(pool) as group:
        # What the module takes up now is freed when it is sharded.
        owned = sum(x.nbytes for x in module.parameters() if x.device == device)
        limit = wishes.memory_limit or min(world.gather(pool.room + owned))
        with world.together(is_slow=True) as report:
            if world.rank == 0:
                out = wishes.out or _default_folder(module, capture, batch, wishes, pool)
                report.own = _is_usable(out, wishes, world.size, limit)
        if not report.of_ranks[0]:
            hardware = calibrate(group) if world.joined else Hardware(memory=pool.memory)
            with world.together(is_slow=True) as report:
                if world.rank == 0:
                    model = _as_model(module, capture, sizes)
                    given = model, hardware, replace(wishes, out=out), limit, kept or ()
                    folder = _new_run(partial(_search, *given), out, capture, wishes)
                    folder.trial(None)  # It raises if no plan fits.
                    nodes = len(model.captured.nodes)
                    trials = racing.contenders(folder.results, nodes, pool.room)
                    trials = trials if world.joined else []
                    report.own = {trial: _as_json(folder.plan(trial)) for trial in trials}
            if plans := report.of_ranks[0]:
                inputs = as_arrays(batch.whole(world.rank))
                measured = {n: racing.timed(group, _plan(x), inputs) for n, x in plans.items()}
                with world.together(is_slow=True):
                    if world.rank == 0:
                        racing.record(folder, measured)
    with world.together(is_slow=True) as report:
        if world.rank == 0:
            folder = RunFolder(out)
            trial = folder.runnable(None)
            decisions = Decisions.of(folder, trial)
            report.own = _as_json(decisions.plan), replace(decisions, plan=None)  # type: ignore[arg-type]
            sentence = TrialView(folder, trial).words.sentence()
            print(f"shardtune: {sentence}. The run is in {folder.location}.", file=sys.stderr)
    plan, decisions = report.of_ranks[0]
    return replace(decisions, plan=_plan(plan))


def _as_json(plan: Plan) -> Json:
    return {"graph": graph_to_json(plan.graph), "plan": plan_to_json(plan)}


def _plan(data: Json) -> Plan:
    return plan_from_json(data["plan"], graph_from_json(data["graph"]))


def _default_folder(
    module: nn.Module, capture: Capture, batch: Batch, wishes: Wishes, pool: RanksPool
) -> Path:
    """Decisions change only speed and memory, so the name need cover only what those depend on.
    Lengths count to the next power of two, since a loader's first batch varies."""
    rows = next((shape[0] for shape in batch.shapes.values() if shape), 1)
    shapes = {name: [(n - 1).bit_length() for n in shape] for name, shape in batch.shapes.items()}
    tensors = [(n, x.shape, x.dtype, x.requires_grad) for n, x in module.named_parameters()]
    operators = [node.op.name for node in capture.graph.nodes]
    machine = pool.size, len(set(pool.hosts)), pool.processor, pool.threads, pool.memory
    text = repr((VERSION, torch.__version__, machine, wishes, rows, shapes, tensors, operators))
    name = f"{type(module).__name__}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return cache_folder() / "runs" / name


def _is_usable(out: PathLike, wishes: Wishes, devices: int, limit: int) -> bool:
    """Whether `out` holds a run for these wishes whose best plan still fits. One of our own that
    does not is removed. One that the user named stays, and the search says how it differs."""
    with suppress(Error):
        folder = RunFolder(out)
        stored, peak = folder.identity, folder.results["predicted_peak_bytes"][folder.trial(None)]
        found = stored["devices"], stored["dtype"], folder.training and folder.training.optimizer
        has_recipe = not wishes.recipe or stored["recipes"] == [str(Recipe.parse(wishes.recipe))]
        if found == (devices, wishes.dtype, wishes.optimizer) and has_recipe and peak <= limit:
            return True
    if wishes.out is None:
        shutil.rmtree(out, ignore_errors=True)
    return False


def _differentiable(capture: Capture) -> list[str]:
    live = [name for name, (_, has_gradient) in capture.outputs.items() if has_gradient]
    if not live:
        raise OptionError("there is nothing to train: no output depends on a trained parameter.")
    return live


def _own_loss(capture: Capture) -> str | None:
    """The output that is the loss, or None if that is computed outside the module."""
    outputs = capture.imported.graph.outputs
    scalars = [name for name in _differentiable(capture) if not outputs[name].rank]
    return LOSS if LOSS in scalars else next(iter(scalars), None)


def _new_run(
    search_with: Callable[..., RunFolder], out: PathLike, capture: Capture, wishes: Wishes
) -> RunFolder:
    """With the loss outside the module, stages and micro-batches run the forward pass twice. Their
    price leaves that out, so they are searched only if nothing else fits."""
    if _own_loss(capture) is None and not wishes.recipe:
        is_new = not locate(out).names()
        with suppress(RunError):
            folder = search_with(stages=1, micro_batches=1)
            if not ranked(folder.results).empty:
                return folder
            if is_new:
                locate(out).remove_folder()
    return search_with()


def _as_model(module: nn.Module, capture: Capture, sizes: dict[str, int]) -> CapturedModel:
    graph: Graph = capture.imported.graph
    if (loss := _own_loss(capture)) is None:  # It costs what the user makes it.
        graph, loss = with_stand_in_loss(graph, _differentiable(capture)[0]), LOSS
    graph = without_dead_code(replace(graph, outputs={loss: graph.outputs[loss], **graph.outputs}))
    name, owned = type(module).__name__, owned_tensors(module)
    return CapturedModel(
        owned, name, None, sizes, arguments=capture.arguments, hashes_values=False, captured=graph
    )


def _search(
    model: CapturedModel,
    hardware: Hardware,
    wishes: Wishes,
    limit: int,
    kept: tuple[str, ...],
    **options: Any,
) -> RunFolder:
    assert wishes.out is not None
    with tempfile.TemporaryDirectory() as scratch:
        cluster = Path(scratch, "ranks.toml")
        cluster.write_text(format_cluster(hardware, "The ranks, as they were measured."))
        search(
            model,
            hardware.devices,
            out=wishes.out,
            dynamic=list(model.sizes),
            train=True,
            optimizer=wishes.optimizer,
            loss_output=next(iter(model.captured.outputs)),
            keep_outputs=kept,
            dtype=wishes.dtype,
            memory_limit=limit,
            recipes=[wishes.recipe] if wishes.recipe else [],
            with_passes=_ALWAYS,
            trials=1 if wishes.recipe else _TRIALS,
            cluster=cluster,
            backend="torch",
            predict_only=True,
            **options,
        ).close()
    return RunFolder(wishes.out)
