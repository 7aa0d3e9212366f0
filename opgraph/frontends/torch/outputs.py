"""What `forward` returns, taken apart into named tensors and put together again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

import torch

from opgraph.errors import ModelError, OptionError
from opgraph.names import some_of
from opgraph.training.step import LOSS, Training

Rebuild: TypeAlias = Callable[[Mapping[str, Any]], Any]
"""Makes a result like the model's own from a value for each name."""

_UNNAMED = "output"


def take_apart(result: Any, path: str = "") -> tuple[dict[str, torch.Tensor], Rebuild]:
    """A tensor is named by its path, such as `logits`, `hidden_states.0` or `output.1`.

    Objects of other kinds, such as a key-value cache, are left out, and are rebuilt as None.
    """
    if isinstance(result, torch.Tensor):
        return {path or _UNNAMED: result}, lambda values: values[path or _UNNAMED]
    items, assemble = _items(result)
    if isinstance(result, tuple | list) and not hasattr(result, "_fields"):
        path = path or _UNNAMED
    parts = {k: take_apart(v, f"{path}.{k}".removeprefix(".")) for k, v in items.items()}
    tensors = {name: tensor for found, _ in parts.values() for name, tensor in found.items()}
    return tensors, lambda values: assemble({k: part(values) for k, (_, part) in parts.items()})


def _items(result: Any) -> tuple[Mapping[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """The parts of a container, and what makes one like it from new parts."""
    kind: Any = type(result)
    if isinstance(result, Mapping):  # a ModelOutput is both a mapping and a dataclass
        return result, (lambda parts: kind(**parts)) if is_dataclass(result) else dict
    if is_dataclass(result) and not isinstance(result, type):
        given = {each.name: getattr(result, each.name) for each in fields(result) if each.init}
        return given, lambda parts: replace(result, **parts)
    if hasattr(result, "_asdict"):
        return result._asdict(), lambda parts: kind(**parts)
    if isinstance(result, tuple | list):
        return dict(enumerate(result)), lambda parts: kind(parts.values())
    return {}, lambda parts: result if isinstance(result, int | float | str) else None


def wanted(tensors: Mapping[str, torch.Tensor], training: Training | None) -> list[str]:
    """Every output or, for training, the one that is the loss or that the loss is taken of, and
    after it those that are kept."""
    names = list(tensors)
    if not names:
        raise ModelError("the model returns no tensor.")
    if training is None:
        return names
    if training.loss_output:
        found = [name for name in names if name == training.loss_output]
    elif len(names) == 1 and (training.loss or names != ["logits"]):
        found = names
    elif training.loss:
        found = [name for name in names if name == "logits"]
    else:
        scalars = [name for name, x in tensors.items() if x.ndim == 0 and x.is_floating_point()]
        found = [LOSS] if LOSS in names else scalars
    if not found and not training.loss and not training.loss_output:
        raise OptionError(
            f"the model returns {some_of(names)}, but no scalar loss. A Hugging Face model returns "
            "its loss only if the inputs hold `labels`. Otherwise choose one with --loss."
        )
    if len(found) != 1:
        raise OptionError(f"--loss-output must name one of the outputs {some_of(names)}.")
    if unknown := [name for name in training.keep_outputs if name not in names]:
        raise OptionError(f"--keep-output '{unknown[0]}' is not among {some_of(names)}.")
    return list(dict.fromkeys([*found, *training.keep_outputs]))
