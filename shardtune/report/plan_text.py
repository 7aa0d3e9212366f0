"""What `show` prints about one plan, or two."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import pandas as pd

from opgraph.errors import OptionError, RunError
from opgraph.ir.box import Box, coordinates
from opgraph.ir.dims import substitute
from opgraph.ir.job import MICRO
from opgraph.names import matching, some_of
from opgraph.ops.micro_batches import is_repeated
from passes.lower import lower
from passes.stages.split_stages import split_stages
from shardtune.common.quantities import format_ms
from shardtune.common.terminal import print_table, print_text
from shardtune.report.cluster_words import describe_cluster, describe_precision
from shardtune.report.explain import caution, changes, folded
from shardtune.report.overview import overview
from shardtune.report.stages import stage_ranks
from shardtune.report.summary import cost_cells, print_leaderboard, print_rows
from shardtune.report.time_parts import (
    BUBBLES,
    RECOMPUTATION,
    modules_apart,
    time_parts,
    why_they_differ,
)
from shardtune.report.trial import TrialView
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import format_strategy
from strategy.plan import Plan


def _print_lines(lines: Iterable[str], prefix: str = "") -> None:
    for line in lines:
        print_text(f"    {prefix}{line}")


def print_plan(run: RunFolder, trial: int | None) -> None:
    """The plan in words, the leaderboard, and the plan by module."""
    try:
        view = TrialView(run, run.trial(trial))
    except RunError:  # There is no best plan, but there may be trials to see.
        print_leaderboard(run)
        raise
    row = view.row
    print_text(f"{view.words.sentence()}.\n")
    passes = row["passes"].replace(",", ", ") or "none"
    if run.identity["cluster"]:
        cluster = describe_cluster(run.identity["cluster"], run.identity["devices"])
        print_text(f"On {cluster}, in {describe_precision(run.identity)}.")
    print_text(f"Trial {view.number} ({row['status']}) on mesh {row['mesh']}. Passes: {passes}.")
    if not pd.isna(row["error"]):
        print_text(f"Error: {row['error']}")
    print_text("\n".join([*overview(view), ""]))
    if view.stages:
        print_rows(view.stages)
        print_text()
    print_leaderboard(run)
    print_text(
        f"\nSizes are for one layer on one device. Times are {view.source}, for all layers.\n"
    )
    for label, module in folded(view.modules()):
        print_text(f"{label}  ({format_ms(module.ms)} ms)")
        _print_lines(module.lines)


def print_comparison(run: RunFolder, trials: Sequence[int]) -> None:
    """Both plans in words, why their times differ, their totals, and the modules that differ."""
    views = [TrialView(run, trial) for trial in trials]
    for view in views:
        print_text(f"Trial {view.number}: {', '.join(view.words.phrases())}.")
    source = "measured" if all(view.source == "measured" for view in views) else "predicted"
    parts = [time_parts(view, source) for view in views]
    is_priced = not any(pd.isna(view.row["predicted_ms"]) for view in views)
    if is_priced:
        why = why_they_differ(views[0], views[1], source, f"trial {trials[1]}")
        print_text(f"\nAs {source}, trial {trials[0]} {why}.\n")
        headers = [f"{source} ms", *(f"trial {t}" for t in trials), "difference"]
        gaps = ((name, parts[0][name], parts[1][name]) for name in parts[0])
        lines = [
            (n, format_ms(a), format_ms(b), format_ms(a - b, "+")) for n, a, b in gaps if a or b
        ]
        print_table(headers, lines, headers[1:])
    print_text()
    cells = [cost_cells(view.row) for view in views]
    rows = ([key, *(each[key] for each in cells)] for key in cells[0])
    print_table(["", *(f"trial {t}" for t in trials)], (row for row in rows if any(row[1:])))
    modules = [modules_apart(v, source) if is_priced else v.modules(source) for v in views]
    found = changes(*modules)
    print_text(f"\nModules that are split or communicate differently, with {source} times:")
    for label, both, times in found:
        print_text(f"{label}  {_against(*times)}")
        for trial, own, others in zip(trials, both, both[::-1], strict=True):
            _print_lines((line for line in own if line not in others), f"trial {trial}: ")
    if not found:
        _print_lines(["none"])
    steps = [sum(module.ms for module in each.values()) for each in modules]
    rest = (step - sum(change.ms[side] for change in found) for side, step in enumerate(steps))
    print_text(f"\nAll other modules  {_against(*(round(ms, 9) for ms in rest))}")
    for name in (RECOMPUTATION, BUBBLES):
        if is_priced and any(each[name] for each in parts):
            print_text(f"{name.capitalize()}  {_against(*(each[name] for each in parts))}")
            steps = [step + each[name] for step, each in zip(steps, parts, strict=True)]
    print_text(f"The whole step  {_against(*steps)}")
    if source == "measured" and (said := caution(*(view.row for view in views))):
        print_text(said)


def _against(mine: float, other: float) -> str:
    return (
        f"({format_ms(mine)} ms against {format_ms(other)} ms: {format_ms(mine - other, '+')} ms)"
    )


def select(names: Sequence[str], patterns: Sequence[str], option: str) -> list[str]:
    found: dict[str, None] = {}
    for pattern in patterns:
        if not (matches := matching(names, pattern)):
            raise OptionError(f"{option} '{pattern}' matches nothing. Some are {some_of(names)}.")
        found |= dict.fromkeys(matches)
    return list(found)


def print_nodes(plan: Plan, patterns: Sequence[str]) -> None:
    def maps(layouts: Sequence[Layout]) -> str:
        return " ".join(str(layout.tensor_map).replace(" ", "") for layout in layouts)

    chosen = set(select([node.name for node in plan.graph.nodes], patterns, "--node"))
    headers = "node", "operator", "strategy", "device matrix", "input maps", "output maps", "output"
    rows = (
        (
            *(node.name, node.op.name, format_strategy(each.strategy), list(plan.mesh)),
            *(maps(each.inputs), maps(each.outputs), ", ".join(map(str, each.outputs))),
        )
        for node, each in zip(plan.graph.nodes, plan.shardings, strict=True)
        if node.name in chosen
    )
    print_table(headers, rows)


def _slices(box: Box) -> str:
    """As numpy indexes it. A dimension that is cut into strided parts is given by its factors."""
    ranges, dims = iter(zip(box.factored_shape, box.starts, box.extents, strict=True)), []
    for dim, sizes in enumerate(box.factors):
        parts = list(islice(ranges, len(sizes)))
        if all(size == extent for size, _, extent in parts[1:]):
            dims.append(f"{box.offset(dim)}:{box.offset(dim) + box.shape[dim]}")
        else:
            dims.append(" x ".join(f"{at}:{at + extent} of {size}" for size, at, extent in parts))
    return f"[{', '.join(dims)}]"


def _values_by_stage(plan: Plan) -> list[Collection[str]]:
    if not plan.rewrites.is_pipelined:
        return [plan.graph.values]
    return [program.graph.values for program in split_stages(lower(plan), plan.rewrites.stages)]


def print_tensors(plan: Plan, patterns: Sequence[str]) -> None:
    graph = plan.graph
    layouts = {value.name: plan.held[value.name] for value in graph.arguments}
    for node, sharding in zip(graph.nodes, plan.shardings, strict=True):
        layouts.update(zip((value.name for value in node.outputs), sharding.outputs, strict=True))
    stages = _values_by_stage(plan)
    for name in select(list(layouts), patterns, "--tensor"):
        layout, value = layouts[name], graph.values[name]
        maker = graph.producers.get(name)
        is_partial = plan.rewrites.micro_batches > 1 and maker and is_repeated(maker)
        kind = value.type._replace(shape=tuple(substitute(dim, {MICRO: 0}) for dim in value.shape))
        when = ", in the first micro-batch" if is_partial else ""
        print_text(f"{name}: {kind}, {layout} on mesh {list(plan.mesh)}{when}")
        term = f", a term of a {layout.reduction}" if layout.pending else ""
        for stage in (number for number, values in enumerate(stages) if name in values):
            for place, rank in enumerate(stage_ranks(plan, stage)):
                box = layout.box.at({**graph.sizes, **coordinates(plan.mesh, place)})
                _print_lines([f"rank {rank}: {_slices(box)}{term}"])
