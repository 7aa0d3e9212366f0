"""Plans the steps from one layout of a tensor to another. Pricing and lowering both use it.

It reasons on mesh axes, never on pairs of ranks. Apart from reductions, a rank receives exactly
the part of its target box that it lacks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from strategy.layouts.layout import Axes, Layout, Mesh

LOCAL = ("LocalSlice", "KeepFirst")


class Step(NamedTuple):
    """One collective or local slice on the way from a layout to another."""

    op: str
    """The operator that does it. `Receive` stands for a Send and its Receive."""
    axes: Axes
    """Ranks that differ only on these axes work together."""
    source: Layout
    target: Layout


def redistribute(source: Layout, target: Layout) -> list[Step]:
    assert (source.mesh, source.factors) == (target.mesh, target.factors)
    steps: list[Step] = []
    for op, axes, layout in _route(source, target):
        if axes:
            steps.append(
                Step(op, tuple(sorted(axes)), steps[-1].target if steps else source, layout)
            )
    return steps


def _route(now: Layout, target: Layout) -> Iterator[tuple[str, Collection[int], Layout]]:
    stays = set(target.pending) if now.reduction == target.reduction else set()
    to_reduce = set(now.pending) - stays
    everything = set(range(len(now.mesh)))
    while True:
        # Slices cost nothing and shrink whatever follows, so they come as early as they can.
        now, sliced = _approach(now, target, everything - now.used)
        yield "LocalSlice", sliced, now
        if not to_reduce:
            break
        now, reduced = _approach(now, target, to_reduce)
        if not reduced:
            now, reduced = _scatter_anyhow(now, target, to_reduce)
        op, reduced = ("ReduceScatter", reduced) if reduced else ("AllReduce", set(to_reduce))
        to_reduce -= reduced
        now = now.with_pending([axis for axis in now.pending if axis not in reduced])
        yield op, reduced, now
    op, moved = _exchange(now, target)
    now = replace(now, axes=target.axes)
    yield op, moved, now
    yield "KeepFirst", set(target.pending) - set(now.pending), target


def _approach(now: Layout, target: Layout, usable: set[int]) -> tuple[Layout, set[int]]:
    """Split further, by those of the `usable` axes that come next in the target."""
    added: set[int] = set()
    axes = []
    for have, want in zip(now.axes, target.axes, strict=True):
        while len(have) < len(want) and want[: len(have)] == have and want[len(have)] in usable:
            added.add(want[len(have)])
            have = want[: len(have) + 1]
        axes.append(have)
    return (replace(now, axes=tuple(axes)) if added else now), added


def _scatter_anyhow(now: Layout, target: Layout, usable: set[int]) -> tuple[Layout, set[int]]:
    """Scatter where the target does, although an exchange must still follow."""
    extra = [tuple(axis for axis in want if axis in usable) for want in target.axes]
    axes = tuple(have + more for have, more in zip(now.axes, extra, strict=True))
    return replace(now, axes=axes), set().union(*extra)


def _exchange(now: Layout, target: Layout) -> tuple[str, list[int]]:
    """The cheapest collective that finishes the job, and the axes along which data moves."""
    leaving: list[int] = []
    coming: list[int] = []
    same_boxes = True
    for have, want in zip(now.axes, target.axes, strict=True):
        while have and want and have[0] == want[0]:
            have, want = have[1:], want[1:]
        leaving += have
        coming += want
        same_boxes &= [now.mesh[a] for a in have] == [now.mesh[a] for a in want]
    if not coming:
        return "AllGather", leaving
    if same_boxes and set(leaving) == set(coming):  # the members swap whole boxes
        return "Receive", leaving
    if same_boxes and not set(leaving) & set(coming):  # all members want one member's box
        return "Broadcast", leaving
    return "AllToAllv", leaving


class Outline(NamedTuple):
    """A step without its layouts: how many ways each factor is split before it and after."""

    op: str
    axes: Axes
    before: tuple[int, ...]
    after: tuple[int, ...]
    keeps_share: bool
    """Whether each member has a part of its target already. That may fail where one factor goes
    from some mesh axes to others."""


def outline(source: Layout, target: Layout) -> tuple[list[int], tuple[Outline, ...]]:
    """The factors that either layout splits, and what the steps of `redistribute` do to them.

    The steps depend on nothing else, so the planner runs once for all tensors of every shape.
    """
    have, want = source.axes, target.axes
    involved = [factor for factor in range(len(have)) if have[factor] or want[factor]]
    ends = (
        (tuple(layout.axes[factor] for factor in involved), layout.pending, layout.reduction)
        for layout in (source, target)
    )
    return involved, _outline(source.mesh, *ends)


@cache
def _outline(mesh: Mesh, source: tuple, target: tuple) -> tuple[Outline, ...]:
    def counts(layout: Layout) -> tuple[int, ...]:
        return tuple(map(layout.count, layout.axes))

    def keeps_share(step: Step) -> bool:
        pairs = zip(step.source.axes, step.target.axes, strict=True)
        return all(have[: len(want)] == want[: len(have)] for have, want in pairs)

    steps = redistribute(*(Layout(mesh, ((1,),) * len(end[0]), *end) for end in (source, target)))
    return tuple(
        Outline(s.op, s.axes, counts(s.source), counts(s.target), keeps_share(s)) for s in steps
    )


def is_local(source: Layout, target: Layout) -> bool:
    """Whether no rank needs another to get from one layout to the other."""
    return all(step.op in LOCAL for step in outline(source, target)[1])
