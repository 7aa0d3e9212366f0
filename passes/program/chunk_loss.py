"""Runs a head and its cross-entropy on a slice of the rows at a time, as one HeadLoss node.

The pass looks at local shards, so it follows whatever layout the plan gave the logits. It applies
if nothing but the loss reads them, and if they stay on the rank that made them. Between the product
and the loss there may be a bias, constant factors, one tanh, and views of the rows.

Usually the cotangent of each row's loss follows from the labels alone. One node in the backward
pass then gives both the loss and the gradients, so that no product runs twice. Otherwise the
forward pass gets a node of its own, and the backward pass computes the logits again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from opgraph.build.rewrite import Rewriter
from opgraph.ir.box import coordinates
from opgraph.ir.dims import evaluate, product
from opgraph.ir.graph import Graph, Node, Phase, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import COLLECTIVES, LOCAL_SLICE, STAGE_TRANSFERS
from opgraph.ops.cross_entropy import CROSS_ENTROPY_SUMS, LOGITS_GRAD
from opgraph.ops.elementwise import CAST
from opgraph.ops.head_loss import HEAD_LOSS
from opgraph.ops.matmul import MATMUL
from opgraph.ops.views import RESHAPE, SLICE, UNSLICE
from opgraph.training.step import COTANGENT
from passes.manager import Situation
from strategy.layouts.layout import Mesh

LEAST_SLICE = 1 << 21
"""Logits. Smaller slices would save no memory worth having."""
LEAST_ROWS = 256
"""Products with fewer rows spend much of their time on reading the weights."""


def has_large_logits(situation: Situation) -> bool:
    """Whether the pass may gain. Other frameworks do not have it."""
    step = situation.step
    logits = (node.inputs[0] for node in step.nodes if node.op is CROSS_ENTROPY_SUMS)
    is_ours = situation.hardware.software.is_shardtune and not situation.is_for_export
    return is_ours and any(evaluate(each.size, step.sizes) > LEAST_SLICE for each in logits)


def chunk_loss(graph: Graph, mesh: Mesh) -> Graph:
    for sums in [node for node in graph.nodes if node.op is CROSS_ENTROPY_SUMS]:
        sums = graph.producers[sums.outputs[0].name]  # An earlier loss may have moved it.
        try:
            graph = _Fusion(graph, mesh, sums).result()
        except _DoesNotApply:
            continue
    return graph


class _DoesNotApply(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise _DoesNotApply


@dataclass
class _Logits:
    """How logits follow from the head's product."""

    head: Node
    views: list[Node] = field(default_factory=list)
    """Those of the rows, which may as well be applied to the product's operand."""
    bias: Value | None = None
    scale: float = 1.0
    cap: float | None = None
    steps: set[str] = field(default_factory=set)
    """The names, in the plan, of the nodes whose gradients change a cotangent."""
    adding: str = ""
    """That of the node which adds the bias."""


def _number(graph: Graph, value: Value) -> float | None:
    maker = graph.producers.get(value.name)
    is_number = maker and maker.op.name == "Constant" and not value.rank
    return float(maker.attrs["values"][0]) if maker and is_number else None


def _shows_rows(node: Node) -> bool:
    """Whether the node only rearranges rows, or picks some."""
    if node.op is RESHAPE:
        return node.inputs[0].shape[-1:] == node.outputs[0].shape[-1:]
    return node.op in (SLICE, UNSLICE) and node.attrs["axis"] < node.inputs[0].rank - 1


def _traced(graph: Graph, value: Value) -> _Logits:
    node = graph.producers.get(value.name)
    _expect(node and node.inputs and value.is_float)
    assert node
    if node.op is MATMUL:
        _expect(node.inputs[1].rank == 2 and not (node.attrs["transpose_a"] or node.origin.basic))
        return _Logits(node)
    large, *others = sorted(node.inputs, key=lambda each: -each.rank)
    name, number = node.op.name, _number(graph, others[0]) if others else None
    _expect(name in ("Add", "Cast", "Div", "Mul", "Reshape", "Slice", "Tanh"))
    found = _traced(graph, large)
    if name == "Add":
        _expect(others[0].shape == value.shape[-1:] and not (found.steps or found.bias))
        return replace(found, bias=others[0], adding=node.origin.planned)
    if name == "Tanh":
        _expect(found.cap is None)
        found.cap = 1.0
    elif name in ("Div", "Mul"):
        _expect(number and (name == "Mul" or large == node.inputs[0]))
        assert number
        factor = number if name == "Mul" else 1 / number
        if found.cap is None:
            found.scale *= factor
        else:
            found.cap *= factor
    elif name != "Cast":
        _expect(_shows_rows(node))
        found.views.append(node)
    if node.op not in (CAST, RESHAPE):
        found.steps.add(node.origin.planned)
    return found


