"""An ONNX file: its inputs and its tensors, wherever they are stored."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnx.shape_inference import InferenceError
from onnx.version_converter import ConvertError

from opgraph.errors import ModelError
from opgraph.frontends.onnx.functions import inline_functions
from opgraph.frontends.onnx.nesting import all_graphs, all_nodes
from opgraph.frontends.onnx.other_files import refuse_lfs_pointer, refuse_other_file
from opgraph.frontends.onnx.record import Record
from opgraph.frontends.onnx.restoring import restore_parameters
from opgraph.frontends.onnx.sample import Sample
from opgraph.frontends.onnx.tidying import tidy
from opgraph.ir.dims import Dim, symbol
from opgraph.ir.graph import Value
from opgraph.ir.sources import FileRange, InMemory, Source

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7

# numpy has no fast half-precision arithmetic, so those types are computed in float32.
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, *_HALVES)
_NATIVE = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "BOOL", "INT8", "INT16", "INT32", "INT64")
} | {getattr(TensorProto, f"UINT{bits}") for bits in (8, 16, 32, 64)}
PACKED = {
    getattr(TensorProto, f"{kind.upper()}{bits}"): (np.dtype(f"{kind}8"), bits)
    for kind in ("int", "uint")
    for bits in (2, 4)
    if hasattr(TensorProto, f"INT{bits}")
}
"""The integer types of which a byte holds several, with the dtype in which they are computed and
their width. A stored tensor of one is read as its bytes."""


def stored_shape(tensor: TensorProto) -> tuple[int, ...]:
    """The shape of what `OnnxFile.source` gives. A packed tensor whose rows do not end with a byte
    is flat."""
    dims = tuple(tensor.dims)
    if tensor.data_type not in PACKED:
        return dims
    per_byte = 8 // PACKED[tensor.data_type][1]
    if dims and dims[-1] % per_byte == 0:
        return (*dims[:-1], dims[-1] // per_byte)
    return (-(-math.prod(dims) // per_byte),)


def stored_dtype(tensor: TensorProto) -> np.dtype:
    code = TensorProto.UINT8 if tensor.data_type in PACKED else tensor.data_type
    return helper.tensor_dtype_to_np_dtype(code)


def compute_dtype(code: int, what: str) -> np.dtype:
    """The dtype in which values of an ONNX element type are computed."""
    if code in _HALVES:
        return np.dtype("float32")
    if code not in _NATIVE:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise ModelError(f"{what} has element type {name}, which is not supported.")
    return helper.tensor_dtype_to_np_dtype(code)


class OnnxFile:
    """A parsed model: tidied, with its local functions inlined, and with its merged parameters
    apart again. External data is not read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = _parse(path)
        if self.model.functions:
            _keep_highest_opset(self.model)
            try:
                self.model = inline_functions(self.model)
            except ModelError as error:
                message = f"cannot inline the local functions of '{path}': {error}"
                raise ModelError(message) from error
        try:
            tidy(self.model.graph)
        except ModelError as error:
            raise ModelError(f"cannot read '{path}': {error}") from error
        if 0 < _opset(self.model) < OLDEST_OPSET:
            with suppress(RuntimeError, ValueError, ConvertError, InferenceError):  # refused later
                self.model = version_converter.convert_version(self.model, OLDEST_OPSET)
        self.opset = _opset(self.model)
        """The version of the standard operators, or 0 if the file names none."""
        self.graph = self.model.graph
        self.sample = Sample()
        for node in all_nodes(self.graph.node):
            if not node.output:
                raise ModelError(f"in '{path}', {node.op_type} '{node.name}' has no output.")
        restore_parameters(self.model)
        self.record = Record(self.graph)
        self.is_from_pytorch = self.model.producer_name == "pytorch"

    def with_sample(self, given: Mapping[str, ArrayLike]) -> OnnxFile:
        """The same file, with these inputs to tell the ranks and flags that it leaves open."""
        other = copy.copy(self)
        other.sample = Sample.of(self.graph, given)
        return other

    @property
    def inputs(self) -> list[Value]:
        """A dimension without a name or a size is the symbol `<input>.<axis>`."""
        stored = {tensor.name for tensor in self.graph.initializer}
        return [_input(info, self.sample) for info in self.graph.input if info.name not in stored]

    @cached_property
    def tensors(self) -> dict[str, TensorProto]:
        """The initializers, and the tensors of Constant nodes, by the name of their value."""
        tensors = {t.name: t for graph in all_graphs(self.graph) for t in graph.initializer}
        for node in all_nodes(self.graph.node):
            for attribute in node.attribute if node.op_type == "Constant" else ():
                if attribute.name == "value":
                    tensors[node.output[0]] = attribute.t
        return tensors

    @cached_property
    def initializers(self) -> set[str]:
        """The names of those of `tensors` that are not in Constant nodes."""
        return {tensor.name for graph in all_graphs(self.graph) for tensor in graph.initializer}

    @property
    def files(self) -> list[Path]:
        """The model file and its external data files."""
        sources = (self.source(tensor) for tensor in self.tensors.values())
        return [self.path, *sorted({s.path for s in sources if isinstance(s, FileRange)})]

    def values(self, name: str) -> np.ndarray:
        """The values of one of `tensors`. External data is mapped, not read."""
        tensor = self.tensors[name]
        return self.source(tensor).load(stored_shape(tensor))

    def source(self, tensor: TensorProto) -> Source:
        if tensor.data_location != TensorProto.EXTERNAL:
            return InMemory(partial(_values, tensor))
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePath(entries.get("location", ""))
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"the data of '{tensor.name}' lies outside the model's folder.")
        # Not resolved: in a Hugging Face cache the model and its data are links, side by side.
        path, start = self.path.parent / location, entries.get("offset", "0")
        if not start.isdecimal():
            raise ModelError(f"'{tensor.name}' has the offset '{start}', which is no byte count.")
        offset, size = int(start), math.prod(stored_shape(tensor))
        dtype = stored_dtype(tensor)
        if not path.is_file():
            raise ModelError(f"the weights file '{path}' is missing. Keep it beside the model.")
        refuse_lfs_pointer(path)
        if path.stat().st_size < offset + size * dtype.itemsize:
            raise ModelError(f"the weights file '{path}' is cut short, in '{tensor.name}'.")
        return FileRange(path, offset, dtype) if size else InMemory(partial(np.empty, 0, dtype))


