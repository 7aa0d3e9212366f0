"""The table of what blocks cost, and the price of a whole model that is put together from them.

Chunks of blocks are played by the simulator's own streams, schedule and replay of memory. So a
pipeline of any depth is priced from a job of a few layers, which is compiled once for each row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from opgraph.ir.graph import Section
from opgraph.ir.job import Action
from opgraph.ir.schedules import schedule
from shardtune.planner.predict import Candidate, Predictor
from shardtune.planner.rows import BlockCost, Call, Kind, Row, in_sequence
from strategy.cost.gpu_job import host_waits
from strategy.cost.memory import COLUMN, Changes, Use, turns_of
from strategy.cost.simulate import Run, Streams
from strategy.plan import Rewrites
from strategy.space.cutting import Blocks
from strategy.space.space import Space

Chunk = tuple[BlockCost, ...]
_ONE_MICRO_BATCH = tuple(map(Action, (Section.FORWARD, Section.BACKWARD, Section.UPDATE)))


class CannotCompile(Exception):
    """A row's plan could not be compiled. Its candidate says why."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate


def _is_whole(rewrites: Rewrites) -> bool:
    return rewrites.micro_batches == rewrites.stages == 1


def actions_of(rewrites: Rewrites) -> Sequence[Sequence[Action]]:
    return [_ONE_MICRO_BATCH] if _is_whole(rewrites) else rewrites.actions


@lru_cache(maxsize=64)
def _turns(name: str, stages: int, chunks: int, count: int) -> list[tuple[list, np.ndarray]]:
    """For each stage, its distinct turns, and which of them each action is."""
    found = []
    for actions in (
        schedule(name, stages, chunks, count) if count * stages > 1 else [_ONE_MICRO_BATCH]
    ):
        turns = turns_of(actions)
        numbers = {turn: number for number, turn in enumerate(dict.fromkeys(turns))}
        found.append((list(numbers), np.array([numbers[turn] for turn in turns])))
    return found


