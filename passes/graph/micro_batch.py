"""Cuts a step's batch into micro-batches, which run one after another.

This is data parallelism in time. Every node that can split the batch works on the rows of
micro-batch `@micro`, and where that leaves a sum pending, an Accumulate node adds the terms up.
What needs no trained weight and no matrix together with the data, such as the weighted count of
labels, can also be computed for the whole batch first. So the step stays exact for unequal
micro-batches, class weights and ignored labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.errors import OptionError
from opgraph.ir.box import Box, chunk
from opgraph.ir.dims import evaluate, symbol
from opgraph.ir.dtypes import widened
from opgraph.ir.graph import Graph, Node, Origin, Phase, Section, Value, Weight
from opgraph.ir.job import MICRO
from opgraph.ir.tensor import Tensor
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES, MICRO_BATCH
from strategy.layouts.batch import batch_size, batched_inputs, factor_places, linked_places
from strategy.layouts.factoring import FactoredGraph

_WHOLE_BATCH = ".all_rows"
"""Marks the names of nodes that compute for the whole batch what micro-batches compute too."""


class MixesRows(OptionError):
    """The rows of the batch are not independent, so it cannot be cut."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            f"the batch cannot be cut into micro-batches: {node.op.name} '{node.name}' mixes its "
            "rows, and the step needs the result before it ends. Use --micro-batches 1."
        )


def micro_batched(step: Graph, count: int, is_pipelined: bool = False) -> Graph:
    if count == 1:
        return step
    if count > (rows := evaluate(batch_size(step), step.sizes)):
        raise OptionError(f"--micro-batches is {count}, but the batch has only {rows} rows.")
    return _Cutter(step, count, is_pipelined).result()


def _is_costly(weight: Weight) -> bool:
    """Whether reading it together with the data begins the model's real work. A frozen vector,
    such as the weights of the classes, is no more than a constant."""
    is_matrix = sum(size != 1 for size in weight.value.shape) > 1
    return weight.value.is_float and (weight.trainable or is_matrix)


