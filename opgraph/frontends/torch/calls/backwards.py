"""Traces the backward of each autograd Function, and the hooks that change gradients.

Export sees only forward computations. So when `forward` ends, each backward is called on stand-ins
for its cotangents, as if it were more of the forward pass. Markers tell the importer which nodes
those are. `opgraph/ops/own_gradient.py` shows what becomes of them.
"""

from __future__ import annotations

import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from opgraph.build.rewrite import as_tuple
from opgraph.errors import ModelError
from opgraph.frontends.torch.calls import markers
from opgraph.frontends.torch.capture.refusals import Refusal, summary
from opgraph.frontends.torch.capture.saving import left_as_it_was
from opgraph.frontends.torch.capture.writes import may_have_gradient, writes
from opgraph.frontends.torch.draws import random_calls
from opgraph.frontends.torch.state import Same, State, changed
from opgraph.frontends.torch.tensors import named_tensors

_REMEDY = (
    "A backward or a hook may only compute gradients from tensors, with PyTorch's operators and "
    "without branching on their values."
)


@dataclass(frozen=True)
class _Backward:
    what: str
    """Such as "the backward of Reverse"."""
    results: Sequence[torch.Tensor]
    """The tensors whose gradients it is given."""
    run: Callable[..., Sequence[torch.Tensor | None]]
    code: Any
    """The user's objects that it may read."""


class _Context(FunctionCtx):
    """What a Function's methods are given as `ctx`."""

    to_save = dirty_tensors = non_differentiable = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(getattr(x, "requires_grad", False) for x in args)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


class OwnGradients(TorchFunctionMode):
    """Make it before export replaces the module's tensors. Inside `tracing`, run `forward` and
    then `trace_backwards`."""

    def __init__(self, module: nn.Module, is_training: bool) -> None:
        super().__init__()
        self._module, self._is_training = module, is_training
        self._names = {id(x): (name, x) for name, x in named_tensors(module)}
        self._parameter_hooks = _parameter_hooks(module) if is_training else {}
        self._backwards: list[_Backward] = []
        self._depth = 0
        """How many of the user's forwards and backwards are running."""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            # The mode is off while one of PyTorch's operators runs, and on other threads.
            if self in _get_current_function_mode_stack():
                return self._apply(function, args, kwargs)
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]

        # `Function.apply` leads here, even if the user has kept it under another name.
        _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
        try:
            with self:
                for name, hooks in self._parameter_hooks.items():
                    self._hook(attrgetter(name)(self._module), hooks, f"a hook on '{name}'")
                yield
        finally:
            del _SingleLevelFunction.apply  # type: ignore[attr-defined]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.register_hook and args[0].requires_grad:
            return self._register_hook(*args, **kwargs)
        if self._depth:
            if func is torch._C._set_grad_enabled:
                return _set_grad_unseen(*args)
            args, kwargs = tree_map_only(torch.Tensor, self._as_traced, (args, kwargs))
        return func(*args, **kwargs)

    def _as_traced(self, x: torch.Tensor) -> torch.Tensor:
        """A hook may hold the real parameter, which export would take for a constant."""
        return attrgetter(self._names[id(x)][0])(self._module) if id(x) in self._names else x

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """As in PyTorch, but export is not told, since the markers say where gradients flow."""
        before = torch.is_grad_enabled()
        _set_grad_unseen(False)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            _set_grad_unseen(before)

    def _apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        context = _Context(args)
        is_recorded = self._is_training and torch.is_grad_enabled()
        trained = [i for i, needs in enumerate(context.needs_input_grad) if needs and is_recorded]
        operands = [args[index].clone() for index in trained]
        with self._without_gradients():
            if function.setup_context is Function.setup_context:
                returned = function.forward(context, *args, **kwargs)
            else:
                returned = function.forward(*args, **kwargs)
                function.setup_context(context, args, returned)
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        live = [
            index
            for index, y in enumerate(outputs)
            if trained and may_have_gradient(y) and not _is_among(y, context.non_differentiable)
        ]
        results = [outputs[index] for index in live]
        marked = markers.FUNCTION(len(self._backwards), results, operands) if live else ()
        if live:
            run = partial(_run_backward, function, context, tuple(outputs), live, trained)
            code = function, tuple(vars(context).values())
            self._backwards.append(
                _Backward(f"the backward of {function.__name__}", results, run, code)
            )
        passed = dict(zip(live, marked, strict=True))
        for index, y in enumerate(outputs):
            if index in passed:
                is_dirty = _is_among(y, context.dirty_tensors)
                outputs[index] = y.copy_(passed[index]) if is_dirty else passed[index]
            elif may_have_gradient(y):
                outputs[index] = y.detach()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    def _register_hook(self, x: torch.Tensor, hook: Callable[..., Any]) -> RemovableHandle:
        hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        if self._is_training:
            if any(x is parameter for parameter in self._module.parameters()):
                raise ModelError(
                    "`forward` registers a hook on a parameter, so each step would have one more. "
                    "Register it once, outside `forward`."
                )
            self._hook(x, hooks, f"the hook {getattr(hook, '__qualname__', hook)}")
        return handle

    def _hook(self, x: torch.Tensor, hooks: dict[int, Any], what: str) -> None:
        markers.HOOK(len(self._backwards), x)
        self._backwards.append(_Backward(what, [x], partial(_run_hooks, hooks), hooks))

    def trace_backwards(self) -> None:
        code = [each.code for each in self._backwards]
        with left_as_it_was(code) as saved:
            with self._without_gradients():
                for number, backward in reversed(list(enumerate(self._backwards))):
                    self._trace(number, backward)
            before, drawer = saved.state.entries, saved.generators.drawn_from()
            paths = changed(before, State(code).entries) or _iterators_in_use(before)
        if drawer:
            raise ModelError(
                f"a backward or a hook draws random numbers from {drawer}, which a plan would "
                f"draw only once. {_REMEDY}"
            )
        if paths:
            raise ModelError(
                f"a backward or a hook keeps state in Python ({paths[0]}), which a plan would not "
                f"change. {_REMEDY} Remove a hook that only watches."
            )

    def _trace(self, number: int, backward: _Backward) -> None:
        """A backward that cannot be traced is refused only if the loss turns out to need it."""
        graph = markers.traced_graph()
        last = next(reversed(graph.nodes))
        given = [markers.COTANGENT(number, i, y).clone() for i, y in enumerate(backward.results)]
        gradients: Sequence[torch.Tensor | None] = [None]
        refusal = ""
        try:
            gradients = backward.run(*given)
        except Exception as error:  # the user's code may raise anything
            refusal = f"{backward.what} cannot be part of a plan: {_cause(error)}\n{_REMEDY}"
        added = set(takewhile(lambda node: node is not last, reversed(graph.nodes)))
        if any(random_calls(node.target, node.args, node.kwargs) for node in added):
            raise ModelError(
                f"{backward.what} draws random numbers. Draw them in `forward` instead."
            )
        if any(_writes_outside(node, added) for node in added):
            raise ModelError(
                f"{backward.what} writes to a tensor that it did not make, such as a buffer. "
                f"{_REMEDY}"
            )
        markers.BACKWARD(number, list(gradients), refusal)


