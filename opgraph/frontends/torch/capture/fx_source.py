"""Spares the source that `torch.fx` generates or notes for each graph, and would keep for ever."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

from torch.fx import config
from torch.fx.graph_module import _loader


def forget_source(name: str) -> None:
    """`name` is the generated function's `co_filename`. Only tracebacks ever read the source."""
    _loader.eval_cache.pop(name, None)
    linecache.cache.pop(name, None)


@contextmanager
def forgetting_source() -> Iterator[None]:
    """On leaving, free the source of the graphs that were made inside."""
    before = set(_loader.eval_cache)
    try:
        yield
    finally:
        for name in _loader.eval_cache.keys() - before:
            forget_source(name)


def without_stack_traces() -> AbstractContextManager[object]:
    """Noting the lines that made each node would take a good part of a trace's time."""
    return patch.object(config, "do_not_emit_stack_traces", True)
