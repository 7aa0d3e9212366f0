"""Factor rules applied to real shapes, and made to agree across a graph.

A Reshape to heads shows that a width of 576 is 9 x 64. `factor_graph` hands such cuts on through
every operator that shares the dimension, so that each tensor has one factored shape, on which its
producer and all its consumers agree.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

from opgraph.deadline import check_deadline
from opgraph.ir.dims import Dim, Shape, divide
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ops.rule import Labels, Reduction, Rule
from strategy.layouts.pending import known_bounds, may_pass


class Part(NamedTuple):
    """A factor of one dimension, and the operator's factor that splits it, if any does."""

    size: Dim
    factor: int | None


Operand = tuple[tuple[Part, ...], ...]


class Factor(NamedTuple):
    """An index of an operator along which its work can be split, such as a MatMul's rows."""

    size: Dim
    contiguous: bool = False
    sliding: bool = False
    """Its dimensions differ in size. They share no cuts, and each is split at its outermost."""


@dataclass(frozen=True)
class Factoring:
    """The splittable factors of one node, in device-matrix order, and where they appear."""

    factors: tuple[Factor, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    reduction: Reduction = "sum"
    linear: tuple[tuple[int, ...], ...] = ()
    takes_shape: bool = False
    strict: bool = False
    experts: int | None = None

    @property
    def strategy_operands(self) -> tuple[Operand, ...]:
        """The operands for which a strategy gives split counts."""
        return (self.outputs[0], *self.inputs) if self.takes_shape else self.inputs


def factored_shape(operand: Operand) -> tuple[Shape, ...]:
    return tuple(tuple(part.size for part in parts) for parts in operand)


def factor_node(node: Node) -> Factoring:
    if node.op.rule:
        rule = node.op.rule(*node.inputs, **node.attrs)
    else:
        rule = Rule([[None] * v.rank for v in node.inputs], [[None] * v.rank for v in node.outputs])
    return apply_rule(rule, [v.shape for v in node.inputs], [v.shape for v in node.outputs])


def apply_rule(rule: Rule, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Factoring:
    def nested(labels: Labels) -> list[tuple[Hashable, ...]]:
        return [(label or (None,)) if isinstance(label, tuple) else (label,) for label in labels]

    shapes = [*inputs, *outputs]
    operands = [nested(labels) for labels in (*rule.inputs, *rule.outputs)]
    sizes = dict(rule.sizes)
    for dims, shape in zip(operands, shapes, strict=True):
        sizes |= {d[0]: size for d, size in zip(dims, shape, strict=True) if len(d) == 1}
    appearing = (label for dims in operands for labels in dims for label in labels)
    order = [
        label
        for label in dict.fromkeys((*rule.order, *appearing))
        if label is not None and label not in rule.whole and sizes[label] != 0
    ]
    numbers = {label: number for number, label in enumerate(order)}
    parts = [
        tuple(
            tuple(Part(size if len(d) == 1 else sizes[label], numbers.get(label)) for label in d)
            for d, size in zip(dims, shape, strict=True)
        )
        for dims, shape in zip(operands, shapes, strict=True)
    ]
    return Factoring(
        tuple(Factor(sizes[x], x in rule.contiguous, x in rule.sliding) for x in order),
        tuple(parts[: len(inputs)]),
        tuple(parts[len(inputs) :]),
        rule.reduction,
        tuple(rule.linear),
        rule.takes_shape,
        rule.strict,
        rule.experts,
    )


Cuts = list[Dim]
"""The products of a dimension's first 0, 1, 2... factors. Each divides the next."""


class _Place(NamedTuple):
    """Where a factor lies in a dimension: after factors whose product is `outer`."""

    cuts: Cuts
    outer: Dim
    size: Dim

    def inner_cuts(self) -> list[Dim]:
        relative = (divide(cut, self.outer) for cut in self.cuts)
        return [cut for cut in relative if cut is not None and divide(self.size, cut) is not None]

    def cut(self, at: Dim) -> bool:
        """Add a cut, unless it is there or contradicts those that are."""
        cut = self.outer * at
        if cut not in self.cuts:
            for index, (before, after) in enumerate(pairwise(self.cuts), 1):
                if divide(cut, before) is not None and divide(after, cut) is not None:
                    self.cuts.insert(index, cut)
                    return True
        return False


def factor_graph(graph: Graph) -> tuple[list[Factoring], dict[str, tuple[Shape, ...]]]:
    """Each node's factoring, and each value's factored shape.

    A factoring's `linear` keeps only the operands that may stay pending in this graph.
    """
    cuts = {name: [[1, dim] for dim in value.shape] for name, value in graph.values.items()}
    known: dict[Hashable, Factoring] = {}
    coarse = []
    for node in graph.nodes:
        if (signature := node.signature) not in known:
            known[signature] = factor_node(node)
        coarse.append(known[signature])
    places = [_places(each, node, cuts) for each, node in zip(coarse, graph.nodes, strict=True)]
    pairs = (zip(each.factors, own, strict=True) for each, own in zip(coarse, places, strict=True))
    _spread([where for each in pairs for factor, where in each if not factor.sliding])
    shapes = {
        name: tuple(tuple(high // low for low, high in pairwise(dim)) for dim in dims)
        for name, dims in cuts.items()
    }
    bounds = known_bounds(graph)
    refined, finer = [], dict[Hashable, Factoring]()
    for each, node_places, node in zip(coarse, places, graph.nodes, strict=True):
        linear = tuple(inputs for inputs in each.linear if may_pass(node, inputs, bounds))
        key = id(each), linear, tuple(shapes[value.name] for value in node.inputs + node.outputs)
        if key not in finer:
            finer[key] = _refine(replace(each, linear=linear), node_places, node, cuts)
        refined.append(finer[key])
    return refined, shapes


@dataclass(frozen=True, eq=False)
class FactoredGraph:
    """A graph with the results of `factor_graph`."""

    graph: Graph
    factorings: Sequence[Factoring]
    shapes: Mapping[str, tuple[Shape, ...]]

    @classmethod
    def of(cls, graph: Graph) -> FactoredGraph:
        return cls(graph, *factor_graph(graph))


def _operands(factoring: Factoring, node: Node) -> Iterator[tuple[Operand, Value]]:
    return zip(factoring.inputs + factoring.outputs, node.inputs + node.outputs, strict=True)


def _places(factoring: Factoring, node: Node, cuts: dict[str, list[Cuts]]) -> list[list[_Place]]:
    places: list[list[_Place]] = [[] for _ in factoring.factors]
    for operand, value in _operands(factoring, node):
        for parts, dim_cuts in zip(operand, cuts[value.name], strict=True):
            outer: Dim = 1
            for size, factor in parts:
                if factor is not None and size != 1:
                    places[factor].append(_Place(dim_cuts, outer, size))
                outer = outer * size
    return places


def _spread(factors: list[list[_Place]]) -> None:
    """Give every place of a factor the cuts that any of them has."""
    for places in factors:
        for place in places:
            place.cut(1)
            place.cut(place.size)
    changed = True
    while changed:
        check_deadline()
        changed = False
        for places in factors:
            first = places[0] if places else None
            if any(p.cuts != first.cuts or p.outer != first.outer for p in places if first):
                wanted = dict.fromkeys(cut for place in places for cut in place.inner_cuts())
                changed |= sum(place.cut(cut) for place in places for cut in wanted) > 0
        factors.reverse()


def _refine(
    coarse: Factoring, places: list[list[_Place]], node: Node, cuts: dict[str, list[Cuts]]
) -> Factoring:
    """A piece of a factor can be split if it is one factor of every tensor that it is in."""
    factors: list[Factor] = []
    pieces: list[list[tuple[Dim, Dim, int]]] = []
    for factor, where in zip(coarse.factors, places, strict=True):
        if factor.sliding:
            outermost = list(dict.fromkeys(place.cuts[1] for place in where))
            pieces.append([(1, size, len(factors)) for size in outermost])
            factors.append(Factor(min(outermost, key=lambda n: n if isinstance(n, int) else inf)))
            continue
        spans = [list(pairwise(place.inner_cuts())) for place in where] or [[]]
        shared = [span for span in spans[0] if all(span in each for each in spans)]
        pieces.append([])
        for low, high in shared:
            if low == 1 or not factor.contiguous:
                pieces[-1].append((low, high, len(factors)))
                factors.append(Factor(high // low))

    def refine_dim(parts: tuple[Part, ...], dim_cuts: Cuts) -> tuple[Part, ...]:
        numbers = {}
        outer: Dim = 1
        for size, factor in parts:
            for low, high, number in pieces[factor] if factor is not None else ():
                numbers[outer * low, outer * high] = number
            outer = outer * size
        return tuple(
            Part(high // low, numbers.get((low, high))) for low, high in pairwise(dim_cuts)
        )

    operands = tuple(
        tuple(map(refine_dim, operand, cuts[value.name]))
        for operand, value in _operands(coarse, node)
    )
    split = len(node.inputs)
    return replace(
        coarse, factors=tuple(factors), inputs=operands[:split], outputs=operands[split:]
    )
