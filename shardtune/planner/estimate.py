"""A table's blocks, dealt out to stages: where to cut, how much to recompute, and the price."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from math import ceil, inf

from opgraph.ir.graph import Node, Section
from opgraph.ir.job import Action
from shardtune.planner.predict import Candidate, Prediction
from shardtune.planner.table import Chunk, Table, actions_of
from strategy.cost.memory import Footprint, replay
from strategy.cost.model import CostModel
from strategy.cost.simulate import Run, Simulation, Transfer, play
from strategy.plan import Plan, Rewrites
from strategy.space.cutting import balanced_cuts

_FORWARD, _BACKWARD = Section.FORWARD, Section.BACKWARD


@dataclass(frozen=True, eq=False)
class Estimate:
    """A plan for the whole model, priced by arithmetic on a table."""

    table: Table
    rewrites: Rewrites
    cuts: tuple[int, ...] = ()
    """The blocks at which the chunks begin, but for the first."""

    @cached_property
    def _spans(self) -> list[list[range]]:
        """The blocks of each stage's chunks."""
        bounds, stages = (0, *self.cuts, len(self.table.blocks.sequence)), self.rewrites.stages
        spans = [range(*each) for each in pairwise(bounds)]
        return [spans[stage::stages] for stage in range(stages)]

    @property
    def _counts(self) -> tuple[int, ...]:
        return self.rewrites.recomputed_layers or (0,) * self.rewrites.stages

    @cached_property
    def _chunks(self) -> list[list[Chunk]]:
        pairs = zip(self._spans, self._counts, strict=True)
        return [self.table.chunks(spans, self.rewrites.recompute, count) for spans, count in pairs]

    @cached_property
    def peak_bytes(self) -> int:
        return max(self._peak(stage, count) for stage, count in enumerate(self._counts))

    def _peak(self, stage: int, count: int) -> int:
        return self.table.peak(self.rewrites, stage, self._spans[stage], count)

    def recomputing(self, policy: str, most: float = inf) -> Estimate:
        """With a policy in `most` layers of each stage, or in all that it has."""
        counts = (min(most, len(self.table.recomputable(spans, policy))) for spans in self._spans)
        return self._with(policy, tuple(map(int, counts)))

    def _with(self, policy: str, counts: tuple[int, ...]) -> Estimate:
        rewrites = replace(self.rewrites, recompute=policy, recomputed_layers=counts)
        return replace(self, rewrites=rewrites)

    def fitted(self, policy: str, limit: float, fewest: int, alike: bool) -> Estimate:
        """With as few recomputed layers as fit, or with all. Stages that are `alike` have the same
        number, as in a recipe."""
        full, counts = self.recomputing(policy), list[int]()
        for stage, most in enumerate(full._counts):
            least = min(most, max(fewest, *counts, 0) if alike else fewest)
            counts.append(_fewest(cache(partial(full._peak, stage)), least, most, limit))
        if not any(counts) and not fewest:
            return self._with("none", tuple(counts))
        return self.recomputing(policy, max(counts)) if alike else self._with(policy, tuple(counts))

    def balanced(self) -> Estimate:
        """With the cuts that even out the chunks' times, given how much each stage recomputes."""
        table, rewrites = self.table, self.rewrites
        if not rewrites.is_pipelined:
            return self
        blocks, link = table.row("none").blocks, table.space.cost.stage_link(table.space.mesh)
        alone = [self._work((block,)) for block in blocks]
        sent = [
            sum(link.latency + n / link.bandwidth for n in b.crossing[_FORWARD]) for b in blocks
        ]
        slowdowns = [1.0] * rewrites.stages
        if any(self._counts):
            for stage, chunks in enumerate(self._chunks):
                plain = table.chunks(self._spans[stage], "none", 0)
                slowdowns[stage] = sum(map(self._work, chunks)) / sum(map(self._work, plain))
        cuts = balanced_cuts(
            [alone[block] for block in table.blocks.sequence],
            [sent[block] for block in table.blocks.sequence],
            slowdowns * (rewrites.chunks // rewrites.stages),
        )
        return Estimate(table, replace(rewrites, recomputed_layers=()), cuts)

    def _work(self, chunk: Chunk, *sections: Section) -> float:
        """The seconds of one micro-batch, by default forward and backward."""
        runs = (self.table.runs(chunk, each, False) for each in sections or (_FORWARD, _BACKWARD))
        return sum(run.seconds for pair in runs for run in pair)

    @cached_property
    def least_seconds(self) -> float:
        """A lower bound that plays no schedule: a stage must wait for the first micro-batch to
        reach it, and do all its work. Then the last one goes back, and each stage finishes."""
        count = self.rewrites.micro_batches
        firsts = [chunks[0] for chunks in self._chunks]
        filling = [0, *accumulate(self._work(chunk, _FORWARD) for chunk in firsts)]
        draining = [0, *accumulate(self._work(chunk, _BACKWARD) for chunk in firsts)]

        def once(stage: int, *sections: Section) -> float:
            return sum(run.seconds for each in sections for run in self._once(stage, each))

        begins = [once(n, Section.SETUP) for n in range(len(firsts))]
        ends = [once(n, Section.FINISH, Section.UPDATE) for n in range(len(firsts))]
        tails = list(accumulate((end - way for end, way in zip(ends, draining, strict=False)), max))
        return max(
            max(begins[n], begins[0] + filling[n])
            + count * sum(map(self._work, chunks))
            + draining[n]
            + tails[n]
            for n, chunks in enumerate(self._chunks)
        )

    @cached_property
    def simulation(self) -> Simulation:
        final, runs = self.rewrites.micro_batches - 1, cache(self._runs)

        def of_action(stage: int, action: Action) -> Sequence[Run]:
            return runs(stage, action.section, action.chunk, action.micro_batch == final)

        return play(actions_of(self.rewrites), of_action, self.table.space.cost.hardware.overlaps)

    def _once(self, stage: int, section: Section) -> list[Run]:
        """Only the first stage reduces its gradients during its last backward pass."""
        blocks = self.table.with_borrowed(*self._chunks[stage])
        late = (
            self.table.runs(blocks, _BACKWARD, True) if stage and section == Section.FINISH else ()
        )
        return [*late, *self.table.runs(blocks, section, None)]

    def _runs(self, stage: int, section: Section, chunk: int, is_last: bool) -> list[Run]:
        if not section.is_repeated:
            shared = self._exchanges(stage) if section == Section.FINISH else ()
            return [*shared, *self._once(stage, section)]
        late = None if is_last and not stage else False
        work, rest = self.table.runs(self._chunk(chunk), section, late)
        taken, given = (chunk, chunk + 1) if section == _FORWARD else (chunk + 1, chunk)
        runs = [work, rest]
        if sizes := self._crossing(given, section):
            target = (chunk + (1 if section == _FORWARD else -1)) % self.rewrites.stages
            runs.insert(1, self._sending((section, given), stage, target, sizes))
        if self._crossing(taken, section):
            runs.insert(0, Run(0, 0, True, Transfer((section, taken))))
        return runs

    def _chunk(self, number: int) -> Chunk:
        return self._chunks[number % self.rewrites.stages][number // self.rewrites.stages]

    def _crossing(self, chunk: int, section: Section) -> list[int]:
        """The bytes of each value that goes over the cut before a chunk."""
        return self._chunk(chunk)[0].crossing[section] if 0 < chunk < self.rewrites.chunks else []

    def _sending(self, channel: tuple, source: int, target: int, sizes: Sequence[int]) -> Run:
        cost = self.table.space.cost
        hardware, link = cost.hardware, cost.stage_link(self.table.space.mesh, source, target)
        pace = cost.corrections.overall * cost.crowding((self.table.devices,))
        copying = pace * sum(
            hardware.kernel_overhead + n / hardware.memory_bandwidth for n in sizes
        )
        flight = pace * sum(link.latency + size / link.bandwidth for size in sizes)
        return Run(copying, copying, False, Transfer(channel, target, flight))

    def _exchanges(self, stage: int) -> Iterator[Run]:
        """Stages that hold the same weight send each other their terms of its gradient."""
        holders = [set(self.table.with_borrowed(*chunks)) for chunks in self._chunks]
        lent = set().union(*(block.borrows for blocks in holders for block in blocks))
        sizes = [{b.number: b.gradient_bytes for b in each if b.number in lent} for each in holders]
        shared = {
            peer: [size for number, size in own.items() if size and number in sizes[stage]]
            for peer, own in enumerate(sizes)
        }
        peers = [peer for peer in shared if peer != stage and shared[peer]]
        yield from (self._sending((stage, peer), stage, peer, shared[peer]) for peer in peers)
        yield from (Run(0, 0, True, Transfer((peer, stage))) for peer in peers)

    @cached_property
    def plan(self) -> Plan:
        """On the table's graph. A shortened one shows the recomputation in all of its layers."""
        table, rewrites = self.table, replace(self.rewrites, recomputed_layers=self._counts)
        if not table.space.repeats:
            cuts = tuple(table.blocks.starts[block].name for block in self.cuts)
            return table.space.plan(table.picks, replace(rewrites, cuts=cuts))
        layer_cuts = tuple(block - table.blocks.layers[0] for block in self.cuts)
        plan = table.row(rewrites.recompute if any(self._counts) else "none").candidate.plan
        return replace(plan, rewrites=replace(rewrites, layer_cuts=layer_cuts))

    def by_blocks(self) -> Candidate:
        """The plan with this price, for a model that is never compiled as a whole."""
        rewrites, table = self.rewrites, self.table
        policies = [rewrites.recompute if count else "none" for count in self._counts]
        used = Counter(block for chunks in self._chunks for chunk in chunks for block in chunk)
        calls, seconds = [], []
        is_partial = self._counts != self.recomputing(rewrites.recompute)._counts
        for policy in dict.fromkeys([*policies, *(["none"] if is_partial else [])]):
            row = table.row(policy)
            predicted = row.candidate.predict(table.space.cost).node_seconds
            for (node, repeats), shares, own in zip(
                row.candidate.calls, row.places.shares, predicted, strict=True
            ):
                count = sum(share * used[row.blocks[block]] for block, share in shares.items())
                calls.append((node, count * repeats))
                seconds.append(count * own)
        memory = [
            replay(level, actions, changes)
            for stage, actions in enumerate(actions_of(rewrites))
            for level, changes in [
                table.memory(rewrites, stage, self._chunks[stage], policies[stage])
            ]
        ]
        cuts = [
            (cut, section) for cut in range(rewrites.chunks) for section in (_FORWARD, _BACKWARD)
        ]
        sends = rewrites.micro_batches * sum(len(self._crossing(*each)) for each in cuts)
        short = table.row(policies[0]).candidate
        price = _Price(calls, sends, Prediction(seconds, self.simulation), memory)
        return _PricedByBlocks(self.plan, short.job, short.passes, table.predictor, price=price)


def _fewest(peak: Callable[[int], int], low: int, high: int, limit: float) -> int:
    """The least count from `low` with which the peak is within the limit, or else `high`.

    Each layer saves about as much as the next, so interpolation needs few tries. The peak may also
    level off, and so every third try halves the range instead.
    """
    if peak(low) <= limit:
        return low
    tries = 0
    while high - low > 1 and peak(high) <= limit:
        tries += 1
        share = (peak(low) - limit) / (peak(low) - peak(high)) if tries % 3 else 0.5
        middle = min(low + ceil(share * (high - low)), high - 1)
        low, high = (low, middle) if peak(middle) <= limit else (middle, high)
    return high


@dataclass(frozen=True)
class _Price:
    calls: Sequence[tuple[Node, float]]
    sends: int
    prediction: Prediction
    footprints: Sequence[Footprint]


@dataclass(frozen=True, eq=False)
class _PricedByBlocks(Candidate):
    """Its job is that of the shortened graph, and its figures are those of the whole model."""

    price: _Price = field(kw_only=True)

    @cached_property
    def calls(self) -> Sequence[tuple[Node, float]]:
        return self.price.calls

    @cached_property
    def collectives(self) -> Counter[str]:
        return super().collectives + Counter(Send=self.price.sends, Receive=self.price.sends)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        return self.price.footprints

    def predict(self, cost: CostModel) -> Prediction:
        return self.price.prediction