def _viewed(rows: Tensor, views: Sequence[Node]) -> Tensor:
    """The same views of rows that have another length."""
    for node in views:
        rows = rows.reshape((*node.inputs[0].shape[:-1], rows.shape[-1]))
        if node.op is not RESHAPE:
            rows = rows.builder.apply(node.op, rows, **node.attrs)
    return rows


def _in_section_of(place: Node, node: Node) -> Node:
    if node.origin.phase != Phase.FORWARD:
        return node
    origin = replace(node.origin, phase=place.origin.phase, section=place.origin.section)
    return replace(node, origin=origin)


class _Fusion:
    """Replaces the nodes around one CrossEntropySums, or raises _DoesNotApply."""

    def __init__(self, graph: Graph, mesh: Mesh, sums: Node) -> None:
        self._graph, self._sums = graph, sums
        self._logits = _traced(graph, sums.inputs[0])
        self._axes = self._axes_of_classes()
        last_rank = {**graph.sizes, **coordinates(mesh, prod(mesh) - 1)}
        _expect(isinstance(sums.attrs["size"], int) and evaluate(sums.inputs[2].size, last_rank))
        self._gradient = next(filter(self._is_own_gradient, graph.nodes), None)
        self._ends: dict[str, tuple[Node, list[Node]]] = {}
        """The node that makes each of the head's gradients, and the views on the way to it."""
        if self._gradient:
            for operand, node, views in self._ends_of(self._gradient.outputs[0], [], set()):
                _expect(operand not in self._ends)
                self._ends[operand] = node, views

    def _has_same_logits(self, node: Node) -> bool:
        try:
            return _traced(self._graph, node.inputs[0]) == self._logits
        except _DoesNotApply:
            return False

    def _is_own_gradient(self, node: Node) -> bool:
        return node.op is LOGITS_GRAD and self._has_same_logits(node)

    def _axes_of_classes(self) -> tuple[int, ...]:
        """The mesh axes over which each row's largest logit is reduced."""
        axes: set[int] = set()
        node = self._graph.producers[self._sums.inputs[1].name]
        while node.op in (*COLLECTIVES, LOCAL_SLICE, CAST):
            axes.update(node.attrs["axes"] if "reduction" in node.attrs else ())
            node = self._graph.producers[node.inputs[0].name]
        _expect(node.op.name == "ReduceMax" and self._has_same_logits(node))
        return tuple(sorted(axes))

    def _ends_of(
        self, g: Value, views: list[Node], undone: set[str]
    ) -> Iterator[tuple[str, Node, list[Node]]]:
        """Follow the logits' gradient. `undone` has the forward steps that it has gone through."""
        logits, head = self._logits, self._logits.head
        for node in self._graph.consumers[g.name]:
            of, result = node.origin.forward, node.outputs[0]
            if node.op is MATMUL and of == head.origin.planned and undone == logits.steps:
                is_of_x = node.inputs[0] == g and not node.attrs["transpose_a"]
                yield "x" if is_of_x else "w", node, views
            elif node.op.name == "ReduceSum" and logits.bias and of == logits.adding:
                _expect(undone == logits.steps and result.size == logits.bias.size)
                yield "bias", node, views
            else:
                is_view = _shows_rows(node)
                _expect(is_view or (node.is_elementwise and result.shape == g.shape))
                is_step = node.op not in (CAST, RESHAPE)
                _expect(not is_step or of in logits.steps)
                further = [*views, node] if is_view else views
                yield from self._ends_of(result, further, undone | {of} if is_step else undone)

    def result(self) -> Graph:
        graph, sums = self._graph, self._sums
        ends = [node for node, _ in self._ends.values()]
        place = max([sums, *ends], key=graph.nodes.index)
        fused = self._in_one_pass(place, ends) if ends else None
        if fused is None:
            b = Rewriter(graph)
            for node in graph.nodes:
                if node in (sums, place):
                    self._add(b, node, with_sums=node is sums, with_gradients=node is not sums)
                elif node not in ends:
                    b.keep(node)
            fused = self._in_order(b.result().nodes, place)[0]
        was_needed = {node.name for node in graph.needed_for(graph.results)}
        dead = was_needed - {node.name for node in fused.needed_for(graph.results)}
        _expect(self._logits.head.name in dead)
        needed = set(fused.needed_for(graph.results))
        others = {node.name for node in graph.nodes} - was_needed
        return replace(
            fused, nodes=tuple(n for n in fused.nodes if n in needed or n.name in others)
        )

    def _in_one_pass(self, place: Node, ends: Sequence[Node]) -> Graph | None:
        """None if the loss must be known before its gradient can be."""
        assert self._gradient
        graph, g = self._graph, self._gradient.inputs[3]
        before = graph.needed_for([g])
        read = [g, *(value for node in before for value in node.inputs)]
        if self._sums in before or any(value.name.startswith(COTANGENT) for value in read):
            return None
        b = Rewriter(graph)
        for node in graph.nodes:
            if node is place:
                self._add(b, place, with_sums=True, with_gradients=True)
            elif node not in (self._sums, *ends):
                b.keep(node)
        fused, moved = self._in_order(b.result().nodes, place)
        leaves = (n.op in STAGE_TRANSFERS or n.origin.chunk != place.origin.chunk for n in moved)
        return None if any(leaves) else fused

    def _in_order(self, nodes: Sequence[Node], place: Node) -> tuple[Graph, list[Node]]:
        """Nodes that read what is now made at `place` go behind it. Also gives those that moved."""
        made = {value.name for value in self._graph.arguments}
        order: list[Node] = []
        waiting: list[Node] = []
        for node in nodes:
            if any(value.name not in made for value in node.inputs):
                waiting.append(node)
                continue
            order.append(node)
            made.update(value.name for value in node.outputs)
            if node.name == place.name:
                order += (_in_section_of(place, each) for each in waiting)
                made.update(value.name for each in waiting for value in each.outputs)
        return replace(self._graph, nodes=tuple(order)), waiting

    def _operand(self, position: int) -> Value:
        """The head's `x` or `w`. The backward pass may have gathered a copy of its own, and the
        forward pass's copy is then not kept for it."""
        own = self._logits.head.inputs[position]
        other, _ = self._ends.get("wx"[position], (None, None))
        if other is None:
            return own
        copy = other.inputs[1 if position or self._logits.head.attrs["transpose_b"] else 0]
        _expect((copy.dtype, copy.size, copy.shape[-1]) == (own.dtype, own.size, own.shape[-1]))
        return copy

    def _add(self, b: Rewriter, place: Node, with_sums: bool, with_gradients: bool) -> None:
        """Add a HeadLoss, and views that give its results the names of those that it replaces. The
        last of these takes the name of `place`."""
        logits, head, sums = self._logits, self._logits.head, self._sums
        ends = self._ends if with_gradients else {}
        x, w = b.tensors(map(self._operand, (0, 1)) if ends else head.inputs)
        classes, labels = b.tensors(sums.inputs[2:])
        rows, width = product(labels.shape), x.shape[-1]
        origin = replace(place.origin, planned=head.origin.planned, composite="", instance="")
        with b.naming(f"{head.name}/{HEAD_LOSS.name}", origin):
            extras = {"bias": Tensor(b, logits.bias)} if logits.bias else {}
            if self._gradient and ends:
                g = Tensor(b, self._gradient.inputs[3])
                extras["g"] = g.expand(labels.shape).reshape((rows, 1))
            results = b.apply(
                HEAD_LOSS,
                _viewed(x, logits.views).reshape((rows, width)),
                w,
                classes,
                labels.reshape((rows, 1)),
                *extras.values(),
                size=sums.attrs["size"],
                transposed=head.attrs["transpose_b"],
                scale=logits.scale,
                cap=logits.cap,
                slice_rows=self._slice_rows(x.value),
                operands=tuple(extras),
                gradients=tuple(ends),
                axes=self._axes,
            )
            news = [(sums, *pair) for pair in zip(sums.outputs, results, strict=False)]
            news = news if with_sums else []
            for (operand, (node, views)), new in zip(ends.items(), results[2:], strict=True):
                news.append((node, node.outputs[0], _viewed(new, views) if operand == "x" else new))
            for node, old, new in sorted(news, key=lambda each: each[0] is place):
                name = node.name if old == node.outputs[-1] else f"{node.name}/total"
                inputs, attrs = (new.cast(old.dtype).value,), {"shape": old.shape}
                b.keep(Node(name, RESHAPE, inputs, (old,), attrs, origin))

    def _slice_rows(self, x: Value) -> int:
        """Every slice reads the weights and adds to their gradient. That costs little beside its
        products once its logits take two bytes for each of the weights."""
        width = evaluate(x.shape[-1], self._graph.sizes)
        least = -(-LEAST_SLICE // self._sums.attrs["size"])
        return max(LEAST_ROWS, least, 2 * width // x.dtype.itemsize)
