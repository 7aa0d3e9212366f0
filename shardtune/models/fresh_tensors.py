"""First values for new tensors on the meta device, drawn as transformers or peft draws them."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from opgraph.errors import ModelError
from opgraph.frontends.torch.tensors import named_tensors
from opgraph.names import some_of
from shardtune.models.stored_weights import hugging_face_models


def fresh_tensors(
    module: nn.Module, names: Collection[str], dtype: torch.dtype | None = None
) -> dict[str, torch.Tensor]:
    """The module is left as it is: the libraries work on a copy that has memory for just these.

    They begin as NaN, which shows the ones that no library has initialised.
    """
    if not names:
        return {}
    twin = copy.deepcopy(module, _stand_ins(module, names, dtype))
    tensors = {name: x for name, x in named_tensors(twin) if name in names}
    with torch.no_grad():
        for _, model in hugging_face_models(twin):
            for layer in model.modules():
                layer._is_hf_initialized = False
            model.initialize_weights()
        _initialise_adapters(twin)
        is_peft = any(hasattr(layer, "peft_config") for layer in twin.modules())
        for layer in [] if is_peft else twin.modules():
            if any(map(_is_unset, layer.parameters(recurse=False))):
                getattr(layer, "reset_parameters", lambda: None)()
    unset = [name for name, x in tensors.items() if _is_unset(x)]
    if unset:
        raise ModelError(
            f"{some_of(unset)} are new and on the meta device, and their first values cannot be "
            "drawn here. Create them on the CPU or, if they are computed from the base model's "
            "weights, load that model first."
        )
    return {name: x.detach() for name, x in tensors.items()}


def _is_unset(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and bool(tensor.isnan().any())


def _stand_ins(
    module: nn.Module, names: Collection[str], dtype: torch.dtype | None
) -> dict[int, Any]:
    tensors = dict(named_tensors(module))
    wanted, stand_ins = {id(tensors[name]) for name in names}, {}
    for x in tensors.values():
        if id(x) not in wanted:
            values = torch.empty_like(x, device="meta")
        elif x.is_floating_point():
            values = torch.full(x.shape, math.nan, dtype=dtype or x.dtype, device="cpu")
        else:
            values = torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        stand_ins[id(x)] = nn.Parameter(values, False) if isinstance(x, nn.Parameter) else values
    return stand_ins


def _initialise_adapters(twin: nn.Module) -> None:
    """transformers has taken the adapters for ordinary layers, so they start as NaN again."""
    layers: list[Any] = list(twin.modules())
    configs: Any = next((vars(x)["peft_config"] for x in layers if "peft_config" in vars(x)), {})
    for layer in layers:
        for part in getattr(type(layer), "adapter_layer_names", ()):
            for x in getattr(layer, part, nn.Module()).parameters():
                x.fill_(math.nan)
        for adapter, config in configs.items():
            how = getattr(config, "init_lora_weights", None)
            if hasattr(type(layer), "reset_lora_parameters") and how in (True, False, "gaussian"):
                if how is False and adapter in layer.lora_A:  # peft leaves them as `nn.Linear` does
                    layer.lora_A[adapter].reset_parameters()
                    layer.lora_B[adapter].reset_parameters()
                layer.reset_lora_parameters(adapter, how)
            elif hasattr(type(layer), "reset_ia3_parameters") and config.init_ia3_weights:
                layer.reset_ia3_parameters(adapter)
