"""What a trial chooses. `guided` and `one_operator` set a few things and leave the rest to the
solver; `direct` chooses every operator's strategy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, Trial

from opgraph.ir.graph import Phase
from opgraph.training.recompute import POLICIES
from passes.graph.micro_batch import MixesRows
from passes.variants import OPTIONAL_BEFORE_SOLVER
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.storage.runs.trials import Record
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.layouts.layout import Mesh
from strategy.layouts.sharding import Sharding
from strategy.plan import Rewrites
from strategy.space.baselines import sharded_state
from strategy.space.space import Request, Space

Params = dict[str, Any]

BUCKETS_KIB = (4096, 64, 512, 32768)
"""The first is the default."""
_SHIFTS = {"best": 0, "fewer": -1, "more": 1}
"""Steps from the planner's count of micro-batches."""
_PLANNERS_OWN = {"micro_batches": "best", "recompute": "best"}
ON_AT_FIRST = ("shard-optimizer", "fuse-attention", "chunk-loss", "channels-last", "overlap")
_HEAVY_CLASSES = 6
"""About as many as a Transformer has kinds of large product."""
_PLAIN_COSTS = CostModel(Hardware())


def mesh_name(mesh: Mesh) -> str:
    return "x".join(map(str, mesh))


def _frame(trial: Trial, planner: Planner) -> tuple[Space, Rewrites]:
    """The choices that every sampler makes: the passes and the mesh."""
    if planner.starts:
        return _near_recipe(trial, planner)
    rewrites = _pass_choices(trial, planner, planner.free_passes)
    rewrites = _pipeline_choices(trial, planner, rewrites)
    # A run may continue on other hosts, where the axes' order matters: the choices stay the same.
    found = planner.meshes_for(rewrites.stages)
    meshes = {mesh_name(mesh[::step]): mesh for step in (-1, 1) for mesh in found}
    mesh = meshes[trial.suggest_categorical(_mesh_param(planner, rewrites.stages), sorted(meshes))]
    rewrites = _memory_choices(trial, planner, rewrites, mesh)
    return planner.space_for(rewrites, mesh), rewrites


def _pass_choices(trial: Trial, planner: Planner, free: Sequence[str], *on: str) -> Rewrites:
    on += tuple(name for name in free if trial.suggest_categorical(name, (False, True)))
    rewrites = planner.rewrites(*on)
    if "fuse-collectives" not in rewrites.passes:
        return rewrites
    bucket = trial.suggest_categorical("bucket_kib", BUCKETS_KIB)
    return replace(rewrites, bucket_bytes=bucket << 10)


def _near_recipe(trial: Trial, planner: Planner) -> tuple[Space, Rewrites]:
    """The graph, the mesh and the pipeline of a good recipe, but none of its constraints."""
    plan = planner.starts[trial.suggest_categorical("near", sorted(planner.starts))]
    free = [name for name in planner.free_passes if name not in OPTIONAL_BEFORE_SOLVER]
    kept = [name for name in plan.rewrites.passes if name not in free]
    chosen = _pass_choices(trial, planner, free, *kept)
    rewrites = replace(planner.near(plan, *chosen.passes), bucket_bytes=chosen.bucket_bytes)
    return planner.space_for(rewrites, plan.mesh), rewrites


def _mesh_param(planner: Planner, stages: int) -> str:
    return "mesh" if stages == planner.stage_counts[0] else f"mesh_of_{stages}_stages"


def _pipeline_choices(trial: Trial, planner: Planner, rewrites: Rewrites) -> Rewrites:
    """A count of stages that cannot win stands for no pipeline."""
    if planner.promising_stages:
        stages = trial.suggest_categorical("stages", planner.stage_counts)
        rewrites = replace(rewrites, stages=stages if stages in planner.promising_stages else 1)
    return rewrites


