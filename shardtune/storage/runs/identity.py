"""A run's identity: the hashes of its model and inputs, and its settings.

An option at its default is left out, and reading puts it back. So a new field with a default in
`Settings`, or in a dataclass within it, changes neither a stored run nor a default folder's name.
"""

from __future__ import annotations

import hashlib
import json
import platform
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from opgraph.serialize import Json, graph_to_json
from opgraph.training.step import Training
from passes.program.user_pass import ADDED_PASSES
from shardtune.options.settings import Settings
from shardtune.version import VERSION
from strategy.cost.hardware import Hardware
from strategy.space.pins import conflicting_patterns

if TYPE_CHECKING:
    from shardtune.models.model_kinds import Model
    from shardtune.models.workload import Workload

_ALWAYS_WRITTEN: dict[type, str] = {
    Settings: "dims dynamic sampler seed training memory_limit pins target with_passes "
    "without_passes device_profile transport cluster predict_only dtype",
    Training: "loss loss_output optimizer lr freeze",
    Hardware: "hosts devices_per_host flops memory memory_bandwidth cache_bandwidth "
    "packing_bandwidth kernel_overhead within_host between_hosts devices_per_core",
}
"""Format 1 wrote these even at their defaults, and the names of its default folders are hashes of
what it wrote. Never add to these lists or take from them."""

_HASHES = {
    "model": "the model or its weights",
    "graph": "the model's graph",
    "inputs": "the inputs",
}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))


def _without_defaults(value: Any) -> Any:
    if not is_dataclass(value):
        return _as_json(value)
    always = _ALWAYS_WRITTEN.get(type(value), "").split()
    return {
        field.name: _without_defaults(getattr(value, field.name))
        for field in fields(value)
        if field.name in always or getattr(value, field.name) != _default(field)
    }


def with_defaults(stored: Json, kind: Any = Settings) -> Json:
    """The stored fields of the dataclass `kind`, with the default of each one that is missing."""
    filled, hints = dict(stored), get_type_hints(kind)
    for field in fields(kind):
        if field.name not in stored:
            if (default := _default(field)) is not MISSING:
                filled[field.name] = _as_json(default)
        elif isinstance(stored[field.name], dict):
            hint = hints[field.name]
            for inner in filter(is_dataclass, (hint, *get_args(hint))):
                if inner is hint or type(None) in get_args(hint):
                    filled[field.name] = with_defaults(stored[field.name], inner)
    return filled


def describe(model: Model, settings: Settings, workload: Workload) -> Json:
    """What `run.json` says about a new run."""
    identity = {"model": model.digest(), "inputs": workload.inputs_digest}
    if model.state_dict is not None:  # its code, its mode and what is frozen show only in the graph
        text = json.dumps(graph_to_json(workload.imported))
        identity["graph"] = hashlib.sha256(text.encode()).hexdigest()
    identity |= _without_defaults(settings) | {"dims": dict(workload.sizes)}
    extras = {
        "pin_order": conflicting_patterns(workload.step, settings.pins),
        "added_passes": ADDED_PASSES,
    }
    return {
        "model": {"name": model.name, "path": model.reference, "sizes": dict(model.sizes)}
        | model.details,
        "identity": identity | {key: list(value) for key, value in extras.items() if value},
        "versions": {
            "python": platform.python_version(),
            "shardtune": VERSION,
            **{name: version(name) for name in ("numpy", "onnx", "optuna", "ray")},
        },
    }


def default_folder(description: Json) -> Path:
    digest = hashlib.sha256(json.dumps(description["identity"], sort_keys=True).encode())
    return Path("runs", f"{description['model']['name']}-{digest.hexdigest()[:8]}")


def _flatten(data: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in data.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def differences(stored: Json, wanted: Json) -> list[str]:
    """How two identities differ, in words."""
    old, new = (_flatten(with_defaults(_as_json(each))) for each in (stored, wanted))
    return [
        f"{_HASHES[key]} changed"
        if key in _HASHES
        else f"{key} was {old.get(key)}, now {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
