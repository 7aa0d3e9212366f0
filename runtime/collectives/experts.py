"""The all-to-all between tokens and experts, whose counts are known only during the step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.ir.graph import Node
from opgraph.ops.routing import exchanged_rows, owners
from runtime.collectives.flat import Endpoint, all_to_all


def exchange_rows(
    node: Node,
    x: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
    endpoint: Endpoint,
    mesh: Sequence[int],
) -> None:
    """Runs ToExperts or FromExperts. The experts' side has room to spare, which is zeroed."""
    experts = owners(node, mesh, endpoint.rank)
    sent, received = exchanged_rows(counts, node, experts, endpoint.rank)
    all_to_all(endpoint, list(experts), x, out, sent, received)
    out[sum(received) :] = 0
