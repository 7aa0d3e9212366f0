"""The one part of a balance loss that ties the rows of a batch together.

That loss adds up, over tokens and experts, the router's probability of an expert times that one's
share of all picks. The shares have no gradient, but a backward pass needs them, and micro-batches
run backward before the whole batch is routed. So with micro-batches, each row of the batch takes
the shares of its own picks. The result then does not depend on how many micro-batches there are.
"""

from __future__ import annotations

from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Operator, Sample, positive
from opgraph.ops.shapes import like_first


def of_batch(picks: Tensor, tokens: Tensor) -> Tensor:
    return (picks.sum([0]) / tokens.sum([0])).expand(picks.shape)


def of_each_row(picks: Tensor, tokens: Tensor) -> Tensor:
    return picks / tokens.apply("Max", 1)


PICK_SHARES = Operator(
    "PickShares",  # of `picks[rows, experts]` and `tokens[rows, 1]`
    like_first,
    expansion=of_batch,
    samples=[Sample(positive(5, 3), positive(5, 1))],
)
