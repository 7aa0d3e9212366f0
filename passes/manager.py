"""The record that defines a pass, and the loop that runs passes and checks the IR after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Graph
from opgraph.ir.verify import InvalidGraph, verify
from strategy.cost.hardware import Hardware
from strategy.plan import Plan


class Situation(NamedTuple):
    """What a search knows before it tries any pass."""

    step: Graph
    is_training: bool
    backend: str
    hardware: Hardware
    is_for_export: bool = False
    """Another framework is to run the plan."""

    def has(self, operator: str) -> bool:
        return any(node.op.name == operator for node in self.step.nodes)


@dataclass(frozen=True)
class Pass:
    """A named function from graph to graph, and what it is given. Its list says when it runs."""

    name: str
    function: Callable[..., Graph]
    """Takes a graph, then its `parameters`. It returns that very graph if it changes nothing."""
    parameters: tuple[str, ...] = ()
    """Names of the facts that `variants.py` offers before the solver, or `compile.py` after it."""
    optional: bool = False
    """An optional pass runs only if the plan switches it on. The search tries both ways."""
    backend: str | None = None
    """If it exists for the sake of one backend's kernels, that backend. Others go without it."""
    applies: Callable[[Situation], bool] = lambda situation: True
    """Where this is false, an optional pass stays off even if the user asks for it."""
    may_gain: Callable[[Situation], bool] = lambda situation: True
    """Where this is false, an optional pass stays off unless the user asks for it."""
    is_searched: bool = True
    """If not, it cannot lose where it may gain, and so is on there unless the user refuses it."""
    shows_in: Callable[[Plan], bool] | None = None
    """Whether a plan has the work of an optional pass before the solver. Without it, every plan
    that switches the pass on does."""

    def arguments(self, context: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(context[name] for name in self.parameters)


@dataclass(frozen=True)
class PassResult:
    """A graph as a pass left it."""

    name: str
    graph: Graph
    changed: bool


def checked(name: str, graph: Graph, before: Graph | None = None) -> Graph:
    try:
        verify(graph, set(before.nodes) if before else ())
    except InvalidGraph as error:
        raise InvalidGraph(f"pass '{name}' left an invalid graph: {error}") from error
    return graph


def run_passes(
    graph: Graph, passes: Iterable[Pass], context: Mapping[str, Any] | None = None
) -> list[PassResult]:
    results = []
    for each in passes:
        check_deadline()
        result = each.function(graph, *each.arguments(context or {}))
        changed = result is not graph
        graph = checked(each.name, result, graph) if changed else graph
        results.append(PassResult(each.name, graph, changed))
    return results
