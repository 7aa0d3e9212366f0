"""The operators that lowering adds to move a tensor between layouts.

A collective runs among the ranks that differ only on the mesh `axes`. Its boxes `have` and `want`
are symbolic in the mesh coordinates, so each member can work out every other member's. Only the
runtime can run collectives.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.ir.box import Box
from opgraph.ir.graph import Node, Type, Value
from opgraph.ops.record import Operator, no_work
from opgraph.ops.routing import EXPERT_EXCHANGES
from opgraph.ops.shapes import like_first


def _moved(x: Value, have: Box, want: Box, **attrs: Any) -> Type:
    if x.shape != have.shape:
        raise ModelError(f"the operand is not the box {have}.")
    if have.factors != want.factors:
        raise ModelError(f"{have} and {want} are not boxes of one tensor.")
    return Type(x.dtype, want.shape)


def _keep_first(x: np.ndarray, *, out: np.ndarray, position: int) -> None:
    np.copyto(out, 0 if position else x, casting="unsafe")


LOCAL_SLICE = Operator(
    "LocalSlice", _moved, view=lambda x, have, want: want.select(x, have), work=no_work
)
KEEP_FIRST = Operator(
    "KeepFirst",  # turns copies into terms of a pending sum: zeros, except at `position` 0
    like_first,
    kernel=_keep_first,
    copies=True,
)

ALL_REDUCE = Operator("AllReduce", _moved)
REDUCE_SCATTER = Operator("ReduceScatter", _moved)
ALL_GATHER = Operator("AllGather", _moved)
BROADCAST = Operator("Broadcast", _moved)
ALL_TO_ALL_V = Operator("AllToAllv", _moved)
SEND = Operator("Send", like_first)
"""Starts sending its box to the member that wants it. Its result stands for the message, which is
under way until the Receive that takes that result has returned."""
RECEIVE = Operator("Receive", _moved)

COLLECTIVES = (ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL_V, SEND, RECEIVE)

WAIT = Operator("Wait", like_first, view=lambda result, *operands: result, work=no_work)
"""Gives the result of a collective that runs in the background, once it has ended. It reads the
collective's operand too, so that nothing is written over that before."""

STAGE_SEND = Operator("StageSend", lambda x, channel, peer: Type(np.dtype("int8"), (0,)))
"""Sends a shard to the rank with the same coordinates in stage `peer`, without waiting for it. Its
result is empty."""
STAGE_RECEIVE = Operator(
    "StageReceive", lambda channel, peer, shape, dtype: Type(np.dtype(dtype), shape)
)
"""Gives what the StageSend with the same `channel` sent for this micro-batch."""

STAGE_TRANSFERS = (STAGE_SEND, STAGE_RECEIVE)
AMONG_RANKS = (*COLLECTIVES, *EXPERT_EXCHANGES)
"""What the ranks of one stage do together, along the mesh `axes`."""
COMMUNICATION = (*AMONG_RANKS, *STAGE_TRANSFERS)


def awaited(nodes: Iterable[Node]) -> set[str]:
    """The results of the collectives that run in the background, which only a Wait may read."""
    return {node.inputs[0].name for node in nodes if node.op is WAIT}
