"""The all-to-all between tokens and experts, whose counts are known only during the step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.ir.graph import Node
from opgraph.ops.routing import TO_EXPERTS, arrival_places, owners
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
    members = list(experts)
    own = counts[:, experts[endpoint.rank]]
    of_tokens = [counts[members.index(endpoint.rank), each].sum() for each in experts.values()]
    places = arrival_places(own)
    if node.op is TO_EXPERTS:
        arrived = np.empty_like(out[: len(places)])
        all_to_all(endpoint, members, _parts(x, of_tokens), _parts(arrived, own.sum(1)))
        out[places], out[len(places) :] = arrived, 0
    else:
        all_to_all(endpoint, members, _parts(x[places], own.sum(1)), _parts(out, of_tokens))


def _parts(rows: np.ndarray, counts: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.cumsum(counts)[:-1])
