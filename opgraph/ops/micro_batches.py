"""The operators that lead into and out of the sections that run once for each micro-batch.

`Accumulate` and `JoinMicroBatches` combine the values of all micro-batches, so only the runtime
can run them. Their results are complete after the last micro-batch.
"""

from __future__ import annotations

import numpy as np

from opgraph.ir.graph import Node, Type
from opgraph.ops.record import Operator, Sample, no_work, streaming
from opgraph.ops.rule import Rule, axis_rule
from opgraph.ops.shapes import with_dim

MICRO_BATCH = Operator(
    "MicroBatch",  # The rows of one micro-batch: `start` and `count` depend on its number.
    lambda x, axis, start, count: Type(x.dtype, with_dim(x.shape, axis, count)),
    axis_rule,
    view=lambda x, axis, start, count: x[(slice(None),) * axis + (slice(start, start + count),)],
    work=no_work,
    samples=[Sample((5, 7), axis=0, start=2, count=2)],
)
ACCUMULATE = Operator(
    "Accumulate",  # The sum over micro-batches, in `dtype`. A sum over devices may stay pending.
    lambda x, dtype: Type(np.dtype(dtype), x.shape),
    lambda x, dtype: Rule([range(x.rank)], [range(x.rank)], linear=[(0,)]),
    work=streaming(1.5),
)
JOIN_MICRO_BATCHES = Operator(
    "JoinMicroBatches",  # The rows of all micro-batches, `size` in all.
    lambda x, axis, size: Type(x.dtype, with_dim(x.shape, axis, size)),
    axis_rule,
)


def is_repeated(node: Node) -> bool:
    """Whether the node's results are new in each micro-batch."""
    return node.origin.section.is_repeated and node.op not in (ACCUMULATE, JOIN_MICRO_BATCHES)
