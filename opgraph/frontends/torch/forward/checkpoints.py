"""Activation checkpointing. A plan chooses what to recompute, so only its side effects matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only


@contextmanager
def without_checkpoints(writes: Callable[[], object], differentiates: bool) -> Iterator[None]:
    """In the block, both forms of `checkpoint` simply call their function.

    PyTorch calls it again in the backward pass, so a BatchNorm in it counts its batch twice. A
    function during which `writes()` changes is therefore called again at the end of the block.
    """
    again: list[Callable[[], object]] = []

    @contextmanager
    def noting(function: Any, args: Any, kwargs: Any) -> Iterator[None]:
        before = writes()
        yield
        if differentiates and torch.is_grad_enabled() and writes() != before:
            again.append(partial(function, *args, **kwargs))

    def reentrant(function: Any, keeps_generators: bool, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args):
            with noting(function, args, {}):
                return function(*args)
        with torch.no_grad():  # PyTorch then gives no gradient even to the function's weights
            return tree_map_only(torch.Tensor, torch.detach, function(*args))

    def not_reentrant(function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with noting(function, args[5:], kwargs):  # The first five are options of `checkpoint`.
            yield

    with patch.multiple(
        checkpoint,
        CheckpointFunction=SimpleNamespace(apply=reentrant),
        _checkpoint_without_reentrant_generator=not_reentrant,
    ):
        yield
        with torch.no_grad():
            for call in again[::-1]:
                call()
