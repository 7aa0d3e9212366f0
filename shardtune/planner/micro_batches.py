"""Chooses how many micro-batches a step needs to fit the memory limit, or to fill a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph
from shardtune.planner.fitting import Fitted
from shardtune.planner.predict import Predictor
from strategy.layouts.batch import batch_size
from strategy.space.usage import Usage, lifetimes, outlives_layer

_MOST = 1024
_PER_STAGE = 4


def rows_of(step: Graph) -> int:
    return evaluate(batch_size(step), step.sizes)


def usual_counts(rows: int) -> list[int]:
    """Counts that about double each time. One that divides the rows evenly is preferred."""
    counts = [1]
    while counts[-1] < min(rows, _MOST):
        double = min(2 * counts[-1], rows)
        near = range(counts[-1] * 3 // 2 + 1, double * 3 // 2 + 1)
        even = [count for count in near if rows % count == 0]
        counts.append(min(even, key=lambda count: abs(count - double), default=double))
    return counts


def least_without_recomputing(step: Graph, devices: int, limit: int) -> float:
    """The count below which not even a perfect split of every value fits."""

    def size(name: str) -> int:
        return evaluate(step.values[name].size, step.sizes) * step.at_rest(name).dtype.itemsize

    spans = {name: span for name, span in lifetimes(step).items() if name in step.producers}
    copies = {n: step.copies(n) if outlives_layer(step, n, at) else 1 for n, at in spans.items()}
    usage = Usage([[size(name) * copies[name]] for name in spans], list(spans.values()))  # type: ignore[misc]
    room = limit * devices - sum(size(name) * step.copies(name) for name in step.weights)
    return usage.over_time([0] * len(spans)).max() / room if spans and room > 0 else 1


def best_count(
    counts: Sequence[int],
    least: float,
    rows_per_device: float,
    fit: Callable[[int], Fitted],
    predictor: Predictor,
) -> int:
    """Raise the count for as long as the limit costs time and a higher count gains some.

    Below `least` only recomputation fits. That is tried once, at a row for each device, since
    further micro-batches force the plan to split more than the batch.
    """
    first = max(count for count in counts if count <= max(1, min(least, rows_per_device)))
    ratings: dict[int, tuple[float, float]] = {}
    for count in (n for n in counts if n in (first, counts[-1]) or n >= least):
        fitted = fit(count)
        ratings[count] = predictor.rating(fitted.candidate)
        is_worse = ratings[count] > min(ratings.values())
        if fitted.is_free or (is_worse and not ratings[count][0]):
            break
    return min(ratings, key=ratings.__getitem__)


def best_pipeline_count(
    counts: Sequence[int],
    stages: int,
    rows_per_device: float,
    rate: Callable[[int], tuple[float, float]],
) -> int:
    """More micro-batches shrink a pipeline's bubble but make its kernels less efficient.

    This starts from a few for each stage, and moves up or down for as long as that gains.
    """
    wanted = min(_PER_STAGE * stages, max(rows_per_device, stages))
    best = max(index for index, count in enumerate(counts) if count <= wanted)
    ratings = {best: rate(counts[best])}
    for direction in (1, -1):
        while (index := best + direction) not in ratings and 0 <= index < len(counts):
            ratings[index] = rate(counts[index])
            best = min(best, index, key=ratings.__getitem__)
    return counts[best]
