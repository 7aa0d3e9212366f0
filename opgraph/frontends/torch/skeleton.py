"""Hugging Face models without their parameters' values, but with those of their buffers."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

_INITIALIZED = "_is_hf_initialized"
"""transformers draws no values for a tensor with this mark. Drawing is slow even without data."""
_LARGEST_EMPTY = 1 << 30


class _LargeOnMeta(TorchFunctionMode):
    """A parameter is first made as an empty tensor, and one stack of experts may be larger than the
    machine's memory. No buffer begins as so large an empty tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            absent = func(*args, **{**(kwargs or {}), "device": "meta"})
            if absent.nbytes > _LARGEST_EMPTY:
                return absent
        return func(*args, **(kwargs or {}))


def is_hugging_face(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def skeleton(kind: Any, config: Any) -> nn.Module:
    """A model of this class whose parameters are on the meta device. Its buffers are computed as
    usual, since no checkpoint holds those such as rotary frequencies."""

    made: list[nn.Parameter] = []

    def to_meta(owner: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta:  # A weight that is being tied must stay the same object.
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        setattr(parameter, _INITIALIZED, True)
        made.append(parameter)
        return parameter

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.device("cpu"), _LargeOnMeta(), torch.random.fork_rng(devices=[]):
        module = kind(copy.deepcopy(config))
    for parameter in made:
        vars(parameter).pop(_INITIALIZED, None)
    return module


def recomputed_buffers(module: nn.Module) -> dict[int, torch.Tensor]:
    """Values for the meta buffers of the Hugging Face models in `module` that no checkpoint
    holds, by the `id` of each buffer."""
    if not is_hugging_face(module):
        return {k: v for child in module.children() for k, v in recomputed_buffers(child).items()}
    saved = module.state_dict(keep_vars=True)
    lacking = {n: x for n, x in module.named_buffers() if x.is_meta and n not in saved}
    if not lacking:
        return {}
    real = dict(skeleton(type(module), module.config).named_buffers())
    return {id(x): real[name] for name, x in lacking.items() if name in real}
