"""`plan`: one table over clusters, with the best plan of each, its speed, its days and its cost."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from math import nan, prod
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from opgraph.errors import OptionError, StrategyError
from shardtune.common.files import PathLike, is_uri, user_path
from shardtune.common.generators import keeping_generators
from shardtune.common.memory import explaining_memory_errors
from shardtune.common.quantities import format_bytes
from shardtune.models.model_kinds import ModelSpec
from shardtune.options.cluster_file import open_cluster
from shardtune.options.listing import given_values, options_of, read_options
from shardtune.options.plan import DEFAULTS, EVERY_CLUSTER, SHARED, Question
from shardtune.options.search import SearchOptions
from shardtune.options.settings import Settings, read_settings
from shardtune.planner.recipes import RecipeClash
from shardtune.report.cluster_words import describe_precision, how_far_validated
from shardtune.report.html.clusters import write_plan_page
from shardtune.report.progress import SearchDisplay, search_display
from shardtune.report.time_parts import why_they_differ
from shardtune.report.trial import TrialView
from shardtune.sizing.runs import Runs, device_counts
from shardtune.storage.runs.identity import as_json
from shardtune.storage.runs.over_memory import memory_parts, memory_words
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import best_recipe, ranked
from strategy.cost.hardware import MAX_DEVICES
from strategy.cost.presets import PRESETS, usual_devices_per_host
from strategy.cost.rates import items_per_step
from strategy.recipe import Recipe

_COLUMNS = {
    "cluster": "string",
    "devices": "int64",
    "recipe": "string",
    "fits": "bool",
    **dict.fromkeys(("predicted_ms", "tokens_per_s_per_device", "mfu"), "float64"),
    "predicted_peak_bytes": "Int64",
    **dict.fromkeys(("days", "cost"), "float64"),
    "run": "string",
    "given": "bool",
    **dict.fromkeys(("plan", "note"), "string"),
}
_DOUBLINGS = 2


class _Cluster(NamedTuple):
    """One `--cluster`."""

    text: str
    gpu: str
    """The name of its preset, if it has one."""
    is_sized: bool

    @classmethod
    def of(cls, given: PathLike) -> _Cluster:
        name = str(given).strip().lower()
        if name in PRESETS and not os.path.lexists(user_path(given)):
            return cls(name, name, False)
        gpu = open_cluster(given).gpu
        return cls(str(given), gpu.name if gpu else "", True)

    @property
    def names(self) -> tuple[str, ...]:
        """By which a price may name it, from the most exact on."""
        text = self.text.strip().lower()
        return text, Path(text).name, Path(text).stem, self.gpu or text, EVERY_CLUSTER

    def label(self, devices: int | None) -> str:
        """What `--cluster` would be for so many of its GPUs."""
        if self.is_sized or not devices:
            return self.text
        per_host = min(devices, usual_devices_per_host(self.gpu))
        return f"{self.gpu}:{-(-devices // per_host)}x{per_host}"


@explaining_memory_errors()
def plan(
    model: ModelSpec, clusters: Sequence[PathLike] | PathLike | None = None, **keywords: Any
) -> pd.DataFrame:
    """Predict the training of `model` on each of the `clusters`, and return a row for each.

    A cluster is a file, a preset with a size such as "h100:4x8", or a preset alone, which gives the
    fewest GPUs that fit and two doublings. `tokens` (such as "1T") and `price` (of a GPU for an
    hour, or a dict by cluster) give the days and the cost. Each of the `recipes` gets a row too.
    `out` is the folder for the runs and for plan.html. The other options are those of `search`, but
    the defaults are training, bfloat16 and AdamW. docs/reference/results.md has the columns.
    """
    progress = bool(keywords.pop("progress", False))
    own = {name: keywords.pop(name, None) for name in ("tokens", "price", "out")}
    question = read_options(Question, given_values(Question, own | {"clusters": clusters}))
    given, recipes = _search_options(keywords)
    chosen = list(dict.fromkeys(map(_Cluster.of, question.clusters)))
    prices = dict(question.price)
    _check(question, chosen, prices)
    first = read_settings(given | {"cluster": chosen[0].label(_some_size(given))})
    with keeping_generators(), search_display(0, None, progress) as display:
        display.doing("reading the model")
        runs = Runs(model, given, first, user_path(question.out) if question.out else None)
        tokens, noun = items_per_step(runs.workload.step, runs.workload.sizes)
        if question.tokens and noun != "tokens":
            raise OptionError("--tokens: this model takes no tokens, so leave that option out.")
        rows, notes = [], dict[str, None]()
        for cluster in chosen:
            price = next((prices[name] for name in cluster.names if name in prices), nan)
            for row in _Sizing(runs, cluster, recipes, display).rows():
                hours = (question.tokens or nan) / tokens * row.get("predicted_ms", nan) / 3.6e6
                if row["fits"]:
                    row |= {"days": hours / 24, "cost": hours * row["devices"] * price}
                rows.append(row | {"series": cluster.text})
            hardware = runs.settings(cluster.label(_some_size(given)), None).cluster
            notes[how_far_validated(as_json(hardware))] = None
        frame = pd.DataFrame(rows, columns=[*_COLUMNS, "series"]).astype(_COLUMNS)
        about = _about(first, runs.workload.sizes, question.tokens)
        caveats = ["These figures are predicted: no plan was run.", *notes]
        page = write_plan_page(runs.out, runs.name, about, caveats, frame)
    frame = frame.drop(columns="series")
    frame.attrs = {"about": about, "caveats": caveats, "page": str(page)}
    return frame


def _some_size(given: Mapping[str, Any]) -> int:
    """A number of GPUs that the options allow, and that fills any preset's hosts."""
    return 8 * (given.get("stages") or 1)


