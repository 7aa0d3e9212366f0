"""Turns a float32 step into one that stores and sends bfloat16, by inserting casts.

Each operator's record says in which precision it runs (see `Precision`). A backward node runs in
the precision of its forward node, and the update in float32. Inputs and outputs keep their types.

Weights become bfloat16. A trained one gets a float32 master copy, which is optimizer state: the
update reads the widened gradient and changes the master, and the weight is the master rounded.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.ir.dims import evaluate
from opgraph.ir.dtypes import BFLOAT16, FLOAT32, LARGEST_BFLOAT16
from opgraph.ir.graph import (
    Graph,
    Node,
    Origin,
    Phase,
    Value,
    Weight,
    floats_from,
    master_name,
    written_name,
)
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import CAST
from opgraph.ops.record import Precision


def mixed_precision(graph: Graph, dtype: str = "bfloat16") -> Graph:
    return graph if dtype == "float32" else _Conversion(graph).result()


def _matrices(graph: Graph) -> set[str]:
    weights = graph.weights.items()
    return {name for name, w in weights if sum(size != 1 for size in w.value.shape) > 1}


def _sums_products(node: Node, graph: Graph) -> bool:
    """False for an outer product, such as that of positions and rotary frequencies."""
    bound = node.at(graph.sizes)
    return node.op.work(bound).flops > 2 * evaluate(bound.outputs[0].size, {})


def _exact_values(graph: Graph) -> set[str]:
    """The values that must keep all of their digits.

    bfloat16 cannot tell position 256 from 257. So whatever leads to an angle, a comparison or an
    integer stays in float32, but for activations, which a product with a weight matrix has made.
    So does a trained weight that the forward pass writes to, since its update starts from there.
    """
    from_matrices = floats_from(graph.nodes, _matrices(graph))

    def is_layer(node: Node) -> bool:
        reads_matrix = any(value.name in from_matrices for value in node.inputs)
        return node.op.precision is Precision.LOW and reads_matrix and _sums_products(node, graph)

    activations = floats_from(graph.nodes, (), is_layer)
    written = (graph.updates.get(written_name(name)) for name in graph.gradients)
    exact = {value.name for value in written if value}
    for node in reversed(graph.nodes):
        sensitive = node.op.precision is Precision.EXACT or not node.outputs[0].is_float
        if node.origin.phase == Phase.FORWARD and (
            sensitive or any(value.name in exact for value in node.outputs)
        ):
            exact.update(v.name for v in node.inputs if v.is_float and v.name not in activations)
    return exact


class _Conversion:
    """Copies the nodes in order, each with its operands cast to the precision in which it runs.

    Nodes and values keep their names, so pins and reports read as they do in float32.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._exact = _exact_values(graph)
        self._bulk = floats_from(
            graph.nodes, _matrices(graph), lambda node: node.op.precision is Precision.LOW
        )
        """Large values, whose precision a float32 operand beside them must follow. In contrast, a
        vector of slopes does not round the positions that it multiplies."""
        self._masks = graph.values.keys() - floats_from(
            graph.nodes,
            (),
            lambda node: node.op.precision is Precision.LOW or node.origin.phase != Phase.FORWARD,
        )
        """The values that could be masks, near float32's limit: those that no product has made."""
        self._states = {value.name for value in graph.updates.values()}
        weights = {
            name: replace(w, value=replace(w.value, dtype=BFLOAT16)) if self._rounds(name) else w
            for name, w in graph.weights.items()
        }
        self._masters: dict[str, Value] = {}
        for name in filter(self._rounds, graph.gradients):
            weight = graph.weights[name]
            self._masters[name] = master = replace(weight.value, name=master_name(name))
            weights[master.name] = Weight(master, weight.source)
        self._b = Rewriter(replace(graph, weights=weights))
        self._values = {value.name: value for value in self._b.graph.arguments}
        """What each value of the old graph has become."""
        self._dtypes: dict[str, np.dtype] = {}
        """The precision in which each node runs."""
        self._casts: dict[tuple[str, Phase | None], Value] = {}

    def _rounds(self, name: str) -> bool:
        """Optimizer state and running statistics gather small changes, which rounding loses."""
        weight = self._graph.weights[name]
        is_state = name in self._graph.updates and not weight.trainable
        return weight.value.dtype == FLOAT32 and not is_state and name not in self._exact

    def result(self) -> Graph:
        graph, updates = self._graph, {}
        updated = {value.name: name for name, value in graph.updates.items()}
        for node in graph.nodes:
            self._convert(node)
            for value in node.outputs:
                if (name := updated.get(value.name)) in self._masters:
                    updates[self._masters[name].name] = value
                    updates[name] = self._cast(value, BFLOAT16, node.origin)
        kept = {name: value for name, value in graph.updates.items() if name not in updates}
        outputs, gradients, kept = (
            {name: self._with_old_type(value, phase) for name, value in group.items()}
            for group, phase in (
                (graph.outputs, Phase.FORWARD),
                (graph.gradients, Phase.UPDATE),
                (kept, Phase.FORWARD),
            )
        )
        converted = self._b.result(outputs=outputs, gradients=gradients, updates=kept | updates)
        return without_dead_code(converted)

    def _with_old_type(self, value: Value, phase: Phase) -> Value:
        """A result. The cast of a gradient is the one that its update reads."""
        producer = self._graph.producers.get(value.name)
        origin = Origin(producer.origin.scope if producer else "", phase=phase)
        return self._cast(self._values[value.name], value.dtype, origin)

    def _convert(self, node: Node) -> None:
        inputs = [self._values[value.name] for value in node.inputs]
        if node.origin.phase == Phase.UPDATE:
            inputs = [self._masters.get(value.name, value) for value in inputs]
        if node.op.view or node.op is CAST:  # these take any type as it comes
            dtype = BFLOAT16 if any(value.dtype == BFLOAT16 for value in inputs) else FLOAT32
        else:
            dtype = self._precision(node, inputs)
            for index, old in enumerate(node.inputs):
                if old.dtype == FLOAT32:
                    wanted = FLOAT32 if index in node.op.float32_operands else dtype
                    inputs[index] = self._cast(inputs[index], wanted, node.origin)
        types = node.op.output_types(inputs, node.attrs)
        outputs = tuple(Value(v.name, *each) for v, each in zip(node.outputs, types, strict=True))
        self._b.keep(replace(node, inputs=tuple(inputs), outputs=outputs))
        self._values.update((value.name, value) for value in outputs)
        self._dtypes[node.name] = dtype

    def _precision(self, node: Node, inputs: list[Value]) -> np.dtype:
        results = [value.name for value in node.outputs]
        if node.origin.phase == Phase.UPDATE or any(
            name in self._exact or name in self._states for name in results
        ):
            return FLOAT32
        if node.origin.forward in self._dtypes:
            return self._dtypes[node.origin.forward]
        if node.op.precision is Precision.LOW:
            return BFLOAT16
        if node.op.precision is Precision.HIGH:
            return FLOAT32
        rounded = [value for value in inputs if value.dtype == BFLOAT16]
        alone = all(value.dtype != FLOAT32 for value in inputs)
        follows = rounded and (alone or any(value.name in self._bulk for value in rounded))
        return BFLOAT16 if follows else FLOAT32

    def _cast(self, value: Value, dtype: np.dtype, origin: Origin) -> Value:
        """A widened copy is made again in each phase, so that what the forward pass saves is the
        bfloat16 value. A rounded copy is saved, unless its source is an input, which stays."""
        if value.dtype == dtype:
            return value
        is_saved = dtype == BFLOAT16 and value not in self._graph.inputs
        key = value.name, None if is_saved else origin.phase
        if key not in self._casts:
            with self._b.naming("", origin):
                self._casts[key] = self._new_cast(value, dtype, origin).value
        return self._casts[key]

    def _new_cast(self, value: Value, dtype: np.dtype, origin: Origin) -> Tensor:
        """Constants, broadcasts and converted masks are made in the new type from the start."""
        b = self._b
        source = b.producer(value)
        if source and source.op.broadcasts:
            small = self._cast(source.inputs[0], dtype, origin)
            return b.apply(source.op, Tensor(b, small), **source.attrs)
        if (source := b.producer(value, "Cast")) and source.inputs[0].dtype == bool:
            return Tensor(b, source.inputs[0]).cast(dtype)
        if (source := b.producer(value, "Constant")) and not any(
            isinstance(x, float) and LARGEST_BFLOAT16 < abs(x) < np.inf
            for x in source.attrs["values"]
        ):
            return b.apply(source.op, **{**source.attrs, "dtype": dtype.name})
        if dtype == BFLOAT16 and value.name in self._masks:
            return b.apply(CAST, Tensor(b, value), dtype=dtype.name, saturate=True)
        return Tensor(b, value).cast(dtype)
