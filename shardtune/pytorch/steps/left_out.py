"""What a module returns in place of an output that its step does not keep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opgraph.errors import OptionError


class LeftOut(torch.Tensor):
    """It has the output's shape, so that the result keeps its form, and raises when it is used."""

    output: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[LeftOut], output: str, shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> LeftOut:
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.output = output
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = next(x.output for x in tree_leaves((args, kwargs)) if isinstance(x, LeftOut))
        raise OptionError(
            f"the output '{name}' was left out of the training step, to save memory. To have it, "
            f"name it in `outputs` of `parallelize`, and in `keep_outputs` of the search."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LeftOut('{self.output}', {list(self.shape)})"