def _memory_choices(trial: Trial, planner: Planner, rewrites: Rewrites, mesh: Mesh) -> Rewrites:
    """The planner finds the micro-batches and the recomputation that fit. A trial may vary them."""
    count = planner.micro_batches(rewrites, mesh)
    if len(counts := planner.micro_batch_counts(rewrites)) > 1:
        shift = _SHIFTS[trial.suggest_categorical("micro_batches", tuple(_SHIFTS))]
        shifted = counts[max(0, min(counts.index(count) + shift, len(counts) - 1))]
        with suppress(MixesRows):  # The planner may have had no reason to try more than one.
            planner.step_of(replace(rewrites, micro_batches=shifted))
            count = shifted
    if planner.bounds.memory_limit and planner.bounds.recompute is None and planner.is_training:
        policy = trial.suggest_categorical("recompute", ("best", *POLICIES))
        rewrites = replace(rewrites, recompute="none" if policy == "best" else policy)
    return replace(rewrites, micro_batches=count)


def _param(space: Space, rewrites: Rewrites, variable: int) -> str:
    """A parameter's choices may never change, so its name says of which space it is."""
    variant = "".join(f"+{name}" for name in rewrites.passes if name in OPTIONAL_BEFORE_SOLVER)
    variant += f"/{rewrites.stages}" * rewrites.is_pipelined + f"/{rewrites.micro_batches}" * (
        rewrites.micro_batches > 1
    )
    return f"{mesh_name(space.mesh)}{variant}:{space.graph.nodes[variable].name}"


def _heavy_classes(space: Space) -> list[list[int]]:
    """The sets of like nodes that do the most work. Repeated layers are in one set."""
    classes: dict[int, list[int]] = {}
    for variable, node in enumerate(space.graph.nodes):
        if (
            len(space.choices[variable]) > 1
            and not node.op.view
            and node.origin.phase != Phase.UPDATE
        ):
            classes.setdefault(space.classes[variable], []).append(variable)

    def work(members: list[int]) -> float:
        """By a model that learns nothing, so that a class keeps its rank for the whole run."""
        node, whole = space.graph.nodes[members[0]], space.choices[members[0]][0]
        return len(members) * _PLAIN_COSTS.sharded(node, whole, space.graph.sizes)

    return sorted(classes.values(), key=work, reverse=True)[:_HEAVY_CLASSES]


def _label(sharding: Sharding) -> str:
    return f"{', '.join(map(str, sharding.inputs))} -> {', '.join(map(str, sharding.outputs))}"


def solver_defaults(planner: Planner, mesh: Mesh) -> Params:
    """The parameters with which `guided` gives the solver's own optimum."""
    passes = {name: name in ON_AT_FIRST for name in planner.free_passes}
    others: Params = {"bucket_kib": BUCKETS_KIB[0], "shard_weights": False, "comm_weight": 1.0}
    others |= _PLANNERS_OWN | {"shard_gradients": False}
    stages = planner.bounds.devices // prod(mesh)
    others |= {"stages": stages, _mesh_param(planner, stages): mesh_name(mesh)}
    return {**passes, **others, "first": 0, "second": 0}


def near_defaults(planner: Planner, name: str) -> Params:
    """Those with which it gives the solver's optimum on one of the planner's `starts`."""
    plan = planner.starts[name]
    passes = {each: True for each in planner.free_passes if each in plan.rewrites.passes}
    return solver_defaults(planner, plan.mesh) | passes | {"near": name}


