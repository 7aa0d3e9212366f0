"""Operators that read or add at positions given by an index tensor.

Gather and GatherElements can split the axis that they index. A shard then knows its `offset` and
the axis's global `size`, gives zeros for positions that it does not hold, and leaves a pending sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Shape
from opgraph.ir.graph import Graph, Guard, Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import elementwise
from opgraph.ops.record import Data, Operator, Sample, Work, indices, nbytes, streaming
from opgraph.ops.rule import Labels, Rule, all_but
from opgraph.ops.shapes import local_shape, require, with_dim, wrap_axis


def _positions(index: np.ndarray, size: int, wraps: bool = True) -> np.ndarray:
    """Indices made non-negative, and checked: a shard would assume a bad one is in another."""
    low, high = index.min(initial=0), index.max(initial=-1)
    if low < (-size if wraps else 0) or high >= size:
        bad = high if high >= size else low
        raise InputError(f"index {bad} is out of range for an axis of size {size}.")
    return index % size if low < 0 else index


CHECKED_INDEX = elementwise(
    # The same integers, which must lie in range(size). The operators below count a negative index
    # from the end, as ONNX does, but most of PyTorch's refuse it.
    "CheckedIndex",
    lambda index, out, size: np.copyto(out, _positions(index, size, wraps=False)),
    [Sample(Data((5, 7), 0, 9, "int64"), size=9)],
    index_bounds=lambda index, size: {0: (size,)},
)


def local_positions(
    index: np.ndarray, size: int, offset: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Positions in a shard that holds `count` from `offset` on, and which of them it does hold."""
    local = _positions(index, size) - offset
    return local, (local >= 0) & (local < count)


def index_form(
    x: Value, index: Value, axis: int = 0, size: Dim | None = None, offset: Dim = 0
) -> dict:
    require(index.dtype.kind == "i", "the indices must be signed integers.")
    axis = wrap_axis(axis, x.rank)
    return {"axis": axis, "size": x.shape[axis] if size is None else size, "offset": offset}


def _scatter_form(
    x: Value, index: Value, shape: Shape, axis: int, size: Dim | None = None, offset: Dim = 0
) -> dict:
    size = shape[axis] if size is None else size
    return {"shape": shape, "axis": axis, "size": size, "offset": offset}


