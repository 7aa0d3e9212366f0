"""Writes a model with its trained weights as an ONNX file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from opgraph.errors import DivergedError
from opgraph.evaluate import Arrays
from opgraph.serialize import Json
from shardtune.common.files import write_atomically
from shardtune.workload.model_kinds import Model, OnnxModel

_LARGEST_EMBEDDED = 1800 << 20
"""A protobuf cannot reach 2 GiB."""


def model_saver(model: Model, identity: Json, path: Path) -> Callable[[Arrays], None]:
    """Check now that the model can be saved, and return what will save it to `path`."""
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
        for name, array in trained.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"weight '{name}' is no longer finite, so nothing was saved.")

        def beside(data: bytes) -> str:
            """Named by content, so that the file which an older model needs is never replaced."""
            name = f"{path.name}.{hashlib.sha256(data).hexdigest()[:12]}.data"
            write_atomically(path.with_name(name), data)
            return name

        store_tensors(tensors, trained, sources, _LARGEST_EMBEDDED, beside)
        write_atomically(path, proto.SerializeToString())

    return save
