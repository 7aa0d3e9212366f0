"""Checks data against a graph's inputs, and makes data up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from opgraph.errors import InputError, ShapeError
from opgraph.ir.dims import concrete, format_shape, symbol_name
from opgraph.ir.dtypes import is_float
from opgraph.ir.graph import Graph, Value
from opgraph.ir.guards import check_guards, flag_values, may_be_zero


def size_names(inputs: Sequence[Value]) -> list[str]:
    names = (symbol_name(dim) for value in inputs for dim in value.shape)
    return list(dict.fromkeys(name for name in names if name))


def bind_sizes(inputs: Sequence[Value], arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The symbolic sizes that the arrays' shapes give."""
    sizes: dict[str, int] = {}
    givers: dict[str, str] = {}
    shapes = [(value, np.shape(arrays[value.name])) for value in inputs]
    for value, shape in shapes:
        if len(shape) != value.rank:
            raise _wrong_shape(value, shape)
        for dim, size in zip(value.shape, shape, strict=True):
            if name := symbol_name(dim):
                if sizes.setdefault(name, size) != size:
                    raise InputError(
                        f"the size '{name}' is {sizes[name]} in input '{givers[name]}' "
                        f"but {size} in input '{value.name}'."
                    )
                givers.setdefault(name, value.name)
    for value, shape in shapes:  # only now, since a dimension may follow from later inputs' sizes
        if shape != concrete(value.shape, sizes):
            raise _wrong_shape(value, shape)
    return sizes


def _wrong_shape(value: Value, shape: tuple[int, ...]) -> ShapeError:
    return ShapeError(
        f"input '{value.name}' has shape {format_shape(shape)}, "
        f"but {format_shape(value.shape)} is needed."
    )


def check_names(inputs: Sequence[Value], given: Mapping[str, object]) -> None:
    names = [value.name for value in inputs]
    faults = [f"'{name}' is missing" for name in names if name not in given]
    faults += [f"'{name}' is not one of them" for name in given if name not in names]
    if faults:
        wanted = ", ".join(f"'{value.name}' {value.type}" for value in inputs) or "none"
        raise InputError(f"the inputs are {wanted}, but {' and '.join(faults)}.")


def conform(graph: Graph, given: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The data in the graph's own dtypes, once names, shapes and sizes are found to fit."""
    check_names(graph.inputs, given)
    arrays = {value.name: _convert(np.asarray(given[value.name]), value) for value in graph.inputs}
    sizes = bind_sizes(graph.inputs, arrays)
    for name, size in sizes.items():
        if size < 1 and not may_be_zero(graph.guards, name):
            raise InputError(f"the size '{name}' is 0. A dynamic size must be at least 1.")
    check_guards(graph.guards, sizes | flag_values(arrays))
    return arrays


def _convert(array: np.ndarray, value: Value) -> np.ndarray:
    """Floats may change width. Any other cast must change no value."""
    found = f"input '{value.name}' has dtype {array.dtype}"
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise InputError(f"{found}, but {value.dtype} is needed.")
    if array.dtype == value.dtype or (value.is_float and is_float(array.dtype)):
        return array.astype(value.dtype, order="C", copy=False)
    with np.errstate(invalid="ignore"):
        converted = array.astype(value.dtype, order="C")
        # Both ways: comparing an int64 with a float rounds it, and a change of sign casts back.
        if np.all(converted == array) and np.all(converted.astype(array.dtype) == array):
            return converted
    raise InputError(f"{found}, with values that {value.dtype} cannot hold.")


def make_up(graph: Graph, seed: int = 0) -> dict[str, np.ndarray]:
    """Valid data: normal floats, indices in range, and ones for other integers, such as masks."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for value in graph.inputs:
        shape = concrete(value.shape, graph.sizes)
        array: np.ndarray
        if value.is_float:
            array = rng.standard_normal(shape)
        elif value.dtype != bool and (bound := index_bound(graph, value)):
            array = rng.integers(0, min(bound, np.iinfo(value.dtype).max), shape)
        else:
            array = np.ones(shape)
        arrays[value.name] = np.asarray(array, value.dtype)
    return arrays


def index_bound(graph: Graph, value: Value) -> int | None:
    """The size of the smallest axis that `value`, or a rearrangement of it, indexes."""
    bounds: list[int] = []
    for node in graph.consumers[value.name]:
        indexed = node.op.index_bounds(*node.inputs, **node.attrs) if node.op.index_bounds else {}
        sizes = [size for at in indexed if node.inputs[at] == value for size in indexed[at]]
        bounds += concrete(tuple(sizes), graph.sizes)
        if not sizes and (node.op.view or node.op.keeps_indices):
            bounds += filter(None, (index_bound(graph, output) for output in node.outputs))
    return min(bounds, default=None)
