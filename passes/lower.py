"""Lowers a plan to local kernels and collectives: one program for all ranks."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from opgraph.build.rewrite import Rewriter
from opgraph.ir.box import coordinate
from opgraph.ir.graph import Node, Origin, Value
from opgraph.ir.program import Program
from opgraph.ir.tensor import Tensor
from strategy.layouts.layout import Layout
from strategy.layouts.redistribution import Step, redistribute
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan


def _local(value: Value, layout: Layout) -> Value:
    return replace(value, shape=layout.box.shape)


class _Lowering:
    def __init__(self, plan: Plan) -> None:
        self.plan, graph = plan, plan.graph.detached()
        self._made: dict[str, Layout] = {v.name: plan.held[v.name] for v in graph.arguments}
        self._copies: dict[Hashable, Value] = {}

        def placed(value: Value) -> Value:
            return _local(value, plan.held[value.name])

        weights = {name: replace(w, value=placed(w.value)) for name, w in graph.weights.items()}
        self._b = Rewriter(replace(graph, inputs=tuple(map(placed, graph.inputs)), weights=weights))

    def program(self) -> Program:
        graph, held = self.plan.graph, self.plan.held
        updated = {value.name: name for name, value in graph.updates.items()}
        collected = {value.name for value in (*graph.outputs.values(), *graph.probes.values())}
        for node, sharding in zip(graph.nodes, self.plan.shardings, strict=True):
            origin = replace(node.origin, planned=node.name)
            self._lower_node(node, sharding, origin)
            for value in node.outputs:  # at once, so that the local result can be freed
                if value.name in updated:
                    self._fetch(value, held[updated[value.name]], origin)
                if value.name in collected:
                    self._fetch(value, held[value.name], origin)
        outputs, probes = (
            {name: self._fetch(v, held[v.name], Origin()) for name, v in group.items()}
            for group in (graph.outputs, graph.probes)
        )
        updates = {name: self._fetch(v, held[name], Origin()) for name, v in graph.updates.items()}
        return Program(
            self.plan.mesh,
            self._b.result(outputs=outputs, updates=updates, probes=probes),
            {value.name: held[value.name].box for value in graph.arguments},
            {name: held[value.name].box for name, value in graph.outputs.items()},
            {name: held[value.name].box for name, value in graph.probes.items()},
        )

    def _lower_node(self, node: Node, sharding: Sharding, origin: Origin) -> None:
        pairs = zip(node.inputs, sharding.inputs, strict=True)
        inputs = tuple(self._fetch(value, layout, origin) for value, layout in pairs)
        attrs = dict(node.attrs)
        if node.op.localize:
            boxes = (
                [layout.box for layout in side] for side in (sharding.inputs, sharding.outputs)
            )
            attrs |= node.op.localize(node.attrs, *boxes)
        outputs = tuple(map(_local, node.outputs, sharding.outputs))
        self._b.keep(Node(node.name, node.op, inputs, outputs, attrs, origin))
        self._made |= {
            v.name: layout for v, layout in zip(node.outputs, sharding.outputs, strict=True)
        }

    def _fetch(self, value: Value, layout: Layout, origin: Origin) -> Value:
        """`value` in `layout`, by way of its held layout. No copy is made twice."""
        made = self._made[value.name]
        local = _local(value, made)
        if layout == made:
            return local
        # A weight that is gathered for use is not kept from the forward pass for the backward one.
        phase = origin.phase if value.name in self.plan.graph.updates else None
        via = self.plan.held.get(value.name, made)
        for step in redistribute(made, via) + redistribute(via, layout):
            if (key := (value.name, step.target, phase)) not in self._copies:
                with self._b.naming(f"{value.name}/{step.op}", replace(origin, composite="")):
                    self._copies[key] = self._move(Tensor(self._b, local), step).value
            local = self._copies[key]
        return local

    @staticmethod
    def _move(x: Tensor, step: Step) -> Tensor:
        if step.op == "KeepFirst":
            # Every copy is a term of a maximum or minimum, and a zero would not be.
            axes = step.axes if step.target.reduction == "sum" else ()
            return x.apply(step.op, position=sum(map(coordinate, axes)))
        boxes = {"have": step.source.box, "want": step.target.box}
        if step.op == "LocalSlice":
            return x.apply(step.op, **boxes)
        if step.op == "Receive":
            x = x.apply("Send", axes=step.axes, **boxes)
        reduces = step.op in ("AllReduce", "ReduceScatter")
        reduction = {"reduction": step.source.reduction} if reduces else {}
        return x.apply(step.op, axes=step.axes, **reduction, **boxes)


def lower(plan: Plan) -> Program:
    return _Lowering(plan).program()
