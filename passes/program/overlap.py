"""Runs collectives in the background, while kernels that do not need them compute.

A collective's node then only starts it, and a Wait node stands where its result is taken. The pass
moves the two apart, and changes no value. There are two kinds of collectives:

- One whose result a later kernel needs, such as the gather of a sharded weight, starts early.
- One whose result only the *tail* of a section needs, such as the reduction of a gradient, is
  waited for late. The tail is the updates, the accumulators, and the cheap nodes that lead to them.

Both distances are measured in the traffic on the same mesh axes: a collective overlaps with the
kernels that belong to its neighbours, until these carry twice its bytes. The work on a weight and
its traffic both grow with its size, so this needs no cost model, and it treats repeated layers
alike. A collective and its Wait are always in the same section.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from math import inf

from opgraph.ir.box import coordinates
from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ops.collectives import COLLECTIVES, KEEP_FIRST, RECEIVE, SEND, STAGE_TRANSFERS, WAIT
from opgraph.ops.elementwise import CAST
from opgraph.ops.fused import FUSED
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.packing import JOIN_RANKS, PACK
from opgraph.ops.record import nbytes
from opgraph.ops.routing import EXPERT_EXCHANGES, SORT_ROWS
from passes.program.regroup import Needs, dependencies
from strategy.layouts.layout import Mesh

_REACH = 2
"""A collective overlaps with neighbours that carry this many times its bytes,"""
_WINDOW = 16
"""but with no more than this many of them."""
_SPLITTABLE = frozenset(COLLECTIVES) - {SEND, RECEIVE}
_MOVING = _SPLITTABLE | {CAST, JOIN_RANKS, KEEP_FIRST, PACK, SORT_ROWS, *EXPERT_EXCHANGES}


def overlap(
    graph: Graph, mesh: Mesh, overlap_bytes: int | None, overlaps_experts: bool = False
) -> Graph:
    """The operands and results of the collectives that are under way in the background take at
    most `overlap_bytes`: half for those that start early, and half for those that end late."""
    sizes = {**graph.sizes, **coordinates(mesh, 0)}
    carried = {
        node: sum(nbytes(value.at(sizes)) for value in node.inputs + node.outputs)
        for node in graph.nodes
        if (node.op in _SPLITTABLE and not node.origin.varying_rows)
        or (overlaps_experts and node.op in EXPERT_EXCHANGES)
    }
    if not carried or any(node.op is WAIT for node in graph.nodes):
        return graph
    needs = dependencies(graph)
    budget = inf if overlap_bytes is None else overlap_bytes / 2
    ordered = sorted(graph.nodes, key=lambda node: node.origin.when)
    sections = [list(nodes) for _, nodes in groupby(ordered, key=lambda node: node.origin.when)]
    before_update = [nodes for nodes in sections if nodes[0].origin.section != Section.UPDATE]
    early = _move_into_backward(before_update, needs)
    result = tuple(
        node
        for section in sections
        for node in _Scheduler(section, needs, carried, budget).result(early)
    )
    return replace(graph, nodes=result) if any(node.op is WAIT for node in result) else graph


def _only_moves_data(node: Node) -> bool:
    return node.op.view is not None or node.op in _MOVING


def _may_be_in_tail(node: Node) -> bool:
    is_cheap = _only_moves_data(node) or node.op.blockwise or node.op in (FUSED, ACCUMULATE)
    is_update = node.origin.phase == Phase.UPDATE
    return (is_cheap or is_update) and node.op not in (SEND, RECEIVE, *STAGE_TRANSFERS)


def _move_into_backward(sections: list[list[Node]], needs: Needs) -> dict[Node, int]:
    """Move the reductions that follow all micro-batches to the backward pass of the last one.

    Only the first stage does so. The others finish earlier, and reduce while they would be idle.
    Returns the nodes that moved, each with the chunk to which it went.
    """
    backward = [nodes for nodes in sections if nodes[0].origin.section == Section.BACKWARD]
    if not backward or backward[-1][0].origin.chunk or sections[-1] is backward[-1]:
        return {}
    finish = set(sections[-1])
    turn = {node: number for number, nodes in enumerate(backward) for node in nodes}
    for node in sections[-1]:  # The first turn in which it could run, if it can run early at all.
        if _only_moves_data(node) and all(n in turn for n in needs[node] if n in finish):
            turn[node] = max((turn.get(need, -1) for need in needs[node]), default=-1)
    goes_to: dict[Node, int] = {}
    for node in reversed(sections[-1]):
        if node.op in _SPLITTABLE and turn.get(node, -1) >= 0:
            goes_to[node] = turn[node]
        for need in finish.intersection(needs[node]) if node in goes_to else ():
            goes_to[need] = min(goes_to[node], goes_to.get(need, len(backward)))
    for node in sections[-1]:
        if node in goes_to:
            backward[goes_to[node]].append(node)
    sections[-1][:] = [node for node in sections[-1] if node not in goes_to]
    return {node: backward[number][0].origin.chunk for node, number in goes_to.items()}


class _Scheduler:
    """Orders the nodes of one section. Kernels outside the tail keep their order."""

    def __init__(
        self, nodes: Sequence[Node], needs: Needs, carried: Mapping[Node, int], budget: float
    ) -> None:
        members = set(nodes)
        self._needs = {node: [n for n in needs[node] if n in members] for node in nodes}
        self._carried, self._budget = carried, budget
        self._tail = self._find_tail(nodes)
        self._nodes = self._with_reductions_when_ready(nodes)
        self._events: list[tuple[Node, bool]] = []
        """The new order. A collective appears twice, and its end is marked with True."""
        self._begun: set[Node] = set()
        self._ended: set[Node] = set()
        self._prefetched: dict[Node, int] = {}
        self._unawaited: dict[Hashable, deque[Node]] = defaultdict(deque)
        """The tail's collectives that are under way, by operator and axes."""
        self._deferred: dict[Node, list[Node]] = defaultdict(list)
        """Nodes of the tail, each under a node that must end before it can run."""
        self._released: deque[Node] = deque()

    def result(self, early: Mapping[Node, int]) -> list[Node]:
        queues = self._prefetch_queues()
        for position, node in enumerate(self._nodes):
            if node.op is not RECEIVE:  # No other collective may follow its Send.
                self._prefetch(queues, position)
            if node in self._tail:
                self._released.append(node)
                self._run_released()
            else:
                self._run(node)
                if node not in self._carried:
                    self._end(node)
        while self._end_oldest():
            self._run_released()
        return list(self._written_out(early))

    def _find_tail(self, nodes: Sequence[Node]) -> set[Node]:
        tail, needed = set(), set()
        for node in reversed(nodes):
            if node not in needed and _may_be_in_tail(node):
                tail.add(node)
            else:
                needed.update(self._needs[node])
        return tail

    def _ready(self, nodes: Sequence[Node]) -> dict[Node, int]:
        """The position of the last kernel that each node needs; -1 if there is none."""
        ready: dict[Node, int] = {}
        for position, node in enumerate(nodes):
            latest = max(map(ready.__getitem__, self._needs[node]), default=-1)
            ready[node] = latest if _only_moves_data(node) else position
        return ready

    def _with_reductions_when_ready(self, nodes: Sequence[Node]) -> list[Node]:
        """The tail's collectives, and what packs them, go right behind their last operand."""
        ready = self._ready(nodes)
        place = {node: position for position, node in enumerate(nodes)}
        for node in reversed(nodes):
            if node in self._tail and node in self._carried and ready[node] >= 0:
                place[node] = ready[node]
            for need in self._needs[node]:
                place[need] = min(place[need], place[node])
        return sorted(nodes, key=place.__getitem__)

    def _prefetch_queues(self) -> list[deque[tuple[int, Node]]]:
        """For each set of axes, the collectives outside the tail, and from where each may start."""
        ready = self._ready(self._nodes)
        streams: dict[Hashable, list[tuple[int, Node]]] = defaultdict(list)
        for position, node in enumerate(self._nodes):
            if node in self._carried and node not in self._tail:
                streams[node.attrs["axes"]].append((position, node))
        queues = []
        for stream in streams.values():
            queue: deque[tuple[int, Node]] = deque()
            due = len(self._nodes)
            for index in reversed(range(len(stream))):
                node, before = stream[index][1], stream[max(0, index - _WINDOW) : index][::-1]
                count = self._neighbours(node, (each for _, each in before))
                due = min(due, before[count - 1][0] if count else 0)
                queue.appendleft((max(due, ready[node] + 1), node))
            queues.append(queue)
        return queues

    def _neighbours(self, node: Node, others: Iterable[Node]) -> int:
        """With how many of the `others` a collective should overlap; 0 if they are too few."""
        missing = _REACH * self._carried[node]
        for count, other in enumerate(others, 1):
            missing -= self._carried[other]
            if missing <= 0 or count == _WINDOW:
                return count
        return 0

    def _prefetch(self, queues: Sequence[deque[tuple[int, Node]]], position: int) -> None:
        for queue in queues:
            while queue and queue[0][0] <= position:
                if (node := queue[0][1]) not in self._begun:
                    if sum(self._prefetched.values()) + self._carried[node] > self._budget:
                        break
                    self._run(node)
                    self._prefetched[node] = self._carried[node]
                queue.popleft()

    def _run(self, node: Node) -> None:
        """Run a node outside the tail, or start it, after whatever it still needs."""
        waiting = [node]
        while waiting:
            if missing := [n for n in self._needs[waiting[-1]] if n not in self._begun]:
                waiting += reversed(missing)
            elif (current := waiting.pop()) not in self._begun:
                for need in self._needs[current]:
                    self._end(need)
                self._begin(current)
                if self._carried.get(current, 0) > self._budget:
                    self._end(current)

    def _begin(self, node: Node) -> None:
        self._begun.add(node)
        self._events.append((node, False))

    def _end(self, node: Node) -> None:
        if node not in self._ended:
            self._ended.add(node)
            self._prefetched.pop(node, None)
            self._released += self._deferred.pop(node, ())
            if node in self._carried:
                self._events.append((node, True))

    def _run_released(self) -> None:
        """Run nodes of the tail, but defer those that need a collective of the tail."""
        while self._released:
            node = self._released.popleft()
            open_needs = [need for need in self._needs[node] if need not in self._ended]
            if blocking := [need for need in open_needs if need in self._tail]:
                self._deferred[blocking[-1]].append(node)
                continue
            for need in open_needs:
                self._end(need)
            if node in self._carried:
                self._start_in_tail(node)
            else:
                self._begin(node)
                self._end(node)

    def _start_in_tail(self, node: Node) -> None:
        def under_way() -> int:
            return sum(self._carried[each] for queue in self._unawaited.values() for each in queue)

        while under_way() + self._carried[node] > self._budget and self._end_oldest():
            pass
        self._begin(node)
        queue = self._unawaited[node.op, node.attrs["axes"]]
        queue.append(node)
        while queue and (under_way() > self._budget or self._neighbours(queue[0], list(queue)[1:])):
            self._end(queue.popleft())

    def _end_oldest(self) -> bool:
        """Wait for a collective of the tail, if any is under way."""
        if queue := max(self._unawaited.values(), key=len, default=None):
            self._end(queue.popleft())
            return True
        return False

    def _written_out(self, early: Mapping[Node, int]) -> Iterable[Node]:
        """The nodes in their new order. A collective with nothing to overlap stays whole."""
        kernels, split = 0, set()
        at_start: dict[Node, int] = {}
        for node, is_end in self._events:
            kernels += not _only_moves_data(node)
            if is_end and at_start[node] < kernels:
                split.add(node)
            at_start[node] = kernels
        for node, is_end in self._events:
            is_split = node in split
            if node in early:
                origin = replace(node.origin, section=Section.LAST_BACKWARD, chunk=early[node])
                node = replace(node, origin=origin)
            if is_split:
                started = replace(node.outputs[0], name=f"{node.outputs[0].name}/started")
                operands = (started, *node.inputs)
                wait = Node(f"{node.name}/wait", WAIT, operands, node.outputs, {}, node.origin)
                yield wait if is_end else replace(node, outputs=(started,))
            elif not is_end:
                yield node
