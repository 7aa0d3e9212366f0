"""Sends the definitions of a user's PyTorch operators to the devices, which know only their names.

As with any function that Ray sends, one from a module that can be imported travels as the module's
name, and one from a script or a notebook travels whole. The definitions come from this process. A
stored run has no say in which module is imported.
"""

from __future__ import annotations

import importlib
import inspect
import io
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from ray import cloudpickle
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton

from opgraph.ops.torch_kernel import operator_named


def definitions(targets: Iterable[str]) -> bytes:
    """A pickle that registers these operators in the process that loads it."""
    names = [operator_named(target).name() for target in targets]
    rules = (singleton.find(name).fake_impl.kernel for name in names if name not in OPDEFS)
    modules = [_module_of(rule.func) for rule in rules if rule]
    file = io.BytesIO()
    _Pickler(file).dump(
        [*(OPDEFS[name] for name in names if name in OPDEFS), *filter(None, modules)]
    )
    return file.getvalue()


def _module_of(function: Callable[..., Any]) -> Any:
    """The module that defines the function, if a device can import it."""
    name = inspect.unwrap(function).__module__
    module = sys.modules.get(name)
    return module if name != "__main__" and getattr(module, "__spec__", None) else None


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, CustomOpDef):
            return super().reducer_override(item)
        module = _module_of(item._init_fn)
        if module:
            return _imported, (module.__name__, item._qualname)
        kernels = {
            device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
            for device, wrapper in item._backend_fns.items()
        }
        # The functions come second, because they may refer to the operator itself.
        functions = kernels, item._backward_fn, item._setup_context_fn
        return _declared, (item._qualname, item._schema), functions, None, None, _implement


def _imported(module: str, name: str) -> CustomOpDef:
    importlib.import_module(module)
    return OPDEFS[name]


def _declared(name: str, schema: str) -> CustomOpDef:
    namespace, _, operator = name.partition("::")
    return CustomOpDef(namespace, operator, schema, torch.empty)


def _implement(op: CustomOpDef, functions: tuple[Mapping[Any, Any], Any, Any]) -> None:
    kernels, backward, setup_context = functions
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    if backward:
        op.register_autograd(backward, setup_context=setup_context)
