"""How a plan differs from the best recipe of its run, and what that gains."""

from __future__ import annotations

from collections.abc import Iterator

from shardtune.common.quantities import format_ms, format_number
from shardtune.report.explain import caution, changes
from shardtune.report.sentence import first_few, listed
from shardtune.report.time_parts import modules_apart
from shardtune.report.trial import TrialView
from shardtune.storage.runs.results import best_recipe, passes_of


def against_recipe(view: TrialView) -> Iterator[str]:
    """Nothing if no recipe fits, or if the two plans' times are not of one kind."""
    number, own = best_recipe(view.run.results), view.row["recipe"]
    if own:
        is_best = number == view.number and view.run.results["recipe"].ne("").sum() > 1
        yield f"Recipe: {own}{', which is the best one' if is_best else ''}."
    if number is None or number == view.number:
        return
    recipe = TrialView(view.run, number)
    if recipe.source != view.source:
        return
    gain = 1 - view.step_ms / recipe.step_ms if recipe.step_ms else 0
    yield (
        f"Best recipe (trial {number}): {recipe.row['recipe']}, at "
        f"{format_number(recipe.step_ms)} ms. This plan takes {abs(gain):.1%} "
        f"{'less' if gain >= 0 else 'more'} time ({view.source})."
    )
    if view.source == "measured" and (said := caution(view.row, recipe.row)):
        yield said
    if differences := list(_differences(view, recipe)):
        yield f"Unlike that recipe, it {'; it '.join(differences)}."


def _differences(view: TrialView, recipe: TrialView) -> Iterator[str]:
    ours, theirs = view.words.phrases(), recipe.words.phrases()
    added, dropped = [p for p in ours if p not in theirs], [p for p in theirs if p not in ours]
    if added:
        yield f"has {listed(added)}" + (f" instead of {listed(dropped)}" if dropped else "")
    elif dropped:
        yield f"does without {listed(dropped)}"
    passes = [set(passes_of(each.row)) for each in (view, recipe)]
    for verb, names in (("adds", passes[0] - passes[1]), ("leaves out", passes[1] - passes[0])):
        if names:
            yield f"{verb} {listed(sorted(names))}"
    found = []
    if view.plan.mesh == recipe.plan.mesh:
        found = changes(*(modules_apart(each, view.source) for each in (view, recipe)))
    if found:
        named = [f"{each.label} ({format_ms(each.extra_ms, '+')} ms)" for each in found]
        yield f"splits or communicates differently in {first_few(named)}"
