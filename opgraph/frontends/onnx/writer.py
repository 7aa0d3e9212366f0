"""Encodes an ONNX model with new values for its tensors, without ever holding all of them.

In protobuf's encoding a message is its fields end to end, each with a number and a length. So the
initializers can follow the rest of the graph one by one, and their bytes block by block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from opgraph.frontends.onnx.file import stored_dtype, stored_shape

_SMALL_BYTES = 4096
"""Tensors that may be shapes stay in the model, where shape inference can read them."""
_LENGTH_DELIMITED = 2


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _opening(field: int, length: int) -> bytes:
    """What stands before the `length` bytes of a field."""
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(length)


def _without(message: Any, name: str) -> Any:
    """A copy of a message, but for one field."""
    fields = {field.name: value for field, value in message.ListFields() if field.name != name}
    return type(message)(**fields)


def _nbytes(tensor: TensorProto) -> int:
    return prod(stored_shape(tensor)) * stored_dtype(tensor).itemsize


def _emptied(tensor: TensorProto) -> TensorProto:
    return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)


def encoded_model(
    model: ModelProto,
    blocks_of: Callable[[str, tuple[int, ...]], Iterable[np.ndarray] | None],
    largest: int,
    write_data: Callable[[Iterable[np.ndarray]], str],
) -> Iterator[bytes | np.ndarray]:
    """The parts of the model's file. Initializers and Constant nodes keep their element types, and
    get their values from `blocks_of(name, shape)`, in row-major order. A Constant for which that
    gives None keeps its own.

    If they take more than `largest` bytes, `write_data` stores them and gives the file's name.
    """
    graph = _without(model.graph, "initializer")
    initializers = {tensor.name: _emptied(tensor) for tensor in model.graph.initializer}
    constants = {
        node.output[0]: attribute.t
        for node in graph.node
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("Constant", "value")
        if blocks_of(node.output[0], stored_shape(attribute.t)) is not None
    }
    for tensor in constants.values():
        tensor.CopyFrom(_emptied(tensor))
    tensors = initializers | constants

    def values(name: str) -> Iterator[np.ndarray]:
        blocks = blocks_of(name, stored_shape(tensors[name]))
        assert blocks is not None, f"initializer '{name}' has no values"
        return (block.astype(stored_dtype(tensors[name]), copy=False) for block in blocks)

    if sum(map(_nbytes, tensors.values())) > largest:
        outside = {name: each for name, each in tensors.items() if _nbytes(each) > _SMALL_BYTES}
        location = write_data(block for name in outside for block in values(name))
        _point_to(location, outside.values())
    for name, tensor in constants.items():
        if not tensor.external_data:
            tensor.raw_data = b"".join(block.tobytes() for block in values(name))
    heads = {name: _head(tensor) for name, tensor in initializers.items()}
    rest = graph.SerializeToString()
    length = len(rest) + sum(len(head) + following for head, following in heads.values())
    yield _without(model, "graph").SerializeToString()
    yield _opening(ModelProto.GRAPH_FIELD_NUMBER, length) + rest
    for name, (head, following) in heads.items():
        yield head
        yield from values(name) if following else ()


def _point_to(location: str, tensors: Iterable[TensorProto]) -> None:
    """Say that these tensors lie end to end in a data file."""
    offset = 0
    for tensor in tensors:
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", _nbytes(tensor))):
            tensor.external_data.add(key=key, value=str(value))
        offset += _nbytes(tensor)


def _head(tensor: TensorProto) -> tuple[bytes, int]:
    """An initializer's encoding up to its values, and how many bytes of values must follow."""
    fields, following = tensor.SerializeToString(), 0
    if not tensor.external_data:
        following = _nbytes(tensor)
        fields += _opening(TensorProto.RAW_DATA_FIELD_NUMBER, following)
    return _opening(
        GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + following
    ) + fields, following
