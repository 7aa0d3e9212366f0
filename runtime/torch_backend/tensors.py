"""Dtypes, arrays and boxes, as PyTorch sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from opgraph.ir.box import Box
from opgraph.ir.dims import concrete


def one_operator(results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `torch.compile` take a function as one operator, and neither look into it nor break
    its graph there. `results` allocates what the function returns, given the same arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = f"shardtune::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(results)

        def call(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*arguments)

        call.__name__ = function.__name__
        return call

    return decorate


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy on the CPU. It goes by way of bytes, since PyTorch does not know numpy's bfloat16."""
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    to_numpy(tensor)[...] = array
    return tensor


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Like `tensor.to(device)`, which would make the host wait for all that a GPU has queued."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory if it is contiguous and on the CPU, and otherwise a copy."""
    if not tensor.numel():
        return np.empty(tensor.shape, numpy_dtype(tensor.dtype))
    memory = as_bytes(tensor.detach().cpu().contiguous())
    return memory.numpy().view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, in the one dtype that every backend can carry."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def select(tensor: Any, box: Box, outer: Box | None = None) -> Any:
    """The bound `box`, in factored shape, of the whole tensor or of the part `outer`.

    It is a view if the tensor is contiguous.
    """
    shape = concrete(outer.extents if outer else box.factored_shape, {})
    origin = concrete(outer.starts, {}) if outer else (0,) * len(shape)
    ranges = zip(concrete(box.starts, {}), concrete(box.extents, {}), origin, strict=True)
    if 0 in box.extents:  # Along its other axes, an empty box may lie outside the part held.
        return tensor.new_empty(concrete(box.extents, {}))
    part = tensor.reshape(shape)
    for axis, (start, extent, first) in enumerate(ranges):
        if extent != shape[axis]:
            part = part.narrow(axis, start - first, extent)
    return part


def take(tensor: Any, box: Box, outer: Box | None = None) -> Any:
    """The same elements in the shape in which a rank stores them."""
    return select(tensor, box, outer).reshape(concrete(box.shape, {}))
