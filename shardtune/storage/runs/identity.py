"""A run's identity: the hashes of its model and inputs, and every one of its settings.

Beside it, `run.json` has the `defaults` of the options that the user did not give. They let the
same command find the run after a default has changed. For a PyTorch model it also has the `seed`
of the first search, from which a process that has set none takes its random numbers.
"""

from __future__ import annotations

import hashlib
import json
import platform
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opgraph.ir.graph import Graph
from opgraph.serialize import Json, graph_to_json
from passes.program.user_pass import ADDED_PASSES
from shardtune.common.plugin_code import changed_plugins, plugin_hashes
from shardtune.options.search import PlanOptions, TrainingOptions
from shardtune.options.settings import Settings
from shardtune.version import VERSION
from strategy.space.pins import conflicting_patterns

if TYPE_CHECKING:
    from shardtune.models.model import Model
    from shardtune.models.workload import Workload

DEFAULT_PARENT = Path("runs")
PLUGIN_CODE = "plugin_code"
_ABOUT_ERRORS = ("cluster.gpu.time_error", "cluster.gpu.memory_error")
_HASHES = {
    "model": "the model or its weights",
    "graph": "the model's graph",
    "inputs": "the inputs",
}


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))


def defaults() -> Json:
    """Today's defaults of the options that a run stores."""
    return as_json(PlanOptions()) | as_json(TrainingOptions())


def graph_hash(graph: Graph) -> str:
    return hashlib.sha256(json.dumps(graph_to_json(graph)).encode()).hexdigest()


def importer_versions() -> str:
    """The software on which the graph of a PyTorch model depends, besides the model itself."""
    found = [f"shardtune {VERSION}"]
    for name in ("torch", "transformers"):
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def describe(model: Model, settings: Settings, workload: Workload, given: Collection[str]) -> Json:
    """What `run.json` says about a new run. `given` names the options that the user gave."""
    identity: Json = {"model": model.digest(), "inputs": workload.inputs_digest}
    if model.state_dict is not None:  # its code, its mode and what is frozen show only in the graph
        identity |= {"graph": graph_hash(workload.imported), "importer": importer_versions()}
    hashes = model.code_hashes
    identity |= as_json(settings) | {"dims": dict(workload.sizes)}
    identity["dynamic"] = list(workload.dynamic)
    # An added pass may bring in any added operator.
    code = plugin_hashes(None if ADDED_PASSES else {node.op.name for node in workload.step.nodes})
    if code:
        identity[PLUGIN_CODE] = code
    extras = {
        "pin_order": conflicting_patterns(workload.variants.for_pins(settings.pins), settings.pins),
        "added_passes": ADDED_PASSES,
    }
    return {
        "model": {"name": model.name, "path": model.reference, "sizes": dict(model.sizes)}
        | model.details
        | ({"files": dict(hashes)} if hashes else {}),
        "identity": identity | {key: list(value) for key, value in extras.items() if value},
        "defaults": {name: value for name, value in defaults().items() if name not in given},
        **({} if model.random_seed is None else {"seed": model.random_seed}),
        "versions": {
            "python": platform.python_version(),
            "shardtune": VERSION,
            **{name: version(name) for name in ("numpy", "onnx", "optuna", "ray")},
        },
    }


def default_folder(description: Json) -> Path:
    digest = hashlib.sha256(json.dumps(description["identity"], sort_keys=True).encode())
    return DEFAULT_PARENT / f"{description['model']['name']}-{digest.hexdigest()[:8]}"


def _flatten(data: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in data.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def differences(stored: Json, wanted: Json) -> list[str]:
    """How two identities differ, in words.

    The hashes of graphs from different importers say nothing. `training/reimporting.py`
    compares such graphs.
    """
    old, new = (_flatten(as_json(each | {PLUGIN_CODE: {}})) for each in (stored, wanted))
    if old.get("importer") != new.get("importer"):
        old |= {key: new.get(key) for key in ("importer", "graph")}
    # What is known of a preset's errors changes no plan.
    old |= {key: new[key] for key in _ABOUT_ERRORS if key in new}
    return changed_plugins(stored.get(PLUGIN_CODE, {})) + [
        f"{_HASHES[key]} changed"
        if key in _HASHES
        else f"{key} was {old.get(key)}, now {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
