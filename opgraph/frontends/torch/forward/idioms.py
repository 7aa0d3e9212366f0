"""Common idioms that export refuses, or that it traces with another meaning."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from opgraph.frontends.torch.calls.losses import (
    are_selected,
    ctc_loss,
    padded_targets,
    selected_loss,
)
from opgraph.frontends.torch.calls.markers import depends_on_data, note_line
from opgraph.frontends.torch.calls.raising import answer_without_raising
from opgraph.frontends.torch.capture.refusals import Refusal
from opgraph.frontends.torch.capture.slots import node_of, not_a_parameter
from opgraph.frontends.torch.capture.writes import overwritten

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__")
_WRITES = re.compile(r"[^_]_$|^__(set|setitem|i(add|sub|mul|truediv|div|pow|and|or))__$|_hook$")
_FOR_EACH = re.compile(r"_foreach_((add|sub|mul|div|lerp|copy|zero|clamp_min|clamp_max)_?)")
_INIT = torch.nn.init.__name__
_IS_BELOW = {"lt": True, "le": True, "gt": False, "ge": False}


class TraceableIdioms(TorchFunctionMode):
    """Sees each call of PyTorch that the model makes, before export does.

    - `x.data` becomes `x.detach()`, and after `x.data = new` the graph goes on with `new`.
    - LayerDrop skips a layer `if torch.rand([]) < rate`. At the usual rate of 0 it never does.
    - `nn.TransformerEncoder` looks at a mask's values to see whether it is causal. It is told no,
      and so applies the mask as it is.
    - BatchNorm with `momentum=None` and an embedding with `max_norm` are computed with tensors.
    - `inference_mode` is traced as `no_grad`, and a `_foreach` operator one tensor at a time.
    - A branch on a tensor that only raises an error becomes an assertion.
    - The CTC loss and the losses of `x[mask]` become calls that export can trace.
    - A call with a data-dependent result gets its line noted, for the errors of the importer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        """How many calls have changed a tensor."""
        self.no_ops = 0
        """How many others have returned their operand, as `x.float()` may."""
        self.last_read: fx.Node | None = None
        """The last tensor whose values Python asked for."""
        self.elsewhere: dict[int, tuple[str, Tensor | None]] = {}
        """By `id`, the real tensors that lists or closures hold: the path of each, and the fake
        tensor to use in its place if it is also one of the module's own."""
        self._drawn: Tensor | None = None
        self._decided: tuple[Tensor | None, bool] = None, False
        self._batches: Tensor | None = None
        self._selected: tuple[Any, ...] = (None,)
        """The result of the last `masked_select`, and its operands."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else None
        if self.elsewhere:
            args, kwargs = tree_map_only(Tensor, self._traced, (args, kwargs))
        _refuse_autograd(func)
        if name in _READS:
            self.last_read = node_of(args[0])
            if (answer := self._known(name, args[0])) is not None:
                return answer
        # Export sees neither `inference_mode` nor the `no_grad` within a function of `nn.init`.
        is_unseen = torch.is_inference_mode_enabled() or getattr(func, "__module__", "") == _INIT
        if is_unseen and func is not torch._C._set_grad_enabled:
            with torch.inference_mode(False), torch.no_grad():
                result = self._call(func, args, kwargs)
        else:
            result = self._call(func, args, kwargs)
        if _WRITES.search(name) or kwargs.get("inplace") or kwargs.get("out") is not None:
            self.writes += 1
        elif args and result is args[0]:
            self.no_ops += 1
            if not is_fake(result):  # Our copy must not take the place of the user's tensor.
                result = first
        self._note_draw(name, args, result)
        if name == "masked_select" and not kwargs:
            self._selected = (result, *args)
        if name == "_assert_async" or depends_on_data(result):
            note_line()
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func == _GET_DATA:
            return args[0].detach()
        if func == _SET_DATA:
            return _assign_data(*args)
        if match := _FOR_EACH.fullmatch(getattr(func, "__name__", "")):
            lists = [x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args]
            return [getattr(x, match[1])(*rest, **kwargs) for x, *rest in zip(*lists, strict=True)]
        if func is F.batch_norm and self._batches is not None:
            batches, self._batches = self._batches, None
            return _cumulative_batch_norm(batches, *args, **kwargs)
        if func in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
            _limit_norms(args[0], args[1], kwargs["max_norm"], kwargs["norm_type"])
            kwargs = kwargs | {"max_norm": None}
        if func is F.ctc_loss:
            log_probs, targets, steps, lengths = args
            if targets is self._selected[0] and self._selected[1].ndim == 2:
                targets = padded_targets(self._selected[1], self._selected[2], lengths)
            return ctc_loss(log_probs, targets, steps, lengths, **kwargs)
        if getattr(func, "__module__", "") == F.__name__ and are_selected(args[:2]):
            return selected_loss(func, *args, **kwargs)
        if kwargs.get("generator", False) in (None, torch.default_generator):
            del kwargs["generator"]  # the overloads with a generator take no dynamic size
        if func is torch.Tensor.random_ and len(args) == 3:  # export cannot name `random_.from`
            return args[0].copy_(torch.randint_like(*args, **kwargs))
        return func(*args, **kwargs)

    def _traced(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.elsewhere:
            return tensor
        path, fake = self.elsewhere[id(tensor)]
        if fake is None:
            if tensor.requires_grad and torch.is_grad_enabled():
                raise not_a_parameter(path)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                fake = tensor.detach().to("cpu", copy=True)  # A write would reach the real one.
            self.elsewhere[id(tensor)] = path, fake
        return fake

    def _known(self, name: str, tensor: Tensor) -> bool | float | None:
        """The answer to a question about a tensor's values, if it can be given without them."""
        if name in ("__bool__", "item") and tensor is self._decided[0]:
            return self._decided[1]
        if name == "__bool__" and _call_of("_detect_is_causal_mask"):
            return False
        if name == "__float__" and _call_of("_BatchNorm.forward"):
            self._batches = tensor
            return 1.0
        return answer_without_raising(tensor) if name == "__bool__" else None

    def _note_draw(self, name: str, args: Any, result: Any) -> None:
        """A number from `torch.rand` is above 0 and below 1."""
        if name == "rand":
            self._drawn = result
        elif name.strip("_") in _IS_BELOW and args[0] is self._drawn:
            bound = args[1] if len(args) > 1 else None
            if isinstance(bound, int | float) and not 0 < bound < 1:
                self._decided = result, _IS_BELOW[name.strip("_")] == (bound >= 1)
        elif name == "item" and args[0] is self._drawn and isinstance(result, torch.SymFloat):
            torch._check(result > 0.0)
            torch._check(result < 1.0)


