"""Plays one rank's actions of a job.

Each section of the program becomes one fx graph, which all micro-batches of the same shape share.
The few nodes that need the micro-batch's number, such as those that cut it out of the batch, run
just before it in a small graph of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import fx

from opgraph.errors import InputError
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.box import Box, coordinates
from opgraph.ir.graph import Node
from opgraph.ir.job import MICRO, Job, Stage
from opgraph.ops.collectives import COLLECTIVES, COMMUNICATION
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Emitted, Target, emit, operands_of
from runtime.torch_backend.folding import fold_constants, varies_by_micro_batch
from runtime.torch_backend.stage_links import StageLink, stage_links
from runtime.torch_backend.tensors import torch_dtype

Tensors = dict[str, torch.Tensor]
_Key = tuple[str, int | None]
"""A value's name, and its micro-batch if each has its own."""

_KEPT_SIZES = 64
"""Graphs are kept for this many different batch shapes."""


class StepResults(NamedTuple):
    """This rank's parts. They may share memory with each other and with the arguments."""

    outputs: Tensors
    updates: Tensors
    probes: Tensors
    fault: InputError | None
    """An index that was out of range on this rank. The other results are then meaningless."""


@dataclass
class GraphCall:
    """One call of a graph in a step."""

    emitted: Emitted
    function: Callable[[Tensors], tuple[list[torch.Tensor], list[torch.Tensor]]]
    """The graph's module or, with `compile`, what `torch.compile` made of it."""
    reads: Sequence[tuple[_Key, bool]]
    """Its operands, and for each whether no later call needs it."""
    makes: Sequence[_Key]
    zeros: Sequence[tuple[str, tuple[int, ...], torch.dtype]]
    """The sums over micro-batches that start with this call."""
    joins: Sequence[tuple[str, int]]
    """The values whose last micro-batch this call makes, and the axes along which to join them."""


class _Part(NamedTuple):
    """Nodes that run as one graph."""

    nodes: tuple[Node, ...]
    varying: tuple[Node, ...]
    """Those of them that depend on the number of the micro-batch."""


def _parts(nodes: Sequence[Node], repeated: bool) -> list[_Part]:
    """A section's nodes, with those first that vary and need nothing else from the section."""
    varying = set(filter(varies_by_micro_batch, nodes)) if repeated else set()
    first: list[Node] = []
    rest: list[Node] = []
    later: set[str] = set()
    for node in nodes:
        local = node.op not in (*COMMUNICATION, ACCUMULATE, JOIN_MICRO_BATCHES)
        if node in varying and local and later.isdisjoint(v.name for v in node.inputs):
            first.append(node)
        else:
            rest.append(node)
            later.update(value.name for value in node.outputs)
    return [
        _Part(tuple(part), tuple(node for node in part if node in varying))
        for part in (first, rest)
        if part
    ]


