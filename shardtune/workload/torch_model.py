"""A PyTorch module as a MODEL. Importing this file imports torch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from opgraph.errors import InputError
from opgraph.frontends.torch.arguments import (
    Arguments,
    check_constants,
    named_inputs,
    split_arguments,
)
from opgraph.frontends.torch.tensors import Held, compute_dtype, held_tensors
from opgraph.frontends.torch.tracing import float_dtype, import_module
from opgraph.ir.graph import Graph, Value
from opgraph.ir.sources import Source
from opgraph.serialize import Json
from opgraph.training.step import LABELS, Training
from shardtune.workload.model import Given, Model, Sizes


@dataclass
class ModuleModel(Model):
    """An `nn.Module`. Its graph depends on how it is called, which `called_with` settles."""

    module: nn.Module
    held: Mapping[str, Held]
    name: str
    reference: str | None = None
    sizes: Sizes = field(default_factory=dict)
    loss: str | None = None
    arguments: Arguments = field(default_factory=Arguments)
    training: Training | None = None

    def called_with(self, given: Given, training: Training | None) -> tuple[Model, Given]:
        if given is None:
            raise InputError(
                f"{self.name} needs a sample of the keyword arguments of its `forward`. "
                "Give them with --inputs."
            )
        arrays, constants = split_arguments(given)
        check_constants(constants)
        for_the_loss = LABELS if training and training.loss else None
        taken = {name: array for name, array in arrays.items() if name != for_the_loss}
        inputs = named_inputs(taken, compute_dtype(float_dtype(self.module)))
        return replace(self, arguments=Arguments(inputs, constants), training=training), arrays

    @property
    def inputs(self) -> Sequence[Value]:
        return self.arguments.inputs

    @property
    def details(self) -> Json:
        return {"arguments": self.arguments.to_json()}

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        call = self.module, self.arguments, static, dynamic, self.training, self.held
        return import_module(*call).graph

    def digest(self) -> str:
        return digest_of(self.held)

    def sources(self) -> Mapping[str, Source]:
        return {name: held.source for name, held in self.held.items()}


def module_model(module: nn.Module, name: str, reference: str | None, sizes: Sizes) -> ModuleModel:
    return ModuleModel(module, held_tensors(module), name, reference, sizes)


def digest_of(held: Mapping[str, Held]) -> str:
    """A hash of the names, the shapes and the saved values, which are read one tensor at a time."""
    hashes = hashlib.sha256()
    for name, each in held.items():
        if each.saved:
            hashes.update(f"{name} {each.name} {each.shape} {each.trainable}".encode())
            if each.has_values and name == each.name:
                hashes.update(np.ascontiguousarray(each.source.load(each.shape)).data)
    return hashes.hexdigest()
