"""Writes a model with its trained weights as an ONNX file, or a PyTorch model's state dict."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opgraph.errors import DivergedError, OptionError
from opgraph.evaluate import Arrays
from opgraph.ir.roles import Roles, is_transposed_copy
from opgraph.serialize import Json
from shardtune.common.extras import needing_torch
from shardtune.common.files import write_atomically
from shardtune.workload.model_kinds import Model, OnnxModel

if TYPE_CHECKING:
    from opgraph.frontends.torch.tensors import Held

_LARGEST_EMBEDDED = 1800 << 20
"""A protobuf cannot reach 2 GiB."""


def with_copies(trained: Arrays, roles: Roles) -> Arrays:
    """Bring up to date every copy that the model's file holds of these weights."""
    arrays = dict(trained)
    for name, role in roles.items():
        for axis in role.repeated if name in trained else ():
            arrays[name] = np.broadcast_to(arrays[name].take([0], axis), trained[name].shape)
    for name, role in roles.items():
        if (original := arrays.get(role.copy_of)) is not None:
            arrays[name] = original.T if is_transposed_copy(roles, name) else original
    return arrays


def model_saver(model: Model, identity: Json, path: Path) -> Callable[[Arrays], None]:
    """Check now that the model can be saved, and return what will save it to `path`."""
    state = model.state_dict
    write = _onnx_saver(model, identity, path) if state is None else _state_saver(state, path)

    def save(trained: Arrays) -> None:
        for name, array in trained.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"weight '{name}' is no longer finite, so nothing was saved.")
        write(trained)

    return save


def _state_saver(state: Mapping[str, Held], path: Path) -> Callable[[Arrays], None]:
    """Tied weights are written under each name, so that `load_state_dict` finds every key."""
    with needing_torch("--save-model"):
        import safetensors.numpy

    if path.suffix != ".safetensors":
        raise OptionError(
            "--save-model writes the state dict of a PyTorch model, so name a .safetensors file."
        )

    def save(trained: Arrays) -> None:
        arrays = {
            name: np.asarray(trained[held.name] if held.name in trained else held.load(), order="C")
            for name, held in state.items()
        }
        write_atomically(path, safetensors.numpy.save(arrays, {"format": "pt"}))

    return save


def _onnx_saver(model: Model, identity: Json, path: Path) -> Callable[[Arrays], None]:
    from opgraph.frontends.onnx.export import export_graph, store_tensors
    from opgraph.frontends.onnx.file import OnnxFile

    if isinstance(model, OnnxModel):
        copy = OnnxFile(model.file.path)
        proto, tensors, sources = copy.model, copy.tensors, model.sources()
    else:
        graph = model.graph({}, identity["dims"])
        proto = export_graph(graph)
        tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
        sources = {name: weight.source for name, weight in graph.weights.items()}

    def save(trained: Arrays) -> None:
        def beside(data: bytes) -> str:
            """Named by content, so that the file which an older model needs is never replaced."""
            name = f"{path.name}.{hashlib.sha256(data).hexdigest()[:12]}.data"
            write_atomically(path.with_name(name), data)
            return name

        store_tensors(tensors, trained, sources, _LARGEST_EMBEDDED, beside)
        write_atomically(path, proto.SerializeToString())

    return save