def guided(trial: Trial, planner: Planner) -> Candidate:
    """Up to two heavy classes get a strategy; the solver builds the best plan around them."""
    space, rewrites = _frame(trial, planner)
    allowed: dict[int, Sequence[int]] = {}
    sharding, accumulates = "shard-optimizer" in rewrites.passes, rewrites.micro_batches > 1
    if sharding and trial.suggest_categorical("shard_weights", (False, True)):
        allowed |= sharded_state(space, weights=True)
    elif sharding and accumulates and trial.suggest_categorical("shard_gradients", (False, True)):
        allowed |= sharded_state(space, weights=False, gradients=True)
    classes = _heavy_classes(space)
    for slot in ("first", "second"):  # the rank of a class by its work, or 0 for none
        rank = trial.suggest_categorical(slot, range(_HEAVY_CLASSES + 1))
        if 0 < rank <= len(classes):
            members = classes[rank - 1]
            choices = space.choices[members[0]]
            most = max(choice.parts for choice in choices)
            labels = {_label(c): n for n, c in enumerate(choices) if c.parts == most}
            label = trial.suggest_categorical(_param(space, rewrites, members[0]), list(labels))
            allowed |= dict.fromkeys(members, (labels[label],))
    weight = trial.suggest_float("comm_weight", 0.25, 4, log=True)
    return planner.solve(space, Request(allowed, rewrites, weight))


def _open_choices(planner: Planner, space: Space, rewrites: Rewrites) -> dict[int, Sequence[int]]:
    """Without `shard-optimizer`, an update follows its weight and is nobody's choice."""
    free = "shard-optimizer" in rewrites.passes
    return {
        variable: choices
        for variable, choices in planner.choices(space).items()
        if len(choices) > 1 and (free or space.graph.nodes[variable].origin.phase != Phase.UPDATE)
    }


def _pick(
    trial: Trial, space: Space, rewrites: Rewrites, variable: int, choices: Sequence[int]
) -> list[int]:
    return [
        choices[trial.suggest_int(f"#{_param(space, rewrites, variable)}", 0, len(choices) - 1)]
    ]


def one_operator(trial: Trial, planner: Planner) -> Candidate:
    """Any one operator gets a strategy, which gives the plans next to the solver's optimum."""
    space, rewrites = _frame(trial, planner)
    choices = list(_open_choices(planner, space, rewrites).items())
    at = int(trial.suggest_float("nudged", 0, 1) * len(choices))
    allowed = {v: _pick(trial, space, rewrites, v, each) for v, each in choices[at : at + 1]}
    return planner.solve(space, Request(allowed, rewrites))


def direct(trial: Trial, planner: Planner) -> Candidate:
    space, rewrites = _frame(trial, planner)
    choices = _open_choices(planner, space, rewrites).items()
    allowed = {v: _pick(trial, space, rewrites, v, each) for v, each in choices}
    return planner.solve(space, Request(allowed, rewrites))


def grid(planner: Planner) -> Iterator[Params]:
    """The parameters of every plan that `direct` can make, without listing them first."""
    switches = product((False, True), repeat=len(planner.free_passes))
    for states, mesh in product(switches, planner.meshes):
        frame: Params = dict(zip(planner.free_passes, states, strict=True))
        rewrites = planner.rewrites(*(name for name in frame if frame[name]))
        rewrites = replace(rewrites, micro_batches=planner.micro_batches(rewrites, mesh))
        space = planner.space_for(rewrites, mesh)
        choices = _open_choices(planner, space, rewrites)
        names = [f"#{_param(space, rewrites, variable)}" for variable in choices]
        frame |= {"mesh": mesh_name(mesh), "bucket_kib": BUCKETS_KIB[0], **_PLANNERS_OWN}
        frame["stages"] = rewrites.stages
        for picks in product(*(range(len(each)) for each in choices.values())):
            yield {**frame, **dict(zip(names, picks, strict=True))}


class ResumingTPESampler(TPESampler):
    """TPE fails on an earlier value that is no longer valid. Such a parameter is drawn at random.

    That happens when another version of shardtune, or other hardware, offers other choices.
    """

    def __init__(self, history: Sequence[Record], seed: int, **options: Any) -> None:
        super().__init__(seed=seed, multivariate=False, **options)
        self._stored_params = [record.params for record in history]
        self._at_random = RandomSampler(seed)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        arguments = study, trial, param_name, param_distribution
        try:
            for value in {each[param_name] for each in self._stored_params if param_name in each}:
                param_distribution.to_internal_repr(value)
        except ValueError:
            return self._at_random.sample_independent(*arguments)
        return super().sample_independent(*arguments)
