"""The sorted form in which devices run the operators of `experts.py`. Only programs have these.

Route sorts a rank's slots by expert, and counts them. The rows then stay in that order from one
grouped product to the next. Under expert parallelism, `counts` has a row for each member of the
group, and a rank has `experts` of them from number `first` on. The rows that it gets arrive member
by member, and are sorted by expert once more. How many they are depends on the data, so their shape
in the program is only a plan: see `passes/program/route_experts.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.ir.box import Box, coordinates, group_of
from opgraph.ir.dims import Dim, concrete, evaluate
from opgraph.ir.graph import Node, Type, Value
from opgraph.ops.record import Matrices, Operator, streaming
from opgraph.ops.shapes import like_first, with_dim

_INDEX = np.dtype("int64")


def route(ids: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slot of each sorted row, the sorted row of each slot, and the rows of each expert."""
    flat = ids.reshape(-1)
    if (wrong := flat[(flat < 0) | (flat >= experts)]).size:
        raise ModelError(f"a token chose expert {wrong[0]}, but there are {experts} experts.")
    order = np.argsort(flat, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return order, places, np.bincount(flat, minlength=experts)[None]


def _route(ids: np.ndarray, *, out: Sequence[np.ndarray], experts: int) -> None:
    for target, result in zip(out, route(ids, experts), strict=True):
        target[...] = result


def _arrivals(
    counts: np.ndarray,
    read: np.ndarray,
    *,
    out: Sequence[np.ndarray],
    first: int,
    experts: int,
    rows: int,
) -> None:
    """Spare rows stay behind the others."""
    own, (order, places) = counts[:, first : first + experts], out
    arriving = own.ravel()
    targets = (own.T.cumsum() - own.T.ravel()).reshape(own.T.shape).T.ravel()
    places[...] = np.arange(rows)
    places[: arriving.sum()] += np.repeat(targets - arriving.cumsum() + arriving, arriving)
    order[places] = np.arange(rows)


def _sort_rows(x: np.ndarray, order: np.ndarray, *, out: np.ndarray, slots: int) -> None:
    np.take(x, order // max(slots, 1), axis=0, out=out, mode="clip")


def unsort_rows(rows: np.ndarray, places: np.ndarray, *, out: np.ndarray, slots: int) -> None:
    np.take(rows, places[::slots], axis=0, out=out, mode="clip")
    for slot in range(1, slots):
        out += rows[places[slot::slots]]


def _groups(counts: np.ndarray, first: int, experts: int) -> Iterator[slice]:
    ends = accumulate(counts[:, first : first + experts].sum(0).tolist(), initial=0)
    return (slice(*pair) for pair in pairwise(ends))


def grouped_matmul(
    rows: np.ndarray,
    w: np.ndarray,
    counts: np.ndarray,
    *,
    out: np.ndarray,
    transposed: bool,
    first: int = 0,
    filled: float = 1.0,
) -> None:
    for matrix, group in zip(w, _groups(counts, first, len(w)), strict=True):
        np.matmul(rows[group], matrix.T if transposed else matrix, out=out[group])
    out[counts[:, first : first + len(w)].sum() :] = 0


def grouped_gradient(
    a: np.ndarray,
    b: np.ndarray,
    counts: np.ndarray,
    *,
    out: np.ndarray,
    experts: int,
    first: int = 0,
    filled: float = 1.0,
) -> None:
    for matrix, group in zip(out, _groups(counts, first, experts), strict=True):
        np.matmul(a[group].T, b[group], out=matrix)


def _matrices(node: Node) -> Matrices:
    """`filled` is the share of the rows that is expected to be in use."""
    a, b, y = (concrete(value.shape, {}) for value in (*node.inputs[:2], *node.outputs))
    experts = y[0] if node.op is GROUPED_GRADIENT else b[0]
    each = ceil(a[0] * node.attrs["filled"] / max(experts, 1))
    if node.op is GROUPED_GRADIENT:
        return Matrices(experts, a[1], each, b[1], y[1:])
    return Matrices(experts, each, a[1], y[1], b[1:])


def _product_type(rows: Value, w: Value, counts: Value, transposed: bool, **attrs: Any) -> Type:
    return Type(rows.dtype, (rows.shape[0], w.shape[1 if transposed else 2]))


def _with_rows(x: Value, counts: Value, rows: Dim, **attrs: Any) -> Type:
    return Type(x.dtype, with_dim(x.shape, 0, rows))


ROUTE = Operator(
    "Route",
    lambda ids, experts: [*[Type(_INDEX, (ids.size,))] * 2, Type(_INDEX, (1, experts))],
    kernel=_route,
    work=streaming(20),
    gpu_passes=20,
)
READ_COUNTS = Operator(
    "ReadCounts",  # The host waits for them, since it must know the sizes of the all-to-alls.
    like_first,
    kernel=lambda counts, *, out: np.copyto(out, counts),
)
ARRIVALS = Operator(
    "Arrivals",  # Route's first two results, for the rows that come from all members.
    lambda counts, read, rows, **attrs: [Type(_INDEX, (rows,))] * 2,
    kernel=_arrivals,
    work=streaming(4),
    gpu_passes=4,
)
SORT_ROWS = Operator(
    "SortRows",  # Each row of `x` goes to `slots` sorted rows.
    lambda x, order, slots: _with_rows(x, order, order.size),
    kernel=_sort_rows,
    copies=True,
    gpu_kernel="lookup",
)
UNSORT_ROWS = Operator(
    "UnsortRows",  # Each row of the result is the sum of `slots` sorted rows.
    lambda rows, places, slots: _with_rows(rows, places, places.size // slots),
    kernel=unsort_rows,
    gpu_passes=1,
)
GROUPED_MATMUL = Operator("GroupedMatMul", _product_type, kernel=grouped_matmul, product=_matrices)
GROUPED_GRADIENT = Operator(
    "GroupedGradient",
    lambda a, b, counts, experts, **attrs: Type(a.dtype, (experts, a.shape[1], b.shape[1])),
    kernel=grouped_gradient,
    product=_matrices,
)

TO_EXPERTS = Operator("ToExperts", _with_rows)
"""An all-to-all among the ranks that differ on `axes`, of as many rows as ReadCounts says. It takes
sorted rows to their experts. The busiest rank is planned to get `imbalance` times what it sends.
`slots` rows are of one token."""
FROM_EXPERTS = Operator("FromExperts", _with_rows)
"""The way back."""
EXPERT_EXCHANGES = (TO_EXPERTS, FROM_EXPERTS)


def with_rows(attrs: Mapping[str, Any], rows: Dim) -> dict[str, Any]:
    """The attributes of a node that works on each row alone, for another number of rows."""
    changed: dict[str, Any] = {}
    if "shape" in attrs:
        changed["shape"] = with_dim(attrs["shape"], 0, rows)
    for side in {"have", "want"} & attrs.keys():
        box = attrs[side]
        changed[side] = Box(((rows,), *box.factors[1:]), box.starts, (rows, *box.extents[1:]))
    return {**attrs, **changed}


def of_tokens(exchange: Node) -> Value:
    """The end of an exchange that has the rank's own slots, and so a size that is known ahead."""
    return exchange.inputs[0] if exchange.op is TO_EXPERTS else exchange.outputs[0]


def owners(node: Node, mesh: Sequence[int], rank: int) -> dict[int, slice]:
    """The members of an exchange, in order, and the experts that each has."""
    members = group_of(mesh, node.attrs["axes"], rank)
    firsts = [evaluate(node.attrs["first"], coordinates(mesh, member)) for member in members]
    ranges = pairwise([*firsts, evaluate(node.inputs[1].shape[1], {})])
    return {member: slice(*pair) for member, pair in zip(members, ranges, strict=True)}


def exchanged_rows(
    counts: np.ndarray, node: Node, owned: Mapping[int, slice], rank: int
) -> tuple[list[int], list[int]]:
    """How many rows a rank sends to each member, and how many it gets from each."""
    own = counts[list(owned).index(rank)]
    of_tokens = [int(own[experts].sum()) for experts in owned.values()]
    of_experts = counts[:, owned[rank]].sum(1).tolist()
    return (of_tokens, of_experts) if node.op is TO_EXPERTS else (of_experts, of_tokens)
