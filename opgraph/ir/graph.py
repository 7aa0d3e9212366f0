"""The IR: an immutable, typed graph in which every value is defined once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opgraph.ir.dims import Dim, Shape, concrete, format_shape, product
from opgraph.ir.dtypes import is_float
from opgraph.ir.roles import Roles
from opgraph.ir.sources import Detached, Source

if TYPE_CHECKING:
    from opgraph.ops.record import Operator


class Type(NamedTuple):
    dtype: np.dtype
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor in a graph: its unique name and its type. It holds no data."""

    name: str
    dtype: np.dtype
    shape: Shape

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    def at(self, sizes: Mapping[str, int]) -> Value:
        """This value with its symbolic sizes bound."""
        shape = concrete(self.shape, sizes)
        return self if shape is self.shape else Value(self.name, self.dtype, shape)


class Phase(StrEnum):
    """The part of a training step to which a node belongs. Inference has only the first."""

    FORWARD = "forward"
    RECOMPUTE = "recompute"
    """A copy of a forward node, which makes its value again for the backward pass."""
    BACKWARD = "backward"
    UPDATE = "update"


class Section(StrEnum):
    """When a node runs in a step. `job.py` explains the sections."""

    WHOLE = ""
    """Without micro-batches or stages, this is all that comes before the update."""
    SETUP = "setup"
    FORWARD = "forward"
    BACKWARD = "backward"
    LAST_BACKWARD = "last-backward"
    """The node stands among those of a backward section, but only the last micro-batch runs it."""
    FINISH = "finish"
    UPDATE = "update"
    """The optimizer's work. Only a job has this section; in a plan, the phase marks that work."""

    @property
    def is_repeated(self) -> bool:
        return self in (Section.FORWARD, Section.BACKWARD)

    @property
    def runs_in(self) -> Section:
        """The section of the action that runs such a node."""
        return Section.BACKWARD if self == Section.LAST_BACKWARD else self


@dataclass(frozen=True, slots=True)
class Origin:
    """What a node came from. Every rewrite hands it on to the nodes that it makes."""

    scope: str = ""
    """The module of the source model, such as `encoder.layer.0.attention`."""
    composite: str = ""
    """The composite operator of whose expansion the node is a part."""
    instance: str = ""
    """The name that this composite's node had."""
    phase: Phase = Phase.FORWARD
    forward: str = ""
    """The forward node whose gradient this one helps to compute, or which it recomputes."""
    section: Section = Section.WHOLE
    chunk: int = 0
    """In a pipeline, the number of the consecutive part of the model to which the node belongs."""
    planned: str = ""
    """In a lowered program, the node of the plan for which this one works."""
    once: bool = False
    """In a lowered program, the node depends on constant weights alone, with no collective on the
    way. It runs when the program is bound, and its result is kept."""
    on_one_stage: bool = False
    """In a pipeline, only the stage of its chunk runs this part of the update."""
    varying_rows: tuple[int, ...] = ()
    """In a lowered program, the operands that have as many rows as expert parallelism brings to
    the rank, as do the results. Their shapes give the number that was planned."""
    basic: bool = False
    """The node is to stay as it is: never expanded before sharding, never fused."""

    @property
    def when(self) -> tuple[int, int]:
        """Sorts nodes by section and chunk. No pass may join nodes that differ in this."""
        order = _SECTION_ORDER[self.section]
        return order, -self.chunk if order == _BACKWARD_ORDER else self.chunk


_SECTION_ORDER = {section: list(Section).index(section.runs_in) for section in Section}
_BACKWARD_ORDER = _SECTION_ORDER[Section.BACKWARD]


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One use of an operator: the values that it reads and defines, and its attributes."""

    name: str
    op: Operator
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    origin: Origin = Origin()

    @property
    def reduced(self) -> tuple[int, ...]:
        """The axes along which a blockwise node combines elements; none if it is elementwise."""
        return (self.attrs["axis"],) if "axis" in self.attrs else self.attrs.get("axes", ())

    @property
    def is_elementwise(self) -> bool:
        return self.op.blockwise and not self.reduced

    def at(self, sizes: Mapping[str, int]) -> Node:
        """The node with these dynamic sizes bound in its values."""
        inputs, outputs = (tuple(v.at(sizes) for v in side) for side in (self.inputs, self.outputs))
        return Node(self.name, self.op, inputs, outputs, self.attrs, self.origin)

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for nodes that do the same work on other values, as in repeated layers."""
        return (self.op, tuple(v.type for v in self.inputs), tuple(self.attrs.items()))


@dataclass(frozen=True, slots=True)
class Weight:
    """A value that stays on the devices between steps: a parameter, a table or a state."""

    value: Value
    source: Source
    trainable: bool = False
    own_dtype: np.dtype | None = None
    """The dtype in which a PyTorch module has it. Unless a step updates the weight, devices keep
    it in this dtype, whichever one its readers take."""

    def load(self) -> np.ndarray:
        return self.source.load(concrete(self.value.shape, {}))


