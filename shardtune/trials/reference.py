"""The unsharded model's results, computed in the driver with a bounded amount of its memory.

Values beyond that amount are mapped from temporary files, and so are the results. Only one
operator at a time then needs to be in memory.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.evaluation.evaluate import Arrays, evaluate_streaming
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Graph, Value, written_name
from opgraph.ir.region import Region
from opgraph.ir.sources import is_mapped
from passes.graph.expand import expand_for_sharding
from runtime.execution.tasks import Read
from runtime.system.spool import IN_MEMORY_BYTES, Allocator, SharedSpool
from shardtune.models.memory_needs import bytes_of, check_disk, peak_activation_bytes

_WORKING_BYTES = 128 << 20


class Reference:
    """The outputs, the gradients, and the new values of state that does not depend on those."""

    def __init__(self, step: Graph, inputs: Arrays) -> None:
        self.step, self.inputs = step, inputs
        following = {name for weight in step.gradients for name in self.update_of(weight).outputs}
        state = {name: value for name, value in step.updates.items() if name not in following}
        self.graph = without_dead_code(replace(step, updates=state))
        check_disk(_disk_needed(self.graph))
        self._results = SharedSpool()
        self.close = self._results.close
        try:
            evaluate_streaming(self.graph, inputs, self._keep, Allocator(_WORKING_BYTES))
        except BaseException:
            self.close()
            raise

    def _keep(self, kind: str, name: str, array: np.ndarray) -> None:
        self._results[kind, name] = array

    def output(self, name: str) -> np.ndarray:
        return self._results["outputs", name]

    def gradient(self, name: str) -> np.ndarray:
        return self._results["gradients", name]

    def result(self, kind: str, name: str, region: Region) -> Read:
        """A region of one of the graph's `outputs`, `updates` or `gradients`."""
        value = getattr(self.graph, kind)[name]
        shape = concrete(value.shape, self.step.sizes)
        return Read(self._results.source((kind, name)), shape, region, value.dtype)

    def before(self, name: str, region: Region) -> Read:
        """A region of a weight, as it is before its update."""
        if written_name(name) in self.graph.updates:
            return self.result("updates", written_name(name), region)
        weight = self.step.weights[name]
        return Read(weight.source, concrete(weight.value.shape, {}), region, weight.value.dtype)

    def update_of(self, weight: str) -> Graph:
        """The optimizer's work on one weight. It is elementwise.

        Its outputs are the new weight and its new state, by name. Its inputs are the gradient, and
        then their old values in the same order.
        """
        step, gradient = self.step, self.step.gradients[weight]
        last = step.producers[step.updates[weight].name]
        if start := step.updates.get(written_name(weight)):
            own = step.weights[weight].value
            last = replace(last, inputs=tuple(own if v == start else v for v in last.inputs))
        news = {
            v.name: step.updates[v.name]
            for v in last.inputs
            if step.updates.get(v.name) in last.outputs
        }
        olds = [step.weights[name].value for name in news]
        nodes, scalars = {last: None}, {}
        waiting: list[Value] = [v for v in last.inputs if v not in (gradient, *olds)]
        while waiting:
            if maker := step.producers.get(name := waiting.pop().name):
                nodes.pop(maker, None)
                nodes[maker] = None  # so that it comes before each of its readers
                waiting += maker.inputs
            else:
                scalars[name] = step.weights[name]
        return Graph((gradient, *olds), scalars, tuple(reversed(nodes)), news)


class Terms(NamedTuple):
    """How large the terms of a sum over rows are."""

    length: float
    """Of all of them as one vector."""
    uncancelled: float
    """The length that the sum would have if they all had one sign."""


def terms_of_gradients(step: Graph, inputs: Arrays) -> dict[str, Terms]:
    """For each gradient that is a sum over rows, as those of biases and of norms' weights are."""
    step = expand_for_sharding(step)
    sums = defaultdict(list)
    for name, gradient in step.gradients.items():
        node = step.producers.get(gradient.name)
        while node and node.op.name == "Reshape":
            node = step.producers.get(node.inputs[0].name)
        if node and node.op.name == "ReduceSum":
            sums[node].append(name)
    b, lengths = Rewriter(step), {}
    for node in step.nodes:
        b.keep(node)
        for name in sums.get(node, ()):
            [terms] = b.tensors(node.inputs)
            for number, x in enumerate((terms, terms.apply("Abs").sum(node.reduced))):
                lengths[f"{number}/{name}"] = (x * x).sum().apply("Sqrt").value
    graph = b.result(outputs=lengths, updates={}, gradients={})
    with closing(Reference(graph, inputs)) as found:
        return {
            name: Terms(*(found.output(f"{number}/{name}").item() for number in range(2)))
            for names in sums.values()
            for name in names
        }


def _disk_needed(graph: Graph) -> int:
    """For the results, and first for the values on the way, later for the devices' own results."""
    results = bytes_of(graph, graph.results)
    made = [w.value for w in graph.weights.values() if not is_mapped(w.source, w.value.dtype)]
    working = peak_activation_bytes(graph) + max((bytes_of(graph, [v]) for v in made), default=0)
    results *= results > IN_MEMORY_BYTES
    return results + max(results, working if working > _WORKING_BYTES else 0)
