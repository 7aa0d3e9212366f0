"""The products of a mixture of experts, in which each token meets only the experts that it chose.

`ids[t, k]` names the k experts of each token. A *slot* is one such choice, and a tensor of slots
has t * k rows, in the order of `ids`. The three operators are each other's gradients:

    Dispatch(x, w, ids)[t * k + s]  = x[t] @ w[ids[t, s]]
    Combine(h, w, ids)[t]           = the sum over s of h[t * k + s] @ w[ids[t, s]]
    ExpertGradient(x, h, ids)[e]    = the sum of outer(x[t], h[t * k + s]) where ids[t, s] is e

No size depends on the data and no token depends on another, so tokens and features split as in any
product. Under expert parallelism, a mesh axis that splits the tokens splits the experts too, and
each row travels to its expert. Devices run these operators in the sorted form of `routing.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, concrete
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops import routing
from opgraph.ops.record import Data, Matrices, Operator, Sample
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import common_dtype, require

_SLOTS = [("t", "k"), "f"]


def _check(ids: Value, *rows: tuple[Value, Dim]) -> None:
    require(ids.rank == 2 and ids.dtype.kind == "i", "the ids must be integers, [tokens, k].")
    for x, count in rows:
        require(x.rank == 2 and x.shape[0] == count, f"it needs a matrix of {count} rows.")


def _columns(x: Value, w: Value, transposed: bool) -> Dim:
    require(w.rank == 3, "the weights must be one matrix for each expert.")
    inner, outer = w.shape[:0:-1] if transposed else w.shape[1:]
    require(x.shape[1] == inner, f"the inner sizes {x.shape[1]} and {inner} differ.")
    return outer


def _dispatch_type(x: Value, w: Value, ids: Value, transposed: bool, **owned: Dim) -> Type:
    _check(ids, (x, ids.shape[0] if ids.rank else 0))
    return Type(common_dtype((x, w)), (ids.size, _columns(x, w, transposed)))


def _combine_type(h: Value, w: Value, ids: Value, transposed: bool, **owned: Dim) -> Type:
    _check(ids, (h, ids.size))
    return Type(common_dtype((h, w)), (ids.shape[0], _columns(h, w, transposed)))


def _gradient_type(
    x: Value, h: Value, ids: Value, transposed: bool, experts: Dim, **owned: Dim
) -> Type:
    _check(ids, (x, ids.shape[0] if ids.rank else 0), (h, ids.size))
    matrix = (h.shape[1], x.shape[1]) if transposed else (x.shape[1], h.shape[1])
    return Type(common_dtype((x, h)), (experts, *matrix))


def _rule(inputs: Sequence[Any], output: Any, experts: int) -> Rule:
    return Rule([*inputs, "tk"], [output], order="tdf", whole="ek", experts=experts)


def _owned(stack: Box, slots: Box) -> dict[str, Dim]:
    """Unless a rank has all experts: its first, how many there are in all, and a number that
    depends on just those mesh axes that split the hidden features."""
    total, hidden = stack.global_shape[0], sum(slots.starts[len(slots.factors[0]) :])
    owned = {"first": stack.offset(0), "total": total, "hidden": hidden}
    return {} if stack.shape[0] == total else owned


def _localize_gradient(attrs: object, inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    return {"experts": outputs[0].shape[0], **_owned(outputs[0], inputs[1])}


def _dispatch(
    x: np.ndarray, w: np.ndarray, ids: np.ndarray, *, out: np.ndarray, transposed: bool
) -> None:
    order, _, counts = routing.route(ids, len(w))
    products = np.empty_like(out)
    rows = x[order // max(ids.shape[1], 1)]
    routing.grouped_matmul(rows, w, counts, out=products, transposed=transposed)
    out[order] = products


def _combine(
    h: np.ndarray, w: np.ndarray, ids: np.ndarray, *, out: np.ndarray, transposed: bool
) -> None:
    order, places, counts = routing.route(ids, len(w))
    products = np.empty((len(h), out.shape[1]), out.dtype)
    routing.grouped_matmul(h[order], w, counts, out=products, transposed=transposed)
    routing.unsort_rows(products, places, out=out, slots=ids.shape[1])


def _expert_gradient(
    x: np.ndarray,
    h: np.ndarray,
    ids: np.ndarray,
    *,
    out: np.ndarray,
    transposed: bool,
    experts: int,
) -> None:
    order, _, counts = routing.route(ids, experts)
    rows = x[order // max(ids.shape[1], 1)], h[order]
    left, right = rows[::-1] if transposed else rows
    routing.grouped_gradient(left, right, counts, out=out, experts=experts)


def _of_dispatch(
    g: Tensor, y: Tensor, x: Tensor, w: Tensor, ids: Tensor, transposed: bool
) -> tuple[Tensor, Tensor]:
    return (
        g.apply("Combine", w, ids, transposed=not transposed),
        x.apply("ExpertGradient", g, ids, transposed=transposed, experts=w.shape[0]),
    )


def _of_combine(
    g: Tensor, y: Tensor, h: Tensor, w: Tensor, ids: Tensor, transposed: bool
) -> tuple[Tensor, Tensor]:
    return (
        g.apply("Dispatch", w, ids, transposed=not transposed),
        g.apply("ExpertGradient", h, ids, transposed=not transposed, experts=w.shape[0]),
    )


def _matrices(node: Node) -> Matrices:
    """As if every expert had the same number of rows."""
    (slots,) = concrete([node.inputs[2].size], {})
    if node.op is EXPERT_GRADIENT:
        experts, m, n = concrete(node.outputs[0].shape, {})
        return Matrices(experts, m, -(-slots // max(experts, 1)), n, (m, n))
    experts, k, n = concrete(
        (node.inputs[1].shape[0], node.inputs[0].shape[1], node.outputs[0].shape[1]), {}
    )
    return Matrices(experts, -(-slots // max(experts, 1)), k, n, (k, n))


def _form(x: Value, w: Value, ids: Value, transposed: bool = False) -> dict:
    return {"transposed": bool(transposed)}


_IDS = Data((5, 2), 0, 3, "int64")

DISPATCH = Operator(
    "Dispatch",
    _dispatch_type,
    lambda *_, transposed, **owned: _rule(["td", "efd" if transposed else "edf"], _SLOTS, 1),
    _dispatch,
    normalize=_form,
    localize=lambda attrs, inputs, outputs: _owned(inputs[1], outputs[0]),
    gradient=_of_dispatch,
    product=_matrices,
    index_bounds=lambda x, w, ids, **attrs: {2: (attrs.get("total", w.shape[0]),)},
    samples=[Sample((5, 7), (3, 7, 4), _IDS), Sample((5, 4), (4, 8, 4), _IDS, transposed=True)],
)
COMBINE = Operator(
    "Combine",
    _combine_type,
    lambda *_, transposed, **owned: _rule([_SLOTS, "edf" if transposed else "efd"], "td", 1),
    _combine,
    normalize=_form,
    localize=lambda attrs, inputs, outputs: _owned(inputs[1], inputs[0]),
    gradient=_of_combine,
    product=_matrices,
    index_bounds=DISPATCH.index_bounds,
    samples=[Sample((10, 7), (3, 7, 4), _IDS), Sample((10, 4), (4, 8, 4), _IDS, transposed=True)],
)
EXPERT_GRADIENT = Operator(
    "ExpertGradient",
    _gradient_type,
    lambda *_, transposed, **owned: _rule(["td", _SLOTS], "efd" if transposed else "edf", 3),
    _expert_gradient,
    localize=_localize_gradient,
    product=_matrices,
    samples=[
        Sample((5, 7), (10, 4), _IDS, transposed=False, experts=3),
        Sample((5, 4), (10, 8), _IDS, transposed=True, experts=4),
    ],
)
EXPERT_PRODUCTS = (DISPATCH, COMBINE, EXPERT_GRADIENT)


def stack_of(node: Node) -> Value:
    """The operand or result of an expert product that has a matrix for each expert."""
    return node.outputs[0] if node.op is EXPERT_GRADIENT else node.inputs[1]
