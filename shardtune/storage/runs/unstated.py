"""The migration of `run.json`: the values of the settings that a stored run does not state.

Releases before 0.3 left out a setting at its default, and no run states an option that is newer
than the run. These tables say what such runs did. They are history, so a value here never changes,
whatever becomes of the option's default. A new setting adds an entry.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

_SETTINGS: dict[str, Any] = {
    "dims": {},
    "dynamic": [],
    "dtype": "float32",
    "lora": None,
    "memory_limit": None,
    "backend": "numpy",
    "accelerator": "cpu",
    "transport": "auto",
    "device_profile": "cpu",
    "predict_only": False,
    "micro_batches": None,
    "recompute": None,
    "stages": None,
    "schedule": None,
    "imbalance": None,
    "recipes": [],
    "pins": {},
    "target": None,
    "with_passes": [],
    "without_passes": [],
    "sampler": "tpe",
    "seed": 0,
    "training": None,
    "cluster": None,
}
_TRAINING: dict[str, Any] = {
    "loss": None,
    "loss_output": None,
    "optimizer": "sgd",
    "lr": 0.01,
    "freeze": [],
    "unfreeze": [],
    "class_axis": -1,
    "keep_outputs": [],
}
_LINK = {"contention": None, "half_rate_bytes": 0.0}
UNSTATED: dict[tuple[str, ...], dict[str, Any]] = {
    (): _SETTINGS,
    ("training",): _TRAINING,
    ("cluster",): {"overlaps": True, "gpu": None, "software": {}, "nvlink_domain": None},
    ("cluster", "within_host"): _LINK,
    ("cluster", "between_hosts"): _LINK,
    ("cluster", "gpu"): {"peak_flops": None, "name": "", "time_error": None, "memory_error": None},
    ("cluster", "software"): {
        "fused_kernels": False,
        "tensor_overlap": False,
        "recomputes_whole_layers": False,
        "narrow_gradients": False,
        "keeps_gathered_activations": False,
        "plain_modules": False,
        "static_buffers": False,
        "sends_tokens_once": False,
        "launch_cost": 10e-6,
    },
}
"""By their place in the identity."""


def _filled(stored: dict[str, Any], place: tuple[str, ...]) -> dict[str, Any]:
    filled = deepcopy(UNSTATED[place]) | stored
    for name, value in filled.items():
        if (*place, name) in UNSTATED and isinstance(value, dict):
            filled[name] = _filled(value, (*place, name))
    return filled


def with_every_setting(description: dict[str, Any]) -> dict[str, Any]:
    """A run's description, with every setting in its identity, and with its `defaults`.

    A release before 0.3 did not note which options were given, so one at its default was not.
    """
    stated = description["identity"]
    identity = _filled(stated, ())
    values = identity | (identity["training"] or {})
    known = _SETTINGS | _TRAINING
    if "defaults" in description:
        stated = stated | (stated.get("training") or {})
        not_given = [name for name in known if name in values and name not in stated]
    else:
        not_given = [name for name in known if name in values and values[name] == known[name]]
    defaults = {name: known[name] for name in not_given} | description.get("defaults", {})
    return description | {"identity": identity, "defaults": defaults}
