"""Puts a module's Python state back after `forward` has run on fake tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType
from typing import Any

import numpy as np
from torch import nn

from opgraph.frontends.torch.capture.generators import Generators
from opgraph.frontends.torch.state import State, attributes_of

_ABSENT = object()


class Saved:
    """Shallow copies of all that `State` reaches, and the states of the generators."""

    def __init__(self, module: object) -> None:
        self.state = State(module)
        self.generators = Generators(self.state.generators)
        self._undo = [undo for holder in self.state.holders for undo in _undoing(holder)]
        for namespace, name in self.state.globals:
            value = namespace.get(name, _ABSENT)
            self._undo.append(partial(_restore_global, namespace, name, value))

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        if self.generators.drawn_from():
            self.generators.restore()


@contextmanager
def left_as_it_was(module: object) -> Iterator[Saved]:
    """Whatever the block changes in the module's Python state, or in a generator, is undone."""
    saved = Saved(module)
    try:
        yield saved
    finally:
        saved.restore()


def _undoing(holder: Any) -> Iterator[Callable[[], object]]:
    if isinstance(holder, nn.Module):
        tables = [x for name, x in vars(holder).items() if name[0] == "_" and _is_container(x)]
        for table in (vars(holder), *tables):
            yield from _undoing(table)
    elif _is_container(holder):
        yield partial(_refill, holder, _items(holder))
    elif isinstance(holder, np.ndarray):
        if holder.flags.writeable:
            yield partial(np.copyto, holder, holder.copy())
    elif isinstance(holder, CellType):
        yield partial(setattr, holder, "cell_contents", holder.cell_contents)
    elif hasattr(type(holder), "cache_clear"):  # `functools.lru_cache` may keep a fake tensor
        misses = holder.cache_info().misses
        yield lambda: holder.cache_info().misses == misses or holder.cache_clear()
    else:
        yield partial(_restore_attributes, holder, attributes_of(holder))


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | set | deque)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _restore_attributes(owner: Any, saved: dict[str, Any]) -> None:
    plain: Any = type if isinstance(owner, type) else object
    now = attributes_of(owner)
    for name in now.keys() - saved.keys():
        plain.__delattr__(owner, name)
    for name, value in saved.items():
        if now.get(name, _ABSENT) is not value:
            plain.__setattr__(owner, name, value)


def _restore_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value
