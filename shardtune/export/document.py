"""A plan as the JSON document that docs/reference/export.md describes."""

from __future__ import annotations

from dataclasses import replace
from math import lcm, prod
from typing import Any

from opgraph.errors import StrategyError
from opgraph.ir.dims import Dim, substitute
from opgraph.ir.graph import Phase, Value
from opgraph.ir.job import MICRO
from opgraph.ir.sources import Seeded
from opgraph.serialize import Json
from shardtune.export.mindspore import strategy_file
from shardtune.export.targets import PLACEMENTS, Inexpressible, axis_name, cuts, layout_to_ask_for
from shardtune.models.parameters import parameter_of
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts.layout import Layout
from strategy.plan import Plan

FORMAT = 1
_ORIENTATIONS = {False: "same", True: "transposed", None: "unknown"}


def heading(folder: RunFolder, target: str, trial: int) -> Json:
    """The keys that say what was exported."""
    return {
        "format": FORMAT,
        "target": target,
        "model": folder.description["model"]["name"],
        "trial": trial,
        "status": folder.results["status"][trial],
    }


def _written(dim: Dim) -> int | str:
    """A size that differs among micro-batches is given for the first."""
    dim = substitute(dim, {MICRO: 0})
    return dim if isinstance(dim, int) else str(dim)


def _transposed(layout: Layout) -> Layout:
    rows = len(layout.factors[0])
    axes = layout.axes[rows:] + layout.axes[:rows]
    return replace(layout, factors=layout.factors[::-1], axes=axes)


class _Exporter:
    def __init__(self, plan: Plan, target: str, devices: int) -> None:
        self.plan, self.graph, self.target = plan, plan.graph, target
        self.mesh = plan.mesh if prod(plan.mesh) == devices else (devices,)
        self.multiples: dict[str, int] = {}

    def placements(self, name: str, layout: Layout) -> list[Any]:
        try:
            found = PLACEMENTS[self.target](layout)
        except Inexpressible as error:
            raise StrategyError(
                f"cannot export '{name}' to {self.target}: {error}. "
                f"Search with --for {self.target} to get only plans that it can express."
            ) from None
        for cut in cuts(layout):
            if cut.axes and isinstance(size := _written(cut.size), str):
                self.multiples[size] = lcm(self.multiples.get(size, 1), layout.count(cut.axes))
        return found

    def tensor(self, value: Value, layout: Layout) -> Json:
        return {
            "name": value.name,
            "dtype": value.dtype.name,
            "shape": list(map(_written, value.shape)),
            "placements": self.placements(value.name, layout),
        }

    def weights(self) -> list[Json]:
        graph, states = self.graph, dict[str, dict[str, Value]]()
        names = []
        for name, weight in graph.weights.items():
            if graph.is_optimizer_state(name):
                owner, _, slot = name.rpartition("/")
                states.setdefault(owner, {})[slot] = weight.value
            elif not self._is_own_state(name):
                names.append(name)
        return [self._weight(name, states.get(name, {})) for name in names]

    def _is_own_state(self, name: str) -> bool:
        """Whether the graph made this weight for itself, as it does dropout's step counter."""
        graph, weight = self.graph, self.graph.weights[name]
        changes = name in graph.updates and not weight.trainable
        return changes and isinstance(weight.source, Seeded) and name not in graph.roles

    def _weight(self, name: str, states: dict[str, Value]) -> Json:
        held, parameter = self.plan.held, parameter_of(self.graph, name)

        orientation = _ORIENTATIONS[parameter.transposed if parameter else None]

        def of_parameter(name: str) -> list[Any] | None:
            if orientation == "unknown":
                return None
            flips = orientation == "transposed" and len(held[name].factors) == 2
            return self.placements(name, _transposed(held[name]) if flips else held[name])

        return self.tensor(self.graph.weights[name].value, held[name]) | {
            "parameter": parameter and parameter.name,
            "parameter_evidence": parameter and parameter.evidence,
            "orientation": orientation,
            "parameter_placements": of_parameter(name),
            "optimizer": {
                slot: {
                    "placements": self.placements(value.name, held[value.name]),
                    "parameter_placements": of_parameter(value.name),
                }
                for slot, value in states.items()
            },
        }

    def activations(self) -> list[Json]:
        """Where the forward pass reads a value in another layout than it was made in. A framework
        derives its own backward pass."""
        made = {value.name: self.plan.held[value.name] for value in self.graph.arguments}
        readers: dict[tuple[Value, Layout], list[str]] = {}
        for node, sharding in zip(self.graph.nodes, self.plan.shardings, strict=True):
            if node.origin.phase == Phase.FORWARD:
                for value, read in zip(node.inputs, sharding.inputs, strict=True):
                    source = made.get(value.name, read)
                    if (layout := layout_to_ask_for(self.target, source, read)) != source:
                        readers.setdefault((value, layout), []).append(node.name)
                made.update(zip((v.name for v in node.outputs), sharding.outputs, strict=True))
        return [
            self.tensor(value, layout)
            | {"pending": [axis_name(axis) for axis in layout.pending], "read_by": names}
            for (value, layout), names in readers.items()
        ]


def plan_document(plan: Plan, target: str, devices: int) -> Json:
    """A plan for one device becomes one that repeats everything on all `devices`."""
    rewrites = plan.rewrites
    if rewrites.is_pipelined:
        raise StrategyError(
            f"cannot export to {target}: the plan is a pipeline of {rewrites.stages} stages, which "
            f"placements cannot express. Search with --for {target} to get only plans that it can."
        )
    exporter = _Exporter(plan, target, devices)
    graph, held, mesh = plan.graph, plan.held, exporter.mesh
    document = {
        "mesh": {"shape": list(mesh), "axis_names": [axis_name(a) for a in range(len(mesh))]},
        "micro_batches": rewrites.micro_batches,
        "recompute": rewrites.recompute,
        "weights": exporter.weights(),
        "inputs": [exporter.tensor(value, held[value.name]) for value in graph.inputs],
        "activations": exporter.activations(),
        "outputs": [
            exporter.tensor(value, held[value.name]) | {"name": name}
            for name, value in graph.outputs.items()
        ],
    }
    if target == "mindspore":
        document |= strategy_file(plan, devices, exporter.placements)
    return document | {"multiples": exporter.multiples}