def local_offset(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    return {"offset": attrs["offset"] + inputs[0].offset(attrs["axis"])}


def _local_scatter(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    return {"shape": outputs[0].shape, "offset": attrs["offset"] + outputs[0].offset(attrs["axis"])}


def _scatter_type(x: Value, index: Value, shape: Shape, **attrs: Any) -> Type:
    return Type(x.dtype, shape)


def _lookup_rule(labels: tuple[Labels, Labels, Labels], axis: int) -> Rule:
    table, own, picked = labels
    return Rule([table, own], [picked], contiguous=[axis])


def _scatter_rule(labels: tuple[Labels, Labels, Labels], axis: int) -> Rule:
    table, index, picked = labels
    return Rule([picked, index], [table], contiguous=[axis], takes_shape=True)


def _gather_work(node: Node) -> Work:
    return Work(streamed=3 * nbytes(node.outputs[0]) + 8 * nbytes(node.inputs[1]))


def _scatter_work(node: Node) -> Work:
    return Work(streamed=nbytes(node.outputs[0]) + 10 * sum(map(nbytes, node.inputs)))


def _gather_labels(rank: int, index: Value, axis: int) -> tuple[Labels, Labels, Labels]:
    own = [f"index{a}" for a in range(index.rank)]
    return range(rank), own, [*range(axis), *own, *range(axis + 1, rank)]


def _gather(
    x: np.ndarray, index: np.ndarray, *, out: np.ndarray, axis: int, size: int, offset: int
) -> None:
    local, is_local = local_positions(index, size, offset, x.shape[axis])
    before: tuple[Any, ...] = (slice(None),) * axis
    if not x.flags.c_contiguous:  # `take` would copy the whole table
        out[...] = x[(*before, local.clip(0, x.shape[axis] - 1))]
    elif x.shape[axis]:
        x.take(local, axis, out, mode="clip")
    if x.shape[axis] < size:
        out[(*before, ~is_local)] = 0


def _scatter_add(
    x: np.ndarray,
    index: np.ndarray,
    *,
    out: np.ndarray,
    axis: int,
    size: int,
    offset: int,
    **_: Any,
) -> None:
    out.fill(0)
    local, is_local = local_positions(index.ravel(), size, offset, out.shape[axis])
    flat = x.reshape(*out.shape[:axis], index.size, *out.shape[axis + 1 :])
    rows, table = np.moveaxis(flat, axis, 0), np.moveaxis(out, axis, 0)
    # `np.add.at` goes element by element. Instead, each round adds whole rows, one per position.
    waiting = np.flatnonzero(is_local)
    while waiting.size:
        positions, first, counts = np.unique(local[waiting], return_index=True, return_counts=True)
        if counts.max() > len(positions):  # few positions, often repeated: sum each at once
            for position in positions:
                table[position] += rows[waiting[local[waiting] == position]].sum(axis=0)
            return
        table[positions] += rows[waiting[first]]
        waiting = np.delete(waiting, first)


def _holds_positions(graph: Graph, node: Node) -> Iterator[Guard]:
    """A table that is read at a range of positions must hold the last of them."""
    table, index = node.inputs
    while (source := graph.producers.get(index.name)) and source.op.name in ("Reshape", "Expand"):
        index = source.inputs[0]
    if source and source.op.name == "Range" and source.attrs["step"] == 1:
        size, end = node.attrs["size"], source.attrs["start"] + index.shape[0]
        yield Guard(size - end, ">=", node.name, f"'{table.name}' holds {size} positions")


def axis_bound(*inputs: Value, size: Dim, **attrs: Any) -> dict[int, Shape]:
    return {1: (size,)}


_lookup = partial(Operator, work=_gather_work, copies=True, gpu_kernel="lookup")
_along_axis = partial(_lookup, normalize=index_form, localize=local_offset, index_bounds=axis_bound)

GATHER = _along_axis(
    "Gather",
    lambda x, index, axis, **attrs: Type(
        x.dtype, x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    ),
    lambda x, index, axis, **_: _lookup_rule(_gather_labels(x.rank, index, axis), axis),
    _gather,
    gradient=lambda g, y, x, index, **attrs: (
        g.apply("ScatterAdd", index, shape=x.shape, **attrs),
        None,
    ),
    guards=_holds_positions,
    keeps_indices=True,
    samples=[
        Sample((7, 5), indices(3, 4, below=7)),
        Sample((3, 2, 4), indices(9, below=2), axis=1),
        Sample((3, 5), indices(below=5), axis=1),
    ],
)
SCATTER_ADD = Operator(
    "ScatterAdd",  # the transpose of Gather: adds into zeros of `shape`
    _scatter_type,
    lambda x, index, shape, axis, **_: _scatter_rule(_gather_labels(len(shape), index, axis), axis),
    _scatter_add,
    normalize=_scatter_form,
    localize=_local_scatter,
    gradient=lambda g, y, x, index, shape, **attrs: (g.apply("Gather", index, **attrs), None),
    work=_scatter_work,
    index_bounds=axis_bound,
    gpu_passes=3.15,
    samples=[Sample((3, 4, 5), indices(3, 4, below=7), shape=(7, 5), axis=0)],
)


def element_labels(shape: Shape, index: Value, axis: int) -> tuple[Labels, Labels, Labels]:
    shorter = [a for a, dim in enumerate(shape) if a != axis and dim != index.shape[a]]
    table = all_but(len(shape), shorter)
    own = [*table[:axis], "index", *table[axis + 1 :]]
    return table, own, own


def _elements_type(x: Value, index: Value, **attrs: Any) -> Type:
    require(x.rank == index.rank, "data and indices need the same rank.")
    return Type(x.dtype, index.shape)


def element_index(local: np.ndarray, is_local: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    where = np.nonzero(is_local)
    return (*where[:axis], local[is_local], *where[axis + 1 :])


def _gather_elements(
    x: np.ndarray, index: np.ndarray, *, out: np.ndarray, axis: int, size: int, offset: int
) -> None:
    local, is_local = local_positions(index, size, offset, x.shape[axis])
    out.fill(0)
    out[is_local] = x[element_index(local, is_local, axis)]


def _scatter_elements(
    x: np.ndarray,
    index: np.ndarray,
    *,
    out: np.ndarray,
    axis: int,
    size: int,
    offset: int,
    **_: Any,
) -> None:
    local, is_local = local_positions(index, size, offset, out.shape[axis])
    out.fill(0)
    np.add.at(out, element_index(local, is_local, axis), x[is_local])


GATHER_ELEMENTS = _along_axis(
    "GatherElements",
    _elements_type,
    lambda x, index, axis, **_: _lookup_rule(element_labels(x.shape, index, axis), axis),
    _gather_elements,
    gradient=lambda g, y, x, index, **attrs: (
        g.apply("ScatterElementsAdd", index, shape=x.shape, **attrs),
        None,
    ),
    samples=[
        Sample((5, 7), indices(5, 3, below=7), axis=1),
        Sample((5, 7), indices(4, 3, below=5), axis=0),
    ],
)
SCATTER_ELEMENTS_ADD = Operator(
    "ScatterElementsAdd",
    _scatter_type,
    lambda x, index, shape, axis, **_: _scatter_rule(element_labels(shape, index, axis), axis),
    _scatter_elements,
    normalize=_scatter_form,
    localize=_local_scatter,
    gradient=lambda g, y, x, index, shape, **attrs: (
        g.apply("GatherElements", index, **attrs),
        None,
    ),
    work=_scatter_work,
    index_bounds=axis_bound,
    samples=[Sample((5, 3), indices(5, 3, below=7), shape=(5, 7), axis=1)],
)


def _nd_type(x: Value, index: Value, batch_dims: int) -> Type:
    depth = index.shape[-1]
    assert isinstance(depth, int)
    require(batch_dims + depth <= x.rank, "the index tuples are longer than the data's rank.")
    require(x.shape[:batch_dims] == index.shape[:batch_dims], "the batch dimensions differ.")
    return Type(x.dtype, index.shape[:-1] + x.shape[batch_dims + depth :])


def _nd_form(x: Value, index: Value, batch_dims: int = 0) -> dict:
    require(index.dtype.kind == "i", "the indices must be signed integers.")
    require(index.rank and isinstance(index.shape[-1], int), "index tuples need a fixed length.")
    return {"batch_dims": batch_dims}


def _nd_labels(rank: int, index: Value, batch_dims: int) -> tuple[Labels, Labels, Labels]:
    end = batch_dims + index.shape[-1]
    assert isinstance(end, int)
    own = [*range(batch_dims), *(f"index{a}" for a in range(batch_dims, index.rank - 1))]
    return all_but(rank, range(batch_dims, end)), [*own, None], [*own, *range(end, rank)]


def _nd_rule(x: Value, index: Value, batch_dims: int) -> Rule:
    table, own, picked = _nd_labels(x.rank, index, batch_dims)
    return Rule([table, own], [picked])


def _scatter_nd_rule(x: Value, index: Value, shape: Shape, batch_dims: int) -> Rule:
    table, own, picked = _nd_labels(len(shape), index, batch_dims)
    return Rule([picked, own], [table], takes_shape=True)


def _nd_index(shape: tuple[int, ...], index: np.ndarray, batch_dims: int) -> tuple[np.ndarray, ...]:
    batch = np.indices(index.shape[:-1], sparse=True)[:batch_dims]
    columns = range(index.shape[-1])
    return (*batch, *(_positions(index[..., c], shape[batch_dims + c]) for c in columns))


def _scatter_nd(
    x: np.ndarray, index: np.ndarray, *, out: np.ndarray, shape: Shape, batch_dims: int
) -> None:
    out.fill(0)
    np.add.at(out, _nd_index(out.shape, index, batch_dims), x)


GATHER_ND = _lookup(
    "GatherND",
    _nd_type,
    _nd_rule,
    lambda x, index, out, batch_dims: np.copyto(out, x[_nd_index(x.shape, index, batch_dims)]),
    normalize=_nd_form,
    gradient=lambda g, y, x, index, batch_dims: (
        g.apply("ScatterNDAdd", index, shape=x.shape, batch_dims=batch_dims),
        None,
    ),
    index_bounds=lambda x, index, batch_dims: {1: x.shape[batch_dims:][: index.shape[-1]]},
    samples=[
        Sample((4, 4, 5), indices(7, 2, below=4)),
        Sample((3, 4, 5), indices(3, 2, 1, below=4), batch_dims=1),
    ],
)
SCATTER_ND_ADD = Operator(
    "ScatterNDAdd",
    _scatter_type,
    _scatter_nd_rule,
    _scatter_nd,
    localize=local_shape,
    gradient=lambda g, y, x, index, shape, **attrs: (g.apply("GatherND", index, **attrs), None),
    work=_scatter_work,
    samples=[Sample((7, 5), indices(7, 2, below=4), shape=(4, 4, 5), batch_dims=0)],
)


def _top_k_form(x: Value, k: Dim, axis: int = -1, largest: bool = True) -> dict:
    axis = wrap_axis(axis, x.rank)
    size = x.shape[axis]
    fits = not (isinstance(k, int) and isinstance(size, int)) or 0 <= k <= size
    require(fits, f"it cannot take {k} of {size}.")
    return {"k": k, "axis": axis, "largest": bool(largest)}


def _top_k(x: np.ndarray, *, out: Sequence[np.ndarray], k: int, axis: int, largest: bool) -> None:
    """Among equal values the lower index comes first."""
    if largest:  # by reversal, since negation would wrap integers
        order = np.flip(x.shape[axis] - 1 - np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    out[1][...] = order.take(range(k), axis)
    out[0][...] = np.take_along_axis(x, out[1], axis)


def _top_k_gradient(g: Any, y: Sequence[Tensor], x: Tensor, axis: int, **attrs: Any) -> Tensor:
    return g[0].apply("ScatterElementsAdd", y[1], shape=x.shape, axis=axis)


def _holds_k(graph: Graph, node: Node) -> Iterator[Guard]:
    size, k = node.inputs[0].shape[node.attrs["axis"]], node.attrs["k"]
    yield Guard(size - k, ">=", node.name, f"it takes the top {k}")


TOP_K = Operator(
    "TopK",
    lambda x, k, axis, largest: [
        Type(dtype, with_dim(x.shape, axis, k)) for dtype in (x.dtype, np.dtype("int64"))
    ],
    lambda x, k, axis, largest: Rule([all_but(x.rank, [axis])], [all_but(x.rank, [axis])] * 2),
    _top_k,
    normalize=_top_k_form,
    gradient=_top_k_gradient,
    work=streaming(40),
    guards=_holds_k,
    samples=[Sample((5, 7), k=3), Sample((4, 5), k=2, axis=0, largest=False)],
)
