"""Reference cases from outside the project, which are found through SHARDTUNE_REFERENCE_DIR."""

import json
import os
from pathlib import Path

import pytest


def mindspore_cases(name):
    """The cases of one file, as pytest parameters; one skipped parameter if it is not there."""
    folder = os.environ.get("SHARDTUNE_REFERENCE_DIR")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip("SHARDTUNE_REFERENCE_DIR is not set"))]
    cases = json.loads((Path(folder) / "mindspore" / f"{name}.json").read_text())["cases"]
    return [pytest.param(case, id=str(number)) for number, case in enumerate(cases)]
