"""Keeps what a command writes from replacing what a run depends on."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opgraph.errors import OptionError
from shardtune.common.files import check_writable, same_file
from shardtune.models.model_kinds import ModelSpec, model_files
from shardtune.storage.runs.reader import RunFolder


def check_output(
    option: str,
    path: Path,
    run: RunFolder,
    model: ModelSpec | None = None,
    others: Mapping[str, Path | None] | None = None,
) -> None:
    """`model` is the run's model, if it has moved. `others` are the files of other options."""
    check_writable(path)
    kept = [(file, "one of the run's own files") for file in run.files]
    kept += [(file, f"the file of {name}") for name, file in (others or {}).items() if file]
    if path.exists():  # finding a model's data files means reading it
        for spec in (model, run.description["model"]["path"]):
            kept += [(file, "a file of the run's model") for file in model_files(spec)]
    for file, what in kept:
        if same_file(path, file):
            raise OptionError(f"{option} would overwrite '{path}', {what}. Choose another path.")
