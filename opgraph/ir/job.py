"""A job: the program of a plan, and the order in which each group of devices runs its parts.

The simulator prices a job, the numpy devices run and check it, and PyTorch runs it too.

A step with several micro-batches has four *sections*. `setup` and `finish` run once, and `forward`
and `backward` run once for each micro-batch, whose number is the symbol `@micro`. A pipeline cuts
the graph into *chunks* and deals them out to its stages in turn. An *action* runs one section of
one chunk.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from opgraph.ir.graph import Graph, Node, Section
from opgraph.ir.program import Program

MICRO = "@micro"


class Action(NamedTuple):
    section: Section = Section.WHOLE
    micro_batch: int = 0
    chunk: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """What one group of devices runs. Every device of the group runs the same program."""

    program: Program
    actions: tuple[Action, ...]

    def nodes(self, action: Action) -> list[Node]:
        return self._sections.get((action.section, action.chunk), [])

    @cached_property
    def _sections(self) -> dict[tuple[Section, int], list[Node]]:
        sections = defaultdict(list)
        for node in self.program.graph.nodes:
            sections[node.origin.section, node.origin.chunk].append(node)
        return dict(sections)


@dataclass(frozen=True, eq=False)
class Job:
    program: Program
    """The nodes of all stages. Its mesh is that of one stage."""
    actions: tuple[tuple[Action, ...], ...] = ((Action(),),)
    """For each stage, what it does in one step. By default the whole graph runs once."""

    @property
    def devices(self) -> int:
        """Stage s has the ranks from `s * program.devices` on."""
        return self.program.devices * len(self.actions)

    @cached_property
    def micro_batches(self) -> int:
        return 1 + max(action.micro_batch for action in self.actions[0])

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return (Stage(self.program, self.actions[0]),)

    def repeats(self, node: Node) -> int:
        """How often a node runs in one step."""
        return self.micro_batches if node.origin.section.is_repeated else 1

    def with_graph(self, graph: Graph) -> Job:
        return replace(self, program=replace(self.program, graph=graph))
