"""Finds the layers of a model that repeat others, and leaves them out.

Two layers are of one *kind* if they differ only in the values of their weights and constants. A
*shortened* model keeps the first and the last layer of a stack, whose neighbours differ from the
others'. It also keeps the first two layers of each kind: the first makes whatever they share, such
as a mask, and the second stands for all the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from opgraph.build.rewrite import without_dead_code
from opgraph.ir.graph import Graph, Node, Value, Weight, floats_from
from opgraph.ops.dropout import HASH
from opgraph.structure.chunks import main_nodes
from opgraph.structure.layers import layer_paths

SHORTENED_FROM = 7
"""Layers. With fewer, planning all costs little more, and lets each be split in its own way."""


@dataclass(frozen=True, eq=False)
class Repeats:
    """What a shortened graph stands for. It is false for a graph that has all of its layers."""

    layers: Mapping[str, str] = field(default_factory=dict)
    """Each layer of the model, in order, with the layer of the graph that stands for it."""

    def __bool__(self) -> bool:
        return bool(self.layers)

    def layer_of(self, module: str) -> str:
        """Empty for a module outside the layers."""
        while module and module not in self.layers:
            module = module.rpartition(".")[0]
        return module

    def modules(self, module: str) -> list[str]:
        """The modules of the model for which one of the graph stands."""
        layer = self.layer_of(module)
        return [each + module.removeprefix(layer) for each in self._members.get(layer, [layer])]

    def count(self, node: Node) -> int:
        """For how many nodes of the model's step a node stands."""
        return len(self._members.get(self.layer_of(node.origin.scope), [""])) if self else 1

    def count_of_value(self, graph: Graph, name: str) -> int:
        if name in graph.producers:
            return self.count(graph.producers[name])
        return min(map(self.count, graph.consumers[name]), default=1)

    @cached_property
    def _members(self) -> dict[str, list[str]]:
        members = defaultdict(list)
        for layer, stand_in in self.layers.items():
            members[stand_in].append(layer)
        return dict(members)


