"""Says why a module cannot be captured: the cause, the layer, the line and a remedy."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

import torch
from torch import nn

import opgraph
from opgraph.errors import ModelError

INTERNAL = (*(str(Path(each.__file__ or "").parent) + os.sep for each in (torch, opgraph)), "<")
"""How the names of the files start that hold no code of the model's."""

_RANDOM_SETTING = re.compile(r"layer_?drop|drop_path|augment|jitter|noise")
_ASKS_FOR_REPORT = re.compile(r"[^.]*\b(file|report|open|submit)\b[^.]*\b(issue|bug)\b.*", re.I)

Frames = Sequence[tuple[FrameType, int]]


class Refusal(Exception):
    """Raised while `forward` runs. `explained` adds where that was."""

    def __init__(self, cause: str, remedy: str, is_random: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.is_random = cause, remedy, is_random
        self.line: int | None = None
        """The line to blame in the model's innermost frame, if that has moved on since."""


def explained(module: nn.Module, error: Exception) -> ModelError:
    """The error to show for one that was raised while `module` was exported."""
    if isinstance(error, Refusal):
        refusal = error
    elif "DataDependent" in type(error).__name__:
        refusal = Refusal(
            "it branches on, or takes a size from, the values of a tensor",
            "Choose between tensors with torch.where, or mask them.",
        )
    else:
        refusal = Refusal(
            summary(error),
            "A model must pass torch.export.export; see docs/how-to/troubleshooting.md.",
        )
    frames = list(traceback.walk_tb(error.__traceback__))
    paths = {id(owner): path for path, owner in module.named_modules()}
    layers = [paths[id(owner)] for owner in _owners(frames) if id(owner) in paths]
    place = f"\n  in '{layers[-1] or 'forward'}'" if layers else ""
    own = [(f.f_code.co_filename, line) for f, line in frames if _is_models(f)]
    if own:
        file, line = own[-1][0], refusal.line or own[-1][1]
        place += f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
    remedy = refusal.remedy
    if refusal.is_random and (settings := _settings_that_stop(frames)):
        remedy = f"Build the model with {', '.join(settings)} in its config to turn that off."
    return ModelError(
        f"{type(module).__name__} cannot be captured: {refusal.cause}.{place}\n{remedy}"
    )


def summary(error: Exception) -> str:
    """The first line of an error, without a request to report it to PyTorch."""
    line = _ASKS_FOR_REPORT.sub("", str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {line.rstrip('.')}"


def _is_models(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(INTERNAL)


def _owners(frames: Frames) -> Iterator[nn.Module]:
    """The modules that were running, from the outermost to the innermost."""
    for frame, _ in frames:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner


def _settings_that_stop(frames: Frames) -> list[str]:
    """The random features that are on in a Hugging Face config, and that the running code names.

    The innermost function that names any decides. A layer's `layerdrop` may be `encoder_layerdrop`
    in the config.
    """
    configs = [
        vars(x.config) for x in _owners(frames) if hasattr(getattr(x, "config", 0), "to_dict")
    ]
    settings = {
        name: "False" if value is True else "0.0"
        for name, value in (configs[-1] if configs else {}).items()
        if isinstance(value, bool | float) and value and _RANDOM_SETTING.search(name)
    }
    for frame, _ in reversed(frames):
        code = frame.f_code
        named = [x for x in (*code.co_names, *code.co_consts) if isinstance(x, str)]
        words = tuple(word for word in named if _RANDOM_SETTING.search(word))
        if found := [f"{name}={off}" for name, off in settings.items() if name.endswith(words)]:
            return found
    return []
