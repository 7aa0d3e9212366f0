"""A plan: a graph, and a layout for everything in it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from opgraph.ir.graph import Graph
from opgraph.ir.job import Action
from opgraph.ir.schedules import in_flight, schedule
from opgraph.serialize import Json, decode_fields, encode
from opgraph.structure.repeats import Repeats
from opgraph.training.recompute import Recomputation, recomputed_name, with_recomputation
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.redistribution import is_local
from strategy.layouts.sharding import Sharding


class Variant(NamedTuple):
    """The choices that decide which graph the solver is given."""

    passes: tuple[str, ...] = ()
    """Optional passes. Those that run after the solver make no difference here."""
    micro_batches: int = 1
    is_pipelined: bool = False


@dataclass(frozen=True)
class Rewrites:
    """The choices that passes read."""

    passes: tuple[str, ...] = ()
    """The optional passes that are switched on."""
    bucket_bytes: int = 4 << 20
    """The most that a fused collective may carry."""
    device_profile: str = "cpu"
    micro_batches: int = 1
    recompute: str = "none"
    """The policy for recomputation."""
    recomputed_layers: tuple[int, ...] = ()
    """For each stage, to how many of its layers the policy applies, from the first on."""
    stages: int = 1
    schedule: str = "1f1b"
    cuts: tuple[str, ...] = ()
    """The forward nodes at which the chunks of a pipeline begin, but for the first."""
    layer_cuts: tuple[int, ...] = ()
    """In a plan of a shortened graph, the layers of the whole model at which they begin."""
    virtual: int = 2
    """The chunks of each stage under the interleaved schedule."""
    recipe: str = ""
    """The recipe that the plan follows, if it follows one."""
    backend: str = "numpy"
    """What the search's devices compute with: `numpy` or `torch`."""
    overlap_bytes: int | None = None
    """The most that the collectives which `overlap` has under way at once may carry."""
    imbalance: float = 1.0
    """Under expert parallelism, the rows of the busiest rank over the mean."""
    devices_per_host: int | None = None
    """Set if the experts' rows may have to travel between hosts."""
    overlaps_experts: bool = False
    """Whether `overlap` also covers their all-to-alls, which other frameworks wait for."""

    @property
    def is_pipelined(self) -> bool:
        return self.stages > 1

    @property
    def chunks(self) -> int:
        interleaves = self.is_pipelined and self.schedule == "interleaved"
        return self.stages * (self.virtual if interleaves else 1)

    @property
    def actions(self) -> tuple[tuple[Action, ...], ...]:
        """What each stage does in a step."""
        name = self.schedule if self.is_pipelined else "1f1b"
        return schedule(name, self.stages, self.chunks, self.micro_batches)

    @property
    def in_flight(self) -> list[float]:
        """For each stage, of how many micro-batches it keeps the activations at the most."""
        return [in_flight(actions) * self.stages / self.chunks for actions in self.actions]

    @property
    def in_one_piece(self) -> Rewrites:
        """The same without stages and without recomputed layers."""
        return replace(self, stages=1, cuts=(), layer_cuts=(), recomputed_layers=())

    @property
    def variant(self) -> Variant:
        return Variant(*(getattr(self, name) for name in Variant._fields))


