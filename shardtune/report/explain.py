"""A plan in plain terms: what each module splits, sends and costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, TypeVar

import pandas as pd

from opgraph.ir.box import coordinates
from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ops.collectives import COLLECTIVES, SEND
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES, MICRO_BATCH
from opgraph.ops.record import nbytes
from opgraph.serialize import Json
from opgraph.structure.layers import LAYER_NUMBER
from passes.lower import lower
from shardtune.common.quantities import format_bytes
from shardtune.models.parameters import parameter_of
from shardtune.report.split_words import SplitWords
from strategy.plan import Plan

_NO_MODULE = "(model)"
_PHASES = {
    Phase.RECOMPUTE: "in recomputation",
    Phase.BACKWARD: "in the backward pass",
    Phase.UPDATE: "in the update",
}
_BOOKKEEPING = ("Constant", MICRO_BATCH.name, ACCUMULATE.name, JOIN_MICRO_BATCHES.name)
"""Operators that say nothing about how a module is split."""
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Module:
    lines: list[str] = field(default_factory=list)
    ms: float = 0.0


def modules_of(graph: Graph) -> dict[str, str]:
    """Each node's module. Where the exporter recorded none, the last named weight stands in, or
    its parent from a product without weights on: attention is no part of a projection."""
    modules: dict[str, str] = {}
    current = owner = _NO_MODULE
    for node in graph.nodes:
        if not node.origin.scope:
            weights = [value.name for value in node.inputs if value.name in graph.weights]
            for parameter in filter(None, (parameter_of(graph, name) for name in weights)):
                current = owner = parameter.name.rpartition(".")[0] or current
            if node.op.name == "MatMul" and not weights:
                current = owner.rpartition(".")[0] or owner
            current = modules.get(node.name.partition(".grad")[0], current)
        modules[node.name] = node.origin.scope or current
    return modules


class _Transfer(NamedTuple):
    kind: str
    size: int
    cause: str
    module: str
    """That which made the tensor or, for a weight or an input, that which reads it."""


def _transfers(plan: Plan, modules: Mapping[str, str]) -> dict[str, list[_Transfer]]:
    """The collectives before fusion, by the name of the node that waits for them."""
    graph, local = plan.graph, lower(plan).graph
    sizes = {**graph.sizes, **coordinates(plan.mesh, 0)}
    found = defaultdict(list)
    for node in local.nodes:
        if node.op in COLLECTIVES and node.op is not SEND:
            source = node.inputs[0].name
            while source not in graph.values:
                source = local.producers[source].inputs[0].name
            if maker := graph.producers.get(source):
                cause = _PHASES.get(maker.origin.phase, f"after {maker.op.name}")
            else:
                cause = "for a weight" if source in graph.weights else f"for input {source}"
            if plan.rewrites.micro_batches > 1:
                is_repeated = node.origin.section.is_repeated
                cause += ", in each micro-batch" if is_repeated else ", once a step"
            module = modules.get(maker.name if maker else node.origin.planned, _NO_MODULE)
            size = max(nbytes(value.at(sizes)) for value in node.inputs + node.outputs)
            kind = node.op.name.replace("Receive", "Send/Receive")
            found[node.origin.planned].append(_Transfer(kind, size, cause, module))
    return found


def _telling(nodes: Sequence[Node], graph: Graph) -> list[Node]:
    """The nodes that stand for a module: its products and lookups, or else its largest."""
    heavy = [
        node
        for node in nodes
        if node.op.product or (node.op.name == "Gather" and node.inputs[0].name in graph.weights)
    ]

    def importance(node: Node) -> tuple[bool, int, bool]:
        size = max(evaluate(value.size, graph.sizes) for value in node.outputs + node.inputs[:1])
        return node.op.name != "Cast", size, not node.op.view

    return heavy or [max(nodes, key=importance)]


def explain(
    plan: Plan, times: Json, names: Mapping[str, str], words: SplitWords
) -> dict[str, Module]:
    """The modules in the order in which they run. `names` has each node's module."""
    graph = plan.graph
    found: dict[str, Module] = defaultdict(Module)
    forward, transfers = defaultdict(list), _transfers(plan, names)
    for node, compute, comm in zip(graph.nodes, times["compute"], times["comm"], strict=True):
        found[names[node.name]].ms += compute
        senders = [each.module for each in transfers.get(node.name, ())] or [names[node.name]]
        for name in senders:
            found[name].ms += comm / len(senders)
        if node.origin.phase == Phase.FORWARD and node.op.name not in _BOOKKEEPING:
            forward[names[node.name]].append(node)
    shardings = dict(zip(graph.nodes, plan.shardings, strict=True))
    for name, every in forward.items():
        # Some nodes also run for the whole batch first, but the micro-batches do the work.
        nodes = [node for node in every if node.origin.section.is_repeated] or every
        said = (f"{n.op.name}: {words.describe(n, shardings[n])}" for n in _telling(nodes, graph))
        found[name].lines += dict.fromkeys(said)
    sent = defaultdict(list)
    for each in chain.from_iterable(transfers.values()):
        sent[each.module, each.kind, each.cause].append(each.size)
    for (name, kind, cause), sizes in sent.items():
        count = f"{len(sizes)} x {kind}, in all" if sizes[1:] else f"{kind} of"
        found[name].lines.append(f"{count} {format_bytes(sum(sizes))} {cause}")
    return {
        each: Module(module.lines, module.ms / len(members))
        for name, module in found.items()
        for members in [plan.repeats.modules(name)]
        for each in members
    }


