"""Plays one rank's actions of a job.

Each section of the program becomes an fx graph in which the dynamic sizes and the number of the
micro-batch are symbolic. It is emitted again only for sizes at which one of its guards fails, such
as a batch that leaves this rank no rows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx

from opgraph.errors import InputError
from opgraph.ir.box import Box, coordinates
from opgraph.ir.dims import Sizes, concrete
from opgraph.ir.graph import Node, Value
from opgraph.ir.job import MICRO, Job, Stage
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES
from runtime.torch_backend.checks import Checked
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import SEED, Target, emit, operands_of
from runtime.torch_backend.size_constants import fold_constants, nodes_of_sizes
from runtime.torch_backend.stage_links import stage_links
from runtime.torch_backend.tensors import torch_dtype
from runtime.torch_backend.tracer import Binding, Emitted

Tensors = dict[str, torch.Tensor]
_Key = tuple[str, int | None]
"""A value's name, and its micro-batch if each has its own."""
_Function = Callable[[Tensors, list[Any]], tuple[list[torch.Tensor], list[torch.Tensor]]]

_KEPT_SHAPES = 8
"""The small tensors that follow from the sizes are kept for this many shapes of batch."""
_KEPT_GRAPHS = 32
"""Of each section."""


class StepResults(NamedTuple):
    """This rank's parts. They may share memory with each other and with the arguments."""

    outputs: Tensors
    updates: Tensors
    gradients: Tensors
    checked: Checked = Checked()

    @property
    def fault(self) -> InputError | None:
        """An index that was out of range on this rank. The other results are then meaningless."""
        return self.checked.fault()


@dataclass
class GraphCall:
    """A section's graph at the sizes of one call."""

    emitted: Emitted
    function: _Function
    """The graph's module or, with `compile`, what `torch.compile` made of it."""
    binding: Binding


class _Graphs:
    """The graphs of one section that have been emitted, the most recently used one first."""

    def __init__(
        self,
        nodes: Sequence[Node],
        target: Target,
        constants: Tensors,
        wanted: Sequence[str],
        owned: Collection[str] = (),
        compile: bool = False,
    ) -> None:
        self._nodes, self._target, self._compile = nodes, target, compile
        self._values = constants, wanted, owned
        self._emitted: deque[tuple[Emitted, _Function]] = deque(maxlen=_KEPT_GRAPHS)

    def at(self, sizes: Sizes) -> GraphCall:
        for position, (emitted, function) in enumerate(self._emitted):
            binding = emitted.at(sizes)
            if binding is not None:
                del self._emitted[position]
                self._emitted.appendleft((emitted, function))
                return GraphCall(emitted, function, binding)
        emitted = emit(self._nodes, replace(self._target, dynamic=sizes), *self._values)
        forward = emitted.module.forward
        # PyTorch compiles for the first sizes, and then makes those dynamic that it sees change.
        self._emitted.appendleft((emitted, torch.compile(forward) if self._compile else forward))
        return self.at(sizes)


class _Turn(NamedTuple):
    """One action of a step, as far as it is the same at all sizes."""

    graphs: _Graphs
    micro: int
    reads: Sequence[tuple[_Key, bool]]
    """Its operands, and for each whether no later turn needs it."""
    makes: Sequence[_Key]
    zeros: Sequence[Value]
    """The sums over micro-batches that start with this turn."""
    joins: Sequence[tuple[str, int]]
    """The values whose last micro-batch this turn makes, and the axes along which to join them."""


class _Bound(NamedTuple):
    """A step at one shape of batch."""

    calls: Sequence[GraphCall]
    """One for each turn."""
    zeros: Mapping[str, tuple[tuple[int, ...], torch.dtype]]
    constants: Tensors
    """Those that depend on the dynamic sizes."""
    checked: Checked
    """Of the indices among these constants."""


