"""Problems for the solver's tests, and their answers by enumeration."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from strategy.solver import Memory, Problem


def _measure(problem, choices):
    """The cost and the peak of each row of choices, straight from the definition."""
    columns = np.atleast_2d(choices).T
    cost = sum(costs[column] for costs, column in zip(problem.costs, columns, strict=True))
    cost = cost + sum(table[columns[a], columns[b]] for a, b, table in problem.edges)
    peak = np.zeros(len(cost), np.int64)
    if memory := problem.memory:
        for moment in {start for start, _ in memory.intervals}:
            live = [v for v, (start, end) in enumerate(memory.intervals) if start <= moment < end]
            peak = np.maximum(peak, sum(memory.usages[v][columns[v]] for v in live))
    return cost, peak


def _enumerate(problem):
    return _measure(problem, list(itertools.product(*(range(len(c)) for c in problem.costs))))


def _small(seed, limited):
    """Ties, loops, parallel edges, forbidden entries, empty intervals, and extreme scales."""
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 8)
    sizes = rng.integers(1, 5, count)
    forbidden, scale = rng.choice([0, 0, 0.1, 0.4]), rng.choice([1e-7, 1, 1e9])
    decades = rng.choice([1, 1, 7])

    def costs(*shape):
        values = rng.integers(0, 10, shape) * scale * 10.0 ** rng.integers(0, decades, shape)
        values[rng.random(shape) < 0.3] = 0
        values[rng.random(shape) < forbidden * (len(shape) - 0.7)] = np.inf
        values.flags.writeable = False
        return values

    pairs = rng.integers(0, count, (rng.integers(0, 3 * count), 2)).tolist()
    own, edges = [costs(n) for n in sizes], [(a, b, costs(sizes[a], sizes[b])) for a, b in pairs]
    if not limited:
        return Problem(own, edges)
    # Large amounts that differ by one byte are below the tolerances of an LP solver.
    unit = rng.choice([1, 1_000_003, 10**10])
    usages = [rng.integers(0, 10, n) * unit + rng.integers(0, 2, n) for n in sizes]
    intervals = [(start, end) for start, end in np.sort(rng.integers(0, 7, (count, 2))).tolist()]
    _, peaks = _enumerate(Problem(own, edges, Memory(usages, intervals, 0)))
    limit = max(0, int(np.quantile(peaks, rng.random() ** 2)) - int(rng.integers(0, 2)))
    return Problem(own, edges, Memory(usages, intervals, limit))


def _tangled(seed, count, size, degree=3):
    """Random tables on a random graph: far too wide to eliminate, with a loose relaxation."""
    rng = np.random.default_rng(seed)
    pairs = rng.integers(0, count, (degree * count, 2)).tolist()
    return Problem(
        [rng.random(size) for _ in range(count)],
        [(a, b, rng.random((size, size))) for a, b in pairs],
    )


@pytest.fixture(scope="session")
def problems():
    return SimpleNamespace(measure=_measure, enumerate=_enumerate, small=_small, tangled=_tangled)
