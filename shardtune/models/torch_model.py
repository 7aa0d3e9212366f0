"""PyTorch's kinds of MODEL: a module, and a `.pt2` file. Importing this file imports torch."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from opgraph.build.rewrite import with_sizes
from opgraph.errors import InputError
from opgraph.evaluation.evaluate import Arrays
from opgraph.frontends.torch.archive import Archive
from opgraph.frontends.torch.arguments import (
    Arguments,
    arrays_among,
    as_arrays,
    as_call,
    check_constants,
    flatten_call,
    named_inputs,
)
from opgraph.frontends.torch.importer import import_program
from opgraph.frontends.torch.skeleton import is_hugging_face
from opgraph.frontends.torch.tensors import (
    OwnedTensor,
    compute_dtype,
    owned_tensors,
    sharing_memory,
)
from opgraph.frontends.torch.tracing import Imported, float_dtype, import_module
from opgraph.ir.dims import Sizes
from opgraph.ir.graph import Graph, Value
from opgraph.ir.sources import Source, blocks_of
from opgraph.names import some_of
from opgraph.serialize import Json
from opgraph.training.step import LABELS, Training
from shardtune.common.files import bytes_in
from shardtune.models.model import Given, Model
from shardtune.models.oracle.in_search import check_import
from shardtune.models.usual_inputs import usual_inputs

logger = logging.getLogger(__name__)


@dataclass
class _TorchModel(Model):
    owned: Mapping[str, OwnedTensor]
    name: str
    reference: str | None = None
    sizes: Sizes = field(default_factory=dict)
    loss: str | None = None
    arguments: Arguments = field(default_factory=Arguments)
    training: Training | None = None
    hashes_values: bool = True
    """False if the digest is to leave the weights unread."""

    @property
    def inputs(self) -> Sequence[Value]:
        return self.arguments.inputs

    @property
    def details(self) -> Json:
        return {"arguments": self.arguments.to_json()}

    @property
    def state_dict(self) -> Mapping[str, OwnedTensor]:
        return {name: owned for name, owned in self.owned.items() if owned.saved}

    def digest(self) -> str:
        """Of the state dict, which is read a block at a time."""
        hashes = hashlib.sha256()
        for name, owned in self.state_dict.items():
            hashes.update(f"{name} {owned.name} {owned.shape}".encode())
            if self.hashes_values and owned.has_values and name == owned.name:
                for block in blocks_of(owned.source, owned.shape):
                    hashes.update(bytes_in(np.asarray(block, compute_dtype(owned.dtype))))
        return hashes.hexdigest()

    def sources(self) -> Mapping[str, Source]:
        return {name: owned.source for name, owned in self.owned.items()}

    def _noting_made_up_values(self, graph: Graph) -> Graph:
        used = (self.owned[name] for name in graph.weights if name in self.owned)
        if lost := [owned.name for owned in used if not owned.has_values and not owned.saved]:
            logger.warning(
                f"{some_of(lost)}: on the meta device and in no state dict, so the values are made "
                "up. Create such buffers on the CPU."
            )
        return graph


@dataclass(kw_only=True)
class ModuleModel(_TorchModel):
    """An `nn.Module`. Its graph depends on how it is called, which `called_with` settles."""

    module: nn.Module
    takes_positional: bool = True
    imports: dict[frozenset[str], tuple[Imported, Callable[[], object]]] = field(
        default_factory=dict
    )
    """The latest import with each set of dynamic sizes, and what makes it once more."""

    def called_with(self, given: Any, training: Training | None) -> tuple[Model, Given]:
        if given is None:
            return self._with_usual_inputs(training), None
        args, kwargs = as_call(given)
        for_the_loss = {LABELS: kwargs[LABELS]} if LABELS in kwargs else {}
        if not (training and training.loss):
            for_the_loss = {}
        taken = {name: value for name, value in kwargs.items() if name not in for_the_loss}
        tensors, form = flatten_call(self.module, args, taken)
        check_constants(form.constants)
        arrays = as_arrays(tensors)
        inputs = named_inputs(arrays, compute_dtype(float_dtype(self.module)))
        called = replace(self, arguments=Arguments(inputs, form), training=training)
        return called, arrays | arrays_among(for_the_loss)

    @property
    def details(self) -> Json:
        details = super().details
        shared = [list(pair) for pair in sharing_memory(self.module)]
        return details | {"shared_memory": shared} if shared else details

    def _with_usual_inputs(self, training: Training | None) -> Model:
        # peft's wrapper takes the arguments of the model inside it.
        model = getattr(self.module, "get_base_model", lambda: self.module)()
        usual = is_hugging_face(model) and usual_inputs(model, training)
        if not usual:
            raise InputError(
                f"{self.name} needs a sample of the keyword arguments of its `forward`. "
                "Give them with --inputs."
            )
        inputs, sizes = usual
        sizes = {**sizes, **self.sizes}
        return replace(self, arguments=Arguments(inputs), sizes=sizes, training=training)

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        call = self.module, self.arguments, static, dynamic, self.training, self.owned
        imported = import_module(*call)
        self.imports[frozenset(imported.graph.sizes)] = imported, partial(import_module, *call)
        return self._noting_made_up_values(imported.graph)

    def check(self, graph: Graph, sample: Arrays | None) -> None:
        """A module without values is checked by `parallelize`, once that has loaded them."""
        if self.hashes_values and all(owned.has_values for owned in self.owned.values()):
            imported, export = self.imports[frozenset(graph.sizes)]
            call = self.module, self.owned, self.arguments, imported, self.training
            check_import(*call, sample, export)


@dataclass(kw_only=True)
class ArchiveModel(_TorchModel):
    """A `.pt2` file. Its mode and its dynamic sizes are those with which it was exported."""

    archive: Archive

    def called_with(self, given: Given, training: Training | None) -> tuple[Model, Given]:
        arrays = None if given is None else arrays_among(given)
        return replace(self, training=training), arrays

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        exported = self.archive.exported(self.training)
        return self._noting_made_up_values(import_program(exported, static, dynamic)[0])


@dataclass(kw_only=True)
class CapturedModel(_TorchModel):
    """A module that `parallelize` has captured already, and will check on the ranks."""

    captured: Graph

    @property
    def inputs(self) -> Sequence[Value]:
        return self.captured.inputs

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        return replace(with_sizes(self.captured, static), sizes=dict(dynamic))


def module_model(module: nn.Module, name: str, reference: str | None, sizes: Sizes) -> Model:
    return ModuleModel(owned_tensors(module), name, reference, sizes, module=module)


def archive_model(path: Path) -> Model:
    archive = Archive(path)
    known = archive.owned, path.stem, str(path.absolute()), archive.sizes
    return ArchiveModel(*known, arguments=Arguments(archive.inputs), archive=archive)