def _search_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[Recipe]]:
    """Those that all runs share, and the user's recipes."""
    given = given_values(SearchOptions, keywords)
    others = given.keys() - {*SHARED, "train"}
    if others:
        flag = options_of(SearchOptions)[min(others)].flag
        raise OptionError(f"{flag} is an option of search, and not of plan.")
    options = read_options(SearchOptions, {"train": True} | given)
    given = {name: getattr(options, name) for name in given if name != "recipes"}
    defaults = DEFAULTS if options.train else {"dtype": DEFAULTS["dtype"]}
    recipes = list(dict.fromkeys(map(Recipe.parse, options.recipes)))
    return {**defaults, "train": True, **given, "predict_only": True}, recipes


def _check(question: Question, clusters: Sequence[_Cluster], prices: Mapping[str, float]) -> None:
    if not clusters:
        raise OptionError(f"give a --cluster: a file, or one of {', '.join(PRESETS)}.")
    unknown = prices.keys() - {name for cluster in clusters for name in cluster.names}
    if unknown:
        known = ", ".join(cluster.text for cluster in clusters)
        raise OptionError(f"--price names '{min(unknown)}', but the clusters are {known}.")
    if prices and not question.tokens:
        raise OptionError("--price gives the cost of a number of tokens, so it needs --tokens.")
    if question.out and (is_uri(question.out) or user_path(question.out).is_file()):
        raise OptionError("--out must be a local folder.")


def _about(settings: Settings, sizes: Mapping[str, int], tokens: float | None) -> str:
    task = f"Training with {settings.training.optimizer}" if settings.training else "Inference"
    parts = [task, describe_precision(as_json(settings))]
    parts += [f"LoRA of rank {settings.lora}"] if settings.lora else []
    parts += [f"{name} {sizes[name]:,}" for name in ("batch", "sequence") if name in sizes]
    return ", ".join([*parts, *([f"{tokens:,.0f} tokens"] if tokens else [])])


