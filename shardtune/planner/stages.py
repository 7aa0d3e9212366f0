"""Which pipelines a search may try, and which of them could win."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from math import inf

from opgraph.errors import OptionError, StrategyError
from opgraph.ir.graph import Graph
from shardtune.planner.folded_space import FoldedSpace
from shardtune.planner.micro_batches import usual_counts
from strategy.cost.hardware import MAX_CHUNK_RUNS, MAX_MICRO_BATCHES, MAX_STAGES
from strategy.plan import Rewrites
from strategy.space.cutting import (
    choose_cuts,
    choose_layer_cuts,
    cut_places,
    even_shares,
    layer_starts,
)
from strategy.space.space import Request, Space

_MOST_STAGES = 32
"""That the search tries by itself."""
_WORTHWHILE = 0.97


def most_chunks(step: Graph) -> int:
    """A folded graph is cut only between layers."""
    folded = [node.origin.copies for node in layer_starts(step) if node.origin.layers]
    return sum(folded) or len(cut_places(step))


def over_limit(stages: int, chunks: int, micro_batches: int) -> str | None:
    """Why a step is too long to plan, if it is."""
    if stages > MAX_STAGES:
        return f"it has {stages} stages, but the limit is {MAX_STAGES}"
    most = min(MAX_MICRO_BATCHES, MAX_CHUNK_RUNS // chunks)
    if micro_batches > most:
        where = f" for a pipeline of {chunks} parts" if most < MAX_MICRO_BATCHES else ""
        return f"a step would have {micro_batches} micro-batches, but the limit is {most}{where}"
    return None


def check_stages(step: Graph, rewrites: Rewrites) -> None:
    cause = over_limit(rewrites.stages, rewrites.chunks, rewrites.micro_batches)
    if cause:
        raise OptionError(f"{cause}. Lower --micro-batches or --stages.")
    if rewrites.is_pipelined and rewrites.chunks > (most := most_chunks(step)):
        each = f", and the {rewrites.schedule} schedule needs {rewrites.chunks} parts"
        raise OptionError(
            f"--stages is {rewrites.stages}{each * (rewrites.chunks > rewrites.stages)}, but the "
            f"model can be cut into at most {most}."
        )


def stage_counts(step: Graph, devices: int) -> list[int]:
    most = min(_MOST_STAGES, most_chunks(step))
    return [1, *(count for count in range(2, most + 1) if devices % count == 0)]


def could_win(
    stages: int, rows: int, ideal_seconds: float, fixed_seconds: float, best_seconds: float
) -> bool:
    """Whether a pipeline with perfect balance would beat the best plan so far.

    `ideal_seconds` is the step's work spread evenly over all devices. `fixed_seconds` is what each
    further micro-batch costs a stage, however small it is.
    """
    least = min(
        (ideal_seconds + (count - 1) * fixed_seconds) * (1 + (stages - 1) / count)
        for count in usual_counts(rows)
    )
    return least < _WORTHWHILE * best_seconds


def with_cuts(space: Space, request: Request, limit: int | None) -> Request:
    """Solve the whole graph on one stage's mesh, and cut it by that plan's times and bytes."""
    rewrites = request.rewrites
    if not rewrites.is_pipelined or rewrites.cuts or rewrites.layer_cuts:
        return request
    if rewrites.chunks > most_chunks(space.graph):
        raise StrategyError(f"the model cannot be cut into {rewrites.chunks} parts.")
    whole = replace(rewrites, stages=1, recompute="none", recomputed_layers=())
    picks = space.solve(replace(request, rewrites=whole), track_memory=False).picks
    per_stage = rewrites.chunks // rewrites.stages
    bounds = rewrites.in_flight * per_stage, (limit or inf) / per_stage
    if isinstance(space, FoldedSpace):
        rewrites = replace(rewrites, layer_cuts=choose_layer_cuts(space, picks, *bounds))
    else:
        rewrites = replace(rewrites, cuts=choose_cuts(space, picks, *bounds))
    return replace(request, rewrites=rewrites)


def with_even_cuts(space: Space, request: Request) -> Request:
    """Give every chunk about as many layers, as frameworks do, if the model has layers."""
    rewrites, starts = request.rewrites, layer_starts(space.graph)
    if not (rewrites.is_pipelined and starts):
        return with_cuts(space, request, None)
    layers = sum(node.origin.copies for node in starts)
    firsts = tuple(accumulate(even_shares(layers, rewrites.chunks)[:-1]))
    if isinstance(space, FoldedSpace):
        return replace(request, rewrites=replace(rewrites, layer_cuts=firsts))
    return replace(request, rewrites=replace(rewrites, cuts=tuple(starts[n].name for n in firsts)))
