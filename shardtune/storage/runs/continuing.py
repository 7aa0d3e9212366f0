"""Finds the stored run that a command may continue, and the settings with which it would."""

from __future__ import annotations

import glob
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from opgraph.errors import OptionError, RunError
from opgraph.serialize import Json
from shardtune.common.files import PathLike
from shardtune.options.listing import options_of
from shardtune.options.search import SearchOptions
from shardtune.options.settings import Settings, read_settings
from shardtune.storage.runs.identity import DEFAULT_PARENT, as_json, defaults
from shardtune.storage.runs.reader import RunFolder

_NEVER_INHERITED = ("dims", "predict_only")
"""Like the model, its inputs and `--train`, these say what is searched. Leaving them out has a
meaning of its own."""

logger = logging.getLogger(__name__)


def _options_in(identity: Json) -> Json:
    values = identity | (identity["training"] or {})
    listed = options_of(SearchOptions).keys() - {"inputs", *_NEVER_INHERITED}
    return {name: value for name, value in values.items() if name in listed}


def settings_for(out: PathLike | None, given: Mapping[str, Any]) -> Settings:
    """If `out` holds a run, the options that are not given take that run's values."""
    if out is None:
        return read_settings(given)
    try:
        run = RunFolder(out)
        settings = read_settings(given, _options_in(run.identity))
    except (RunError, OptionError):
        # There is no run, or the given options do not go with its others. The writer says which.
        return read_settings(given)
    inherited = _options_in(run.identity).keys() - given.keys() - run.description["defaults"].keys()
    chosen = sorted(inherited - {"devices", "loss", "backend"})  # These may follow from others.
    flags = [options_of(SearchOptions)[n].flag for n in chosen if _options_in(run.identity)[n]]
    if flags:
        logger.warning("the run in '%s' keeps its own %s.", run.location, ", ".join(flags))
    return settings


def default_runs(name: str, given: Mapping[str, Any]) -> Iterator[tuple[RunFolder, Settings]]:
    """The runs in default folders that this command may have made for a model of this name.

    Each comes with the settings that the command gave then, when defaults may have been others.
    """
    today = defaults()
    for path in sorted(DEFAULT_PARENT.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")):
        try:
            run = RunFolder(path)
            then, stored = run.description["defaults"], _options_in(run.identity)
            changed = {n: v for n, v in stored.items() if n in then and then[n] != today.get(n)}
            settings = read_settings(given, changed)
        except (RunError, OptionError):
            continue
        # Importing a model takes time, so a run that plainly has other options is passed over.
        wanted = _options_in(as_json(settings))
        same_sizes = settings.dims.items() <= run.identity["dims"].items()
        if same_sizes and all(stored.get(n) == wanted[n] for n in wanted.keys() & given.keys()):
            yield run, settings
