"""Prices for memory that runs out at many separate moments, such as once in every layer."""

import numpy as np

# Changes of a price are logarithms: the first, and the largest.
FIRST_CHANGE = 0.7
MAX_CHANGE = 1.4


class PeakPrices:
    """Each step has its own price, which rises while it overflows and falls while it does not.

    The change halves at each reversal, so all peaks bisect at once. Cutting planes would need
    several rounds for each.
    """

    def __init__(self, steps: int, total: float) -> None:
        """`total` is shared among the steps that overflow first."""
        self._total = total
        self._prices = np.zeros(steps)
        self._changes = np.zeros(steps)

    def adjust(self, overflow: np.ndarray) -> np.ndarray:
        """The next prices, given the overflow at the last ones."""
        signs = np.where(overflow > 0, 1, -1)
        factors = np.where(signs * self._changes > 0, 1.3, 0.5)
        self._changes = signs * np.minimum(MAX_CHANGE, np.abs(self._changes) * factors)
        self._prices = self._prices * np.exp(self._changes)
        priced = self._prices > 0
        new = (overflow > 0) & ~priced
        if new.any():
            spread = self._total / new.sum()
            self._prices[new] = np.median(self._prices[priced]) / 2 if priced.any() else spread
            self._changes[new] = FIRST_CHANGE
        return self._prices
