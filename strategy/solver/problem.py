"""What the solver is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Memory:
    """Variable v holds `usages[v][choice]` during the half-open `intervals[v]`."""

    usages: Sequence[np.ndarray]
    intervals: Sequence[tuple[int, int]]
    limit: int


@dataclass(frozen=True)
class Problem:
    """Minimise the sum of `costs[v][choice]` and, for each edge, `table[choice_a, choice_b]`.

    `np.inf` forbids a choice or a pair. Two variables may be joined by several edges, in either
    direction. Edges may share a table: the solver never writes to its input.
    """

    costs: Sequence[np.ndarray]
    edges: Sequence[tuple[int, int, np.ndarray]]
    memory: Memory | None = None


@dataclass(frozen=True)
class Solution:
    """The best choices found. No feasible choices cost less than `lower_bound`.

    When nothing found fits the memory limit, `feasible` is false and the choices are those with
    the least peak. When all that was found is forbidden, it is false and `cost` is infinite.
    """

    choices: tuple[int, ...]
    cost: float
    lower_bound: float
    peak: int
    feasible: bool
