"""Keeps the user's random numbers as they would be without us."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def keeping_generators() -> Iterator[None]:
    """The global generators of Python, numpy and PyTorch are put back after the block. Libraries
    draw from them, as Ray does to choose its ports."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield
