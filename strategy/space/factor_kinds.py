"""What each factor of a graph means: rows of the batch, positions in a row, or features.

Data, context and tensor parallelism are named for the kind of factor that they split. The kinds
are found by following the factor rules, so they need no knowledge of the architecture.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from opgraph.ir.graph import Graph, Phase
from opgraph.ops.experts import EXPERT_PRODUCTS, stack_of
from opgraph.ops.joining import SPLIT
from opgraph.ops.micro_batches import MICRO_BATCH
from opgraph.structure.layers import layer_paths
from strategy.layouts.batch import Place, batched_inputs, factor_places, linked_places
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Axes
from strategy.layouts.sharding import Sharding


class FactorKind(Enum):
    BATCH = auto()
    POSITION = auto()
    """Of a token in its sequence, or of a pixel in its image."""
    WIDTH = auto()
    """A feature of the values that pass from one layer to the next."""
    INNER = auto()
    """Any other dimension of a weight matrix, such as heads, a hidden size or the vocabulary."""
    FUSED = auto()
    """Of the parts of a weight that makes several results at once, such as q, k and v."""
    EXPERT = auto()
    """Of a stack of weights with a matrix for each expert, or of their state."""


class Limit(NamedTuple):
    """Which choices a node has in a space."""

    axes: tuple[Collection[Axes], ...] | None = None
    """For each factor, the mesh axes that may split it. None allows any."""
    merit: Callable[[Sharding], Any] | None = None
    """If given, only the choices for which this is highest are kept."""
    frozen_axes: Axes | None = None
    """The mesh axes over which a frozen weight that the node reads whole may rest in shards. None
    allows any."""
    expert_axes: Collection[Axes] | None = None
    """The mesh axes that may split the experts of a product. None allows any."""


@lru_cache(maxsize=8)
def factor_kinds(factored: FactoredGraph) -> list[Sequence[FactorKind]]:
    """For each node, the kind of each of its factors."""
    graph = factored.graph

    def linked(names: Iterator[str], also: Iterable[list[Place]] = ()) -> set[Place]:
        sizes = ((name, sum(map(len, factored.shapes[name]))) for name in names)
        starts = ((name, n) for name, count in sizes for n in range(count))
        return linked_places(factored, starts, also)

    rows = [*batched_inputs(graph), *(n.outputs[0] for n in graph.nodes if n.op is MICRO_BATCH)]
    batch = linked_places(factored, ((value.name, 0) for value in rows))
    matrices = (name for name, w in graph.weights.items() if w.value.rank in (2, 4))
    features, experts = linked(chain(matrices, _stacks(graph))), expert_places(factored)
    width = linked(_between_layers(graph), _kept_whole(factored))
    fused = _fused_places(factored) & features

    def kind(places: list[Place]) -> FactorKind:
        if places and places[0] in batch:
            return FactorKind.BATCH
        if places and places[0] in experts:
            return FactorKind.EXPERT
        if places and places[0] in fused:
            return FactorKind.FUSED
        if places and places[0] not in features:
            return FactorKind.POSITION
        return FactorKind.WIDTH if places and places[0] in width else FactorKind.INNER

    return [tuple(map(kind, factor_places(factored, index))) for index in range(len(graph.nodes))]


def _stacks(graph: Graph) -> list[str]:
    return [stack_of(node).name for node in graph.nodes if node.op in EXPERT_PRODUCTS]


@lru_cache(maxsize=8)
def expert_places(factored: FactoredGraph) -> set[Place]:
    """The factors that expert parallelism splits."""
    stacks = _stacks(factored.graph)
    return linked_places(factored, ((name, 0) for name in stacks)) if stacks else set()


def _fused_places(factored: FactoredGraph) -> set[Place]:
    """A Split needs all parts, so tensor parallelism must split within each of them."""
    starts = []
    for node in factored.graph.nodes:
        if node.op is SPLIT:
            name, axis = node.inputs[0].name, node.attrs["axis"]
            factors = factored.shapes[name]
            if len(factors[axis]) > 1 and factors[axis][0] == len(node.outputs):
                starts.append((name, sum(map(len, factors[:axis]))))
    return linked_places(factored, starts) if starts else set()


def _kept_whole(factored: FactoredGraph) -> Iterator[list[Place]]:
    """The factors that a node cannot split but hands on, as a normalisation does the width."""
    for node, factoring in zip(factored.graph.nodes, factored.factorings, strict=True):
        if node.inputs and not node.op.view and factoring.inputs[0] == factoring.outputs[0]:
            for number, part in enumerate(part for dim in factoring.inputs[0] for part in dim):
                if part.factor is None:
                    yield [(node.inputs[0].name, number), (node.outputs[0].name, number)]


def _between_layers(graph: Graph) -> Iterator[str]:
    """The forward values that a layer makes for what comes after it."""
    paths = layer_paths({node.origin.scope for node in graph.nodes})
    of_data = graph.depending_on(value.name for value in graph.inputs)
    for node in graph.nodes:
        if node.origin.phase == Phase.FORWARD:
            for value in node.inputs:
                if value.name in of_data and (maker := graph.producers.get(value.name)):
                    layer = paths[maker.origin.scope].layer
                    if layer and layer != paths[node.origin.scope].layer and value.is_float:
                        yield value.name