class Layers:
    """The numbered layers of an imported model that work on the data, in their order."""

    def __init__(self, model: Graph) -> None:
        self._model = model
        self._paths = layer_paths({node.origin.scope for node in model.nodes})
        main = main_nodes(model)
        working = (node for node in model.nodes if node in main and not node.op.view)
        names = filter(None, (self._paths[node.origin.scope].layer for node in working))
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.names = list(self._numbers)
        self.nodes: list[list[Node]] = [[] for _ in self.names]
        for node in model.nodes:
            if self._number(node) >= 0:
                self.nodes[self._number(node)].append(node)
        self._makers = {
            v.name: n for n, nodes in enumerate(self.nodes) for x in nodes for v in x.outputs
        }
        self._results = {value.name for value in model.outputs.values()}

    def repeats(self, trained: Collection[str], marks: Mapping[str, Hashable]) -> Repeats:
        """Layers also differ in which weights are `trained`, in whether a gradient flows through
        them, and in the `marks` of their nodes, which are given by name."""
        active = floats_from(self._model.nodes, trained)
        alike: dict[Hashable, list[str]] = defaultdict(list)
        found = {}
        for number, name in enumerate(self.names):
            earlier = alike[self._kind(number, active, marks)]
            found[name] = name
            if self._can_be_bypassed(number) or not earlier:
                earlier.append(name)
                found[name] = earlier[:2][-1]
        return Repeats(found) if len(set(found.values())) < len(found) else Repeats()

    def shortened(self, repeats: Repeats) -> Graph:
        model, bypassed = self._model, dict[str, Value]()
        gone = {n for n, name in enumerate(self.names) if repeats.layers[name] != name}
        for number in sorted(gone):
            for taken, given in zip(self.carried(number), self.carried(number + 1), strict=True):
                bypassed[given.name] = bypassed.get(taken.name, taken)
        nodes = tuple(
            replace(node, inputs=tuple(bypassed.get(value.name, value) for value in node.inputs))
            for node in model.nodes
            if self._number(node) not in gone
        )
        updates = {k: v for k, v in model.updates.items() if self._makers.get(v.name) not in gone}
        short = without_dead_code(replace(model, nodes=nodes, updates=updates))
        # A role without a weight would count as a tensor that is not trained.
        left_out = model.weights.keys() - short.weights.keys()
        return replace(short, roles={k: v for k, v in model.roles.items() if k not in left_out})

    def lengthened(self, repeats: Repeats, weight: Callable[[Weight, str], Weight]) -> Graph | None:
        """The reverse of `shortened`, for a model whose repeated layers are exact copies. None if
        they cannot be, as when a layer draws random numbers. `weight` makes one like another."""
        model, following, latest = self._model, defaultdict(list), ""
        for layer, stand_in in repeats.layers.items():
            if layer == stand_in:
                latest = layer
            else:
                following[latest].append(layer)
        if not {*repeats.layers.values()} <= self._numbers.keys():
            return None
        copies: dict[Node, list[Node]] = defaultdict(list)
        """Under the node that they come before."""
        rewired: dict[Value, Value] = {}
        weights, roles = dict(model.weights), dict(model.roles)
        for before, layers in following.items():
            after = self._numbers[before] + 1
            given = self.carried(after) if after < len(self.names) else []
            for layer in layers:
                stand_in = repeats.layers[layer]
                number = self._numbers[stand_in]
                types = [[value.type for value in each] for each in (given, self.carried(number))]
                if not (given and types[0] == types[1] and self._can_be_copied(number)):
                    return None
                values = dict(zip(self.carried(number), given, strict=True))
                for node in self.nodes[number]:
                    for old in (v for v in node.inputs if v.name in model.weights):
                        if old.name.startswith(f"{stand_in}."):
                            name = layer + old.name.removeprefix(stand_in)
                            weights[name] = weight(model.weights[old.name], name)
                            values[old] = weights[name].value
                            roles[name] = replace(model.roles[old.name], parameter=name)
                    copies[self.nodes[after][0]].append(_copied(node, stand_in, layer, values))
                given = [values[value] for value in self.carried(number + 1)]
            rewired |= zip(self.carried(after), given, strict=True)
        nodes: list[Node] = []
        for node in model.nodes:
            nodes += copies.get(node, ())
            inputs = (
                rewired.get(v, v) if self._makers.get(v.name) != self._number(node) else v
                for v in node.inputs
            )
            nodes.append(replace(node, inputs=tuple(inputs)))
        return replace(model, nodes=tuple(nodes), weights=weights, roles=roles)

    def _can_be_copied(self, number: int) -> bool:
        """Each random draw has a key of its own, and each piece of state an update."""
        made = {value.name for node in self.nodes[number] for value in node.outputs}
        changes_state = any(value.name in made for value in self._model.updates.values())
        draws = any(node.op is HASH for node in self.nodes[number])
        return self._can_be_bypassed(number) and not (changes_state or draws)

    def carried(self, number: int) -> list[Value]:
        """What a layer gets from the one before it, and no other layer does."""
        read = (value for node in self.nodes[number] for value in node.inputs)
        return [
            value
            for value in dict.fromkeys(v for v in read if self._makers.get(v.name) == number - 1)
            if self._readers(value) <= {number - 1, number} and value.name not in self._results
        ]

    def _number(self, node: Node) -> int:
        return self._numbers.get(self._paths[node.origin.scope].layer, -2)

    def _readers(self, value: Value) -> set[int]:
        return set(map(self._number, self._model.consumers[value.name]))

    def _can_be_bypassed(self, number: int) -> bool:
        """Whether only the next layer reads its results, and could read its operands instead."""
        if not 0 < number < len(self.names) - 1:
            return False
        taken, given = self.carried(number), self.carried(number + 1)
        made = (value for node in self.nodes[number] for value in node.outputs)
        leaving = {v for v in made if self._readers(v) - {number} or v.name in self._results}
        return leaving == set(given) and [v.type for v in taken] == [v.type for v in given]

    def _kind(self, number: int, active: set[str], marks: Mapping[str, Hashable]) -> Hashable:
        """A value that other layers read too is known by its name, and any other by its place."""
        places: dict[str, Hashable] = {}

        def source(value: Value) -> Hashable:
            if value.name not in places:
                is_own = self._readers(value) <= {number, number - 1}
                places[value.name] = len(places) if is_own else value.name
            return places[value.name], value.name in active

        return tuple(
            (
                self._paths[node.origin.scope].role,
                node.outputs[0].type if node.op.name == "Constant" else node.signature,
                marks.get(node.name),
                *map(source, node.inputs),
                *(places.setdefault(value.name, len(places)) for value in node.outputs),
            )
            for node in self.nodes[number]
        )


def _copied(node: Node, old: str, new: str, values: dict[Value, Value]) -> Node:
    """The node of the layer `old` as one of `new`. Its results are added to `values`."""

    def renamed(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else f"{new}.{name}"

    values |= {v: Value(renamed(v.name), v.dtype, v.shape) for v in node.outputs}
    inputs, outputs = (
        tuple(values.get(v, v) for v in side) for side in (node.inputs, node.outputs)
    )
    origin = replace(node.origin, scope=renamed(node.origin.scope))
    return Node(renamed(node.name), node.op, inputs, outputs, node.attrs, origin)
