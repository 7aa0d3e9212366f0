"""Which modules each stage of a pipeline has, and what it costs."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping
from math import prod

from opgraph.ir.graph import Phase
from opgraph.serialize import Json
from opgraph.structure.chunks import main_nodes
from opgraph.structure.folding import modules_stood_for
from opgraph.structure.layers import layer_paths
from passes.stages.deal_chunks import chunks_stood_for
from shardtune.common.quantities import format_bytes, format_number
from shardtune.report.explain import fold
from strategy.plan import Plan


def stage_modules(plan: Plan, modules: Mapping[str, str]) -> list[str]:
    """For each stage, such as `embed, layers.{0-2}, part of layers.3`.

    `modules` has each node's module. A repeated layer is named as a whole.
    """
    graph, count = plan.graph, plan.rewrites.stages
    main, paths = main_nodes(graph), layer_paths(set(modules.values()))
    whole, chunks = modules_stood_for(graph), chunks_stood_for(plan)
    stages_of: dict[str, set[int]] = {}
    for node in graph.nodes:
        if node in main and node.origin.phase == Phase.FORWARD and not node.op.view:
            unit = paths[modules[node.name]].layer or modules[node.name]
            for number, each in enumerate(whole.get(unit, [unit])):
                if (chunk := chunks[node.origin.chunk].start) and node.origin.copies > 1:
                    chunk = bisect(plan.rewrites.layer_cuts, node.origin.layers[0] + number)
                stages_of.setdefault(each, set()).add(chunk % count)
    texts = []
    for stage in range(count):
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
