"""Finds a line at which a module does something else while it is exported than when it runs."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from opgraph.frontends.torch.state import is_users

_OURS = ("torch", "opgraph", "passes", "runtime", "shardtune")


class _Calls(TorchFunctionMode):
    """Notes each call of PyTorch by the line that makes it, with the numbers that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[tuple[CodeType, int, tuple[float, ...]], None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
            if frame.f_code.co_name == "_call_impl":  # The call is that of one of PyTorch's layers.
                frame = None
            frame = frame and frame.f_back
        result = func(*args, **(kwargs or {}))
        if frame and hasattr(result, "requires_grad") and _is_in_forward(frame):
            numbers = tuple(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, float))
            self.seen[frame.f_code, frame.f_lineno, numbers] = None
        return result


def _is_in_forward(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None


def differing_line(run: Callable[[], object], export: Callable[[], object]) -> str:
    """The first line of the user's code that only one of the two executes in that way, or nothing.

    Libraries take other paths under export all the time, so their lines would mislead.
    """
    traces = []
    for action in (export, run):
        with suppress(Exception), _Calls() as calls:  # The error to report is the difference.
            action()
        traces.append(calls.seen)
    exported, ran = traces
    for own, other, when in (exported, ran, "it is exported"), (ran, exported, "it runs"):
        for code, line, _ in (call for call in own if call not in other):
            if is_users(code):
                text = linecache.getline(code.co_filename, line).strip()
                return f"This happens only when {when}:\n  at {code.co_filename}:{line}: {text}\n"
    return ""