def floats_from(
    nodes: Iterable[Node], names: Iterable[str], starts: Callable[[Node], bool] = lambda node: False
) -> set[str]:
    """`names`, the results of the nodes that `starts` accepts, and the floats made from them."""
    found = set(names)
    for node in nodes:
        if any(value.name in found for value in node.inputs) or starts(node):
            found.update(value.name for value in node.outputs if value.is_float)
    return found


def master_name(weight: str) -> str:
    return f"{weight}/master"


def written_name(weight: str) -> str:
    """In a step, the state that takes what the forward pass writes to this trained weight, as by
    clamping it. An optimizer starts from that value, and not from the weight."""
    return f"{weight}/written"


@dataclass(frozen=True, slots=True)
class Guard:
    """A fact about dynamic sizes that the graph relies on: `size >= 0`, `== 0` or `!= 0`."""

    size: Dim
    relation: str
    node: str
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Graph:
    """A computation from inputs and weights to outputs, as a list of nodes.

    The same class holds a model, a whole training step, and a lowered program's local work.
    """

    inputs: tuple[Value, ...]
    weights: Mapping[str, Weight]
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    outputs: Mapping[str, Value]
    updates: Mapping[str, Value] = field(default_factory=dict)
    """State: the value that each named weight takes at the end of a step."""
    gradients: Mapping[str, Value] = field(default_factory=dict)
    """The gradients, by the names of their weights. Devices hand them out only if asked."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """A sample value of every dynamic size, at which plans are priced and timed."""
    guards: tuple[Guard, ...] = ()
    roles: Roles = field(default_factory=dict)
    """For an imported file: which of its float tensors are parameters, and how that is known."""

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The values that no node produces."""
        return (*self.inputs, *(weight.value for weight in self.weights.values()))

    @property
    def results(self) -> tuple[Value, ...]:
        """The values that are wanted whether or not a node reads them."""
        return (*self.outputs.values(), *self.updates.values(), *self.gradients.values())

    @cached_property
    def values(self) -> dict[str, Value]:
        produced = (value for node in self.nodes for value in node.outputs)
        return {value.name: value for value in (*self.arguments, *produced)}

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {value.name: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes that read each value, once per operand."""
        readers: dict[str, list[Node]] = {name: [] for name in self.values}
        for node in self.nodes:
            for value in node.inputs:
                readers[value.name].append(node)
        return readers

    def depending_on(self, names: Iterable[str]) -> frozenset[str]:
        """These values, and all that are made from any of them."""
        found = set(names)
        for node in self.nodes:
            if any(value.name in found for value in node.inputs):
                found.update(value.name for value in node.outputs)
        return frozenset(found)

    @cached_property
    def of_weights(self) -> frozenset[str]:
        """The weights, and the values that are made from weights alone."""
        names = set(self.weights)
        for node in self.nodes:
            if node.inputs and all(value.name in names for value in node.inputs):
                names.update(value.name for value in node.outputs)
        return frozenset(names)

    def at_rest(self, name: str) -> Value:
        """A value in the dtype in which devices keep it. See `Weight.own_dtype`."""
        weight = self.weights.get(name)
        if weight is None or weight.own_dtype is None or name in self.updates:
            return self.values[name]
        return replace(weight.value, dtype=weight.own_dtype)

    def is_state(self, name: str) -> bool:
        """Whether a value is a weight that is updated, or lies on the way to its update."""
        producer = self.producers.get(name)
        return producer.origin.phase == Phase.UPDATE if producer else name in self.updates

    def is_optimizer_state(self, name: str) -> bool:
        """Whether a weight is state that the optimizer keeps, unlike the parameters that it trains
        and the state that the forward pass changes, such as dropout's step counter."""
        if name not in self.updates or self.weights[name].trainable:
            return False
        return self.is_state(self.updates[name].name)

    @cached_property
    def masters(self) -> dict[str, str]:
        """For each weight that is trained in bfloat16, the optimizer state that holds it in
        float32. That is the value to save. Both start from the same source."""
        return {
            name: master_name(name) for name in self.gradients if master_name(name) in self.weights
        }

    def with_sources(self, sources: Mapping[str, Source]) -> Graph:
        of_masters = {self.masters[n]: sources[n] for n in self.masters.keys() & sources.keys()}
        sources = {**of_masters, **sources}
        weights = {
            name: replace(weight, source=sources.get(name, weight.source))
            for name, weight in self.weights.items()
        }
        return replace(self, weights=weights)

    def detached(self) -> Graph:
        """The graph without its weights' values."""
        return self.with_sources(dict.fromkeys(self.weights, Detached()))

    def needed_for(self, values: Iterable[Value]) -> tuple[Node, ...]:
        """The nodes on which these values depend, in order."""
        live = {value.name for value in values}
        kept = []
        for node in reversed(self.nodes):
            if any(value.name in live for value in node.outputs):
                live.update(value.name for value in node.inputs)
                kept.append(node)
        return tuple(reversed(kept))
