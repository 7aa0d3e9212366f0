"""A module's parameters and buffers, as the weights of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from math import prod
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from opgraph.errors import ModelError
from opgraph.frontends.torch.skeleton import recomputed_buffers
from opgraph.ir.sources import InMemory, Seeded, Source

_LARGEST_CONSTANT = 8192
"""Elements."""

HALVES = (torch.bfloat16, torch.float16)
_NUMPY_DTYPES = {
    **{
        getattr(torch, name): np.dtype(name)
        for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
    },
    **dict.fromkeys(HALVES, np.dtype("float32")),
    torch.complex64: np.dtype("float32"),
    torch.complex128: np.dtype("float64"),
}


def compute_dtype(dtype: torch.dtype) -> np.dtype:
    """Half precision is read as float32: a lower precision is an option of the search."""
    if dtype not in _NUMPY_DTYPES:
        raise ModelError(f"tensors of {dtype} are not supported.")
    return _NUMPY_DTYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The values in their compute dtype, without a copy where that is possible. A complex tensor
    gets a last axis with its real and imaginary parts."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.detach().to("cpu", getattr(torch, compute_dtype(tensor.dtype).name)).numpy()


@dataclass(frozen=True)
class OwnedTensor:
    """A parameter or a buffer of a module."""

    name: str
    """Its first name. A tied weight has others too."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    saved: bool
    """It is in the state dict. A checkpoint cannot give the values of the others."""
    source: Source

    @property
    def has_values(self) -> bool:
        return not isinstance(self.source, Seeded)

    @property
    def may_be_built_in(self) -> bool:
        """A small tensor that no checkpoint holds, such as rotary frequencies, is stored in the
        graph unless `forward` changes it. A run then needs the model only for its state dict."""
        return self.has_values and not self.saved and prod(self.shape) <= _LARGEST_CONSTANT

    def load(self) -> np.ndarray:
        return np.asarray(self.source.load(self.shape), compute_dtype(self.dtype))


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and tensors that are plain attributes, under each of their names."""
    owners = list(module.named_modules(remove_duplicate=False))  # Every step pays for this walk.
    for table in (attrgetter("_parameters"), attrgetter("_buffers"), vars):
        for path, owner in owners:
            for name, value in table(owner).items():
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{name}" if path else name, value


OwnedTensors = Mapping[str, OwnedTensor]


def owned_tensors(module: nn.Module) -> OwnedTensors:
    """What the module holds, under each name."""
    real = recomputed_buffers(module)
    named = ((name, real.get(id(tensor), tensor)) for name, tensor in named_tensors(module))
    return owned_from(named, module.state_dict(keep_vars=True).values())


def owned_from(named: Iterable[tuple[str, torch.Tensor]], saved: Iterable[Any]) -> OwnedTensors:
    """`saved` are those in the state dict. Tensors on the meta device get made-up values."""
    in_state = set(map(id, saved))
    first: dict[int, OwnedTensor] = {}
    owned = {}
    for name, x in named:
        if nn.parameter.is_lazy(x):
            raise ModelError(f"'{name}' has no shape yet. Call the model once before the search.")
        if id(x) not in first:
            trainable = isinstance(x, nn.Parameter) and x.requires_grad
            source = _made_up(name, x) if x.is_meta else InMemory(partial(to_numpy, x))
            shape = (*x.shape, 2) if x.is_complex() else tuple(x.shape)
            first[id(x)] = OwnedTensor(name, shape, x.dtype, trainable, id(x) in in_state, source)
        owned[name] = first[id(x)]
    return owned


def _made_up(name: str, tensor: torch.Tensor) -> Seeded:
    """Values of the usual magnitude: scales and variances near 1, all else near 0."""
    if not tensor.is_floating_point():
        return Seeded(name, 0.0)
    return Seeded(name, 0.02, float(tensor.ndim == 1 and name.endswith(("weight", "_var"))))


def sharing_memory(module: nn.Module) -> list[tuple[str, str]]:
    """The pairs of distinct tensors that overlap in memory, as after `a.data = b.data`."""
    first_names = {id(x): (name, x) for name, x in reversed(list(named_tensors(module)))}
    by_storage: dict[tuple[torch.device, int], list[tuple[str, np.ndarray]]] = {}
    for name, x in reversed(first_names.values()):
        is_plain = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided
        if is_plain and x.data_ptr():
            storage = x.device, x.untyped_storage().data_ptr()
            by_storage.setdefault(storage, []).append((name, _addresses(x)))
    return [
        (name, other)
        for group in by_storage.values()
        for (name, a), (other, b) in combinations(group, 2)
        if np.shares_memory(a, b)
    ]


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, on whatever device. It must never be read."""
    size = tensor.element_size()
    layout = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
