"""A job: the program of a plan, and the order in which each group of devices runs its parts.

The simulator prices a job, the numpy devices run and check it, and PyTorch runs it too.

A training job goes from the parameters to their gradients, which lie in the same boxes. The
*section* `update` then changes the parameters; in the user's loop, PyTorch's optimizer replaces it.

With several micro-batches, four sections come before the update. `setup` and `finish` run once, and
`forward` and `backward` run once for each micro-batch, whose number is the symbol `@micro`. A
pipeline cuts the graph into *chunks* and deals them out to its stages in turn. An *action* runs one
section of one chunk.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from opgraph.ir.graph import Graph, Node, Section
from opgraph.ir.program import Program

MICRO = "@micro"
_NO_NODES: list[Node] = []


class Action(NamedTuple):
    """One section of one chunk, run for one micro-batch."""

    section: Section = Section.WHOLE
    micro_batch: int = 0
    chunk: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """What one group of devices runs. Every device of the group runs the same program."""

    program: Program
    actions: tuple[Action, ...]

    def nodes(self, action: Action) -> list[Node]:
        """What an action runs. Actions that run the same nodes get the very same list."""
        sections = self._sections if action.micro_batch == self.last_micro_batch else self._earlier
        return sections.get((action.section, action.chunk), _NO_NODES)

    @cached_property
    def last_micro_batch(self) -> int:
        return max(action.micro_batch for action in self.actions)

    @cached_property
    def _earlier(self) -> dict[tuple[Section, int], list[Node]]:
        """The sections as the micro-batches before the last one run them."""
        sections = dict(self._sections)
        for key, nodes in self._sections.items():
            kept = [node for node in nodes if node.origin.section != Section.LAST_BACKWARD]
            sections[key] = kept if len(kept) < len(nodes) else nodes
        return sections

    @cached_property
    def _sections(self) -> dict[tuple[Section, int], list[Node]]:
        sections = defaultdict(list)
        for node in self.program.graph.nodes:
            sections[node.origin.section.runs_in, node.origin.chunk].append(node)
        return dict(sections)


class Message(NamedTuple):
    """One tensor that goes from a stage to another."""

    channel: int
    micro_batch: int


@dataclass(frozen=True, eq=False)
class Job:
    """Everything that the devices do in one step: a program and its actions for each stage."""

    stages: tuple[Stage, ...]
    """All have the same mesh. Stage s has the ranks from s times the mesh's size on."""
    backend: str = "numpy"
    """The kernels for which it was compiled."""

    @classmethod
    def of(cls, program: Program) -> Job:
        """The job that runs a whole program once."""
        return cls((Stage(program, (Action(), Action(Section.UPDATE))),))

    @property
    def devices(self) -> int:
        return self.stages[0].program.devices * len(self.stages)

    @cached_property
    def micro_batches(self) -> int:
        return 1 + self.stages[0].last_micro_batch

    @cached_property
    def program(self) -> Program:
        """The programs of all stages end to end, for listing the job's nodes, weights and results.

        Only with one stage can it run, since several stages may define the same value.
        """
        first, *others = programs = [stage.program for stage in self.stages]
        if not others:
            return first
        graphs = [program.graph for program in programs]
        graph = replace(
            first.graph,
            inputs=tuple(dict.fromkeys(value for graph in graphs for value in graph.inputs)),
            nodes=tuple(node for graph in graphs for node in graph.nodes),
            **_merged(graphs, "weights", "outputs", "updates", "gradients"),
        )
        return replace(first, graph=graph, **_merged(programs, "arguments", "outputs", "gradients"))

    def repeats(self, node: Node) -> int:
        """How often a node runs in one step."""
        return self.micro_batches if node.origin.section.is_repeated else 1

    def messages(self, source: int, target: int) -> list[Message]:
        """What one stage sends to another in a step, in order. A link delivers in that order."""
        stage = self.stages[source]
        return [
            Message(node.attrs["channel"], action.micro_batch)
            for action in stage.actions
            for node in stage.nodes(action)
            if node.op.name == "StageSend" and node.attrs["peer"] == target
        ]

    def map_graphs(self, function: Callable[[Graph], Graph]) -> Job:
        """The job with each stage's graph replaced."""
        stages = (
            replace(stage, program=stage.program.with_graph(function(stage.program.graph)))
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages))

    def without_update(self) -> Job:
        """The job up to its gradients, without the optimizer's state. It still changes the state
        that the forward pass does."""
        return self.map_graphs(_without_update)


def _without_update(graph: Graph) -> Graph:
    state = set(filter(graph.is_optimizer_state, graph.weights))
    changed = state | graph.gradients.keys()
    return replace(
        graph,
        weights={name: weight for name, weight in graph.weights.items() if name not in state},
        nodes=tuple(node for node in graph.nodes if node.origin.section != Section.UPDATE),
        updates={name: value for name, value in graph.updates.items() if name not in changed},
    )


def _merged(items: Sequence[Any], *fields: str) -> dict[str, Any]:
    return {
        name: {key: value for item in items for key, value in getattr(item, name).items()}
        for name in fields
    }
