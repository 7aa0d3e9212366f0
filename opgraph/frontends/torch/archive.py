"""Reads a `.pt2` file without running anything that it holds.

`torch.export.load` unpickles the sample inputs and some weights, evaluates the text of sizes and
guards as Python, and compiles the graph's names into source code. Here the pickles are never
opened, and `archive_checks.py` vets the rest before PyTorch sees it.
"""

from __future__ import annotations

import json
import math
import struct
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._export.serde import schema, serialize

from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.archive_checks import made_harmless
from opgraph.frontends.torch.arguments import BATCH, SEQUENCE
from opgraph.frontends.torch.outputs import take_apart, wanted
from opgraph.frontends.torch.program import Exported
from opgraph.frontends.torch.sizes import as_dim, guards
from opgraph.frontends.torch.tensors import compute_dtype, owned_from
from opgraph.ir.dims import Dim, symbol
from opgraph.ir.graph import Value
from opgraph.serialize import Json
from opgraph.training.step import Training

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a zip file's member. It ends with the lengths of two fields that precede the data."""


class Archive:
    """The program in a file from `torch.export.save`. Its weights are mapped, not read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as self._zip, warnings.catch_warnings(action="ignore"):
                self._read()
        except Error as error:
            raise ModelError(f"cannot use '{path}': {error}") from error
        except Exception as error:  # the deserializer raises anything at a damaged file
            raise ModelError(
                f"'{path}' is damaged, or is not a file that torch.export.save of this version of "
                f"PyTorch ({torch.__version__}) writes: {type(error).__name__}: {error}"
            ) from error

    def exported(self, training: Training | None) -> Exported:
        names = wanted({name: x for name, x in self._outputs if name}, training)
        outputs = tuple(name if name in names else None for name, _ in self._outputs)
        return Exported(self._program, self.inputs, outputs, self.owned, self._guards)

    def _read(self) -> None:
        self._members = {each.filename.partition("/")[2]: each for each in self._zip.infolist()}
        programs = [name for name in self._members if name.startswith("models/")]
        if len(programs) != 1:
            if any(name.endswith((".pkl", ".pt")) for name in self._members) and not programs:
                raise _needs_pickle("the model")
            raise ModelError(f"it holds {len(programs)} exported programs, and one is needed.")
        model, data = Path(programs[0]).stem, self._json(programs[0])
        signature = data["graph_module"]["module_call_graph"][0]["signature"]
        state, constants = (dict(self._tensors(kind, model)) for kind in ("weights", "constants"))
        program = serialize._dict_to_dataclass(schema.ExportedProgram, made_harmless(data))
        self._program = serialize.ExportedProgramDeserializer().deserialize(
            program, state, constants
        )
        self.owned = owned_from((state | constants).items(), state.values())
        self._name_inputs(signature.get("forward_arg_names") or ())
        self._name_outputs(json.loads(signature["out_spec"])[1])

    def _json(self, name: str) -> Json:
        return json.loads(self._zip.read(self._members[name]))

    def _tensors(self, kind: str, model: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Tied weights are stored once, and come out as one tensor."""
        if f"data/{kind}/{model}.pt" in self._members:
            raise _needs_pickle(f"its {kind}")
        tensors: dict[str, torch.Tensor] = {}
        for name, entry in self._json(f"data/{kind}/{model}_{kind}_config.json")["config"].items():
            if entry["use_pickle"] or not entry["tensor_meta"]:
                raise _needs_pickle(f"'{name}'")
            if (key := json.dumps(entry)) not in tensors:
                member, meta = (
                    self._members[f"data/{kind}/{entry['path_name']}"],
                    entry["tensor_meta"],
                )
                tensor = self._tensor(member, meta)
                tensors[key] = (
                    nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor
                )
            yield name, tensors[key]

    def _tensor(self, member: zipfile.ZipInfo, meta: Json) -> torch.Tensor:
        dtype = serialize.deserialize_scalar_type(meta["dtype"])
        shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        if not member.file_size:  # it was on the meta device, or has no elements
            return torch.empty(shape, dtype=dtype, device="meta" if math.prod(shape) else "cpu")
        flat = torch.from_numpy(self._bytes(member)).view(dtype)
        return flat.as_strided(shape, strides, meta["storage_offset"]["as_int"])

    def _bytes(self, member: zipfile.ZipInfo) -> np.ndarray:
        if member.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(bytearray(self._zip.read(member)), np.uint8)
        with self.path.open("rb") as file:
            file.seek(member.header_offset)
            fields = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            start = file.tell() + sum(fields)
        return np.memmap(self.path, np.uint8, "c", start, (member.file_size,))

    def _name_inputs(self, arguments: Any) -> None:
        """Dynamic sizes at the first two axes are `batch` and `sequence`; others keep PyTorch's
        names. The sizes at which the model was exported are their defaults."""
        program = self._program
        pairs = zip(
            program.graph.find_nodes(op="placeholder"),
            program.graph_signature.input_specs,
            strict=True,
        )
        nodes = [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]
        names = arguments if len(arguments) == len(nodes) else [node.name for node in nodes]
        given = {name: node.meta["val"] for name, node in zip(names, nodes, strict=True)}
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        symbols: dict[Any, Dim] = {}
        self.sizes: dict[str, int] = {}
        for x in tensors.values():
            for axis, size in enumerate(x.shape):
                node = getattr(size, "node", None)
                if node and node.expr.is_Symbol and node.expr not in symbols:
                    usual = {0: BATCH, 1: SEQUENCE}.get(axis)
                    name = usual if usual and usual not in self.sizes else str(node.expr)
                    symbols[node.expr], self.sizes[name] = symbol(name), node.hint

        def dim(size: Any) -> Dim:
            return size if isinstance(size, int) else as_dim(size.node.expr, symbols)

        self.inputs = tuple(
            Value(name, compute_dtype(x.dtype), tuple(map(dim, x.shape)))
            for name, x in tensors.items()
        )
        self._guards = guards(program, symbols)

    def _name_outputs(self, structure: Json) -> None:
        """The outputs get the names that they would have in the module's own result."""
        program = self._program
        pairs = zip(
            program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
        )
        values = [
            getattr(node, "meta", {}).get("val")
            for node, spec in pairs
            if spec.kind.name == "USER_OUTPUT"
        ]
        # One value may be returned twice, so each position gets an object of its own.
        leaves = [x.detach() if isinstance(x, torch.Tensor) else None for x in values]
        names = {id(x): name for name, x in take_apart(_nested(structure, iter(leaves)))[0].items()}
        self._outputs: list[tuple[Any, Any]] = [(names.get(id(x)), x) for x in leaves]


def _nested(structure: Json, leaves: Iterator[Any]) -> Any:
    """Dicts and lists in the form of a stored pytree, without importing any class that it names."""
    if structure["type"] is None:
        return next(leaves)
    parts = [_nested(child, leaves) for child in structure["children_spec"]]
    context = structure["context"]
    keys = json.loads(context) if isinstance(context, str) and context[:1] == "[" else None
    if keys and len(keys) == len(parts) and all(isinstance(key, str) for key in keys):
        return dict(zip(keys, parts, strict=True))
    return parts


def _needs_pickle(what: str) -> ModelError:
    return ModelError(
        f"it stores {what} as a pickle. Loading one can run code, so it is not read. Save a "
        "program of plain tensors with torch.export.save, or give the module as file.py:function."
    )
