"""The kinds of MODEL: an ONNX file, a built-in model, a graph from the builder, or PyTorch's."""

from __future__ import annotations

import copy
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, cast

from opgraph.build.rewrite import with_sizes, without_dead_code
from opgraph.errors import Error, ModelError, OptionError
from opgraph.frontends.builtin import BUILT_IN
from opgraph.ir.dims import Sizes, concrete
from opgraph.ir.graph import Graph, Value
from opgraph.ir.guards import guarded
from opgraph.ir.roles import Roles
from opgraph.ir.sources import Seeded, Source, blocks_of
from opgraph.serialize import graph_to_json
from opgraph.training.step import Training
from shardtune.common.digests import digest_of_files
from shardtune.common.extras import needing_torch
from shardtune.common.files import PathLike, bytes_in, user_path
from shardtune.models.code_files import hashes_of, running
from shardtune.models.lora import with_adapters
from shardtune.models.model import Given, Model
from shardtune.models.seeds import fixed_seed

if TYPE_CHECKING:
    from torch import nn

    from opgraph.frontends.onnx.file import OnnxFile

ModelSpec: TypeAlias = "PathLike | Graph | nn.Module | Model"

_HUB = "hf:"


def _sized(graph: Graph, static: Sizes, dynamic: Sizes) -> Graph:
    graph = guarded(without_dead_code(graph), {**static, **dynamic})
    return replace(with_sizes(graph, static), sizes=dict(dynamic))


class OnnxModel(Model):
    loss: str | None = None
    _is_training = False

    def __init__(self, path: Path) -> None:
        from opgraph.frontends.onnx.file import OnnxFile
        from opgraph.frontends.onnx.importer import check_supported

        self.file: OnnxFile = OnnxFile(path)
        check_supported(self.file)
        self.name = path.stem
        self.reference: str | None = str(path.absolute())
        self.sizes: Sizes = {}

    def called_with(self, given: Given, training: Training | None) -> tuple[Model, Given]:
        other = copy.copy(self)
        other.file = self.file.with_sample(given or {})
        other._is_training = training is not None
        return other, given

    @property
    def inputs(self) -> Sequence[Value]:
        return self.file.inputs

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        from opgraph.frontends.onnx.importer import import_onnx

        return import_onnx(self.file, static, dynamic, self.roles, self._is_training)

    def check_training(self, graph: Graph, trained: Collection[str], training: Training) -> None:
        from opgraph.frontends.onnx.trainable import check_trainable

        check_trainable(self.file, graph.roles, trained, training.freeze, training.unfreeze)

    @cached_property
    def roles(self) -> Roles:
        from opgraph.frontends.onnx.roles import find_roles

        return find_roles(self.file)

    def with_roles(self, roles: Roles) -> OnnxModel:
        """The same file, read with other tensors as its parameters."""
        other = copy.copy(self)
        other.roles = roles
        return other

    def digest(self) -> str:
        return digest_of_files(self.file.files)

    def sources(self) -> Mapping[str, Source]:
        return {name: self.file.source(tensor) for name, tensor in self.file.tensors.items()}


class BuiltInModel(Model):
    def __init__(self, name: str, dims: Sizes, lora: int | None = None) -> None:
        self._model, self._lora = BUILT_IN[name], lora
        self.name = name
        self.reference: str | None = name
        self.loss: str | None = self._model.loss
        known = (*self._model.sizes, *self._model.optional)
        self.sizes: Sizes = {**self._model.sizes, **{k: dims[k] for k in known if k in dims}}

    @property
    def inputs(self) -> Sequence[Value]:
        return self._model.build(**{**self.sizes, "layers": 0}).inputs

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        graph = self._model.build(**{**self.sizes, **static, **dynamic})
        return _sized(with_adapters(graph, self._lora) if self._lora else graph, static, dynamic)

    def digest(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()

    def sources(self) -> Mapping[str, Source]:
        return {}


class GraphModel(Model):
    loss: str | None = None

    def __init__(self, graph: Graph, name: str, reference: str | None, sizes: Sizes) -> None:
        self._graph, self.name, self.reference, self.sizes = graph, name, reference, sizes

    @property
    def inputs(self) -> Sequence[Value]:
        return self._graph.inputs

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        return _sized(self._graph, static, dynamic)

    def digest(self) -> str:
        hashes = hashlib.sha256(json.dumps(graph_to_json(self._graph)).encode())
        for name, source in self.sources().items():
            for block in blocks_of(source, concrete(self._graph.weights[name].value.shape, {})):
                hashes.update(bytes_in(block))
        return hashes.hexdigest()

    def sources(self) -> Mapping[str, Source]:
        weights = self._graph.weights.items()
        return {name: w.source for name, w in weights if not isinstance(w.source, Seeded)}


def _called(function: Callable[[], object]) -> object:
    """A module's random weights must be the same each time that a run opens its model."""
    if sys.modules.get("torch"):
        with fixed_seed():
            return function()
    built = function()
    return _called(function) if _is_module(built) else built  # it imported torch itself


def _from_function(path: Path, name: str, dims: Sizes) -> Model:
    """The function is given those of `dims` for which it has a parameter."""
    if not path.is_file():
        raise ModelError(f"cannot read '{path}': no such file.")
    try:
        with needing_torch(f"'{path}'"), running(path) as names:
            function = names.get(name)
            if not callable(function):
                raise ModelError(f"'{path}' has no function '{name}'.")
            parameters = inspect.signature(function).parameters
            taken = {key: size for key, size in dims.items() if key in parameters}
            built = _called(partial(function, **taken))
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"'{path}:{name}' raised {type(error).__name__}: {error}") from error
    reference = f"{path.absolute()}:{name}"
    if _is_module(built):
        from shardtune.models.torch_model import module_model

        return module_model(built, name, reference, taken)
    if not isinstance(built, Graph):
        raise ModelError(
            f"'{path}:{name}' must return a graph, from Builder.finish, or a torch.nn.Module."
        )
    return GraphModel(built, name, reference, taken)


