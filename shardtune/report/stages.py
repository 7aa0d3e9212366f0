"""Which modules each stage of a pipeline has, and what it costs."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping
from math import prod

from opgraph.ir.graph import Phase
from opgraph.serialize import Json
from opgraph.structure.chunks import main_nodes
from opgraph.structure.layers import layer_paths
from shardtune.common.quantities import format_bytes, format_number
from shardtune.report.explain import fold
from strategy.plan import Plan


def stages_of_modules(plan: Plan, modules: Mapping[str, str]) -> dict[str, set[int]]:
    """The stages in which each module of the whole model runs.

    `modules` has each node's module. A repeated layer is named as a whole.
    """
    graph, count = plan.graph, plan.rewrites.stages
    main, paths = main_nodes(graph), layer_paths(set(modules.values()))
    numbers = {layer: number for number, layer in enumerate(plan.repeats.layers)}
    stages_of: dict[str, set[int]] = {}
    latest = -1
    for node in graph.nodes:
        if node in main and node.origin.phase == Phase.FORWARD and not node.op.view:
            for unit in plan.repeats.modules(paths[modules[node.name]].layer or modules[node.name]):
                chunk = node.origin.chunk
                if plan.repeats:  # A module between layers goes with the layer before it.
                    latest = numbers.get(unit, latest)
                    is_head = unit not in numbers and latest == len(numbers) - 1
                    chunk = bisect(plan.rewrites.layer_cuts, len(numbers) if is_head else latest)
                stages_of.setdefault(unit, set()).add(chunk % count)
    return stages_of


def stage_modules(plan: Plan, modules: Mapping[str, str]) -> list[str]:
    """For each stage, such as `embed, layers.{0-2}, part of layers.3`."""
    stages_of, texts = stages_of_modules(plan, modules), []
    for stage in range(plan.rewrites.stages):
        is_shared = {unit: len(each) > 1 for unit, each in stages_of.items() if stage in each}
        groups = fold(is_shared)
        texts.append(", ".join("part of " * is_shared[names[0]] + label for label, names in groups))
    return texts


def stage_ranks(plan: Plan, stage: int) -> range:
    size = prod(plan.mesh)
    return range(stage * size, (stage + 1) * size)


def stage_rows(plan: Plan, modules: Mapping[str, str], step: Json) -> list[dict[str, str]]:
    """A table with a row for each stage. `step` is what `trials/outline.py` stored."""
    rewrites, rows = plan.rewrites, []
    for number, names in enumerate(stage_modules(plan, modules)):
        ranks, stage = stage_ranks(plan, number), step["stages"][number]
        row = {
            "stage": str(number),
            "ranks": f"{ranks[0]}-{ranks[-1]}" if ranks[1:] else str(ranks[0]),
        }
        row[f"{step['source']} busy ms"] = format_number(stage["busy_ms"])
        if "peak_bytes" in stage:
            row["peak memory"] = format_bytes(stage["peak_bytes"])
        row["predicted peak"] = format_bytes(sum(stage["at_peak"].values()))
        if plan.graph.gradients:
            row["micro-batches kept"] = f"{rewrites.in_flight[number]:.3g}"
        if any(rewrites.recomputed_layers):
            row["recomputed layers"] = str(rewrites.recomputed_layers[number])
        rows.append(row | {"modules": names})
    return rows
