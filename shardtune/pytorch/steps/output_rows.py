"""Finds which part of each output belongs to which rank's rows.

An output *has rows* if exactly one of its factors is the batch: logits of shape (batch, sequence,
classes) do, also when they are flattened to (batch * sequence, classes). Each rank then gets its
own rows, without the padding. Any other output goes whole to every rank, as one process would have
it. Examples are a scalar, two batches that were concatenated, and the similarities of all pairs.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from opgraph.evaluation.inputs import size_names
from opgraph.frontends.torch.arguments import BATCH
from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Expr, Shape, Sizes, concrete, symbol
from opgraph.ir.graph import Graph, Value
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.steps.batches import Batch, Shapes
from strategy.layouts.batch import Place, linked_places
from strategy.layouts.factoring import FactoredGraph


class _Rows(NamedTuple):
    factors: tuple[Shape, ...]
    """Of each of the output's dimensions."""
    at: int
    """Which of all these factors is the batch."""


class OutputRows:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first = next((value for value in graph.inputs if value.rank), None)
        """The input whose first size is the number of rows."""
        found = {name: self._find(value) for name, value in graph.outputs.items()}
        self._rows = {name: rows for name, rows in found.items() if rows}

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def placement(self, name: str, batch: Batch, sizes: Sizes, ranks: int) -> Placement:
        """The part of an output that each rank gets."""
        if name not in self._rows or not batch.rank_shapes:
            return Placement.whole(concrete(self._graph.outputs[name].shape, sizes), ranks)
        boxes, start = [], 0
        for shapes in batch.rank_shapes:
            boxes.append(self.box(name, sizes, shapes, start))
            start += concrete(boxes[-1].extents, sizes)[self._rows[name].at]
        return Placement(tuple(boxes))

    def box(self, name: str, sizes: Sizes, shapes: Shapes, start: int) -> Box:
        """What inputs of these shapes give of an output, if their first row is row `start` of a
        batch of these sizes."""
        assert self._first
        factors, at = self._rows[name]
        flat = tuple(size for each in factors for size in each)
        extents = list(concrete(flat, {**sizes, **self._lengths(shapes)}))
        extents[at] = shapes[self._first.name][0]
        starts = tuple(start if number == at else 0 for number in range(len(flat)))
        return Box(tuple(concrete(each, sizes) for each in factors), starts, tuple(extents))

    def _lengths(self, shapes: Shapes) -> dict[str, int]:
        return {
            name: size
            for value in self._graph.inputs
            for dim, size in zip(value.shape, shapes[value.name], strict=True)
            for name in size_names([value])
            if dim == symbol(name) and name != BATCH
        }

    def _find(self, value: Value) -> _Rows | None:
        if not self._first or not value.rank:
            return None
        rows = self._first.shape[0]
        factors = tuple(self._factors(value, axis, rows) for axis in range(value.rank))
        flat = [(axis, size) for axis, each in enumerate(factors) for size in each]
        found = [number for number, (_, size) in enumerate(flat) if size == rows]
        if not isinstance(rows, Expr):
            # Other sizes may happen to equal a static batch, so the factor rules say where it goes.
            # Where an operator hides that, the convention of a first axis holds.
            linked = [number for number in found if self._is_linked(value, flat[number][0])]
            found = linked or ([0] if value.shape[0] == rows else [])
        return _Rows(factors, found[0]) if len(found) == 1 else None

    def _factors(self, value: Value, axis: int, rows: Dim) -> Shape:
        """Most outputs have only plain sizes, which spares the factoring of the whole graph."""
        dim = value.shape[axis]
        is_named = any(dim == symbol(name) for name in self._graph.sizes)
        if dim == rows or is_named or (isinstance(rows, Expr) and not isinstance(dim, Expr)):
            return (dim,)
        return self._factored.shapes[value.name][axis] or (dim,)

    def _is_linked(self, value: Value, axis: int) -> bool:
        counts = [len(each) for each in self._factored.shapes[value.name]]
        numbers = range(sum(counts[:axis]), sum(counts[: axis + 1]))
        return any((value.name, number) in self._linked for number in numbers)

    @cached_property
    def _factored(self) -> FactoredGraph:
        return FactoredGraph.of(self._graph)

    @cached_property
    def _linked(self) -> set[Place]:
        assert self._first
        inputs = (x for x in self._graph.inputs if x.shape[:1] == self._first.shape[:1])
        return linked_places(self._factored, [(value.name, 0) for value in inputs])