def _parse(path: Path) -> onnx.ModelProto:
    refuse_other_file(path)
    damaged = ModelError(f"'{path}' is not an ONNX model, or it is cut short.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}.") from error
    except DecodeError as error:
        raise damaged from error
    if not model.graph.output:
        raise damaged
    if not model.opset_import:
        raise ModelError(f"'{path}' names no opset. It is cut short, or was written without one.")
    return model


def _opset(model: onnx.ModelProto) -> int:
    """If the standard domain is imported twice, ONNX says that the highest version counts."""
    versions = (each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS)
    return max(versions, default=0)


def _keep_highest_opset(model: onnx.ModelProto) -> None:
    """The inliner compares a function's opset with the first that the model imports."""
    highest = _opset(model)
    for each in model.opset_import:
        if each.domain in STANDARD_DOMAINS:
            each.version = highest


def _values(tensor: TensorProto) -> np.ndarray:
    try:
        if tensor.data_type in PACKED:
            packed = (
                np.frombuffer(tensor.raw_data, "uint8") if tensor.raw_data else tensor.int32_data
            )
            return np.asarray(packed).astype("uint8", copy=False).reshape(stored_shape(tensor))
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        message = f"the values of '{tensor.name}' do not fill its shape. Export the model again."
        raise ModelError(message) from error


def _input(info: onnx.ValueInfoProto, sample: Sample) -> Value:
    tensor, name = info.type.tensor_type, info.name
    if not info.type.HasField("tensor_type"):
        raise ModelError(f"input '{name}' is not a tensor.")
    dims = list(tensor.shape.dim)
    if not tensor.HasField("shape"):
        if name not in sample.shapes:
            raise ModelError(f"input '{name}' has no known rank. Give a sample of it in --inputs.")
        dims = [onnx.TensorShapeProto.Dimension() for _ in sample.shapes[name]]
    shape: list[Dim] = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbol(((name, axis) not in sample.misnamed and dim.dim_param) or f"{name}.{axis}")
        for axis, dim in enumerate(dims)
    ]
    return Value(name, compute_dtype(tensor.elem_type, f"input '{name}'"), tuple(shape))