class Runner:
    """Runs a job's steps on one rank of `torch.distributed`. Call `create_groups` first."""

    def __init__(
        self, job: Job, rank: int, device: torch.device, *, compile: bool = False, first: int = 0
    ) -> None:
        """The job's ranks are those of the world from `first` on."""
        number, local = divmod(rank - first, job.program.devices)
        self._micro_batches = job.micro_batches
        self._links_for = partial(stage_links, job, number, rank, device=device)
        self.stage: Stage = job.stages[number]
        self.program = self.stage.program
        self._place = Place(self.program.mesh, local, rank - local)
        self._coordinates = coordinates(self.program.mesh, local)
        self._device, self._compile = device, compile
        self._bind = lru_cache(_KEPT_SIZES)(self._calls_for)

    def box(self, box: Box, sizes: Mapping[str, int]) -> Box:
        """One of the program's boxes on this rank."""
        return box.at({**sizes, **self._coordinates})

    def calls(self, sizes: Mapping[str, int], probe: bool = False) -> Sequence[GraphCall]:
        """The calls that make up a step. The graphs are emitted the first time."""
        return self._bind(tuple(sorted(sizes.items())), probe)[0]

    @torch.no_grad()
    def step(
        self,
        arguments: Tensors,
        sizes: Mapping[str, int],
        probe: bool = False,
        instrument: Callable[[fx.GraphModule], Callable] | None = None,
    ) -> StepResults:
        """Take one step on this rank's parts of the inputs and weights, which it never changes.

        It empties `arguments`, so that a tensor that the caller does not hold is freed as it dies.
        `instrument` gives what to call in place of each graph.
        """
        calls, constants, links = self._bind(tuple(sorted(sizes.items())), probe)
        live: dict[_Key, torch.Tensor] = {(name, None): x for name, x in arguments.items()}
        arguments.clear()
        ranges: list[torch.Tensor] = []
        for link in links:
            link.begin_step()
        for call in calls:
            for name, shape, dtype in call.zeros:
                live[name, None] = torch.zeros(shape, dtype=dtype, device=self._device)
            operands = {key[0]: live.pop(key) if last else live[key] for key, last in call.reads}
            function = instrument(call.emitted.module) if instrument else call.function
            results, seen = function(operands)
            live.update(zip(call.makes, results, strict=True))
            ranges += seen
            del results
            for name, axis in call.joins:
                rows = [live.pop((name, micro)) for micro in range(self._micro_batches)]
                live[name, None] = torch.cat(rows, axis)
        for link in links:
            link.end_step()
        final = {name: x for (name, _), x in live.items()}  # of the last micro-batch, if several
        graph = self.program.graph
        outputs, updates, probes = (
            {
                name: constants[v.name].clone() if v.name in constants else final[v.name]
                for name, v in group.items()
            }
            for group in (graph.outputs, graph.updates, graph.probes if probe else {})
        )
        return StepResults(outputs, updates, probes, _fault(calls, ranges))

    def _calls_for(
        self, sizes: tuple[tuple[str, int], ...], probe: bool
    ) -> tuple[list[GraphCall], Tensors, list[StageLink]]:
        graph = self.program.graph
        bound = {**dict(sizes), **self._coordinates}
        links = self._links_for(bound)
        target = Target(self._place, self._device, bound, not self._compile, links)
        constants = fold_constants(graph.nodes, target)
        sums = {n.outputs[0].name for n in graph.nodes if n.op is ACCUMULATE}
        joined = {n.outputs[0].name: n for n in graph.nodes if n.op is JOIN_MICRO_BATCHES}
        repeated = {v.name for n in graph.nodes if n.origin.section.is_repeated for v in n.outputs}
        repeated -= sums | joined.keys()
        turns = list(self._turns(constants))
        results = [*graph.outputs.values(), *graph.updates.values()]
        kept = {value.name for value in (*results, *(graph.probes.values() if probe else ()))}

        def key(name: str, micro: int) -> _Key:
            return name, micro if name in repeated else None

        reads: dict[int, list[str]] = {}
        last: dict[_Key, int] = {}
        for position, (part, micro) in enumerate(turns):
            if id(part) not in reads:
                names = [v.name for v in operands_of(part.nodes) if v.name not in constants]
                reads[id(part)] = names + [v.name for v in _made(part) if v.name in sums]
            last |= {key(name, micro): position for name in reads[id(part)]}
        needed = kept.union(*reads.values()) - sums

        graphs: dict[Hashable, tuple[Emitted, Callable]] = {}
        calls = []
        for position, (part, micro) in enumerate(turns):
            here = replace(target, sizes={**bound, MICRO: micro})
            operands = [
                (key(name, micro), last[key(name, micro)] == position and name not in kept)
                for name in reads[id(part)]
            ]
            wanted = [value.name for value in _made(part) if value.name in needed]
            owned = frozenset(name for (name, _), dies in operands if dies and name in sums)
            signature = id(part), owned, tuple(_signature(node, here) for node in part.varying)
            if signature not in graphs:
                emitted = emit(part.nodes, here, constants, wanted, owned)
                graphs[signature] = emitted, self._callable(emitted)
            starting = [] if micro else [v for v in _made(part) if v.name in sums]
            zeros = [(v.name, here.shape(v), torch_dtype(v.dtype)) for v in starting]
            makes = [(name, micro) if name in joined else key(name, micro) for name in wanted]
            is_last = micro == self._micro_batches - 1
            joins = [(n, joined[n].attrs["axis"]) for n in wanted if n in joined and is_last]
            calls.append(GraphCall(*graphs[signature], operands, makes, zeros, joins))
        return calls, constants, list(links.values())

    def _turns(self, constants: Tensors) -> Iterator[tuple[_Part, int]]:
        """Each part that runs in a step, in order, with its micro-batch."""
        parts: dict[Hashable, list[_Part]] = {}
        for action in self.stage.actions:
            if (section := id(self.stage.nodes(action))) not in parts:
                nodes = [n for n in self.stage.nodes(action) if not _is_folded(n, constants)]
                parts[section] = _parts(nodes, action.section.is_repeated)
            yield from ((part, action.micro_batch) for part in parts[section])

    def _callable(self, emitted: Emitted) -> Callable:
        forward = emitted.module.forward
        return torch.compile(forward, dynamic=False) if self._compile else forward


def _is_folded(node: Node, constants: Tensors) -> bool:
    return bool(node.outputs) and node.outputs[0].name in constants


def _made(part: _Part) -> Iterator:
    return (value for node in part.nodes for value in node.outputs)


def _signature(node: Node, target: Target) -> Hashable:
    """Equal for micro-batches in which the node does the same. A collective's boxes stay symbolic
    in the coordinates, since the other members' parts matter as well."""
    own = {name: size for name, size in target.sizes.items() if name == MICRO or name[0] != "@"}
    attrs = bind_attrs(node.attrs, own if node.op in COLLECTIVES else target.sizes)
    return tuple(map(target.shape, node.inputs + node.outputs)), tuple(attrs.items())


def _fault(calls: Sequence[GraphCall], ranges: list[torch.Tensor]) -> InputError | None:
    checks = [check for call in calls for check in call.emitted.checks]
    seen = torch.stack(ranges).tolist() if ranges else []
    for check, (least, greatest) in zip(checks, seen, strict=True):
        if least < check.low or greatest >= check.high:
            return InputError(check.message.format(least if least < check.low else greatest))
    return None
