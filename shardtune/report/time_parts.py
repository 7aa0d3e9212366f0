"""Where the time of a step goes, and which of those parts make two plans differ."""

from __future__ import annotations

import pandas as pd

from opgraph.ir.graph import Phase
from shardtune.common.quantities import format_ms
from shardtune.report.explain import Module
from shardtune.report.sentence import listed
from shardtune.report.trial import TrialView
from shardtune.storage.runs.results import adding_up

RECOMPUTATION, COMMUNICATION, BUBBLES = "recomputation", "exposed communication", "pipeline bubbles"
_PHASES = {phase: phase.value for phase in Phase} | {Phase.RECOMPUTE: RECOMPUTATION}
_NOTABLE = 0.1
"""The share of the largest difference from which another part's is named too."""


def time_parts(view: TrialView, source: str) -> dict[str, float]:
    """Milliseconds that add up to the step's. Computation is divided among the phases as the
    nodes' times are. Communication counts only where it holds computation up."""
    row, times = view.row, view.operators[source]
    prefix = "predicted_" if source == "predicted" else ""
    comm, idle = row[f"{prefix}exposed_comm_ms"], row[f"{prefix}idle_ms"]
    if pd.isna(comm):  # The trial is older than these columns.
        comm, idle = sum(times["comm"]) if prefix else row["comm_ms"], 0.0
    phases = dict.fromkeys(Phase, 0.0)
    for node, ms in zip(view.plan.graph.nodes, times["compute"], strict=True):
        phases[node.origin.phase] += ms
    step = row["predicted_ms" if prefix else "step_ms"]
    computing = max(step - comm - idle, 0) / (sum(phases.values()) or 1)
    parts = {_PHASES[phase]: ms * computing for phase, ms in phases.items()}
    parts |= {COMMUNICATION: comm, BUBBLES: idle}
    return {name: ms * step / (sum(parts.values()) or 1) for name, ms in parts.items()}


def modules_apart(view: TrialView, source: str) -> dict[str, Module]:
    """The modules' times without the bubbles, the recomputation and the hidden communication."""
    parts, times = time_parts(view, source), view.operators[source]
    is_first_time = [node.origin.phase != Phase.RECOMPUTE for node in view.plan.graph.nodes]
    compute = [
        ms if first else 0.0 for ms, first in zip(times["compute"], is_first_time, strict=True)
    ]
    computing = sum(parts[name] for name in _PHASES.values()) - parts[RECOMPUTATION]
    scaled = adding_up({"compute": compute}, computing)
    return view.modules_with(scaled | adding_up({"comm": times["comm"]}, parts[COMMUNICATION]))


def why_they_differ(view: TrialView, other: TrialView, source: str, name: str) -> str:
    """Completes a sentence about `view`: "takes 12 ms (5%) more than `name`, because ..."."""
    mine, theirs = time_parts(view, source), time_parts(other, source)
    gaps = {part: mine[part] - theirs[part] for part in mine}
    gap, base = sum(gaps.values()), sum(theirs.values())
    if abs(gap) <= 1e-6 * base:
        return f"takes as long as {name}"
    sign, largest = (1 if gap > 0 else -1), max(map(abs, gaps.values()))

    def parts(direction: int) -> str:
        ordered = sorted(gaps, key=lambda part: -abs(gaps[part]))
        named = [part for part in ordered if direction * gaps[part] >= _NOTABLE * largest]
        words = listed([f"{format_ms(abs(gaps[part]))} ms in {part}" for part in named])
        return words and f"{'loses' if direction > 0 else 'gains'} {words}"

    share = f" ({abs(gap) / base:.1%})" if base else ""
    causes = ", and ".join(filter(None, (parts(sign), parts(-sign))))
    direction = "more" if gap > 0 else "less"
    return f"takes {format_ms(abs(gap))} ms{share} {direction} than {name}: it {causes}"