def _parameter_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """A subclass of Parameter is a sharded one, whose hooks PyTorch itself calls."""
    plain = ((name, p) for name, p in module.named_parameters() if type(p) is nn.Parameter)
    trained = {name: p for name, p in plain if p.requires_grad}
    late = [name for name, p in trained.items() if p._post_accumulate_grad_hooks]
    if late:
        raise ModelError(
            f"'{late[0]}' has a hook that runs after its gradient is accumulated, which a plan "
            "cannot hold. Use register_hook, or register it after `parallelize`."
        )
    return {name: dict(p._backward_hooks) for name, p in trained.items() if p._backward_hooks}


def _set_grad_unseen(enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)


def _is_among(y: Any, tensors: Sequence[Any]) -> bool:
    return any(y is each for each in tensors)


def _run_backward(
    function: Any,
    context: _Context,
    outputs: Sequence[Any],
    live: Sequence[int],
    trained: Sequence[int],
    *given: torch.Tensor,
) -> list[torch.Tensor | None]:
    """As in PyTorch, an output without a gradient gets zeros, unless the context says otherwise."""
    zeros = getattr(context, "materialize_grads", True)
    cotangents = [
        torch.zeros_like(y) if zeros and isinstance(y, torch.Tensor) else None for y in outputs
    ]
    for index, g in zip(live, given, strict=True):
        cotangents[index] = g
    method = function.backward if function.vjp is Function.vjp else function.vjp
    gradients = as_tuple(method(context, *cotangents))
    if len(gradients) < len(context.needs_input_grad):
        raise ModelError(f"it gives {len(gradients)} gradients for more arguments than that")
    return [gradients[index] for index in trained]


def _run_hooks(hooks: dict[int, Any], g: torch.Tensor) -> list[torch.Tensor]:
    graph = markers.traced_graph()
    for hook in hooks.values():
        last = next(reversed(graph.nodes))
        result = hook(g)
        added = list(takewhile(lambda node: node is not last, reversed(graph.nodes)))  # noqa: B023
        if result is None and not any(writes(node.target) for node in added):
            raise ModelError(
                "it only watches the gradient, and a plan would not call it. Remove it"
            )
        g = g if result is None else result
    return [g]


def _cause(error: Exception) -> str:
    cause = f"{summary(error)}."
    if isinstance(error, Refusal):
        cause = "it runs autograd itself." if "gradients inside" in error.cause else f"{error}."
    elif isinstance(error, ModelError):
        cause = f"{error}."
    elif "DataDependent" in type(error).__name__:
        cause = "it branches on, or takes a size from, the values of a tensor."
    return cause + markers.users_lines(traceback.extract_tb(error.__traceback__))


def _iterators_in_use(state: dict[str, Any]) -> list[str]:
    """An iterator's position cannot be read, so any that the code could advance counts as state."""
    if not any(path.endswith(": next") for path in state):
        return []
    return [p for p, x in state.items() if isinstance(x, Same) and isinstance(x.target, Iterator)]


def _writes_outside(node: fx.Node, added: set[fx.Node]) -> bool:
    """Whether the node writes to a tensor that is, or is a view of, one from before `added`."""
    if not writes(node.target):
        return False
    written: Any = node.kwargs.get("out", node.args[0])
    while isinstance(written, fx.Node) and written in added:
        if not (writes(written.target) or getattr(written.target, "is_view", False)):
            return False
        written = written.args[0]
    return True
