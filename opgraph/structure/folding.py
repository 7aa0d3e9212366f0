"""Folds a deep model, so that pricing a plan takes about as long whatever the model's depth.

A *folded* graph leaves out most of the model's identical layers. Each layer that it keeps stands
for a *group* of consecutive ones, which the origins of its nodes name. The first and the last layer
always stand for themselves alone, since their neighbours differ from the others'.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from opgraph.build.rewrite import without_dead_code
from opgraph.ir.graph import Graph, Node, Value
from opgraph.structure.layers import layer_paths

_MOST_UNLIKE = 4
"""Numbered layers outside the run of identical ones. A model with more is not folded."""


class LayerGroup(NamedTuple):
    """Consecutive identical layers, for which one layer of a folded graph stands."""

    first: int
    layers: int


def modules_stood_for(graph: Graph) -> dict[str, list[str]]:
    """For each folded layer and each module in it, the modules of the model that it stands for."""
    paths = layer_paths({node.origin.scope for node in graph.nodes})
    copies = {node.origin.scope: node.origin.copies for node in graph.nodes}
    found = {}
    for scope, count in copies.items():
        layer = paths[scope].layer
        if count > 1 and (parts := re.fullmatch(r"(.*?)(\d+)(\D*)", layer)):
            layers = [f"{parts[1]}{int(parts[2]) + more}{parts[3]}" for more in range(count)]
            found[layer] = layers
            found[scope] = [each + scope.removeprefix(layer) for each in layers]
    return found


class Stack:
    """The numbered layers of an imported model, and the longest run of them that are identical."""

    def __init__(self, model: Graph) -> None:
        self.model = model
        self._paths = layer_paths({node.origin.scope for node in model.nodes})
        self._nodes: dict[str, list[Node]] = {}
        for node in model.nodes:
            if layer := self._layer(node):
                self._nodes.setdefault(layer, []).append(node)
        self.names = list(self._nodes)
        """Of the layers, in the order in which they run."""
        self._places = {
            value.name: (number, place)
            for number, nodes in enumerate(self._nodes.values())
            for place, value in enumerate(value for node in nodes for value in node.outputs)
        }
        self.run = self._longest_run()

    def __len__(self) -> int:
        return len(self.names)

    @property
    def can_fold(self) -> bool:
        return len(self.run) > 2 and len(self) - len(self.run) <= _MOST_UNLIKE

    def groups(self, firsts: Collection[int] = ()) -> list[LayerGroup]:
        """The fewest groups, if one must begin at each of the layers `firsts`."""
        alone = (number for number in range(len(self) + 1) if number not in self.run[1:-1])
        return [LayerGroup(low, high - low) for low, high in pairwise(sorted({*alone, *firsts}))]

    def folded(self, depth: int) -> Graph:
        """The model with `depth` layers. Those left out come just before the last of the run."""
        last = self.run[-1]
        if not (dropped := self.names[last - (len(self) - depth) : last]):
            return self.model
        before, gone = self._nodes[self.names[last - len(dropped) - 1]], set(dropped)
        results = [value for node in before for value in node.outputs]

        def rewired(value: Value) -> Value:
            number, place = self._places.get(value.name, (None, 0))
            return results[place] if number == last - 1 else value

        nodes = (
            replace(node, inputs=tuple(map(rewired, node.inputs)))
            for node in self.model.nodes
            if self._layer(node) not in gone
        )
        folded = without_dead_code(replace(self.model, nodes=tuple(nodes)))
        # A role without a weight would count as a tensor that is not trained.
        trained = {name for name, weight in self.model.weights.items() if weight.trainable}
        left_out = trained - folded.weights.keys()
        roles = {name: role for name, role in folded.roles.items() if name not in left_out}
        return replace(folded, roles=roles)

    def kept(self, depth: int) -> list[str]:
        """The names of the layers of `folded(depth)`."""
        last = self.run[-1]
        return self.names[: last - (len(self) - depth)] + self.names[last:]

    def marked(self, step: Graph, groups: Sequence[LayerGroup]) -> Graph:
        """A step of the model folded to these groups, with each node's group in its origin.

        The node's module becomes that of the group's first layer.
        """
        of_layer = dict(zip(self.kept(len(groups)), groups, strict=True))

        def in_group(node: Node, layer: str) -> Node:
            scope = self.names[of_layer[layer].first] + node.origin.scope.removeprefix(layer)
            origin = replace(node.origin, scope=scope, layers=tuple(of_layer[layer]))
            return Node(node.name, node.op, node.inputs, node.outputs, node.attrs, origin)

        nodes = (in_group(n, layer) if (layer := self._layer(n)) else n for n in step.nodes)
        return replace(step, nodes=tuple(nodes))

    def role(self, node: Node) -> str:
        """The node's module, without the number of its layer."""
        path = self._paths.get(node.origin.scope)
        return path.role if path else node.origin.scope

    def _layer(self, node: Node) -> str:
        path = self._paths.get(node.origin.scope)
        return path.layer if path else ""

    def _longest_run(self) -> range:
        """No layer of it but the last may be read by anything but the next."""
        numbers = {name: number for number, name in enumerate(self.names)}
        wanted = {self._places[v.name][0] for v in self.model.results if v.name in self._places}
        for node in self.model.nodes:
            reader = numbers.get(self._layer(node), -2)
            makers = (self._places[v.name][0] for v in node.inputs if v.name in self._places)
            wanted.update(maker for maker in makers if maker not in (reader, reader - 1))
        runs = [range(0)]
        for _, alike in groupby(range(len(self)), key=self._structure):
            first, *others = alike
            end = min((number for number in (first, *others) if number in wanted), default=None)
            runs.append(range(first, 1 + (first + len(others) if end is None else end)))
        return max(runs, key=len)

    def _structure(self, number: int) -> Hashable:
        """Equal for layers that differ only in their own weights and in their constants."""
        model, name = self.model, self.names[number]

        def source(value: Value) -> Hashable:
            maker, place = self._places.get(value.name, (None, 0))
            if maker in (number, number - 1):
                return maker == number, place
            readers = model.consumers[value.name]
            if value.name in model.weights and all(self._layer(n) == name for n in readers):
                return model.weights[value.name].trainable, len(readers)
            return value.name

        return tuple(
            (
                self.role(node),
                node.outputs[0].type if node.op.name == "Constant" else node.signature,
                *map(source, node.inputs),
            )
            for node in self._nodes[name]
        )
