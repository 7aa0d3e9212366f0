"""The run folder. `study.db` is the record; the other files follow from it and from `run.json`."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from collections import Counter
from functools import cached_property
from pathlib import Path

import pandas as pd

from opgraph.errors import RunError
from opgraph.redaction import shown_uri
from opgraph.serialize import Json, graph_from_json
from opgraph.training.step import Training
from passes.variants import StepVariants
from shardtune.common.files import PathLike, is_uri, user_path
from shardtune.common.plugin_code import changed_plugins
from shardtune.options.values import whole
from shardtune.storage.location import Local, locate
from shardtune.storage.runs.database import Database, newer_format
from shardtune.storage.runs.identity import PLUGIN_CODE
from shardtune.storage.runs.migrations import FORMAT
from shardtune.storage.runs.over_memory import nothing_fits
from shardtune.storage.runs.results import adding_up, ranked, results_frame, with_standings
from shardtune.storage.runs.trials import RETIMED, RETIMING, WHOLE_MODEL, History, Record
from shardtune.storage.runs.unstated import with_every_setting
from shardtune.storage.runs.working_copy import DESCRIPTION, STUDY, download
from strategy.plan import Plan
from strategy.space.pins import resolve_pins
from strategy.space.repeating import counterparts, for_all_layers

RESULTS, BEST_PLAN = "results.parquet", "best.plan.json"
_FILES = (DESCRIPTION, STUDY, RESULTS, BEST_PLAN)
_NOT_RUNNABLE = {
    "mismatch": "gives wrong results",
    "failed": "failed in the search",
    "over_memory": "is over the memory limit",
}


class RunFolder:
    """Reads a run of any format. It changes nothing, so a search may be writing it."""

    def __init__(self, location: PathLike, name: str | None = None) -> None:
        self.stored = locate(location)
        """Where the run is kept."""
        self.location = name or (shown_uri(str(location)) if is_uri(location) else str(location))
        """The same as it may be shown, without credentials."""
        if is_uri(location):
            self.path = Path(tempfile.mkdtemp(prefix="shardtune-run-"))
            """The folder or, for a URI, a temporary copy."""
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
            download(self.stored, self.path, _FILES)
        else:
            self.path = user_path(location).absolute()
        self.description: Json
        self._read_description()
        self.description = with_every_setting(self.description)
        self.identity: Json = self.description["identity"]
        """The hashes of the model and the inputs, and every setting."""
        self._plans: dict[int, Plan] = {}
        self._extended: dict[int, Plan] = {}

    def _read_description(self) -> None:
        path, where = self.path, self.location
        damaged = RunError(f"{DESCRIPTION} in '{where}' is damaged, or is not shardtune's.")
        try:
            self.description = json.loads((path / DESCRIPTION).read_bytes())
            version = self.description["format"]
        except OSError as error:
            raise RunError(f"'{where}' is not a run folder: it has no {DESCRIPTION}.") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged from error
        if type(version) is not int or version < 1:
            raise damaged
        if version > FORMAT:
            raise newer_format(where, version)
        if not all(isinstance(self.description.get(key), dict) for key in ("identity", "model")):
            raise damaged

    @property
    def files(self) -> list[Path]:
        """Those that make up the run, if it is stored on this machine."""
        return [self.stored.path / n for n in _FILES] if isinstance(self.stored, Local) else []

    @cached_property
    def history(self) -> History:
        return History(Database(self.path / STUDY, self.location))

    @cached_property
    def results(self) -> pd.DataFrame:
        return frame_of(self.history.records(), self.history)

    @cached_property
    def training(self) -> Training | None:
        return Training(**stored) if (stored := self.identity["training"]) else None

    @property
    def hardware(self) -> Json:
        """What the search knew of its devices. Empty if time ran out before they started."""
        return self.description.get("hardware", {})

    @property
    def memory_limit(self) -> int | None:
        """Bytes per device. By default it is what the devices had or, if plans are only predicted,
        most of what those of the cluster have. Runs of format 2 filled all of that."""
        cluster = self.identity["cluster"] if self.identity["predict_only"] else None
        found = self.hardware.get("memory_limit")
        return self.identity["memory_limit"] or found or (cluster and cluster["memory"])

    def trial(self, trial: int | None) -> int:
        """The number of a trial that exists; by default, of the best."""
        results = self.results
        if trial is not None:
            if whole("--trial", trial, least=0) >= len(results):
                raise RunError(f"there is no trial {trial}: the run has {len(results)}, from 0.")
            return int(trial)
        if not (board := ranked(results)).empty:
            return int(board["trial"].iloc[0])
        if results["status"].eq("over_memory").any():
            raise RunError(nothing_fits(results, self.identity, self.memory_limit))
        raise RunError(f"'{self.location}' has no best plan: no trial has run and matched.")

    def runnable(self, trial: int | None) -> int:
        """The same, but it refuses a plan that gave wrong results, failed or does not fit."""
        number = self.trial(trial)
        changes = changed_plugins(self.identity.get(PLUGIN_CODE, {}))
        if changes:
            raise RunError(
                f"the plans in '{self.location}' were made with other plugins: "
                f"{'; '.join(changes)}. Use the earlier code, or search again."
            )
        status, cause = self.results.loc[number, ["status", "error"]]
        if status in _NOT_RUNNABLE:
            raise RunError(
                f"the plan of trial {number} {_NOT_RUNNABLE[status]}: {str(cause).rstrip('.')}. "
                "Choose another trial, or search again."
            )
        return number

    def priced_plan(self, trial: int) -> Plan:
        """The plan as it was stored. That of a deep model may be shortened, and then cannot run."""
        if trial not in self._plans:
            self._plans = {trial: self.history.plan(trial)}
        return self._plans[trial]

    def plan(self, trial: int) -> Plan:
        """The plan for all of the model's layers."""
        plan = self.priced_plan(trial)
        if plan.repeats and trial not in self._extended:
            variants, pins = self._whole_model, self.identity["pins"]
            pinned = resolve_pins(variants.for_pins(pins), pins) if pins else ()
            whole = variants.graph(plan.rewrites.variant, pinned)
            self._extended = {trial: for_all_layers(plan, whole)}
        return self._extended.get(trial, plan)

    def operators(self, trial: int) -> Json:
        """The times of the nodes of `plan`. Nodes share the time of one that stands for them."""
        times, priced = self.history.operators(trial), self.priced_plan(trial)
        if "profiled_steps" in times:  # Older trials keep the times that they were stored with.
            times["measured"] = adding_up(times["measured"], self.results["step_ms"][trial])
        if not priced.repeats:
            return times
        whole, places = self.plan(trial).graph, {n: at for at, n in enumerate(priced.graph.nodes)}
        pairs = counterparts(priced, whole)
        counts = Counter(pairs.values())
        shared = {
            part: [
                ms[places[pairs[n]]] / counts[pairs[n]] if n in pairs else 0.0 for n in whole.nodes
            ]
            for part, ms in times["predicted"].items()
        }
        return times | {"predicted": shared}

    @cached_property
    def _whole_model(self) -> StepVariants:
        model = graph_from_json(self.history.note(WHOLE_MODEL))
        return StepVariants(model, self.training, self.identity["dtype"])


def frame_of(records: list[Record], history: History) -> pd.DataFrame:
    retimed = history.note(RETIMED) or {}
    rows = [record.row | retimed.get(str(record.row["trial"]), {}) for record in records]
    results = results_frame(rows, [record.params for record in records])
    return with_standings(results, history.note(RETIMING))
