"""Common idioms that export refuses, or that it traces with another meaning."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from opgraph.errors import ModelError


class TraceableIdioms(TorchFunctionMode):
    """Sees each call of PyTorch that the model makes, before export does.

    - `x.data` becomes `x.detach()`.
    - LayerDrop skips a layer `if torch.rand([]) < rate`. At the usual rate of 0 it never does.
    - `nn.TransformerEncoder` looks at a mask's values to see whether it is causal. It is told no,
      and so applies the mask as it is.
    - Export traces the `forward` of an autograd Function and drops its `backward`. Gradients are
      off in there, so switching them is hidden, and the call is noted for `check_backward`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._drawn: torch.Tensor | None = None
        self.functions: dict[Any, Sequence[Any]] = {}
        """The autograd Functions that were applied, each with the arguments of one call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        compares = func in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is self._drawn
        if compares and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        if func is torch.Tensor.__bool__ and _call_of("_detect_is_causal_mask"):
            return False
        if not torch.is_grad_enabled() and (call := _call_of("Function.apply")):
            self.functions.setdefault(call.f_locals["cls"], call.f_locals["args"])
            if func is torch._C._set_grad_enabled:
                return None
        if kwargs and kwargs.get("generator", False) in (None, torch.default_generator):
            del kwargs["generator"]  # the overloads with a generator take no dynamic size
        if func is torch.Tensor.random_ and len(args) == 3:  # export cannot name `random_.from`
            return args[0].copy_(torch.randint_like(*args, **(kwargs or {})))
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.ndim == 0:
            self._drawn = result
        return result


def _call_of(function: str) -> FrameType | None:
    """The innermost running call of the function with this qualified name."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != function:
        frame = frame.f_back
    return frame


def check_backward(function: Any, traced: Sequence[Any]) -> None:
    """Refuse an autograd Function whose `backward` is not the derivative of its `forward`, such as
    a straight-through estimator. The two are compared on random operands."""
    if function is CheckpointFunction:
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            _compare_gradients(function, [_random_like(each) for each in traced])
    except Exception as error:  # the user's code may raise anything on these operands
        raise ModelError(
            f"{function.__name__} has a `backward` of its own that could not be shown to be the "
            "derivative of its `forward`, and only `forward` is exported. Write it with plain "
            "operators, and with detach() where gradients are to differ, as in "
            "x + (x.round() - x).detach()."
        ) from error


def _random_like(traced: Any) -> Any:
    if isinstance(traced, torch.SymInt | torch.SymFloat):
        return traced.node.hint
    if not isinstance(traced, torch.Tensor):
        return traced
    shape = [_random_like(size) for size in traced.shape]
    if traced.is_floating_point():
        return torch.randn(shape, requires_grad=traced.requires_grad)
    return torch.zeros(shape, dtype=traced.dtype)


def _compare_gradients(function: Any, operands: Sequence[Any]) -> None:
    trained = [x for x in operands if getattr(x, "requires_grad", False)]
    if not trained:
        return
    context: Any = FunctionCtx()
    context.needs_input_grad = [getattr(x, "requires_grad", False) for x in operands]
    first = [context] if function.setup_context is Function.setup_context else []

    def gradients(result: Any) -> Sequence[torch.Tensor]:
        results = result if isinstance(result, tuple) else (result,)
        floats = [y for y in results if isinstance(y, torch.Tensor) and y.is_floating_point()]
        loss: Any = sum((y.flatten() * torch.arange(y.numel()).cos()).sum() for y in floats)
        return torch.autograd.grad(loss, trained, materialize_grads=True)

    own, derived = function.apply(*operands), function.forward(*first, *operands)
    torch.testing.assert_close(
        gradients(own), gradients(derived), rtol=1e-3, atol=1e-4, equal_nan=True
    )