class Runner:
    """Runs a job's steps on one rank of `torch.distributed`. Call `create_groups` first."""

    def __init__(self, job: Job, rank: int, device: torch.device, *, compile: bool = False) -> None:
        number, local = divmod(rank, job.program.devices)
        self._micro_batches = job.micro_batches
        self._links = stage_links(job, number, rank, device)
        self.stage: Stage = job.stages[number]
        self.program = self.stage.program
        self._coordinates = coordinates(self.program.mesh, local)
        place = Place(self.program.mesh, local, rank - local)
        self._target = Target(place, device, self._coordinates, not compile, self._links)
        self._device, self._compile = device, compile
        nodes = self.program.graph.nodes
        self._has_streams = device.type != "cpu" and any("stream" in n.attrs for n in nodes)
        self._turns = cache(self._turns_for)
        self._bind = lru_cache(_KEPT_SHAPES)(self._bound_for)

    def box(self, box: Box, sizes: Mapping[str, int]) -> Box:
        """One of the program's boxes on this rank."""
        return box.at({**sizes, **self._coordinates})

    def calls(
        self, sizes: Mapping[str, int], with_gradients: bool = False, seed: int | None = None
    ) -> Sequence[GraphCall]:
        """The calls that make up a step. A graph that none has served yet is emitted."""
        return self._bind(tuple(sorted(sizes.items())), with_gradients, self._uses(seed)).calls

    def _uses(self, seed: int | None) -> bool:
        return seed is not None and self._has_streams

    @torch.no_grad()
    def step(
        self,
        arguments: Tensors,
        sizes: Mapping[str, int],
        with_gradients: bool = False,
        instrument: Callable[[fx.GraphModule], Callable] | None = None,
        seed: int | None = None,
    ) -> StepResults:
        """Take one step on this rank's parts of the inputs and weights, which it never changes.

        It empties `arguments`, so that a tensor that the caller does not hold is freed as it dies.
        `instrument` gives what to call in place of each graph. With a `seed`, a GPU's attention
        kernels draw their own dropout masks from it, in place of the graph's.
        """
        has_seed = self._uses(seed)
        bound = self._bind(tuple(sorted(sizes.items())), with_gradients, has_seed)
        live: dict[_Key, torch.Tensor] = {(name, None): x for name, x in arguments.items()}
        live |= {(name, None): x for name, x in bound.constants.items()}
        arguments.clear()
        ranges: list[torch.Tensor] = []
        for link in self._links.values():
            link.begin_step({**sizes, **self._coordinates})
        for turn, call in zip(self._turns(with_gradients, has_seed), bound.calls, strict=True):
            for value in turn.zeros:
                shape, dtype = bound.zeros[value.name]
                live[value.name, None] = torch.zeros(shape, dtype=dtype, device=self._device)
            operands: dict[str, Any] = {
                key[0]: live.pop(key) if last else live[key] for key, last in turn.reads
            }
            if has_seed:
                operands[SEED] = hash((seed, turn.micro))
            function = instrument(call.emitted.module) if instrument else call.function
            results, seen = function(operands, call.binding.sized)
            live.update(zip(turn.makes, results, strict=True))
            ranges += seen
            del results
            for name, axis in turn.joins:
                rows = [live.pop((name, micro)) for micro in range(self._micro_batches)]
                live[name, None] = torch.cat(rows, axis)
        for link in self._links.values():
            link.end_step()
        final = {name: x for (name, _), x in live.items()}  # of the last micro-batch, if several
        graph, constants = self.program.graph, self._constants | bound.constants
        outputs, updates, gradients = (
            {
                name: constants[v.name].clone() if v.name in constants else final[v.name]
                for name, v in group.items()
            }
            for group in (graph.outputs, graph.updates, graph.gradients if with_gradients else {})
        )
        checks = [check for call in bound.calls for check in call.binding.checks]
        return StepResults(outputs, updates, gradients, bound.checked.plus(Checked(checks, ranges)))

    @cached_property
    def _constants(self) -> Tensors:
        return fold_constants(self.program.graph.nodes, self._target)

    @cached_property
    def _nodes_of_sizes(self) -> list[Node]:
        graph = self.program.graph
        sample = {name: size for name, size in graph.sizes.items() if name != MICRO}
        return nodes_of_sizes(graph.nodes, self._constants, sample | self._coordinates)

    @cached_property
    def _of_sizes(self) -> tuple[_Graphs, list[str]]:
        """The graphs of the constants that depend on dynamic sizes, and those that a step needs."""
        graph, nodes = self.program.graph, self._nodes_of_sizes
        inside = set(nodes)
        read = {value.name for node in graph.nodes if node not in inside for value in node.inputs}
        read |= self._results(with_gradients=True)
        wanted = [value.name for value in _made(nodes) if value.name in read]
        return _Graphs(nodes, self._target, self._constants, wanted), wanted

    def _results(self, with_gradients: bool) -> set[str]:
        graph = self.program.graph
        groups = graph.outputs, graph.updates, graph.gradients if with_gradients else {}
        return {value.name for group in groups for value in group.values()}

    def _bound_for(
        self, items: tuple[tuple[str, int], ...], with_gradients: bool, has_seed: bool
    ) -> _Bound:
        sizes, turns = dict(items), self._turns(with_gradients, has_seed)
        calls = [turn.graphs.at({**sizes, MICRO: turn.micro}) for turn in turns]
        first = {**sizes, **self._coordinates, MICRO: 0}
        sums = (value for turn in turns for value in turn.zeros)
        zeros = {v.name: (concrete(v.shape, first), torch_dtype(v.dtype)) for v in sums}
        graphs, names = self._of_sizes
        call = graphs.at(sizes)
        tensors, ranges = call.function({}, call.binding.sized)
        constants = dict(zip(names, tensors, strict=True))
        return _Bound(calls, zeros, constants, Checked(call.binding.checks, ranges))

    def _turns_for(self, with_gradients: bool, has_seed: bool) -> list[_Turn]:
        graph, constants = self.program.graph, self._constants
        sums = {n.outputs[0].name for n in graph.nodes if n.op is ACCUMULATE}
        joined = {n.outputs[0].name: n for n in graph.nodes if n.op is JOIN_MICRO_BATCHES}
        repeated = {v.name for n in graph.nodes if n.origin.section.is_repeated for v in n.outputs}
        repeated -= sums | joined.keys() | {value.name for value in _made(self._nodes_of_sizes)}
        sections, kept = list(self._sections()), self._results(with_gradients)

        def key(name: str, micro: int) -> _Key:
            return name, micro if name in repeated else None

        reads: dict[int, list[str]] = {}
        last: dict[_Key, int] = {}
        for position, (nodes, micro) in enumerate(sections):
            if id(nodes) not in reads:
                names = [v.name for v in operands_of(nodes) if v.name not in constants]
                reads[id(nodes)] = names + [v.name for v in _made(nodes) if v.name in sums]
            last |= {key(name, micro): position for name in reads[id(nodes)]}
        needed = kept.union(*reads.values()) - sums

        graphs: dict[Hashable, _Graphs] = {}
        target = replace(self._target, has_seed=has_seed)
        turns = []
        for position, (nodes, micro) in enumerate(sections):
            operands = [
                (key(name, micro), last[key(name, micro)] == position and name not in kept)
                for name in reads[id(nodes)]
            ]
            wanted = [value.name for value in _made(nodes) if value.name in needed]
            owned = frozenset(name for (name, _), dies in operands if dies and name in sums)
            shared = graphs.setdefault(
                (id(nodes), owned),
                _Graphs(nodes, target, constants, wanted, owned, self._compile),
            )
            zeros = [] if micro else [value for value in _made(nodes) if value.name in sums]
            makes = [(name, micro) if name in joined else key(name, micro) for name in wanted]
            is_last = micro == self._micro_batches - 1
            joins = [(n, joined[n].attrs["axis"]) for n in wanted if n in joined and is_last]
            turns.append(_Turn(shared, micro, operands, makes, zeros, joins))
        return turns

    def _sections(self) -> Iterator[tuple[list[Node], int]]:
        """The nodes that each action has to run, with its micro-batch. Actions that run the same
        nodes get the very same list."""
        ready = self._constants.keys() | {value.name for value in _made(self._nodes_of_sizes)}
        left: dict[int, list[Node]] = {}
        for action in self.stage.actions:
            nodes = self.stage.nodes(action)
            if id(nodes) not in left:
                left[id(nodes)] = [n for n in nodes if ready.isdisjoint(v.name for v in n.outputs)]
            if left[id(nodes)]:
                yield left[id(nodes)], action.micro_batch


def _made(nodes: Sequence[Node]) -> Iterator[Value]:
    return (value for node in nodes for value in node.outputs)
