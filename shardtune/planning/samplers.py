"""What a trial chooses. `guided` and `nudged` set a few things and leave the rest to the solver;
`direct` chooses every operator's strategy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from optuna.trial import Trial

from opgraph.ir.graph import Phase
from shardtune.planning.planner import Planner
from shardtune.planning.predict import Candidate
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
_HEAVY_CLASSES = 6
_YARDSTICK = CostModel(Hardware())


def mesh_name(mesh: Mesh) -> str:
    return "x".join(map(str, mesh))


def _frame(trial: Trial, planner: Planner) -> tuple[Space, Rewrites]:
    """The choices that every sampler makes: the passes and the mesh."""
    on = [name for name in planner.free_passes if trial.suggest_categorical(name, (False, True))]
    rewrites = planner.rewrites(*on)
    if "fuse-collectives" in rewrites.passes:
        bucket = trial.suggest_categorical("bucket_kib", BUCKETS_KIB)
        rewrites = planner.rewrites(*on, bucket_bytes=bucket << 10)
    # A run may continue on other hosts, where the axes' order matters: the choices stay the same.
    meshes = {mesh_name(mesh[::step]): mesh for step in (-1, 1) for mesh in planner.meshes}
    mesh = meshes[trial.suggest_categorical("mesh", sorted(meshes))]
    return planner.space_for(rewrites, mesh), rewrites


def _param(space: Space, rewrites: Rewrites, variable: int) -> str:
    """A parameter's choices may never change, so its name says of which space it is."""
    variant = "+expand" if "expand" in rewrites.passes else ""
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
        return len(members) * _YARDSTICK.sharded(node, whole, space.graph.sizes)

    return sorted(classes.values(), key=work, reverse=True)[:_HEAVY_CLASSES]


def _label(sharding: Sharding) -> str:
    return f"{', '.join(map(str, sharding.inputs))} -> {', '.join(map(str, sharding.outputs))}"


def solver_defaults(planner: Planner, mesh: Mesh) -> Params:
    """The parameters with which `guided` gives the solver's own optimum."""
    passes = {name: name == "shard-optimizer" for name in planner.free_passes}
    others = {"bucket_kib": BUCKETS_KIB[0], "shard_weights": False, "comm_weight": 1.0}
    return {**passes, **others, "mesh": mesh_name(mesh), "first": 0, "second": 0}


def guided(trial: Trial, planner: Planner) -> Candidate:
    """Up to two heavy classes get a strategy; the solver builds the best plan around them."""
    space, rewrites = _frame(trial, planner)
    allowed: dict[int, Sequence[int]] = {}
    sharding = "shard-optimizer" in rewrites.passes
    if sharding and trial.suggest_categorical("shard_weights", (False, True)):
        allowed |= sharded_state(space, weights=True)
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


def nudged(trial: Trial, planner: Planner) -> Candidate:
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
        space = planner.space_for(rewrites, mesh)
        choices = _open_choices(planner, space, rewrites)
        names = [f"#{_param(space, rewrites, variable)}" for variable in choices]
        frame |= {"mesh": mesh_name(mesh), "bucket_kib": BUCKETS_KIB[0]}
        for picks in product(*(range(len(each)) for each in choices.values())):
            yield {**frame, **dict(zip(names, picks, strict=True))}
