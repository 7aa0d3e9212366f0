"""Lowers a plan to local kernels and collectives: one program for all ranks.

In the program, a trained weight is the part that the rank updates, at full precision. Its gradient
ends up in the same box. So the update can be left to any optimizer.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from opgraph.build.rewrite import Rewriter
from opgraph.ir.box import Box, coordinate
from opgraph.ir.graph import Node, Origin, Phase, Section, Value
from opgraph.ir.program import Program
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import LOCAL_SLICE
from opgraph.ops.micro_batches import is_repeated
from opgraph.structure.chunks import by_section
from strategy.layouts.halo import Exchange, Halo, halo_of
from strategy.layouts.layout import Layout
from strategy.layouts.redistribution import LOCAL, Step, redistribute
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan

_LARGEST_KEPT_COPY = 32 << 10
"""Bytes. A larger gathered copy is made again for the backward pass, instead of being kept."""
_SHARING_PHASE = {Phase.RECOMPUTE: Phase.BACKWARD}
"""Recomputation runs within the backward pass, so the two share their copies."""


def _local(value: Value, layout: Layout) -> Value:
    return Value(value.name, value.dtype, layout.box.shape)


def _localized(node: Node, inputs: Sequence[Box], outputs: Sequence[Box]) -> Node:
    """The node with the attributes of a device that holds these boxes of its operands."""
    if not node.op.localize:
        return node
    return replace(node, attrs={**node.attrs, **node.op.localize(node.attrs, inputs, outputs)})


def _once(origin: Origin) -> Origin:
    """Where to use a value that is not new in each micro-batch, such as an accumulator's sum."""
    return replace(origin, section=Section.FINISH) if origin.section.is_repeated else origin


def _dropout_streams(plan: Plan) -> dict[Node, dict[str, Any]]:
    """Further attributes of attention with dropout, whose masks a GPU's kernel draws itself.

    The kernel's mask follows from its `stream` and from positions within the shard. The stream
    names the forward node and the shard, so replicas draw alike and other shards do not. A node is
    `resharded` if its gradient or its recomputed copy has other shards. It needs the graph's masks.
    """
    families: dict[str, dict[Node, Box]] = defaultdict(dict)
    for node, sharding in zip(plan.graph.nodes, plan.shardings, strict=True):
        if node.op.is_attention and node.attrs["dropout"]:
            families[node.origin.forward or node.name][node] = sharding.inputs[0].box
    attrs: dict[Node, dict[str, Any]] = {}
    for name, boxes in families.items():
        first, *others = boxes.values()
        stream = {"stream": (zlib.crc32(name.encode()), *first.starts)}
        is_alike = all(box == first for box in others)
        attrs |= dict.fromkeys(boxes, stream if is_alike else {"resharded": True})
    return attrs


