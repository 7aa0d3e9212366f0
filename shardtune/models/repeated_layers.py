"""Imports a deep module without tracing the layers that repeat earlier ones.

While the module is exported, such a layer hands on the result of the one before it. Its nodes are
then copied from the layer that it repeats. Two layers do the same if their modules, attributes and
tensors are alike, if they are called with the same arguments, and if neither reads its own number.
Where any of that is in doubt, the caller imports every layer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from opgraph.errors import ModelError
from opgraph.frontends.torch.tensors import OwnedTensor
from opgraph.ir.graph import Graph, Weight
from opgraph.structure.repeats import SHORTENED_FROM, Layers, Repeats

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_PARTS = ("_modules", "_parameters", "_buffers")
_SHOWN = 4
"""The layers of each kind whose tensors the export gets to see, since each tensor costs it time.
Two are traced as a rule: the first, and one that is called with the result of another."""


class _Number:
    """Stands for a layer's number. It can be passed on, but any use of its value is an error."""

    def _refuse(self, *others: object) -> NoReturn:
        raise ModelError("a layer reads its own number.")

    __bool__ = __hash__ = __index__ = __format__ = _refuse

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()


def _identity(value: Any) -> Hashable:
    """Equal for values that are certainly the same."""
    if isinstance(value, tuple | list | set):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return tuple((key, _identity(each)) for key, each in value.items())
    if isinstance(value, nn.Module) and not any(value.children()):  # It may only wrap a function.
        return id(type(value)), _identity(vars(value))
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _kind(path: str, layer: nn.Module, owned: Mapping[str, OwnedTensor]) -> Iterator[object]:
    for name, owner in layer.named_modules(remove_duplicate=False):
        yield (
            name,
            type(owner),
            _identity({k: v for k, v in vars(owner).items() if k not in _PARTS}),
        )
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        each = owned[f"{path}.{name}"]
        values = each.load().tobytes() if each.may_be_built_in else None
        yield name, each.name.removeprefix(path), tensor.shape, each.dtype, each.trainable, values


class _Stack:
    """Decides, as each layer of one list is called, whether to trace it."""

    def __init__(self, paths: list[str], kinds: list[Hashable]) -> None:
        self._paths, self._kinds = paths, kinds
        self.stand_ins: dict[str, str] = {}
        self._traced: dict[Hashable, list[str]] = defaultdict(list)
        self._seen: list[Any] = []
        """Keeps the arguments alive, since they are told apart by their addresses."""
        self._latest: Any = None

    def call(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if number == 0:  # A module may be traced more than once.
            self.stand_ins, self._traced, self._latest = {}, defaultdict(list), None
        leaves, form = tree_flatten((args, kwargs))
        self._seen.append(leaves)
        given = [id(x) for x in tree_flatten(self._latest)[0] if isinstance(x, torch.Tensor)]
        call = tuple(
            ("given", given.index(id(x))) if id(x) in given else _identity(x) for x in leaves
        )
        path, traced = self._paths[number], self._traced[self._kinds[number], str(form), call]
        is_chained = given and set(given) <= set(map(id, leaves))
        if traced and is_chained and number < len(self._paths) - 1:
            self.stand_ins[path] = traced[0]
        else:
            self.stand_ins[path] = path
            self._latest = forward(*args, **kwargs)
            traced.append(path)
        return self._latest


def imported_by_kinds(
    module: nn.Module, owned: Mapping[str, OwnedTensor], importing: Callable[[], Graph]
) -> Graph | None:
    """The graph that `importing` gives for the module, or None if it has to trace every layer."""
    stacks = []
    with ExitStack() as undo:
        for path, layers in module.named_modules():
            if isinstance(layers, nn.ModuleList) and len(layers) >= SHORTENED_FROM:
                stacks.append(_watched(path, layers, owned, undo))
        try:
            short = importing() if stacks else None
        except ModelError:
            return None
    repeats = Repeats({k: v for stack in stacks for k, v in stack.stand_ins.items()})

    def weight(like: Weight, name: str) -> Weight:
        return replace(like, value=replace(like.value, name=name), source=owned[name].source)

    return short and Layers(short).lengthened(repeats, weight)


def _watched(
    path: str, layers: nn.ModuleList, owned: Mapping[str, OwnedTensor], undo: ExitStack
) -> _Stack:
    number = _Number()
    for index, layer in enumerate(layers):
        for owner in layer.modules():
            if type(vars(owner).get("layer_idx")) is int and owner.layer_idx == index:
                undo.enter_context(patch.dict(vars(owner), layer_idx=number))
    paths = [f"{path}.{index}" for index in range(len(layers))]
    kinds: list[Hashable] = [tuple(_kind(p, x, owned)) for p, x in zip(paths, layers, strict=True)]
    stack = _Stack(paths, kinds)
    seen = Counter[Hashable]()
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        seen[kind] += 1
        is_hidden = seen[kind] > _SHOWN and index < len(layers) - 1
        forward = partial(stack.call, index, _hidden if is_hidden else layer.forward)
        parts: dict[str, Any] = {name: {} for name in _PARTS if is_hidden}
        undo.enter_context(patch.dict(vars(layer), forward=forward, **parts))
    return stack


def _hidden(*args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError("a late layer is called unlike the earlier ones of its kind.")
