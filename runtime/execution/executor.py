"""Binds a program to one rank and one set of sizes, and runs it.

Binding settles every shape, buffer and kernel argument. A step is then a flat list of calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from opgraph.evaluation.evaluate import Keep, Results, result_names
from opgraph.ir.box import coordinates, group_of
from opgraph.ir.graph import Node, Value
from opgraph.ir.job import Job
from opgraph.ir.sources import Allocate, Shape
from opgraph.ops.buffers import aligned_bytes
from opgraph.ops.collectives import (
    AMONG_RANKS,
    COLLECTIVES,
    RECEIVE,
    SEND,
    STAGE_RECEIVE,
    STAGE_SEND,
    WAIT,
    awaited,
)
from opgraph.ops.head_loss import HEAD_LOSS, head_loss
from opgraph.ops.routing import EXPERT_EXCHANGES, of_tokens
from opgraph.structure.memory_plan import MemoryPlan, is_view, views_of
from runtime.collectives.experts import exchange_rows
from runtime.collectives.flat import Endpoint, combined, schedule
from runtime.execution.background import Background
from runtime.execution.kernels import Scratch, kernel_calls
from runtime.execution.stage_links import StageLinks
from runtime.execution.thin_gradients import thin_gradients
from runtime.execution.unroll import unroll
from runtime.transport.link import Call

_COMPUTE, _COMM, _IDLE = range(3)
_KINDS = {**dict.fromkeys((*AMONG_RANKS, WAIT, STAGE_SEND), _COMM), STAGE_RECEIVE: _IDLE}
"""Under which heading of a `Timing` an operator's time counts."""


class Timing(NamedTuple):
    seconds: float
    comm_seconds: float
    """In collectives or waiting for them, which includes waiting for slower peers, and in sending
    to other stages."""
    idle_seconds: float = 0.0
    """Waiting for what other stages send."""
    lost_seconds: float = 0.0
    """In which other processes had the device's core, or by which the core was slower than usual.
    This is a part of the times above."""

    def slowed_by(self, lost_share: float) -> Timing:
        return self._replace(lost_seconds=max(self.lost_seconds, lost_share * self.seconds))


def aligned_array(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, aligned_bytes(prod(shape) * dtype.itemsize))