class Table:
    """The rows of one way to shard a step: one for each policy for recomputation."""

    def __init__(
        self,
        space: Space,
        picks: Sequence[int],
        rewrites: Rewrites,
        blocks: Blocks,
        predictor: Predictor,
    ) -> None:
        self.space, self.picks, self.blocks, self.predictor = space, picks, blocks, predictor
        self.rewrites, self.devices = rewrites, rewrites.stages * int(np.prod(space.mesh))
        self._streams = Streams(space.mesh, self.devices, space.cost.hardware)
        self.row, self.layers_of = cache(self._row), cache(self._layers_of)
        self.runs, self.changes = cache(self._runs), cache(self._changes)
        self.with_borrowed, self.level = cache(self._with_borrowed), cache(self._level)

    def _row(self, policy: str) -> Row:
        """A policy's row has it in every layer."""
        rewrites = self.space.recomputing_all(replace(self.rewrites.in_one_piece, recompute=policy))
        candidate = self.predictor.assess(self.space.plan(self.picks, rewrites))
        if candidate.error:
            raise CannotCompile(candidate)
        return Row(candidate, self.blocks, self.rewrites.stages)

    def _layers_of(self, policy: str) -> list[Hashable]:
        """For each block of the model, the layer with which a policy recomputes it, or None."""
        space, of_nodes, layers = self.space, self.blocks.of_nodes, dict[int, int]()
        [found] = space.recomputable(replace(self.rewrites.in_one_piece, recompute=policy))
        for number, layer in enumerate(found):
            readers = (node.name for name in layer.values for node in space.graph.consumers[name])
            own = [of_nodes[name] for name in (*layer.nodes, *readers)]
            layers = dict.fromkeys(range(min(own), max(own) + 1), number) | layers
        seen: Counter[int] = Counter()
        result: list[Hashable] = []
        for block in self.blocks.sequence:
            seen[block] += 1
            result.append((layers[block], seen[block]) if block in layers else None)
        return result

    def recomputable(self, spans: Sequence[range], policy: str) -> list[Hashable]:
        """The layers in a stage's chunks. One that a cut goes through counts on both sides."""
        layers = self.layers_of(policy)
        found = ((span, layers[at]) for span in spans for at in span if layers[at])
        return list(dict.fromkeys(found))

    def chunks(self, spans: Sequence[range], policy: str, count: int) -> list[Chunk]:
        """The blocks of a stage whose first `count` layers are recomputed."""
        sequence = self.blocks.sequence
        layers = self.recomputable(spans, policy) if count else []
        if count >= len(layers):
            blocks = self.row(policy if layers else "none").blocks
            return [tuple(blocks[sequence[at]] for at in span) for span in spans]
        chosen, layer_of = set(layers[:count]), self.layers_of(policy)
        rows = {False: self.row("none").blocks, True: self.row(policy).blocks}
        return [
            tuple(rows[(span, layer_of[at]) in chosen][sequence[at]] for at in span)
            for span in spans
        ]

    def _with_borrowed(self, *chunks: Chunk) -> Chunk:
        """The blocks whose weights a stage holds and updates."""
        own = [block for chunk in chunks for block in chunk]
        lacking = set().union(*(block.borrows for block in own)) - {block.number for block in own}
        return (*(self.row("none").blocks[number] for number in sorted(lacking)), *own)

    def _runs(self, chunk: Chunk, section: Section, late: bool | None) -> tuple[Run, Run]:
        """A section up to the last result that it hands on, and the rest of it.

        `late` chooses the calls that only the last micro-batch makes, the others, or with None all.
        """
        columns, blocks = in_sequence([block.calls[section] for block in chunk], section)
        if late is not None:
            is_chosen = Call(*columns).is_late == late
            columns, blocks = columns[:, is_chosen], blocks[is_chosen]
        before = columns[:, :0]
        if section == Section.BACKWARD and _is_whole(self.rewrites):
            # Both passes are one section of the job, so the host keeps its lead over the device.
            before, _ = in_sequence([x.calls[Section.FORWARD] for x in chunk], Section.FORWARD)
        calls, both, streams = Call(*columns), Call(*np.hstack([before, columns])), self._streams
        is_kernel = (both.kind == Kind.KERNEL) | (both.kind == Kind.READ)
        waits = host_waits(both.launch, both.seconds, is_kernel, both.kind == Kind.READ)
        is_kernel, seconds = is_kernel[before.shape[1] :], calls.seconds + waits[before.shape[1] :]
        computed = np.append(0, np.cumsum(seconds * is_kernel)).tolist()
        middle = int(np.flatnonzero(calls.hands_on).max(initial=-1)) + 1
        axes_of = cache(lambda bits: tuple(n for n in range(bits.bit_length()) if bits >> n & 1))
        runs = []
        for start, end in ((0, middle), (middle, len(seconds))):
            others, done = start + np.flatnonzero(~is_kernel[start:end]), start
            fields = (calls.kind, calls.seconds, calls.axes, calls.number, blocks)
            for at, kind, took, bits, *name in zip(
                others.tolist(), *(each[others].tolist() for each in fields), strict=True
            ):
                streams.compute(computed[at] - computed[done])
                done = at
                if kind == Kind.WAIT:
                    streams.wait(tuple(name))
                    streams.compute(took)
                elif kind == Kind.START:
                    streams.start(tuple(name), axes_of(int(bits)), took)
                else:
                    streams.communicate(axes_of(int(bits)), took)
            streams.compute(computed[end] - computed[done])
            runs.append(streams.run(is_empty=start == end))
        return runs[0], runs[1]

    def _changes(self, chunk: Chunk, section: Section) -> Changes:
        columns, _ = in_sequence([block.changes[section] for block in chunk], section)
        return Changes(*columns[1:].astype(np.int64))

    def _level(self, blocks: Chunk, policy: str) -> np.ndarray:
        """The bytes for each use that a stage holds all the time."""
        level = np.sum([block.resident for block in blocks], axis=0)
        links = self.predictor.link_bytes * (self.devices - 1)
        level[COLUMN[Use.BUFFERS]] += self.row(policy).memory.buffers + links
        return level

    def memory(self, rewrites: Rewrites, stage: int, chunks: Sequence[Chunk], policy: str) -> tuple:
        """A stage's bytes at the start, and what gives the changes of its sections."""
        blocks = self.with_borrowed(*chunks)
        level = self.level(blocks, policy).copy()
        if rewrites.is_pipelined:  # A copy of a tensor waits until the other stage reads it.
            edge = chunks[0][0 if stage else -1].crossing[Section.FORWARD]
            level[COLUMN[Use.BUFFERS]] += max(edge, default=0)

        def changes(section: Section, chunk: int) -> Changes:
            own = chunks[chunk // rewrites.stages] if section.is_repeated else blocks
            return self.changes(own, section)

        return level, changes

    def peak(self, rewrites: Rewrites, stage: int, spans: Sequence[range], count: int) -> int:
        """Of a stage that recomputes `count` layers."""
        policy, stages = rewrites.recompute if count else "none", rewrites.stages
        level, changes = self.memory(rewrites, stage, self.chunks(spans, policy, count), policy)
        name, played = (
            rewrites.schedule if rewrites.is_pipelined else "1f1b",
            rewrites.micro_batches,
        )
        if name != "gpipe":  # The other schedules repeat themselves after three rounds.
            played = min(played, 3 * stages + played % stages)
        turns, order = _turns(name, stages, rewrites.chunks, played)[stage]
        extents = [changes(section, chunk).extent(*turn) for section, chunk, *turn in turns]
        rises, nets = np.array(extents)[order].T
        return int(level.sum() + (nets.cumsum() - nets + rises).max())
