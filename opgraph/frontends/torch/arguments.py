"""The keyword arguments of a module's `forward`: tensors become inputs, all else is fixed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.dims import Dim, symbol
from opgraph.ir.graph import Value
from opgraph.serialize import Json, decode, encode

BATCH, SEQUENCE, TARGET_SEQUENCE = "batch", "sequence", "target_sequence"


@dataclass(frozen=True)
class Arguments:
    """How `forward` is called."""

    inputs: tuple[Value, ...] = ()
    """The tensors. Their shapes name each size that could be dynamic."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments, such as `use_cache=False`."""

    def arrays_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A batch as arrays. It may repeat the other arguments, but a graph has them built in."""
        arrays, others = split_arguments(batch)
        for name in others.keys() & self.constants.keys():
            if json.dumps(value := others.pop(name), default=repr) != json.dumps(
                self.constants[name]
            ):
                raise InputError(
                    f"the argument '{name}' is {value!r}, but the plan was made for "
                    f"{self.constants[name]!r}. Search again to change it."
                )
        return arrays | others

    def to_json(self) -> Json:
        inputs = [[value.name, value.dtype.name, encode(value.shape)] for value in self.inputs]
        return {"inputs": inputs, "constants": dict(self.constants)}

    @classmethod
    def from_json(cls, data: Json) -> Arguments:
        inputs = (
            Value(name, np.dtype(kind), decode(shape)) for name, kind, shape in data["inputs"]
        )
        return cls(tuple(inputs), data["constants"])


def split_arguments(given: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and arrays, as arrays, and the other arguments."""
    arrays, constants = {}, {}
    for name, value in given.items():
        if hasattr(value, "detach"):
            tensor = value.detach().cpu()
            is_half = tensor.is_floating_point() and tensor.element_size() < 4
            arrays[name] = (tensor.float() if is_half else tensor).numpy()
        elif isinstance(value, np.ndarray):
            arrays[name] = value
        else:
            constants[name] = value.item() if isinstance(value, np.generic) else value
    return arrays, constants


def check_constants(constants: Mapping[str, Any]) -> None:
    """They are stored in the run, so they must be plain data."""
    for name, value in constants.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the argument '{name}' is a {type(value).__name__}, but an argument must be a "
                "tensor, an array, or plain data such as a number, a string or None. Wrap the "
                "model in a module whose `forward` takes each tensor by name."
            ) from error


def named_inputs(arrays: Mapping[str, np.ndarray], floats: np.dtype) -> tuple[Value, ...]:
    """Inputs for these arrays, with names for their sizes, and with `floats` as their float dtype.

    The first axis of the first array is `batch`. The second axis of the first matrix of integers
    is `sequence`, or else that of the first array of rank 3, and another length of that kind is
    `target_sequence`. The same sizes at the same axes of other arrays get the same names.
    """
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"input '{name}' has dtype {array.dtype}, which is not numeric.")
    rows = next((array.shape[0] for array in arrays.values() if array.ndim), None)
    batched = [array for array in arrays.values() if array.shape[:1] == (rows,)]
    tokens = [array for array in batched if array.ndim == 2 and array.dtype.kind != "f"]
    lengths = dict.fromkeys(a.shape[1] for a in tokens or [a for a in batched if a.ndim == 3])
    names = dict(zip(lengths, (SEQUENCE, TARGET_SEQUENCE), strict=False))

    def dim(name: str, array: np.ndarray, axis: int) -> Dim:
        size = array.shape[axis]
        if axis == 0 and size == rows:
            return symbol(BATCH)
        in_sequence = axis == 1 and array.ndim <= 3 and array.shape[0] == rows
        in_mask = "mask" in name and axis >= array.ndim - 2
        return symbol(names[size]) if size in names and (in_sequence or in_mask) else size

    return tuple(
        Value(
            name,
            floats if array.dtype.kind == "f" else array.dtype,
            tuple(dim(name, array, axis) for axis in range(array.ndim)),
        )
        for name, array in arrays.items()
    )
