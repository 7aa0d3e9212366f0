"""Gives a stored training plan a rate that is fed at each step, weight decay and clipping.

The plan's update is built anew, and each weight is updated in the layout in which it was before.
So none of the three needs another search, whichever passes made the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.ir.dtypes import FLOAT32
from opgraph.ir.graph import Node, Origin, Phase, Section, Value, written_name
from opgraph.ir.tensor import Tensor
from opgraph.training.step import Optimizer, Training
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan

RATE = "optimizer/rate"
"""The input that gives a step its learning rate."""
GRADIENT_NORM = "gradient_norm"
"""With clipping, the output that holds the length of the whole gradient before it is clipped."""

_NORM_EPSILON = 1e-6
"""As in PyTorch's `clip_grad_norm_`."""


def with_controls(
    plan: Plan, training: Training, weight_decay: float | None, clip_norm: float | None
) -> Plan:
    return _Rebuilder(plan).rebuilt(training, weight_decay, clip_norm)


class _Rebuilder(Rewriter):
    """Builds on a plan's graph without its update, and gives every new node a sharding."""

    def __init__(self, plan: Plan) -> None:
        self._plan, step = plan, plan.graph
        forward = {n: v for n, v in step.updates.items() if not step.is_state(v.name)}
        kept = without_dead_code(replace(step, updates=forward))
        updated = {name: step.weights[name] for name in (*step.gradients, *step.masters.values())}
        super().__init__(replace(kept, weights={**kept.weights, **updated}))
        self._shardings = dict(zip(step.nodes, plan.shardings, strict=True))
        self._scalar = Layout.replicated(plan.mesh, ())
        self._section = Section.FINISH if step.nodes[0].origin.section else Section.WHOLE
        self._layout_of: Callable[[Value], Layout] = lambda value: self._scalar
        self._held = {name: plan.held[name] for name in self.graph.values.keys() & plan.held.keys()}

    def rebuilt(self, training: Training, decay: float | None, clip_norm: float | None) -> Plan:
        step = self._plan.graph
        optimizer = Optimizer(self, training, self.input(RATE, ()), decay)
        outputs, scale = dict(step.outputs), None
        for node in self.graph.nodes:
            self.keep(node)
        if clip_norm:
            with self.naming(GRADIENT_NORM, Origin("optimizer", phase=Phase.UPDATE)):
                norm = self._gradient_norm()
                scale = (clip_norm / (norm + _NORM_EPSILON)).apply("Min", 1.0)
            outputs[GRADIENT_NORM] = norm.value
        for name in step.gradients:
            self._update(name, optimizer, scale)
        graph = self.result(outputs=outputs, updates={**self.graph.updates, **optimizer.updates})
        for value in (*graph.arguments, *outputs.values()):
            self._held.setdefault(value.name, self._plan.held.get(value.name, self._scalar))
        shardings = tuple(self._shardings[node] for node in graph.nodes)
        return replace(self._plan, graph=graph, shardings=shardings, held=self._held)

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        if node not in self._shardings:
            node = replace(node, origin=replace(node.origin, section=self._section))
            inputs, outputs = (tuple(map(self._layout_of, x)) for x in (node.inputs, node.outputs))
            self._shardings[node] = Sharding(inputs, outputs)
        return super()._append(node)

    @contextmanager
    def _placing(self, layout_of: Callable[[Value], Layout]) -> Iterator[None]:
        """Nodes that are added in the block read and write their values in these layouts."""
        outer, self._layout_of = self._layout_of, layout_of
        try:
            yield
        finally:
            self._layout_of = outer

    def _update(self, name: str, optimizer: Optimizer, scale: Tensor | None) -> None:
        step, held = self._plan.graph, self._plan.held
        holder = step.masters.get(name, name)
        old = step.producers[step.updates[holder].name]
        layout = self._shardings[old].outputs[old.outputs.index(step.updates[holder])]
        layout = layout.with_pending(())

        def layout_of(value: Value) -> Layout:
            return layout if value.rank else self._scalar

        gradient = Tensor(self, step.gradients[name])
        origin = Origin(old.origin.scope, phase=Phase.UPDATE, chunk=old.origin.chunk)
        with self.naming(f"{name}.update", origin):
            if (factors := held[gradient.value.name].factors) != layout.factors:
                # Two readers cut a dimension in ways that contradict each other.
                have, want = (Layout.replicated(layout.mesh, x) for x in (factors, layout.factors))
                gradient = self._changing(gradient, have, want, shape=gradient.shape)
            with self._placing(layout_of):
                gradient = gradient * scale.cast(gradient.dtype) if scale else gradient
                weight = step.weights[holder].value
                start = step.updates.get(written_name(name), weight)
                new = optimizer.update(Tensor(self, weight), gradient, name, Tensor(self, start))
                optimizer.updates[name] = new.cast(step.weights[name].value.dtype).value

    def _changing(
        self, x: Tensor, before: Layout, after: Layout, op: str = "Reshape", **attrs: object
    ) -> Tensor:
        """Apply an operator that reads `x` in one layout, and gives its result in another."""
        with self._placing(lambda value: before if value == x.value else after):
            return x.apply(op, **attrs)

    def _gradient_norm(self) -> Tensor:
        """Every device adds up the squares of its shards, and one reduction gives the total.

        In a pipeline each gradient counts on one stage, and the stages exchange their sums.
        """
        step, stages = self._plan.graph, self._plan.rewrites.stages
        pending = self._scalar.with_pending([a for a, n in enumerate(self._plan.mesh) if n > 1])
        by_stage: dict[int, list[Value]] = {}
        for gradient in step.gradients.values():
            maker = step.producers.get(gradient.name)
            by_stage.setdefault(maker.origin.chunk % stages if maker else 0, []).append(gradient)
        with self._placing(lambda value: pending):
            totals = []
            for stage, gradients in by_stage.items():
                origin = Origin("optimizer", phase=Phase.UPDATE, chunk=stage, on_one_stage=True)
                with self.naming(GRADIENT_NORM, origin):
                    totals.append(reduce(Tensor.__add__, map(self._sum_of_squares, gradients)))
            total = reduce(Tensor.__add__, totals)
        return total.apply("Sqrt")

    def _sum_of_squares(self, gradient: Value) -> Tensor:
        """Rows are summed first, since that kernel works in blocks and stores no squares."""
        layout, x = self._plan.held[gradient.name], Tensor(self, gradient)
        with self._placing(lambda value: layout):
            x = x.cast(FLOAT32)
            x = x * x
        if not x.rank:
            return x
        for first in dict.fromkeys((x.rank - 1, 0)):
            summed = _summed(layout, first)
            x = self._changing(x, layout, summed, "ReduceSum", axes=range(first, x.rank))
            layout = summed
        return self._changing(x, layout, self._scalar.with_pending(layout.pending), shape=())


def _summed(layout: Layout, first: int) -> Layout:
    """The layout of a tensor's sum over its dimensions from `first` on."""
    kept, count = sum(map(len, layout.factors[:first])), len(layout.factors) - first
    factors = (*layout.factors[:first], *[(1,)] * count)
    result = replace(layout, factors=factors, axes=(*layout.axes[:kept], *[()] * count))
    return result.with_pending(sum(layout.axes[kept:], layout.pending))
