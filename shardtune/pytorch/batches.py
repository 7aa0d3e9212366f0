"""Checks a batch against the plan, and cuts out what this rank reads."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opgraph.errors import InputError, ShapeError
from opgraph.evaluation.inputs import bind_sizes, check_names, size_names
from opgraph.ir.box import Box
from opgraph.ir.graph import Graph, Value
from opgraph.ir.guards import check_guards
from runtime.torch_backend.tensors import from_numpy, take, to_numpy, torch_dtype

SAME_BATCH = "Every rank must be given the same whole batch, so use no DistributedSampler."
_SAMPLED = 1024
"""Elements of each input that go into the checksum by which ranks compare their batches."""


def accept(
    graph: Graph, constants: Mapping[str, Any], batch: Mapping[str, Any]
) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """The batch's tensors and its dynamic sizes. `constants` are the arguments that were not
    tensors in the search."""
    names = {value.name for value in graph.inputs}
    tensors = {}
    for name, given in batch.items():
        if isinstance(given, torch.Tensor | np.ndarray):
            tensors[name] = given if isinstance(given, torch.Tensor) else from_numpy(given)
        elif name in names:
            raise InputError(f"input '{name}' is a {type(given).__name__}, not a tensor.")
        elif name != "use_cache" and _plain(given) != constants.get(name):
            searched = f"{name}={constants[name]!r}" if name in constants else f"no '{name}'"
            raise InputError(f"the batch has {name}={given!r}, but the search had {searched}.")
    check_names(graph.inputs, tensors)
    try:
        sizes = bind_sizes(graph.inputs, tensors)  # type: ignore[arg-type]
    except ShapeError as error:
        advice = "A plan runs at other sizes only if it was searched with them as `dynamic`."
        raise ShapeError(f"{error} {advice}") from error
    for name in (name for name, size in sizes.items() if size < 1):
        raise InputError(f"the size '{name}' is 0. A dynamic size must be at least 1.")
    check_guards(graph.guards, sizes)
    return tensors, sizes


def _plain(given: Any) -> Any:
    """As it would be after a round trip through the run's JSON."""
    return [_plain(each) for each in given] if isinstance(given, tuple | list) else given


def part_of(tensor: torch.Tensor, value: Value, box: Box) -> torch.Tensor:
    """The box of an input, in the plan's dtype. Floats may change width, but nothing else may
    change its value."""
    part, dtype = take(tensor.detach(), box), torch_dtype(value.dtype)
    converted = part.to(dtype)
    floats = part.is_floating_point() and dtype.is_floating_point
    if part.dtype != dtype and not floats and not torch.equal(converted.to(part.dtype), part):
        raise InputError(
            f"input '{value.name}' has dtype {part.dtype}, with values that {dtype} cannot hold."
        )
    return converted


def fingerprint(part: torch.Tensor, box: Box) -> tuple[int, int]:
    """Hashes of which part of an input this is, and of a sample of its values."""
    return 1 + zlib.crc32(str(box).encode()), _sampled(part)


def checksum(batch: Mapping[str, Any]) -> int:
    """A hash of the arguments' names, and of the tensors' shapes and a sample of their values."""
    seen = {k: (v.shape, _sampled(v)) if torch.is_tensor(v) else None for k, v in batch.items()}
    return zlib.crc32(repr(sorted(seen.items())).encode())


def _sampled(tensor: torch.Tensor) -> int:
    flat = tensor.reshape(-1)
    return zlib.crc32(to_numpy(flat[:: len(flat) // _SAMPLED | 1]).tobytes())


def check_alike(graph: Graph, of_ranks: Sequence[Sequence[float]]) -> None:
    """Each rank has given its dynamic sizes, then a fingerprint of each input, or two zeros."""
    names = size_names(graph.inputs)
    count = len(names)
    for rank, row in enumerate(of_ranks):
        for name, first, size in zip(names, of_ranks[0], row, strict=False):
            if size != first:
                raise InputError(
                    f"the size '{name}' is {first:.0f} on rank 0 but {size:.0f} on rank {rank}. "
                    + SAME_BATCH
                )
    for number, value in enumerate(graph.inputs):
        seen: dict[float, tuple[int, float]] = {}
        for rank, row in enumerate(of_ranks):
            box, values = row[count + 2 * number : count + 2 * number + 2]
            other, expected = seen.setdefault(box, (rank, values))
            if values != expected:
                raise InputError(
                    f"input '{value.name}' differs between ranks {other} and {rank}. {SAME_BATCH}"
                )
