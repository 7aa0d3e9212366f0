"""Logits that a training step computes only if somebody may read them.

Under `chunk-loss` a step does without its logits, and returns a stand-in for them. The forward pass
runs again for them when any rank reads the stand-in, or still holds it as `backward` begins, since
the weights may change after that. Later steps then keep their logits from the start.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opgraph.errors import OptionError
from shardtune.pytorch.world import World


class DeferredOutputs:
    """Those of one step. Every rank has this record, even if it has dropped the stand-ins."""

    def __init__(self, world: World, compute: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        """All ranks call `compute` together. It leaves out what can no longer be computed."""
        self._world = world
        self._compute: Callable[[], Mapping[str, torch.Tensor]] | None = compute
        self._stand_ins: dict[str, weakref.ref[Deferred]] = {}
        self._request = world.offer("the first read of a step's logits", self)

    def stand_in(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> Deferred:
        made = torch.Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=device)
        made.output, made.source, made.computed = name, self, None
        self._stand_ins[name] = weakref.ref(made)
        return made

    def __call__(self) -> None:
        """Compute them. Every rank must call this."""
        compute, self._compute = self._compute, None
        for name, values in (compute() if compute else {}).items():
            if (stand_in := self._stand_ins[name]()) is not None:
                stand_in.computed = values

    def request(self) -> None:
        """Compute them as soon as the other ranks take part, which they do in their next call."""
        if self._compute:
            self._world.request(self._request)

    def before_backward(self) -> None:
        is_held = any(each() is not None for each in self._stand_ins.values())
        if any(self._world.gather(is_held)):
            self()
        self._compute = None


class Deferred(torch.Tensor):
    """It stands for one output, and hands every operator on to that."""

    output: str
    source: DeferredOutputs
    computed: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _values(self) -> torch.Tensor:
        self.source.request()
        if self.computed is None:
            raise OptionError(
                f"the training step has not computed the output '{self.output}', and cannot now: "
                "it would exceed the memory limit, or the weights have changed. To have it in "
                "every step, name it in `outputs` of `parallelize`."
            )
        return self.computed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain, keywords = tree_map_only(Deferred, Deferred._values, (args, kwargs or {}))
        result = func(*plain, **keywords)
        return args[0] if args and result is plain[0] else result

    # These read a tensor's memory without an operator.

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def data_ptr(self) -> int:
        return self._values().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())
