"""The space of a deep model whose plans are only predicted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opgraph.training.recompute import Recomputation
from passes.depths import DeepModel
from strategy.plan import Plan, Rewrites
from strategy.space.space import Space
from strategy.space.usage import Usage, usage


class FoldedSpace(Space):
    """The solver sees the model at its shallowest and in one piece, and shards its layers alike.

    A plan then gets as many layers as its cuts and its recomputation need.
    """

    def __init__(self, model: DeepModel, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.model = model

    @property
    def _ties_layers(self) -> bool:
        return True

    def _in_one_piece(self, rewrites: Rewrites) -> Rewrites:
        return replace(rewrites, stages=1, layer_cuts=(), recomputed_layers=())

    def recomputing_all(self, rewrites: Rewrites) -> Rewrites:
        saves = any(self.recomputable(self._in_one_piece(rewrites)))
        counts = (len(layers) * saves for layers in self.model.stage_layers(rewrites))
        return replace(rewrites, recomputed_layers=tuple(counts))

    def recomputed(self, rewrites: Rewrites) -> Recomputation:
        [layers] = self.recomputable(self._in_one_piece(rewrites))
        return Recomputation.of_all(layers if any(rewrites.recomputed_layers) else [])

    def _usage_anew(self, rewrites: Rewrites) -> Usage:
        """That of the first stage, which has the most micro-batches in flight."""
        share = 1 / rewrites.stages
        whole = replace(self._in_one_piece(rewrites), recomputed_layers=rewrites.recomputed_layers)
        return usage(self, whole, (share, share * rewrites.in_flight[0]))

    def plan(self, picks: Sequence[int], rewrites: Rewrites) -> Plan:
        return self.model.folded(super().plan(picks, self._in_one_piece(rewrites)), rewrites)