def _is_module(spec: object) -> TypeGuard[nn.Module]:
    """Whoever has a module has imported torch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(spec, torch.nn.Module)


def _file_and_function(spec: PathLike) -> tuple[Path, str | None]:
    path = user_path(spec)
    file, _, function = str(path).rpartition(":")
    return (Path(file), function) if file.endswith(".py") else (path, None)


def can_be_found(reference: str | None) -> bool:
    """Whether something other than shardtune itself holds the model, and is still there."""
    if reference is None or reference in BUILT_IN:
        return False
    return reference.startswith(_HUB) or _file_and_function(reference)[0].exists()


def model_files(spec: ModelSpec | None) -> list[Path]:
    """The files that hold a model, as far as they can be found without running any."""
    from opgraph.frontends.onnx.file import OnnxFile

    if not isinstance(spec, str | os.PathLike) or spec in BUILT_IN:
        return []
    if str(spec).startswith(_HUB):
        return list(user_path(str(spec).removeprefix(_HUB)).glob("*"))
    path, function = _file_and_function(spec)
    try:
        if function:
            return [path, *(path.parent / name for name in hashes_of(path))]
        return [path] if path.suffix == ".pt2" else OnnxFile(path).files
    except ModelError:
        return [path]


def open_model(
    spec: ModelSpec, dims: Sizes, predict_only: bool = False, lora: int | None = None
) -> Model:
    """With `predict_only`, a Hugging Face model needs no weights."""
    if Model in type(spec).__mro__:
        return cast(Model, spec)
    if lora and not (isinstance(spec, str) and (spec in BUILT_IN or spec.startswith(_HUB))):
        raise OptionError(
            f"--lora is for built-in and {_HUB} models. Give any other its adapters yourself, as "
            "peft.get_peft_model does, and leave --lora out."
        )
    if isinstance(spec, Graph):
        return GraphModel(spec, "graph", None, {})
    if _is_module(spec):
        from shardtune.models.torch_model import module_model

        return module_model(spec, type(spec).__name__, None, {})
    if not isinstance(spec, str | os.PathLike):
        raise OptionError(
            f"a model is a path, a name, a graph or a torch.nn.Module, not {type(spec).__name__}."
        )
    if spec in BUILT_IN:
        return BuiltInModel(str(spec), dims, lora)
    if str(spec).startswith(_HUB):
        with needing_torch(f"'{spec}'"):
            from shardtune.models.hugging_face.model import hub_model

        return hub_model(str(spec).removeprefix(_HUB), predict_only, lora)
    path, function = _file_and_function(spec)
    if function is not None:
        return _from_function(path, function, dims)
    if path.suffix == ".py":
        raise ModelError(f"name the function that builds the graph, as in '{spec}:build'.")
    if not path.exists():
        built_in = ", ".join(BUILT_IN)
        raise ModelError(f"'{spec}' is neither a file nor a built-in model ({built_in}).")
    if path.suffix == ".pt2":
        with needing_torch(f"'{spec}'"):
            from shardtune.models.torch_model import archive_model

        return archive_model(path)
    if (path / "config.json").is_file() and not any(path.glob("*.onnx")):
        raise ModelError(f"'{spec}' is a folder. For a Hugging Face model, write '{_HUB}{spec}'.")
    return OnnxModel(path)