class Executable:
    """One rank's part of a job, ready to take steps."""

    def __init__(
        self,
        job: Job,
        endpoint: Endpoint,
        sizes: Mapping[str, int],
        weights: Mapping[str, np.ndarray],
        allocate: Allocate = aligned_array,
    ) -> None:
        """Each step writes the new state into those `weights` that the program updates."""
        size = job.stages[0].program.devices
        number, local = divmod(endpoint.rank, size)
        self._stage_links = StageLinks(endpoint.within(range(local, job.devices, size)).links)
        endpoint = endpoint.within(range(number * size, (number + 1) * size))
        stage, (graph, originals) = job.stages[number], unroll(job, number)
        numbers = {node: number for number, node in enumerate(job.program.graph.nodes)}
        numbers = {node: numbers[of] for node, of in zip(graph.nodes, originals, strict=True)}
        self.job, self.sizes = job, dict(sizes)
        self.program = program = replace(stage.program, graph=graph)
        self.received_bytes = self._collective_bytes = 0
        self._endpoint = endpoint
        self._bound = {**sizes, **coordinates(program.mesh, endpoint.rank)}
        self._storage = MemoryPlan(program.graph, self._bound)
        self._scratch = Scratch()
        self._background, self._awaited = Background(), awaited(graph.nodes)
        self._arrays = dict(weights)
        for value in program.graph.inputs:
            self._arrays[value.name] = np.zeros(self._storage.shapes[value.name], value.dtype)
        self._arena = allocate((self._storage.place(),), np.dtype(np.uint8))
        self._calls = {node: self._bind(node) for node in graph.nodes}
        self._run_once()
        turns = {node: [(node, calls)] for node, calls in self._calls.items()}
        self._whole_gradients: dict[Node, list[Call]] = {}
        """The products that a step computes in bands, as they run when a check wants them whole."""
        for bands in thin_gradients(graph, self._arrays, self._bound, self._scratch):
            self._whole_gradients[bands.product] = self._calls[bands.product]
            turns[bands.product], turns[bands.update] = [(bands.product, bands.copies)], bands.turns
        self._calls = {n: [x for _, calls in turns[n] for x in calls] for n in graph.nodes}
        self._write_back: list[Call] = [self._stage_links.flush]
        self._write_back += [
            partial(np.copyto, weights[name], self._arrays[value.name])
            for name, value in program.graph.updates.items()
            if value.name != name and name not in self._storage.updated_in_place
        ]
        busy = [(node, calls) for each in turns.values() for node, calls in each if calls]
        self._busy_calls = [(place, calls) for place, (_, calls) in enumerate(busy, 1)]
        self._busy_kinds = np.array([_KINDS.get(node.op, _COMPUTE) for node, _ in busy], int)
        self._busy_numbers = np.array([numbers[node] for node, _ in busy], int)
        self._moments = np.zeros(len(busy) + 2)
        """When the last step began, when each of its busy nodes ended, and when it ended."""

    @property
    def allocated_bytes(self) -> int:
        """What binding allocated for inputs, intermediate values and collectives."""
        inputs = sum(self._arrays[value.name].nbytes for value in self.program.graph.inputs)
        return inputs + self._arena.nbytes + self._scratch.nbytes + self._collective_bytes

    def feed(self, inputs: Mapping[str, np.ndarray]) -> None:
        for name, array in inputs.items():
            self._arrays[name][...] = array

    def step(self) -> None:
        moments: Any = self._moments.data  # A memoryview is quicker to write than an array.
        moments[0] = perf_counter()
        for place, calls in self._busy_calls:
            for call in calls:
                call()
            moments[place] = perf_counter()
        for call in self._write_back:
            call()
        moments[-1] = perf_counter()

    def last_timing(self) -> Timing:
        spent = np.bincount(self._busy_kinds, np.diff(self._moments)[:-1], minlength=3).tolist()
        return Timing(float(self._moments[-1] - self._moments[0]), spent[_COMM], spent[_IDLE])

    def last_node_seconds(self) -> np.ndarray:
        """The seconds of each node of the job in the last step, over all micro-batches."""
        nodes = len(self.job.program.graph.nodes)
        return np.bincount(self._busy_numbers, np.diff(self._moments)[:-1], minlength=nodes)

    def step_for_results(self, with_gradients: bool) -> Results:
        """A step that gives copies of the outputs, and of the gradients if asked."""
        found: dict[str, dict[str, np.ndarray]] = {"outputs": {}, "gradients": {}}
        self.step_showing(
            lambda kind, name, x: found[kind].update({name: x.copy()}), with_gradients
        )
        return Results(found["outputs"], {}, found["gradients"])

    def step_showing(self, keep: Keep, with_gradients: bool) -> None:
        """A step that hands `keep` its outputs and, if asked, its gradients. Each is handed over
        as soon as it exists, since its memory is used again."""
        graph = self.program.graph
        early = result_names(graph, ["gradients"] if with_gradients else [])

        def show(values: Sequence[Value]) -> None:
            for value in values:
                for kind, name in early.get(value.name, ()):
                    keep(kind, name, self._arrays[value.name])

        show(graph.arguments)
        for node, calls in self._calls.items():
            if with_gradients and node in self._whole_gradients:
                calls = [*self._whole_gradients[node], partial(show, node.outputs), *calls]
            for call in calls:
                call()
            if node not in self._whole_gradients:
                show(node.outputs)
        for name, value in graph.outputs.items():
            keep("outputs", name, self._arrays[value.name])
        for call in self._write_back:
            call()

    def step_without_overlap(self) -> None:
        """A step that waits for each collective at once, so that each node's time is its own."""
        wait = partial(self._background.clear, tuple(range(len(self.program.mesh))))
        usual = self._busy_calls
        self._busy_calls = [(place, [*calls, wait]) for place, calls in usual]
        try:
            self.step()
        finally:
            self._busy_calls = usual

    def _run_once(self) -> None:
        graph = self.program.graph
        early = set(graph.needed_for(v for n in graph.nodes if n.origin.once for v in n.outputs))
        for node, calls in self._calls.items():
            for call in calls if node in early else ():
                call()
            if node.origin.once:
                calls.clear()

    def _own_array(self, value: Value) -> np.ndarray:
        block = self._storage.own[value.name]
        memory = self._arrays[block.argument] if block.argument else self._arena
        return np.ndarray(self._storage.shapes[value.name], value.dtype, memory, block.offset)

    def _bind(self, node: Node) -> list[Call]:
        inputs = [self._arrays[value.name] for value in node.inputs]
        calls = self._bind_view(node, inputs) if is_view(node) else []
        if node.op is WAIT:
            return [partial(self._background.wait, node.inputs[0].name), *calls]
        if node.op.view:
            return calls
        if node.op is not SEND:
            self._arrays |= {value.name: self._own_array(value) for value in node.outputs}
        if node.op in COLLECTIVES:
            return self._in_turn(node, self._bind_collective(node, inputs[0]))
        outputs = [self._arrays[value.name] for value in node.outputs]
        if node.op in EXPERT_EXCHANGES:
            mesh, (x, counts), (out,) = self.program.mesh, inputs, outputs
            members = prod(mesh[axis] for axis in node.attrs["axes"])
            own = self._arrays[of_tokens(node).name].nbytes
            self.received_bytes += own * (members - 1) // members  # if experts are equally busy
            exchange = partial(exchange_rows, node, x, counts, out, self._endpoint, mesh)
            return self._in_turn(node, [exchange])
        if node.op is HEAD_LOSS:
            members = group_of(self.program.mesh, node.attrs["axes"], self._endpoint.rank)
            combine = partial(combined, self._endpoint, members)
            kernel = partial(head_loss, *inputs, out=outputs, combine=combine, **node.attrs)
            return self._in_turn(node, [kernel])
        if node.op is STAGE_SEND:
            return [partial(self._stage_links.send, node.attrs["peer"], *inputs)]
        if node.op is STAGE_RECEIVE:
            self.received_bytes += outputs[0].nbytes
            return [partial(self._stage_links.receive, node.attrs["peer"], *outputs)]
        return kernel_calls(node, inputs, outputs, self._bound, self._scratch)

    def _bind_view(self, node: Node, inputs: list[np.ndarray]) -> list[Call]:
        calls: list[Call] = []
        for value, view in zip(node.outputs, views_of(node, inputs, self._bound), strict=True):
            if value.name in self._storage.own:
                array = self._own_array(value)
                calls.append(partial(np.copyto, array.reshape(view.shape), view))
            else:
                array = view.reshape(self._storage.shapes[value.name], copy=False)
            self._arrays[value.name] = array
        return calls

    def _in_turn(self, node: Node, calls: list[Call]) -> list[Call]:
        """A collective's calls, behind those of any that use its links in the background."""
        name, axes = node.outputs[0].name, node.attrs["axes"]
        if name in self._awaited:
            return [partial(self._background.start, name, axes, calls)]
        return [partial(self._background.clear, axes), *calls] if self._awaited else calls

    def _bind_collective(self, node: Node, x: np.ndarray) -> list[Call]:
        """A Send starts the exchange that its Receive completes."""
        whole = self.program.graph.consumers[node.outputs[0].name][0] if node.op is SEND else node
        out = self._own_array(whole.outputs[0])
        planned = schedule(whole, x, out, self._endpoint, self.program.mesh, self._bound)
        self._collective_bytes += planned.allocated
        if node.op is SEND:
            return planned.calls[: planned.opening]
        self.received_bytes += planned.received
        return planned.calls[planned.opening if node.op is RECEIVE else 0 :]
