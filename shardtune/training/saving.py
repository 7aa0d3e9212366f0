"""Writes a model with its trained weights as an ONNX file, or a PyTorch model's state dict.

The weights pass through the driver a block at a time.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opgraph.errors import DivergedError, OptionError
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Weight
from opgraph.ir.region import Region
from opgraph.ir.roles import Roles, is_transposed_copy
from opgraph.ir.sources import Shape, Source, blocks_of
from opgraph.serialize import Json
from shardtune.common.files import bytes_in, write_atomically
from shardtune.models.model_kinds import Model, OnnxModel
from shardtune.storage.checkpoints.rearranged import Window
from shardtune.storage.checkpoints.safetensors_file import encoded

if TYPE_CHECKING:
    from opgraph.frontends.torch.tensors import OwnedTensor

Weights = Mapping[str, Weight]

_LARGEST_EMBEDDED = 1800 << 20
"""A protobuf cannot reach 2 GiB."""


@dataclass(frozen=True)
class _Repeated(Source):
    """The original's first entry along each of `axes`, all along them."""

    original: Source
    axes: tuple[int, ...]

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        first = (range(1) if axis in self.axes else x for axis, x in enumerate(region.axes))
        return np.broadcast_to(self.original.read(shape, Region(tuple(first))), region.shape)


def with_copies(trained: Weights, roles: Roles) -> Weights:
    """Bring up to date every copy that the model's file holds of these weights."""
    weights = dict(trained)
    for name, role in roles.items():
        if role.repeated and name in trained:
            repeated = _Repeated(trained[name].source, role.repeated)
            weights[name] = replace(trained[name], source=repeated)
    for name, role in roles.items():
        if (original := weights.get(role.copy_of)) is not None:
            shape = concrete(original.value.shape, {})
            axes = tuple(reversed(range(len(shape))))
            source = Window(original.source, shape, axes, (0,) * len(shape))
            transposed = Weight(replace(original.value, shape=shape[::-1]), source)
            weights[name] = transposed if is_transposed_copy(roles, name) else original
    return weights


def model_saver(model: Model, identity: Json, path: Path) -> Callable[[Weights], None]:
    """Check now that the model can be saved, and return what will save it to `path`."""
    state = model.state_dict
    return _onnx_saver(model, identity, path) if state is None else _state_saver(state, path)


def _finite_blocks(name: str, weight: Weight) -> Iterator[np.ndarray]:
    for block in blocks_of(weight.source, concrete(weight.value.shape, {})):
        if not np.isfinite(block).all():
            raise DivergedError(f"weight '{name}' is no longer finite, so nothing was saved.")
        yield block


def _state_saver(state: Mapping[str, OwnedTensor], path: Path) -> Callable[[Weights], None]:
    """Tied weights are written under each name, so that `load_state_dict` finds every key."""
    from opgraph.frontends.torch.tensors import compute_dtype

    if path.suffix != ".safetensors":
        raise OptionError(
            "--save-model writes the state dict of a PyTorch model, so name a .safetensors file."
        )

    def save(trained: Weights) -> None:
        def blocks(name: str) -> Iterator[np.ndarray]:
            if (owned := state[name]).name in trained:
                return _finite_blocks(owned.name, trained[owned.name])
            return blocks_of(owned.source, owned.shape)

        types = {name: (compute_dtype(owned.dtype), owned.shape) for name, owned in state.items()}
        write_atomically(path, encoded(types, blocks))

    return save


def _onnx_saver(model: Model, identity: Json, path: Path) -> Callable[[Weights], None]:
    from opgraph.frontends.onnx.export import export_graph
    from opgraph.frontends.onnx.writer import encoded_model

    if isinstance(model, OnnxModel):
        proto, sources = model.file.model, model.sources()
    else:
        graph = model.graph({}, identity["dims"])
        proto = export_graph(graph)
        sources = {name: weight.source for name, weight in graph.weights.items()}

    def save(trained: Weights) -> None:
        def blocks(name: str, shape: Shape) -> Iterator[np.ndarray] | None:
            if name in trained:
                return _finite_blocks(name, trained[name])
            return blocks_of(sources[name], shape) if name in sources else None

        chunks = encoded_model(proto, blocks, _LARGEST_EMBEDDED, lambda data: _beside(path, data))
        write_atomically(path, map(_as_bytes, chunks))

    return save


def _as_bytes(chunk: bytes | np.ndarray) -> bytes | memoryview:
    return chunk if isinstance(chunk, bytes) else bytes_in(chunk)


def _beside(path: Path, data: Iterable[np.ndarray]) -> str:
    """Write a data file, named by content, so that the one that an older model needs stays."""
    hashes, draft = hashlib.sha256(), path.with_name(f".{path.name}.{os.getpid()}.data")

    def hashed() -> Iterator[memoryview]:
        for chunk in map(bytes_in, data):
            hashes.update(chunk)
            yield chunk

    write_atomically(draft, hashed())
    return draft.replace(path.with_name(f"{path.name}.{hashes.hexdigest()[:12]}.data")).name
