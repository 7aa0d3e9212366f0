"""Where the random numbers of a PyTorch model start, so that they follow `torch.manual_seed`."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opgraph.build.builder import STEP_COUNTER
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded

_LARGEST_CHOSEN = 2**40
"""PyTorch does not record whether it was seeded. It seeds itself with 64 random bits, and people
choose far smaller numbers."""


def chosen_seed() -> int | None:
    """What this process last gave `torch.manual_seed`; None if it has chosen no seed."""
    if "torch" not in sys.modules:
        return None
    seed = sys.modules["torch"].initial_seed()
    return seed if min(seed, 2**64 - seed) < _LARGEST_CHOSEN else None


def next_seed() -> int | None:
    """A number from PyTorch's generator, which advances; None if this process chose no seed."""
    if chosen_seed() is None:
        return None
    return int(sys.modules["torch"].randint(2**62, (), device="cpu"))


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Weights that are drawn in the block are the same each time that a run opens its model.

    Afterwards the user's generators go on as before. A GPU that PyTorch has not used yet has no
    state to put back, so it gets the user's seed again.
    """
    torch = sys.modules["torch"]
    seed, gpus = (
        torch.initial_seed(),
        torch.cuda.device_count() if torch.cuda.is_initialized() else 0,
    )
    with torch.random.fork_rng(devices=range(gpus)):
        torch.manual_seed(0)
        try:
            yield
        finally:
            torch.manual_seed(seed)


def with_seed(graph: Graph, seed: int) -> Graph:
    """The graph with its step counter at the start of this seed's random numbers.

    The seed is hashed, or else step 1 under seed 0 would have the masks of step 0 under seed 1.
    """
    digest = hashlib.sha256(str(seed).encode()).digest()
    counter = int.from_bytes(digest[:4], "little", signed=True)
    return graph.with_sources({STEP_COUNTER: Seeded("", 0.0, counter)})