@dataclass(frozen=True, eq=False)
class Plan:
    """One way to run a graph on a mesh: how each node is split, and where each value is held.

    A plan says nothing of collectives. Lowering adds them wherever two layouts differ.
    """

    graph: Graph
    mesh: Mesh
    """That of one stage. Each node's origin names its chunk."""
    shardings: tuple[Sharding, ...]
    """One per node."""
    held: Mapping[str, Layout]
    """Where inputs and weights are placed and results are collected, and the layout through
    which a value with several consumers reaches them all."""
    rewrites: Rewrites = Rewrites()
    repeats: Repeats = field(default_factory=Repeats)
    """If the graph is shortened, the layers for which it stands. The rewrites then count in those,
    and the plan runs only after `strategy/space/repeating.py` has extended it to all of them."""
    resting: Mapping[str, Layout] = field(default_factory=dict)
    """For a plan that shares its weights with a training plan, that plan's `parameters`."""

    @cached_property
    def parameters(self) -> dict[str, Layout]:
        """Where each trained weight rests between steps: where its new value is computed.

        If the step reads it elsewhere, as under ZeRO 1, the job begins by moving a copy there.
        """
        graph = self.graph
        trained = (name for name in graph.gradients if name in graph.updates)
        news = {graph.updates[graph.masters.get(name, name)].name: name for name in trained}
        updated = {
            news[value.name]: layout.with_pending(())
            for node, sharding in zip(graph.nodes, self.shardings, strict=True)
            for value, layout in zip(node.outputs, sharding.outputs, strict=True)
            if value.name in news
        }
        return updated | {name: x for name, x in self.resting.items() if name in graph.weights}

    @property
    def devices(self) -> int:
        return prod(self.mesh) * self.rewrites.stages

    @property
    def layouts(self) -> list[Layout]:
        each = (
            layout for sharding in self.shardings for layout in sharding.inputs + sharding.outputs
        )
        return [*each, *self.held.values()]

    def digest(self) -> str:
        """Equal for plans that place everything alike, even if their meshes differ."""
        layouts = self.layouts
        normal = {layout: repr(layout.normalized()) for layout in set(layouts)}
        return hashlib.sha256("".join(normal[layout] for layout in layouts).encode()).hexdigest()

    def shards_optimizer(self) -> bool:
        """Whether a trained weight or its update must move between devices."""
        layouts = dict(self.held)
        routes = []
        for node, sharding in zip(self.graph.nodes, self.shardings, strict=True):
            reads = zip(node.inputs, sharding.inputs, strict=True)
            routes += [(layouts[v.name], want) for v, want in reads if self.graph.is_state(v.name)]
            layouts.update(zip((v.name for v in node.outputs), sharding.outputs, strict=True))
        routes += [(layouts[v.name], self.held[name]) for name, v in self.graph.updates.items()]
        return not all(is_local(*route) for route in set(routes))


def recomputing(
    graph: Graph,
    recomputed: Recomputation,
    mesh: Mesh,
    shardings: Mapping[str, Sharding],
    held: Mapping[str, Layout],
    rewrites: Rewrites,
) -> Plan:
    """The plan in which a recomputed node is split as its original is, and held alike."""
    shardings = {**shardings, **{recomputed_name(n): shardings[n] for n in recomputed.nodes}}
    held = {**held, **{recomputed_name(n): held[n] for n in held if n in recomputed.values}}
    graph = with_recomputation(graph, recomputed)
    return Plan(graph, mesh, tuple(shardings[node.name] for node in graph.nodes), held, rewrites)


def plan_to_json(plan: Plan) -> Json:
    """Everything but the graph. Layouts are listed once and referred to by number."""
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(plan.layouts))}
    return {
        "mesh": list(plan.mesh),
        "rewrites": {key: encode(value) for key, value in asdict(plan.rewrites).items()},
        "layouts": [
            {key: encode(getattr(each, key)) for key in ("factors", "axes", "pending", "reduction")}
            for each in numbers
        ],
        "nodes": [
            [
                [numbers[x] for x in each.inputs],
                [numbers[y] for y in each.outputs],
                each.takes_shape,
            ]
            for each in plan.shardings
        ],
        "held": {name: numbers[layout] for name, layout in plan.held.items()},
        **({"repeats": dict(plan.repeats.layers)} if plan.repeats else {}),
    }


def plan_from_json(data: Json, graph: Graph) -> Plan:
    mesh = tuple(data["mesh"])
    layouts = [Layout(mesh, **decode_fields(entry)) for entry in data["layouts"]]
    shardings = tuple(
        Sharding(tuple(layouts[x] for x in inputs), tuple(layouts[y] for y in outputs), takes_shape)
        for inputs, outputs, takes_shape in data["nodes"]
    )
    held = {name: layouts[number] for name, number in data["held"].items()}
    rewrites = Rewrites(**decode_fields(data["rewrites"]))
    return Plan(graph, mesh, shardings, held, rewrites, Repeats(data.get("repeats", {})))
