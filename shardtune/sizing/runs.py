"""Makes the predicted runs of one model on many clusters, which share its import and its step."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from opgraph.errors import RunError, StrategyError
from opgraph.serialize import graph_to_json
from shardtune.api import planner_for, read_model, sample_of
from shardtune.models.model_kinds import ModelSpec
from shardtune.options.settings import Settings, read_settings
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.ranking import leading_plans
from shardtune.planner.recipe_search import RecipeSearch
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.study import Proposal
from shardtune.sizing.remembered import open_remembering
from shardtune.storage.runs.identity import default_folder, describe
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.trials import WHOLE_MODEL
from shardtune.storage.runs.writer import writing
from shardtune.trials.loop import result_of_prediction
from shardtune.trials.recording import Recorder
from shardtune.trials.result import StartedTrial
from strategy.cost.hardware import MAX_DEVICES

_COMPLETE = "planned"
"""The note with which a run says that all its plans are stored."""
_Plans = Iterable[tuple[str, Candidate]]
"""Each with its origin."""


def device_counts(per_host: int) -> Iterator[int]:
    """The sizes in which clusters come: 1, 2 or 4 GPUs, and then 1, 2, 3, 4, 6, 8, 12... hosts."""
    hosts = chain([1], chain.from_iterable((2 << n, 3 << n) for n in count()))
    sizes = chain((n for n in (1, 2, 4) if n < per_host), (n * per_host for n in hosts))
    return takewhile(lambda size: size <= MAX_DEVICES, sizes)


class Runs:
    """A run that is stored under `out` already is read, and not made again."""

    def __init__(
        self, model: ModelSpec, given: Mapping[str, Any], first: Settings, out: Path | None
    ) -> None:
        """`given` has the options that all runs share, and `first` is the settings of any."""
        self._given, sample = given, sample_of(given.get("inputs"))
        opened = open_remembering(model, first, sample is not None)
        self._source, _, self.workload, _ = read_model(opened, sample, given, first)
        self.name, self.stages = opened.name, first.stages
        self.out = out or Path("runs", f"{self.name}-plan")

    def settings(self, cluster: Any, devices: int | None) -> Settings:
        chosen = {"cluster": cluster} | ({"devices": devices} if devices else {})
        return read_settings({**self._given, **chosen}).with_default_loss(self._source.loss)

    def best(self, label: str, settings: Settings) -> RunFolder:
        """The run with the best plan or, if none fits, the smallest."""
        run = self._stored(label, settings) or self._made(label, settings, False)
        assert run
        return run

    def best_if_it_fits(self, label: str, settings: Settings) -> RunFolder | None:
        run = self._stored(label, settings) or self._made(label, settings, True)
        return run if run and run.results["status"].eq("predicted").any() else None

    def of_recipe(self, label: str, settings: Settings, recipe: str) -> RunFolder:
        """Raises RecipeClash if the recipe does not suit the cluster or the model."""
        settings = replace(settings, recipes=(recipe,))
        stored = self._stored(label, settings)
        if stored:
            return stored
        planner = self._planner(settings)
        candidate = RecipePlanner(planner).follow(planner.bounds.recipes[0])
        return self._write(label, settings, planner, [("recipe", candidate)])

    def _planner(self, settings: Settings) -> Planner:
        assert settings.cluster
        return planner_for(self.workload, settings, settings.cluster, 0)

    def _place(self, label: str, settings: Settings) -> tuple[Path, dict[str, Any]]:
        given = {*self._given, *(["recipes"] if settings.recipes else [])}
        description = describe(self._source, settings, self.workload, given)
        digest = default_folder(description).name.rpartition("-")[2]
        name = re.sub(r"[^a-z0-9]+", "-", Path(label).stem.lower())[:40].strip("-")
        return self.out / f"{name or 'cluster'}-{digest}", description

    def _stored(self, label: str, settings: Settings) -> RunFolder | None:
        path, _ = self._place(label, settings)
        with suppress(RunError):
            run = RunFolder(path)
            return run if run.history.note(_COMPLETE) else None
        return None

    def _made(self, label: str, settings: Settings, must_fit: bool) -> RunFolder | None:
        planner = self._planner(settings)
        search = RecipeSearch(planner)
        # Without layers, recipes say little about what fits, and the solver is quick.
        is_decided = search.recipes.layers > 1 or not search.every
        if must_fit and is_decided and next(search.ranked(), None) is None:
            return None
        plans = list(leading_plans(planner, search))
        if not plans:
            raise StrategyError(f"no recipe suits this model and batch on {label}.")
        return self._write(label, settings, planner, plans)

    def _write(self, label: str, settings: Settings, planner: Planner, plans: _Plans) -> RunFolder:
        path, description = self._place(label, settings)
        limit = {"memory_limit": planner.bounds.memory_limit}
        with writing(path, description) as writer:
            writer.begin(hardware=limit | asdict(planner.cost.hardware))
            assert writer.history
            if planner.prices_by_blocks:
                writer.history.set_note(WHOLE_MODEL, graph_to_json(self.workload.imported))
            recorder = Recorder(planner, writer)
            for origin, candidate in plans:
                if all(record.key != candidate.key for record in writer.records):
                    started = StartedTrial(
                        Proposal(origin, candidate), candidate.predict(planner.cost)
                    )
                    recorder.record(started, result_of_prediction(planner, candidate))
            writer.history.set_note(_COMPLETE, {"trials": len(writer.records)})
        return RunFolder(path)
