"""The least time and memory of a whole step, for many recipes at once.

The parts of `least_costs.py` are dealt out to the stages of a pipeline, and each stage gives a
bound. Arrays have an axis for the policy for recomputation, one for the recipe, one for `virtual`
and one for the stage. A bound only decides when a recipe is priced, and is never stored or shown.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from shardtune.planner.least_costs import REPLICAS, LeastCosts, OfWeights, Shapes
from strategy.recipe import Recipe
from strategy.space.cutting import even_shares

_BACKWARD_SHARE = 3 / 4
"""The most of a micro-batch's time that its backward pass takes, with a forward one recomputed."""


class _Stages(NamedTuple):
    """How often each part is in these pieces of a pipeline, by `virtual`, stage and part."""

    whole: np.ndarray
    first: np.ndarray
    """A stage's first chunk."""
    last: np.ndarray
    before_first: np.ndarray
    """All the chunks that come before it in the model."""
    before_last: np.ndarray
    final: np.ndarray
    """The one part with which the stage's backward pass begins."""


def _on(figures: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    return np.tensordot(figures, pieces, (-1, -1))


class LowerBounds:
    def __init__(self, costs: LeastCosts, rows: int, is_training: bool) -> None:
        self.costs, self._rows, self._ways = costs, rows, 2 if is_training else 1
        self._stages = cache(self._deal_out)

    def _deal_out(self, stages: int, virtuals: tuple[int, ...], even: bool) -> _Stages:
        """Unless chunks have an `even` number of layers, each has the same share of all parts."""
        layers, counts, found = self.costs.layers, self.costs.counts, []
        for virtual in virtuals:
            count, one_hot = stages * virtual, np.eye(len(counts))
            chunks, final = np.tile(counts / count, (count, 1)), np.zeros((stages, len(counts)))
            if even and layers:
                ends = np.cumsum(even_shares(len(layers), count))
                chunks = np.add.reduceat(one_hot[[0, *layers, -1]], [0, *ends[:-1] + 1])
                final = one_hot[np.take(layers, ends[-stages:] - 1)]
            if layers or stages == 1:
                final[-1] = one_hot[-1]
            before = chunks.cumsum(axis=0) - chunks
            whole = chunks.reshape(virtual, stages, -1).sum(axis=0)
            edges = chunks[:stages], chunks[-stages:], before[:stages], before[-stages:]
            found.append((whole, *edges, final))
        return _Stages(*np.moveaxis(np.array(found), 1, 0))

    def of(
        self, recipes: Sequence[Recipe], virtuals: tuple[int, ...], limit: float, even: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """For recipes with the same `pp`: the seconds with as few recomputed layers as the `limit`
        needs, which are infinite if all are too few, and the peak with all layers recomputed."""
        costs, pp = self.costs, recipes[0].pp
        stages, stage = self._stages(pp, virtuals, even), np.arange(pp)
        virtual = np.reshape(virtuals, (-1, 1))
        counts = [self._rows // (each.degrees[0] * (each.micro_batch or 1)) for each in recipes]
        of_rows = np.array([costs.of_rows(Shapes.of(each)) for each in recipes])
        seconds, launching, kept, rise = of_rows.transpose(2, 1, 0, 3)
        pairs = zip(recipes, counts, strict=True)
        by_part = np.array([costs.of_weights(r.degrees, r.ep, r.zero, n > 1) for r, n in pairs])
        weights = OfWeights(*_on(by_part.swapaxes(0, 1), stages.whole))
        count = np.reshape(counts, (-1, 1, 1))

        # A stage holds most when its first backward pass begins, when that has made the first sums
        # of gradients, or when the first round of micro-batches has made all of them.
        ahead = np.where(virtual > 1, 2 * (pp - stage) - 1, pp - stage)
        whole, first, last = (_on(kept, each) for each in stages[:3])

        def held(count: np.ndarray) -> np.ndarray:
            warm = np.minimum(count, ahead)
            saved = np.minimum(count, pp) * (whole - last) + np.minimum(warm, pp) * last
            return saved + np.maximum(warm - pp, 0) * first + _on(rise, stages.final)

        first_sums = (count > 1) * np.maximum(_on(by_part[:, -1], stages.last) - last, 0)
        left = count - np.where(virtual > 1, pp, 1)
        later = np.where(left > 0, weights.sums + held(left), 0)
        peak = weights.state + np.maximum(held(count) + first_sums, later)
        if not costs.layers:  # The cuts may put most activations on the stage that keeps fewest.
            peak = peak[..., -1:]

        layers = sorted(set(costs.layers)) or [0]
        own_layers = stages.whole[..., layers].sum(axis=-1)
        copies = np.minimum(count, np.where(virtual > 1, np.maximum(ahead, pp), ahead))
        spared = (kept[0] - kept)[..., layers].max(axis=-1)[..., None, None]
        needed = np.maximum(peak[0] - limit, 0) / np.maximum(copies * spared, 1)
        if even and costs.layers:
            needed = np.ceil(needed.max(axis=-1, keepdims=True))
        needed = np.minimum(needed, own_layers)

        def recomputing(figures: np.ndarray) -> np.ndarray:
            """What the needed layers add, though they may be the cheapest of the stage."""
            added = np.concatenate([0 * figures[:1], figures[1:]])
            least, most = (f(added[..., layers], -1)[..., None, None] for f in (np.min, np.max))
            others = (own_layers - needed) * most
            return np.maximum(needed * least, _on(added, stages.whole) - others)

        contention = np.reshape(
            [costs.contention(r.degrees, REPLICAS) for r in recipes], count.shape
        )
        extra = recomputing(seconds)
        own = _on(seconds[0], stages.whole) + weights.accumulating + extra
        host = _on(launching[0], stages.whole) + recomputing(launching)
        own = np.maximum(own, host - weights.repeated)
        each = own + np.maximum(
            contention * weights.repeated, weights.repeated - (1 - contention) * own
        )

        # A stage waits for the first micro-batch to reach its first chunk, and also its last one.
        # For the second wait, it has at most one round through its other chunks to do meanwhile.
        hop = np.reshape([costs.hop(r) if pp > 1 else 0 for r in recipes], count.shape)
        _, first, last, before_first, before_last, _ = (_on(seconds[0], x) for x in stages)
        filling = before_first + self._ways * hop * stage
        around = before_last + self._ways * hop * (stage + pp * (virtual - 1))
        idle = np.maximum(filling, around - np.minimum(count, pp) * (each - last))

        # The first stage reduces gradients during its last backward pass. The second does so after
        # its own, while the first is still at work.
        hidden = _BACKWARD_SHARE * own if pp == 1 else inf
        reducing = weights.reducing - (1 - contention) * np.minimum(weights.reducing, hidden)
        ending = reducing + weights.updating
        if pp > 1:
            second = (weights.reducing + weights.updating)[..., 1:2]
            draining = _BACKWARD_SHARE * (first + extra + weights.repeated)[..., :1] + hop
            ending = np.where(stage > 0, np.maximum(second - draining, ending[..., :1]), ending)
        step = (weights.gathering[..., :1] + count * each + idle + ending).max(axis=-1)
        peak = peak.max(axis=-1)
        return np.where(peak <= limit, step, inf), peak

    def state_bytes(self) -> float:
        """The weights and the optimizer's state of the whole model."""
        return OfWeights(*self.costs.of_weights((1, 1, 1), 1, 0, False)).state @ self.costs.counts

    def with_stages(self, stages: int, devices: int) -> float:
        """The least seconds of any pipeline, with perfect balance and with no communication."""
        fixed, whole = (
            self.costs.of_rows(Shapes(1, False, 1, 1, rows))[0, 0] @ self.costs.counts
            for rows in (0, self._rows)
        )
        counts = np.arange(1, self._rows + 1)
        work = (whole - fixed) / devices + counts * fixed / stages
        return float((work * (1 + (stages - 1) / counts)).min())
