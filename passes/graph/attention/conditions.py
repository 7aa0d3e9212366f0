"""Conditions on a query and a key: a range of distances between them, and tests of tensors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opgraph.ir.dims import Dim, never_negative
from opgraph.ir.graph import Value


@dataclass(frozen=True)
class Condition:
    """Holds where `lowest <= key - query <= highest` and every test passes.

    Queries are numbered along the last axis but one, and keys along the last. Causal attention is
    `Condition(highest=0)`.
    """

    lowest: Dim | None = None
    highest: Dim | None = None
    tests: tuple[tuple[Value, bool], ...] = ()
    """Bool tensors, which broadcast, each with the value that it must have."""

    @property
    def has_band(self) -> bool:
        return self.lowest is not None or self.highest is not None

    def negated(self) -> Condition | None:
        """The opposite, if this is a single bound or test."""
        match self:
            case Condition(None, None, ((value, wanted),)):
                return Condition(tests=((value, not wanted),))
            case Condition(None, highest, ()) if highest is not None:
                return Condition(lowest=highest + 1)
            case Condition(lowest, None, ()) if lowest is not None:
                return Condition(highest=lowest - 1)
        return None

    def both(self, other: Condition) -> Condition | None:
        """Where both hold. None if that leaves a band of no known, positive width."""
        bounds = []
        for mine, theirs, sign in (self.lowest, other.lowest, 1), (self.highest, other.highest, -1):
            if mine is None or theirs is None:
                bounds.append(theirs if mine is None else mine)
            elif never_negative(sign * (mine - theirs)):
                bounds.append(mine)
            elif never_negative(sign * (theirs - mine)):
                bounds.append(theirs)
            else:
                return None
        lowest, highest = bounds
        if lowest is not None and highest is not None:
            gap = highest - lowest
            if not isinstance(gap, int) or gap < 0:
                return None
        return Condition(lowest, highest, tuple(dict.fromkeys(self.tests + other.tests)))

    def shifted(self, by: Dim) -> Condition:
        lowest, highest = (None if x is None else x + by for x in (self.lowest, self.highest))
        return Condition(lowest, highest, self.tests)

    def among(self, queries: Dim, keys: Dim) -> Condition:
        """Without the bounds that this many queries and keys cannot exceed."""
        lowest, highest = self.lowest, self.highest
        if lowest is not None and never_negative(1 - queries - lowest):
            lowest = None
        if highest is not None and never_negative(highest - keys + 1):
            highest = None
        return Condition(lowest, highest, self.tests)


ALWAYS = Condition()


def band_of(table: np.ndarray) -> Condition | None:
    """The condition that a table of bools spells out, if it is true on adjacent diagonals only."""
    if table.ndim < 2 or min(table.shape[-2:]) < 2:
        return None
    matrix = table[(0,) * (table.ndim - 2)]
    if not (table == matrix).all() or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    queries, keys = matrix.shape
    diagonals = np.concatenate([matrix[::-1, 0], matrix[0, 1:]]).nonzero()[0] - (queries - 1)
    if not diagonals.size or diagonals[-1] - diagonals[0] >= diagonals.size:
        return None
    return Condition(int(diagonals[0]), int(diagonals[-1])).among(queries, keys)
