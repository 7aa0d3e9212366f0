"""Module hooks. A graph holds what a forward hook computes, and can do nothing else for a hook."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

from opgraph.frontends.torch.capture.refusals import Refusal
from opgraph.frontends.torch.forward.idioms import TraceableIdioms
from opgraph.frontends.torch.state import BACKWARD_HOOKS, FORWARD_HOOKS, Same, State

_TRUSTED = ("torch", "transformers", "peft", "diffusers", "accelerate")
"""These packages leave hooks in place that do nothing until a feature is used."""


@contextmanager
def watching_hooks(
    module: nn.Module, idioms: TraceableIdioms, differentiates: bool
) -> Iterator[None]:
    """In the block, a hook that a graph would drop is refused when its module is called.

    PyTorch's global hooks see only the user's modules, and not those that export makes.
    """
    owners = {id(owner) for owner in module.modules()}

    def watching(hook: Any, owner: nn.Module, *given: Any) -> Any:
        return _watched(idioms, hook, owner, *given) if id(owner) in owners else None

    with ExitStack() as undo:
        shared = [getattr(nn.modules.module, f"_global{name}") for name in FORWARD_HOOKS]
        own = [getattr(owner, name) for owner in module.modules() for name in FORWARD_HOOKS]
        for table in filter(None, (*shared, *own)):
            wrapped = {key: partial(watching, hook) for key, hook in table.items()}
            undo.enter_context(patch.dict(table, wrapped))

        everywhere = [getattr(nn.modules.module, f"_global{name}") for name in BACKWARD_HOOKS]
        for owner in module.modules() if differentiates else ():
            tables = (*everywhere, *(getattr(owner, name) for name in BACKWARD_HOOKS))
            if hooks := [hook for table in tables for hook in table.values()]:
                undo.enter_context(
                    owner.register_forward_pre_hook(partial(_refuse_backward, hooks[0]))
                )
        for table in filter(None, everywhere):
            undo.enter_context(patch.dict(table, clear=True))
        yield


def _refuse_backward(hook: Any, *given: Any) -> None:
    raise Refusal(
        f"the layer has the backward hook {_name(hook)}, which a graph would not call",
        "Remove the hook. To change a gradient, call register_hook on the tensor in `forward`, or "
        "use an autograd.Function.",
    )


def _watched(idioms: TraceableIdioms, hook: Any, owner: nn.Module, *given: Any) -> Any:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if origin.partition(".")[0] in _TRUSTED:
        return hook(owner, *given)

    def effects() -> list[object]:
        tables = vars(owner), owner._buffers, owner._parameters
        held = [value for table in tables for value in table.values()]
        return [idioms.writes, *map(Same, (*held, *tree_leaves(given)))]

    before, no_ops = effects(), idioms.no_ops
    result = hook(owner, *given)
    returns_given = any(result is each for each in given) and idioms.no_ops == no_ops
    if (result is None or returns_given) and effects() == before and not _keeps_activation(hook):
        raise Refusal(
            f"the hook {_name(hook)} only watches, and a graph would not call it",
            "Remove the hook, and return from `forward` what it looks at.",
        )
    return result


def _keeps_activation(hook: Any) -> bool:
    """`forward` may read it later. `repeating.py` judges what is left of it at the end."""
    tensors = State(hook).tensors.values()
    return any(is_fake(x) and not isinstance(x, nn.Parameter) for x in tensors)


def _name(hook: Any) -> str:
    function = getattr(hook, "func", hook)
    return f"'{getattr(function, '__qualname__', type(function).__name__)}'"
