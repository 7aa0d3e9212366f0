"""Measures the most memory that a device's tensors take during a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _LiveTensors(TorchDispatchMode):
    """Follows the memory of every tensor that an operator takes or gives, until it is freed.

    PyTorch's CPU allocator keeps no statistics, and its profiler misses what Gloo's threads free.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[StorageWeakRef, int] = {}
        self._total = self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing Dynamo takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(filter(torch.is_tensor, tree_leaves((args, result))))
        return result

    def note(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in map(torch.Tensor.untyped_storage, tensors):
            if (reference := StorageWeakRef(storage)) not in self._sizes:
                self._sizes[reference] = storage.nbytes()
                self._total += storage.nbytes()
        if self._total > self.peak:  # only then does it matter what has been freed
            self._sizes = {each: size for each, size in self._sizes.items() if not each.expired()}
            self._total = sum(self._sizes.values())
            self.peak = max(self.peak, self._total)


def peak_bytes(
    step: Callable[[], object], held: Iterable[torch.Tensor], device: torch.device
) -> int:
    """`held` are the tensors that exist before the step.

    On a GPU this is the allocator's peak. On a CPU it leaves out a kernel's own scratch memory.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    tensors = _LiveTensors()
    tensors.note(held)
    with tensors:
        step()
    return tensors.peak