class _Lowering:
    def __init__(self, plan: Plan) -> None:
        self.plan, graph = plan, plan.graph.detached()
        self._made: dict[str, Layout] = {v.name: plan.held[v.name] for v in graph.arguments}
        self._copies: dict[Hashable, Value] = {}
        self._held, self._steps = dict(plan.held), cache(redistribute)
        self._streams = _dropout_streams(plan)
        for name, gradient in graph.gradients.items():
            layout = plan.parameters.get(name)
            if layout and layout.factors == plan.held[gradient.name].factors:
                self._held[gradient.name] = layout
        self._parameter_of = {graph.masters.get(name, name): name for name in plan.parameters}
        """For each weight that the optimizer trains, the program's name for it. A master copy
        takes the place and the name of its rounded weight."""

        def placed(value: Value) -> Value:
            return _local(value, plan.held[value.name])

        weights = {
            name: replace(weight, value=placed(weight.value))
            for name, weight in graph.weights.items()
            if name not in self._parameter_of or name in plan.parameters
        }
        for trained, name in self._parameter_of.items():
            value = Value(name, graph.at_rest(trained).dtype, plan.parameters[name].box.shape)
            weights[name] = replace(weights[name], value=value, own_dtype=None)
        self._b = Rewriter(replace(graph, inputs=tuple(map(placed, graph.inputs)), weights=weights))

    def program(self) -> Program:
        graph, held = self.plan.graph, self._held
        resting = {**held, **self.plan.parameters}
        news = {name: new for name, new in graph.updates.items() if name in self._b.graph.weights}
        news |= {name: graph.updates[master] for name, master in graph.masters.items()}
        updated = {value.name: name for name, value in news.items()}
        collected = {value.name for value in (*graph.outputs.values(), *graph.gradients.values())}
        new_weights: dict[str, Value] = {}
        for node, sharding in zip(graph.nodes, self.plan.shardings, strict=True):
            origin = replace(node.origin, planned=node.name)
            self._lower_node(node, sharding, origin)
            after = origin if is_repeated(node) else _once(origin)
            for value in node.outputs:  # at once, so that the local result can be freed
                if value.name in updated:
                    weight = updated[value.name]
                    new_weights[weight] = self._fetch(value, resting[weight], after)
                if value.name in collected or (
                    origin.section == Section.SETUP and value.name in held
                ):
                    self._fetch(value, held[value.name], after)
        last = (
            Origin(section=Section.FINISH)
            if any(n.origin.section for n in graph.nodes)
            else Origin()
        )
        outputs = {name: self._fetch(v, held[v.name], last) for name, v in graph.outputs.items()}
        wanted = {n: self.plan.parameters.get(n, held[v.name]) for n, v in graph.gradients.items()}
        gradients = {
            name: self._moved(self._fetch(v, held[v.name], last), held[v.name], wanted[name], last)
            for name, v in graph.gradients.items()
        }
        updates = {
            name: new_weights.get(name) or self._fetch(v, resting[name], last)
            for name, v in news.items()
        }
        local = self._b.result(outputs=outputs, updates=updates, gradients=gradients)
        return Program(
            self.plan.mesh,
            by_section(replace(local, nodes=local.needed_for(local.results))),
            {value.name: resting[value.name].box for value in local.arguments},
            {name: held[value.name].box for name, value in graph.outputs.items()},
            {name: layout.box for name, layout in wanted.items()},
        )

    def _lower_node(self, node: Node, sharding: Sharding, origin: Origin) -> None:
        pairs = zip(node.inputs, sharding.inputs, strict=True)
        inputs = tuple(self._fetch(value, layout, origin) for value, layout in pairs)
        outputs = tuple(map(_local, node.outputs, sharding.outputs))
        attrs = {**node.attrs, **self._streams[node]} if node in self._streams else node.attrs
        local = Node(node.name, node.op, inputs, outputs, attrs, origin)
        if halo := halo_of(node, sharding):
            self._keep_with_halo(local, halo)
        else:
            boxes = ([x.box for x in side] for side in (sharding.inputs, sharding.outputs))
            self._b.keep(_localized(local, *boxes))
        self._made |= {
            v.name: layout for v, layout in zip(node.outputs, sharding.outputs, strict=True)
        }

    def _keep_with_halo(self, node: Node, halo: Halo) -> None:
        """Add a node between the exchanges of its inputs' halos and the cropping of its result."""
        origin = replace(node.origin, composite="")

        def fetched(value: Value, exchange: Exchange) -> Value:
            if exchange.have == exchange.want:
                return value
            x, boxes = Tensor(self._b, value), exchange._asdict()
            with self._b.naming(f"{node.name}/halo", origin):
                if halo.is_local(exchange):
                    return x.apply("LocalSlice", **boxes).value
                return x.apply("AllToAllv", axes=halo.axes, **boxes).value

        inputs = tuple(map(fetched, node.inputs, halo.inputs))
        (kept,), (have, want) = node.outputs, halo.output
        made = kept if have == want else Value(f"{kept.name}/halo", kept.dtype, have.shape)
        local = replace(node, inputs=inputs, outputs=(made,), attrs={**node.attrs, **halo.attrs})
        self._b.keep(_localized(local, [each.want for each in halo.inputs], [have]))
        if made is not kept:
            boxes = halo.output._asdict()
            self._b.keep(Node(f"{node.name}/crop", LOCAL_SLICE, (made,), (kept,), boxes, origin))

    def _fetch(self, value: Value, layout: Layout, origin: Origin) -> Value:
        """`value` in `layout`, by way of its held layout, which is reached only once.

        Copies beyond that serve one phase if they are large, or if they are of a trained weight.
        """
        made, graph = self._made[value.name], self.plan.graph
        if value.name in self._parameter_of and origin.phase == Phase.UPDATE:
            name = self._parameter_of[value.name]
            parameter = self._b.graph.weights[name].value
            return self._moved(parameter, self.plan.parameters[name], layout, origin)
        if value.name in self.plan.parameters:
            local = self._working_copy(value, origin)
        else:
            local = _local(value, made)
        if layout == made:
            return local
        via = self._held.get(value.name, made)
        to_held = self._steps(made, via)
        maker = graph.producers.get(value.name)
        # In a pipeline each chunk makes its own copies of what is new in each micro-batch.
        is_own, is_new = origin.section.is_repeated, maker is not None and is_repeated(maker)
        makers_chunk = maker.origin.chunk if maker else 0
        lifetime: Hashable = None
        for number, step in enumerate(to_held + self._steps(via, layout)):
            if number >= len(to_held) and (
                value.name in graph.updates or self._is_large(value, step)
            ):
                lifetime = _SHARING_PHASE.get(origin.phase, origin.phase), origin.section
            chunk = origin.chunk if is_own and (is_new or number >= len(to_held)) else makers_chunk
            if (key := (value.name, step.target, lifetime, chunk)) not in self._copies:
                with self._b.naming(f"{value.name}/{step.op}", replace(origin, composite="")):
                    self._copies[key] = self._move(Tensor(self._b, local), step).value
            local = self._copies[key]
        return local

    def _working_copy(self, weight: Value, reader: Origin) -> Value:
        """A trained weight in the dtype and the layout in which the plan holds it.

        Where the parameter differs from that, it is rounded and moved once in each step.
        """
        if weight.name not in self._copies:
            section = Section.SETUP if reader.section else Section.WHOLE
            origin = replace(reader, phase=Phase.FORWARD, section=section, composite="", forward="")
            parameter = Tensor(self._b, self._b.graph.weights[weight.name].value)
            with self._b.naming(f"{weight.name}/Cast", origin):
                rounded = parameter.cast(weight.dtype)
            layouts = self.plan.parameters[weight.name], self._held[weight.name]
            self._copies[weight.name] = self._moved(rounded.value, *layouts, origin, weight.name)
        return self._copies[weight.name]

    def _moved(
        self, local: Value, source: Layout, target: Layout, origin: Origin, label: str = ""
    ) -> Value:
        """A copy of its own in another layout, which may even cut dimensions into other factors."""
        if source.factors == target.factors:
            steps = self._steps(source, target)
        else:
            have, want = (Layout.replicated(each.mesh, each.factors) for each in (source, target))
            steps = redistribute(source, have) + redistribute(want, target)
        for step in steps:
            with self._b.naming(f"{label or local.name}/{step.op}", replace(origin, composite="")):
                local = self._move(Tensor(self._b, local), step).value
        return local

    def _is_large(self, value: Value, step: Step) -> bool:
        """Whether a step makes a copy that is not small. A pending sum is reduced only once."""
        if step.op in LOCAL or step.source.pending:
            return False
        elements = prod(step.target.largest_shape(self.plan.graph.sizes))
        return elements * value.dtype.itemsize > _LARGEST_KEPT_COPY

    @staticmethod
    def _move(x: Tensor, step: Step) -> Tensor:
        if step.op == "KeepFirst":
            # To make a replicated value a pending sum, zero all copies but one. For a maximum or
            # minimum keep them all, since a zero could change the result.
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