def _ranges(numbers: Sequence[int]) -> str:
    starts = [n for n in sorted(numbers) if n - 1 not in numbers]
    ends = [n for n in sorted(numbers) if n + 1 not in numbers]
    text = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
    return f"{{{text}}}" if numbers[1:] else text


def fold(contents: Mapping[str, Key]) -> list[tuple[str, list[str]]]:
    """Groups the names that differ only in a layer's number and have equal contents, under a
    label like `layers.{0-11}.mlp`. The innermost numbers are folded first."""
    groups = [(name, [name]) for name in contents]
    for depth in reversed(
        range(max((len(LAYER_NUMBER.findall(name)) for name in contents), default=0))
    ):
        alike: dict[tuple[str, str, bool, Key], list[tuple[str, list[str]]]] = defaultdict(list)
        for label, members in groups:
            indices = list(LAYER_NUMBER.finditer(label))[depth:]
            start, end = indices[0].span() if indices else (0, 0)
            key = label[:start], label[end:], bool(indices), contents[members[0]]
            alike[key].append((label[start:end], members))
        groups = [
            (
                f"{before}{_ranges([int(n) for n, _ in each])}{after}" if indexed else after,
                [name for _, members in each for name in members],
            )
            for (before, after, indexed, _content), each in alike.items()
        ]
    return [(members[0] if len(members) == 1 else label, members) for label, members in groups]


def folded(modules: Mapping[str, Module]) -> list[tuple[str, Module]]:
    """Repeated layers as one. Its lines are those of one layer, its time is that of all."""
    groups = fold({name: tuple(each.lines) for name, each in modules.items() if each.lines})
    found = [
        (label, Module(modules[members[0]].lines, sum(modules[name].ms for name in members)))
        for label, members in groups
    ]
    rest = sum(each.ms for each in modules.values() if not each.lines)
    return [*found, ("(the rest)", Module(ms=rest))] if rest else found


class Change(NamedTuple):
    """Modules that two plans split differently, or for which they send different things."""

    label: str
    lines: tuple[tuple[str, ...], ...]
    ms: Sequence[float]

    @property
    def extra_ms(self) -> float:
        """What the first plan spends on them beyond the second."""
        return self.ms[0] - self.ms[1]


def changes(first: Mapping[str, Module], second: Mapping[str, Module]) -> list[Change]:
    """Repeated layers are one change. The largest difference in time comes first.

    What recomputation sends again is no change in how a module is split.
    """
    pairs = {n: (first.get(n, Module()), second.get(n, Module())) for n in {**first, **second}}
    again = _PHASES[Phase.RECOMPUTE]
    lines = {
        name: tuple(tuple(line for line in each.lines if again not in line) for each in pair)
        for name, pair in pairs.items()
    }
    found = (
        Change(label, lines[names[0]], [sum(pairs[n][side].ms for n in names) for side in (0, 1)])
        for label, names in fold({name: both for name, both in lines.items() if both[0] != both[1]})
    )
    return sorted(found, key=lambda change: -abs(change.extra_ms))


def caution(first: pd.Series, second: pd.Series) -> str:
    """What keeps the difference between two measured steps from being taken at face value."""
    if first["disturbed"] or second["disturbed"]:
        return "A timing was disturbed by other processes, so the difference says little."
    if first["standing"] and second["standing"]:
        return "This is a tie: timed in turns, the two could not be told apart."
    low, high = (pd.Series([first[end], second[end]]) for end in ("step_low_ms", "step_high_ms"))
    has_raced = first["retimed"] and second["retimed"]
    if low.notna().all() and low.max() <= high.min() and not has_raced:
        return "The intervals overlap, so the difference may be noise."
    return ""