def _refuse_autograd(func: Any) -> None:
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        raise Refusal(
            "it computes gradients inside `forward`, and a graph has only one backward pass",
            "Write that derivative with plain operators, or leave the term out of the loss.",
        )
    if func is Tensor.retain_grad:
        raise Refusal(
            "it calls retain_grad, and a graph keeps no gradients of activations",
            "Remove that call, or the hook that makes it.",
        )


def _assign_data(tensor: Tensor, new: Tensor) -> None:
    """The tensor keeps its place in autograd. Views that were made before keep the old values."""
    if new.dtype != tensor.dtype or new.shape != tensor.shape:
        raise Refusal(
            "it assigns a tensor of another shape or dtype to `.data`",
            "Make that change before training, or use a new variable for the result.",
        )
    with torch.enable_grad():
        result = overwritten(tensor, new.detach()) if tensor.requires_grad else new.detach().clone()
    if mode := get_proxy_mode():
        set_proxy_slot(tensor, mode.tracer, get_proxy_slot(result, mode.tracer))


def _cumulative_batch_norm(batches: Tensor, x: Tensor, *running: Tensor, **options: Any) -> Tensor:
    """With a momentum of 1, which the layer was led to pass, the copies get the batch's own."""
    of_batch: list[Any] = [each.clone() for each in running]
    y = F.batch_norm(x, *of_batch, **options)
    for average, new in zip(running, of_batch, strict=True):
        average.add_((new.detach() - average) / batches)
    return y


def _limit_norms(indices: Tensor, table: Tensor, limit: float, order: float) -> None:
    table = table.detach()
    norms = torch.linalg.vector_norm(table, order, dim=1)
    indices = indices.flatten().long()
    uses = torch.zeros_like(norms).scatter_add(
        0, indices, torch.ones_like(indices, dtype=norms.dtype)
    )
    table.mul_(torch.where((uses > 0) & (norms > limit), limit / (norms + 1e-7), 1.0)[:, None])


def _call_of(function: str) -> FrameType | None:
    """The innermost running call of the function with this qualified name."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != function:
        frame = frame.f_back
    return frame
