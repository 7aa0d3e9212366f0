"""What a run remembers of a module, to tell later whether another one computes the same.

It covers the tensors, the classes of the innermost modules, and numeric attributes such as a
dropout rate or the number of heads. The values of parameters are not a part of it.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from torch import nn

from opgraph.frontends.torch.tensors import Held
from opgraph.serialize import Json

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_TOLERANCE = 1e-2
"""A buffer may have been rounded to half precision."""


def fingerprint(module: nn.Module, held: Mapping[str, Held]) -> Json:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    settings: dict[str, set[str]] = defaultdict(set)
    for path, owner in module.named_modules():
        path = _LAYER_NUMBER.sub("*", path)
        if path and next(owner.children(), None) is None:
            settings[path].add(type(owner).__name__)
        for name, value in vars(owner).items():
            if type(value) in (int, float) and not name.startswith("_"):
                settings[f"{path}.{name}".removeprefix(".")].add(
                    repr(float(value)).removesuffix(".0")
                )
    return {
        "parameters": {name: held[name].name for name in parameters},
        "frozen": [name for name, each in parameters.items() if not each.requires_grad],
        "settings": {path: " or ".join(sorted(values)) for path, values in settings.items()},
        "buffers": {
            name: _summary(each.load())
            for name, each in held.items()
            if not each.saved and each.has_values
        },
    }


def _summary(values: np.ndarray) -> float:
    """Roots give weight to small values, such as most rotary frequencies."""
    return float(np.sqrt(np.abs(values[np.isfinite(values)], dtype="float64")).sum())


def differences(given: Json, searched: Json, training: bool) -> Iterator[str]:
    """Settings and buffers that only one side has are passed over: another version of a library
    may add some."""
    ours, theirs = given["parameters"], searched["parameters"]
    yield from (f"it lacks '{name}'" for name in theirs if name not in ours)
    yield from (f"it has '{name}', which the plan lacks" for name in ours if name not in theirs)
    for name in (name for name in ours if name in theirs):
        if ours[name] != theirs[name]:
            how, other = ("tied", ours[name]) if ours[name] != name else ("not tied", theirs[name])
            yield f"its '{name}' is {how} to '{other}'"
    if training:
        thawed = set(searched["frozen"]) - set(given["frozen"])
        yield from (f"its '{name}' is trained, but was frozen" for name in ours if name in thawed)
    for path, value in given["settings"].items():
        if searched["settings"].get(path, value) != value:
            yield f"its '{path}' is {value}, not {searched['settings'][path]}"
    for name, total in given["buffers"].items():
        if not math.isclose(searched["buffers"].get(name, total), total, rel_tol=_TOLERANCE):
            yield f"its buffer '{name}' has other values"