class _Sizing:
    """Makes the rows of one `--cluster`."""

    def __init__(
        self, runs: Runs, cluster: _Cluster, recipes: Sequence[Recipe], display: SearchDisplay
    ) -> None:
        self._runs, self._cluster, self._recipes, self._display = runs, cluster, recipes, display

    def rows(self) -> Iterator[dict[str, Any]]:
        if self._cluster.is_sized:
            yield from self._of_size(None, self._recipes)
            return
        fewest = self._fewest()
        if fewest is None:
            note = (
                f"Nothing fits on up to {MAX_DEVICES:,} GPUs. Make the batch or its rows smaller."
            )
            yield {"cluster": self._cluster.text, "devices": 0, "recipe": ""} | _without_run(note)
            return
        usual = {fewest << n for n in range(_DOUBLINGS + 1) if fewest << n <= MAX_DEVICES}
        # A recipe that gives `dp` has a size of its own. Any other is tried at each size.
        needs = {each: each.dp and prod(each.degrees) * each.pp for each in self._recipes}
        for devices in sorted(usual | set(filter(None, needs.values()))):
            recipes = [each for each, size in needs.items() if size in (None, devices)]
            for row in self._of_size(devices, recipes):
                if devices == fewest and not row["given"]:
                    row["note"] = f"The fewest GPUs that fit. {row['note']}".strip()
                yield row

    def _place(self, devices: int | None) -> tuple[str, Settings]:
        label = self._cluster.label(devices)
        self._display.doing(f"planning {label}")
        return label, self._runs.settings(label, devices)

    def _fewest(self) -> int | None:
        stages = self._runs.stages or 1
        for devices in device_counts(usual_devices_per_host(self._cluster.gpu)):
            if devices % stages == 0 and self._runs.best_if_it_fits(*self._place(devices)):
                return devices
        return None

    def _of_size(self, devices: int | None, recipes: Sequence[Recipe]) -> Iterator[dict[str, Any]]:
        label, settings = self._place(devices)
        place, failure = {"cluster": label, "devices": settings.devices}, ""
        views: dict[Recipe | None, TrialView] = {}
        causes = {}
        try:
            views[None] = _view(self._runs.best(label, settings))
        except StrategyError as error:
            failure = str(error)
        for recipe in recipes:
            try:
                views[recipe] = _view(self._runs.of_recipe(label, settings, str(recipe)))
            except (RecipeClash, StrategyError) as error:
                causes[recipe] = str(error).removeprefix(f"--recipe '{recipe}': ")
        fitting = [view for view in views.values() if view.row["status"] == "predicted"]
        best = min(fitting, key=lambda view: view.step_ms, default=views.get(None))
        if best:
            yield place | _cells(best) | {"given": False, "note": _note_on_best(best)}
        else:
            yield place | {"recipe": ""} | _without_run(failure)
        for recipe in recipes:
            if recipe in causes:
                yield place | _without_run(causes[recipe]) | {"recipe": str(recipe), "given": True}
            else:
                view = views[recipe]
                yield place | _cells(view) | {"given": True, "note": _note_on_recipe(view, best)}


def _without_run(note: str) -> dict[str, Any]:
    return {"fits": False, "given": False, "plan": "", "note": note}


def _view(run: RunFolder) -> TrialView:
    """Of the best plan or, if none fits, of the smallest."""
    if ranked(run.results).empty:
        peaks = run.results["predicted_peak_bytes"].dropna()
        if peaks.empty:
            raise StrategyError(f"no plan could be compiled: {run.results['error'][0]}")
        return TrialView(run, int(peaks.idxmin()))
    return TrialView(run, run.trial(None))


def _cells(view: TrialView) -> dict[str, Any]:
    kept = "recipe", "predicted_ms", "tokens_per_s_per_device", "mfu", "predicted_peak_bytes"
    known = {"fits": view.row["status"] == "predicted", "run": view.run.location}
    return {name: view.row[name] for name in kept} | known | {"plan": view.words.sentence()}


def _too_large(view: TrialView) -> str:
    sizes = view.row["predicted_peak_bytes"], view.run.memory_limit or 0
    peak, limit = map(format_bytes, sizes)
    return f"needs {peak} of the {limit} allowed: {memory_words(memory_parts(view.row))}."


def _note_on_best(view: TrialView) -> str:
    if view.row["status"] != "predicted":
        return f"Nothing fits. The smallest plan {_too_large(view)}"
    number = best_recipe(view.run.results)
    if view.row["recipe"] or number is None:
        return ""
    other = view.run.results.iloc[number]
    slower = other["predicted_ms"] / view.step_ms - 1
    return f"The best recipe (trial {number}) is {other['recipe']}, and takes {slower:.1%} longer."


def _note_on_recipe(view: TrialView, best: TrialView | None) -> str:
    if view.row["status"] != "predicted":
        return f"It {_too_large(view)}"
    if best is None or best.row["status"] != "predicted":
        return ""
    return f"A step {why_they_differ(view, best, 'predicted', 'the best plan')}."