class _Cutter:
    """A value of the step may exist in three forms, each of which is made when it is asked for."""

    def __init__(self, step: Graph, count: int, is_pipelined: bool) -> None:
        self._is_pipelined = is_pipelined
        self._step, self._count, self._b = step, count, Rewriter(step)
        self._factored = FactoredGraph.of(step)
        starts = [(value.name, 0) for value in batched_inputs(step)]
        self._places = linked_places(self._factored, starts)
        self._batch_factor = dict(sorted(self._places, reverse=True))
        """For each value that has the batch, which of its factors that is."""
        self._before = {value.name: value for value in step.arguments}
        """For the whole batch, and known before the first micro-batch."""
        self._each: dict[str, Value] = {}
        """One micro-batch's rows or, for a value without the batch, its term of a sum."""
        self._after: dict[str, Value] = {}
        """For the whole batch, and known after the last micro-batch."""
        self._origins: dict[str, Origin] = {}
        self._summed_by: dict[str, Node] = {}

    def result(self) -> Graph:
        step = self._step
        of_data = step.depending_on(value.name for value in batched_inputs(step))
        of_weights = step.depending_on(name for name, w in step.weights.items() if _is_costly(w))
        for index, node in enumerate(step.nodes):
            reads = {value.name for value in node.inputs}
            self._add(index, node, early=not (reads & of_data and reads & of_weights))
        groups = {
            kind: {name: self._complete(value) for name, value in getattr(step, kind).items()}
            for kind in ("outputs", "updates", "gradients")
        }
        graph = without_dead_code(self._b.result(sizes={**step.sizes, MICRO: 0}, **groups))
        return replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: node.origin.when)))

    def _add(self, index: int, node: Node, early: bool) -> None:
        """An `early` node is cheap enough to run for the whole batch, if that is needed."""
        has_rows = any(value.name in self._batch_factor for value in node.inputs + node.outputs)
        sums = [i for i, value in enumerate(node.inputs) if value.name in self._summed_by]
        splits = has_rows and self._splits_batch(index) and not sums
        if node.origin.phase == Phase.UPDATE:
            self._add_after(node)
        elif early:
            by_rows = splits and all(value.name in self._batch_factor for value in node.outputs)
            self._add_before(node, _WHOLE_BATCH * by_rows)
            if by_rows:
                self._add_each(node)
        elif splits:
            self._add_each(node)
            sums_made = (v.name for v in node.outputs if v.name not in self._batch_factor)
            self._summed_by |= dict.fromkeys(sums_made, node)
        elif has_rows:
            raise MixesRows(self._summed_by[node.inputs[sums[0]].name] if sums else node)
        else:
            (self._add_each if self._passes_sum(index, sums) else self._add_after)(node)
            cause = self._summed_by[node.inputs[sums[0]].name] if sums else node
            self._summed_by |= {value.name: cause for value in node.outputs}

    def _splits_batch(self, index: int) -> bool:
        """Whether one factor of the node's rule is the batch wherever its operands have it."""
        node, factoring = self._step.nodes[index], self._factored.factorings[index]
        found = [p for p in factor_places(self._factored, index) if p and p[0] in self._places]
        values = node.inputs + node.outputs
        with_rows = [(v.name, self._batch_factor[v.name]) for v in values if self._has_rows(v)]
        adds_up = factoring.reduction == "sum" or all(map(self._has_rows, node.outputs))
        return adds_up and len(found) == 1 and found[0] == with_rows

    def _passes_sum(self, index: int, sums: Sequence[int]) -> bool:
        """Views and additions take terms, so that a tied weight needs only one accumulator.

        In a pipeline its terms may be on different stages, so they are added only at the end.
        """
        node = self._step.nodes[index]
        return (
            tuple(sums) in self._factored.factorings[index].linear
            and len(sums) == len(node.inputs)
            and not (self._is_pipelined and len(sums) > 1)
            and all(v.name in self._each and v.size == node.outputs[0].size for v in node.inputs)
        )

    def _has_rows(self, value: Value) -> bool:
        return value.name in self._batch_factor

    def _keep(self, node: Node, section: Section) -> None:
        node = replace(node, origin=replace(node.origin, section=section))
        self._origins |= {value.name: node.origin for value in node.outputs}
        self._b.keep(node)

    def _add_before(self, node: Node, suffix: str) -> None:
        inputs = tuple(self._before[value.name] for value in node.inputs)
        outputs = tuple(replace(value, name=value.name + suffix) for value in node.outputs)
        self._before |= {old.name: new for old, new in zip(node.outputs, outputs, strict=True)}
        self._keep(
            replace(node, name=node.name + suffix, inputs=inputs, outputs=outputs), Section.SETUP
        )

    def _add_each(self, node: Node) -> None:
        inputs = tuple(map(self._for_micro_batch, node.inputs))
        boxes = [[self._box(value) for value in side] for side in (node.inputs, node.outputs)]
        attrs = {**node.attrs, **(node.op.localize(node.attrs, *boxes) if node.op.localize else {})}
        pairs = zip(node.outputs, boxes[1], strict=True)
        outputs = tuple(replace(value, shape=box.shape) for value, box in pairs)
        self._each |= {value.name: value for value in outputs}
        section = Section.FORWARD if node.origin.phase == Phase.FORWARD else Section.BACKWARD
        self._keep(replace(node, inputs=inputs, outputs=outputs, attrs=attrs), section)
        for value in outputs:  # at once, so that the term can be freed; unread ones are dropped
            if not self._has_rows(value):
                total = self._collect(value, ACCUMULATE.name, dtype=widened(value.dtype).name)
                self._after[value.name] = total.value

    def _add_after(self, node: Node) -> None:
        if node.op.name == "Cast" and node.inputs[0].name in self._each:
            total = self._after.get(node.inputs[0].name)
            if total and total.dtype == node.outputs[0].dtype:  # the accumulator is wide already
                self._after[node.outputs[0].name] = total
                return
        if node.origin.phase == Phase.UPDATE and any(map(self._has_rows, node.inputs)):
            raise MixesRows(node)
        self._after |= {value.name: value for value in node.outputs}
        self._keep(replace(node, inputs=tuple(map(self._complete, node.inputs))), Section.FINISH)

    def _box(self, value: Value) -> Box:
        """The part of a value that belongs to one micro-batch."""
        factors = self._factored.shapes[value.name]
        ranges = [
            chunk(size, self._count, symbol(MICRO))
            if number == self._batch_factor.get(value.name)
            else (0, size)
            for number, size in enumerate(size for sizes in factors for size in sizes)
        ]
        return Box(factors, tuple(at for at, _ in ranges), tuple(size for _, size in ranges))

    def _batch_axis(self, value: Value) -> tuple[int, bool]:
        """The dimension that has the batch, and whether the batch is its outermost factor."""
        factors = self._factored.shapes[value.name]
        owners = ((axis, not at) for axis, sizes in enumerate(factors) for at in range(len(sizes)))
        return next(islice(owners, self._batch_factor[value.name], None))

    def _for_micro_batch(self, value: Value) -> Value:
        if value.name in self._each or not self._has_rows(value):
            return self._each.get(value.name) or self._before[value.name]
        whole, box = Tensor(self._b, self._before[value.name]), self._box(value)
        axis, outermost = self._batch_axis(value)
        with self._b.naming(f"{value.name}/rows", Origin(section=Section.FORWARD)):
            if outermost:
                start, count = box.offset(axis), box.shape[axis]
            else:
                whole, axis = whole.reshape(box.factored_shape), self._batch_factor[value.name]
                start, count = box.starts[axis], box.extents[axis]
            rows = whole.apply(MICRO_BATCH.name, axis=axis, start=start, count=count)
            self._each[value.name] = rows.reshape(box.shape).value
        return self._each[value.name]

    def _collect(self, each: Value, op: str, **attrs: object) -> Tensor:
        with self._b.naming(f"{each.name}/{op}", self._origins[each.name]):
            return Tensor(self._b, each).apply(op, **attrs)

    def _complete(self, value: Value) -> Value:
        """The value for the whole batch."""
        if value.name in self._before:
            return self._before[value.name]
        if value.name not in self._after:
            axis, outermost = self._batch_axis(value)
            if not outermost:
                raise MixesRows(self._step.producers[value.name])
            size = value.shape[axis]
            rows = self._collect(
                self._each[value.name], JOIN_MICRO_BATCHES.name, axis=axis, size=size
            )
            self._after[value.name] = rows.value
        total = Tensor(self._b, self._after[value.name])
        origin = replace(self._step.producers[value.name].origin, section=Section.FINISH)
        with self._b.naming(f"{value.name}/Cast", origin):
            return total.cast(value.dtype).value
