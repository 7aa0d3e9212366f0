"""The generators of random numbers that a graph cannot follow: those of Python and numpy."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np

from opgraph.frontends.torch.capture.refusals import Refusal

_DRAW_FOR_OTHERS = ("numpy", "sympy", "torch", "opgraph")
"""A draw in one of these packages is blamed on the line that called it."""


class Generators:
    """The global generators and these others, with the states that they are in now."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        own = [each for each in others if not isinstance(each, random.SystemRandom)]
        self._states = [(each, _state(each)) for each in (random, np.random, *own)]

    def drawn_from(self) -> str | None:
        """Whose generator has advanced, if any has."""
        for generator, state in self._states:
            if not _equal(_state(generator), state):
                return "Python" if hasattr(generator, "getstate") else "numpy"
        return None

    def restore(self) -> None:
        for generator, state in self._states:
            if hasattr(generator, "setstate"):
                generator.setstate(state)
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state

    def refuse_first_draw(self, call: Callable[[], object]) -> None:
        """Run `call` line by line, and stop it with a refusal at the line that draws a number."""
        self.restore()
        lines: dict[FrameType, int] = {}

        def after_line(frame: FrameType, event: str, argument: object) -> Any:
            if owner := self.drawn_from():
                refusal = Refusal(
                    f"it draws random numbers with {owner}'s generator, so a graph would repeat "
                    "one draw in every step",
                    "Draw them with torch.rand, and choose with torch.where. Or draw them outside "
                    "the model, and pass them as a tensor.",
                    is_random=True,
                )
                refusal.line = lines.get(frame)
                raise refusal
            lines[frame] = frame.f_lineno
            return after_line

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            is_library = package in sys.stdlib_module_names or package in _DRAW_FOR_OTHERS
            return None if is_library else after_line

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            call()
        finally:
            sys.settrace(previous)


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_equal(value, b[key]) for key, value in a.items())
    return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b
