"""Works out from a plan's layouts what each axis of its mesh does, in practitioners' terms.

An axis is judged by the forward products that have a weight. One is *tensor parallel* if the axis
splits the weight as the product reads it. Otherwise it is *data parallel* if the axis splits the
batch, and *context parallel* if it splits anything else, such as a sequence.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Node, Phase, Section, Value
from opgraph.ops.micro_batches import ACCUMULATE
from shardtune.report.split_words import SplitWords
from strategy.cost.rates import flops_of
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding, expert_axes
from strategy.plan import Plan


class AxisKind(StrEnum):
    DATA = "data"
    CONTEXT = "context"
    TENSOR = "tensor"
    REPEATED = "repeated"
    """Every device along the axis does the same work."""


class Zero(IntEnum):
    """What devices shard although each of them computes with the whole weight."""

    NOTHING = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3


@dataclass(frozen=True)
class AxisPurpose:
    number: int
    size: int
    work: Mapping[AxisKind, float]
    """Each kind's share of the arithmetic, the largest first."""
    modules: Mapping[AxisKind, Sequence[str]]
    """The modules whose products are of each kind."""
    sharded: Mapping[Zero, float]
    """Of the weights that products read whole along this axis, the share at each level or above.
    Below the last level, only the trained ones count."""
    between_products: AxisKind
    """How it mostly splits the norms and biases whose weights it leaves whole."""

    @property
    def zero(self) -> Zero:
        return max((z for z, share in self.sharded.items() if share >= 0.5), default=Zero.NOTHING)


class _Reading(NamedTuple):
    """A forward node that applies a weight to the data."""

    node: Node
    sharding: Sharding
    weight: str
    layout: Layout
    """In which it reads the weight, or what was computed from it."""
    flops: float


def _splits(layout: Layout, axis: int) -> bool:
    return any(axis in axes for axes in layout.axes)


def _elements(value: Value, plan: Plan) -> int:
    return evaluate(value.size, plan.graph.sizes) * plan.repeats.count_of_value(
        plan.graph, value.name
    )


def _readings(plan: Plan) -> Iterator[_Reading]:
    graph = plan.graph
    weight_of = {name: name for name, weight in graph.weights.items() if weight.value.is_float}
    of_data = graph.depending_on(value.name for value in graph.inputs)
    for node, sharding in zip(graph.nodes, plan.shardings, strict=True):
        if node.origin.phase != Phase.FORWARD:
            continue
        pairs = zip(node.inputs, sharding.inputs, strict=True)
        read = [(weight_of[v.name], layout) for v, layout in pairs if v.name in weight_of]
        if read and any(value.name in of_data for value in node.inputs):
            yield _Reading(node, sharding, *read[0], flops_of(node, plan))
        elif read:  # such as the transpose of a tied weight
            weight_of |= {value.name: read[0][0] for value in node.outputs}


def _shares(amounts: Iterable[tuple[AxisKind, float]]) -> dict[AxisKind, float]:
    totals: dict[AxisKind, float] = {}
    for kind, amount in amounts:
        totals[kind] = totals.get(kind, 0) + amount
    whole, ordered = sum(totals.values()), sorted(totals.items(), key=lambda pair: -pair[1])
    return {kind: amount / whole for kind, amount in ordered if amount} or {AxisKind.REPEATED: 1.0}


class _Analysis:
    def __init__(self, plan: Plan, modules: Mapping[str, str], words: SplitWords) -> None:
        self._plan, self._graph, self._modules, self._words = plan, plan.graph, modules, words
        self._shardings = dict(zip(plan.graph.nodes, plan.shardings, strict=True))
        self._readings = list(_readings(plan))

    def purpose(self, axis: int) -> AxisPurpose:
        whole = [each for each in self._readings if not _splits(each.layout, axis)]
        between = _shares(
            (self._kind(each, axis), _elements(each.node.outputs[0], self._plan))
            for each in whole
            if not each.flops
        )
        weights = {each.weight for each in whole}
        sharded = {level: self._share_at(level, weights, axis) for level in Zero if level}
        work = self._work(axis)
        modules: dict[AxisKind, list[str]] = {}
        for node, kind, _ in work:
            name = self._modules[node.name]
            modules.setdefault(kind, []).extend(self._plan.repeats.modules(name))
        shares = _shares((kind, amount) for _, kind, amount in work)
        size = self._plan.mesh[axis]
        return AxisPurpose(axis, size, shares, modules, sharded, next(iter(between)))

    def _share_at(self, level: Zero, weights: set[str], axis: int) -> float:
        """Only trained weights have gradients and optimizer state that could be sharded."""
        graph = self._graph
        names = weights if level == Zero.WEIGHTS else weights & graph.gradients.keys()
        sizes = {name: _elements(graph.weights[name].value, self._plan) for name in names}
        reached = sum(size for name, size in sizes.items() if self._zero(name, axis) >= level)
        return reached / (sum(sizes.values()) or 1)

    def _work(self, axis: int) -> list[tuple[Node, AxisKind, float]]:
        """In a model that multiplies by no weight, every forward node counts by its size."""
        graph = self._graph
        products = [(r.node, self._kind(r, axis), r.flops) for r in self._readings if r.flops]
        return products or [
            (
                node,
                self._of_activations(node, axis, AxisKind.TENSOR),
                _elements(node.outputs[0], self._plan),
            )
            for node in graph.nodes
            if node.origin.phase == Phase.FORWARD
        ]

    def _kind(self, reading: _Reading, axis: int) -> AxisKind:
        if axis in expert_axes(reading.node, reading.sharding):
            return AxisKind.DATA  # Each device multiplies other rows, by whole experts.
        if _splits(reading.layout, axis):
            return AxisKind.TENSOR
        return self._of_activations(reading.node, axis, AxisKind.CONTEXT)

    def _of_activations(self, node: Node, axis: int, otherwise: AxisKind) -> AxisKind:
        sharding = self._shardings[node]
        if not any(_splits(layout, axis) for layout in sharding.inputs + sharding.outputs):
            return AxisKind.REPEATED
        return AxisKind.DATA if self._words.splits_batch(node, sharding, axis) else otherwise

    def _zero(self, weight: str, axis: int) -> Zero:
        graph = self._graph
        if _splits(self._plan.held[weight], axis):
            return Zero.WEIGHTS
        if weight not in graph.gradients:
            return Zero.NOTHING
        update = graph.producers.get(graph.updates[weight].name)
        if not self._output_is_split(update, axis):
            return Zero.NOTHING
        maker = graph.producers.get(graph.gradients[weight].name)
        while maker and maker.origin.section == Section.FINISH and maker.inputs:
            maker = graph.producers.get(maker.inputs[0].name)
        accumulator = maker if maker and maker.op is ACCUMULATE else None
        return Zero.GRADIENTS if self._output_is_split(accumulator, axis) else Zero.OPTIMIZER

    def _output_is_split(self, node: Node | None, axis: int) -> bool:
        return node is not None and _splits(self._shardings[node].outputs[0], axis)


def purposes_of_axes(
    plan: Plan, modules: Mapping[str, str], words: SplitWords
) -> list[AxisPurpose]:
    """For the axes that have more than one device. `modules` has each node's module."""
    analysis = _Analysis(plan, modules, words)
    return [analysis.purpose(axis) for axis, size in enumerate(plan.mesh) if size > 1]
