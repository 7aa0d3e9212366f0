"""Finds a Hugging Face model's tensors in its files, by the rules of `from_pretrained`.

Files keep old names, may have or lack the base model's prefix, and may hold a tensor in another
arrangement, such as one matrix for each expert where the model has a stack. transformers' own
conversions run here on the meta device. Their steps are noted as sources, so that any part of a
converted tensor can be read without reading the rest. Importing this file imports transformers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from opgraph.errors import RunError
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.region import Region
from opgraph.ir.sources import InMemory, Pieced, Shape, Source
from opgraph.names import some_of
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.rearranged import Reshaped, Window

_COPIES = ("_to_copy", "alias", "clone", "detach")
_RESHAPES = ("_unsafe_view", "squeeze", "unsqueeze", "view")


class Converted(NamedTuple):
    """A tensor that is put together from stored ones."""

    source: Source
    shape: Shape
    dtype: np.dtype
    keys: tuple[str, ...]


def tensors_in_files(
    model: Any, wanted: Mapping[str, torch.Tensor], keys: Mapping[str, str], stored: StoredTensors
) -> dict[str, str | Converted]:
    """For each name of `wanted` that the files provide, its name in `stored` or its conversion.

    `wanted` is the model's state dict, and `keys` has the stored name of each tensor to consider,
    by the name that `save_pretrained` gave it.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    known = model.base_model_prefix, dict(wanted)
    found: dict[str, str | Converted] = {}
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, *known)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted and pattern is None:
            found[name] = keys[key]
        elif name in wanted and pattern is not None:
            groups[name].append((pattern, keys[key]))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    # A conversion asks the model only for shapes, under names that an adapter may have changed.
    plain = SimpleNamespace(get_parameter=wanted.__getitem__, config=model.config)
    for name, group in groups.items():
        convert = partial(_convert, by_pattern[group[0][0]], name, group, plain)
        try:
            found |= _traced(convert, [key for _, key in group], stored)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            raise RunError(
                f"'{name}' cannot be made from {some_of([key for _, key in group], 3)} in "
                f"'{stored.path}': {error}. Are these the files of this model?"
            ) from error
    return found


_Load = Callable[[str], torch.Tensor]


def _convert(
    rule: Any, name: str, group: Sequence[tuple[str, str]], model: Any, load: _Load
) -> dict[str, torch.Tensor]:
    rule = deepcopy(rule)
    for pattern, key in group:
        rule.add_tensor(name, key, pattern, partial(load, key))
    results = rule.convert(name, model=model, config=model.config)
    return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def _traced(
    convert: Callable[[_Load], dict[str, torch.Tensor]], keys: Sequence[str], stored: StoredTensors
) -> dict[str, Converted]:
    sources = {key: stored.source(key) for key in keys}
    tracer = _Tracer(sources[keys[0]].dtype)

    def on_meta(key: str) -> torch.Tensor:
        dtype = getattr(torch, sources[key].dtype.name)
        tensor = torch.empty(stored.shapes[key], dtype=dtype, device="meta")
        tracer.sources[tensor] = sources[key]
        return tensor

    def computed(name: str) -> np.ndarray:
        """For a conversion that does arithmetic. It reads all tensors that go into this one."""
        result = convert(lambda key: _as_tensor(stored.read(key)))[name]
        return (result.float() if result.dtype == torch.bfloat16 else result).numpy()

    with tracer:
        results = convert(on_meta)
    converted = {}
    for name, result in results.items():
        source, dtype = tracer.sources.get(result), tracer.dtype
        if source is None:
            source, dtype = InMemory(partial(computed, name)), np.dtype("float32")
        converted[name] = Converted(source, tuple(result.shape), dtype, tuple(keys))
    return converted


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Tracer(TorchDispatchMode):
    """Notes a source for each tensor that only rearranges tensors which have sources."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.sources: dict[torch.Tensor, Source] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in ("cat", "stack") and all(part in self.sources for part in args[0]):
            axis = (args[1] if len(args) > 1 else 0) % result.ndim
            self.sources[result] = self._joined(args[0], axis, is_stacked=name == "stack")
        elif args and isinstance(args[0], torch.Tensor) and args[0] in self.sources:
            self._note(name, args[0], args[1:], result)
        return result

    def _note(self, name: str, x: torch.Tensor, options: Sequence[Any], result: Any) -> None:
        original, axes, zeros = (self.sources[x], tuple(x.shape)), list(range(x.ndim)), [0] * x.ndim
        if name in _COPIES:
            self.sources[result] = self.sources[x]
        elif name in _RESHAPES and result.dtype == x.dtype:
            self.sources[result] = Reshaped(*original)
        elif name == "transpose":
            first, second = options
            axes[first], axes[second] = axes[second], axes[first]
            self.sources[result] = Window(*original, tuple(axes), tuple(zeros))
        elif name == "slice" and len(options) == 3:  # without a step
            axis, start, end = options
            zeros[axis] = slice(start, end).indices(x.shape[axis])[0]
            self.sources[result] = Window(*original, tuple(axes), tuple(zeros))
        elif name in ("split", "split_with_sizes"):
            axis = options[1] if len(options) > 1 else 0
            for part in result:
                self.sources[part] = Window(*original, tuple(axes), tuple(zeros))
                zeros[axis] += part.shape[axis]

    def _joined(self, parts: Sequence[torch.Tensor], axis: int, is_stacked: bool) -> Source:
        pieces, start = [], 0
        for part in parts:
            source, shape = self.sources[part], tuple(part.shape)
            if is_stacked:
                axes = (*range(axis), None, *range(axis, part.ndim))
                source = Window(source, shape, axes, (0,) * part.ndim)
                shape = (*shape[:axis], 1, *shape[axis:])
            ranges = list(map(range, shape))
            ranges[axis] = range(start, start + shape[axis])
            pieces.append((Region(tuple(ranges)), source))
            start += shape[axis]
        return Pieced(tuple(pieces), self.dtype)
