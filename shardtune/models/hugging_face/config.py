"""Reads a Hugging Face model's `config.json`, and builds the model without its weights.

A configuration is checked against the limits below before transformers sees it, since some of its
classes make a list with an entry for each layer or label.
"""

from __future__ import annotations

import copy
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.configuration_utils import get_configuration_file

from opgraph.errors import ModelError
from opgraph.frontends.torch.skeleton import skeleton
from shardtune.common.quantities import format_bytes

CONFIG = "config.json"
MOST_LAYERS, MOST_LABELS, MOST_MODULES, MOST_BUFFER_BYTES = 512, 1_000_000, 50_000, 4 << 30

_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|(\w+_)?depths?")
_NAMES_CODE_OR_FILES = (
    *("attn_implementation", "experts_implementation", "transformers_weights"),
    *("auto_map", "configuration_files"),
)
"""With these keys, a configuration could ask for code from the hub, or for a pickle."""


def read_config(folder: Path) -> Any:
    """What `AutoConfig` makes of the file, without the keys that name code."""
    path = folder / CONFIG
    try:
        versions = json.loads(path.read_bytes()).get("configuration_files")
        if versions:
            path = folder / Path(get_configuration_file(versions)).name
        stored = json.loads(path.read_bytes(), object_hook=_without_code)
        _check(stored, path)
        with tempfile.TemporaryDirectory(prefix="shardtune-config-") as copied:
            Path(copied, CONFIG).write_text(json.dumps(stored))
            config = transformers.AutoConfig.from_pretrained(copied, trust_remote_code=False)
        config.name_or_path = str(folder)
        layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    except ModelError:
        raise
    except Exception as error:  # each class of configuration validates in its own way
        raise ModelError(f"cannot read '{path}': {error}") from error
    if layers == 0:
        raise ModelError(f"'{path}' gives the model no layers. It needs 1 to {MOST_LAYERS}.")
    return config


def _without_code(stored: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in stored.items() if not k.lstrip("_").startswith(_NAMES_CODE_OR_FILES)}


def _check(stored: dict[str, Any], path: Path) -> None:
    kind = stored.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"'{path}' has the model_type {kind!r}, which transformers "
            f"{transformers.__version__} does not know. A repository's own code is never run; "
            "build the model yourself, and give it as file.py:function."
        )
    if stored.get("quantization_config"):
        raise ModelError(f"'{path}' is of a quantised model, which is not supported.")
    for key, number in _numbers(stored, ""):
        name = key.rpartition(".")[2]
        if isinstance(number, float) and math.isnan(number):
            raise ModelError(f"'{path}' has {key} = NaN. Give it a number.")
        if _LAYERS.fullmatch(name) and not 0 <= number <= MOST_LAYERS:
            raise ModelError(
                f"'{path}' has {key} = {number}, but a model has 1 to {MOST_LAYERS} layers."
            )
        if name in ("num_labels", "num_classes") and not 0 <= number <= MOST_LABELS:
            raise ModelError(
                f"'{path}' has {key} = {number}, but a model has 0 to {MOST_LABELS:,} labels."
            )


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _numbers(each, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for each in value:
            yield from _numbers(each, key)
    elif isinstance(value, int | float):
        yield key, value


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from; else a language model, or the bare one."""
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return _for_config(kind, config)
    for mapping in (
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ModelError(f"the {CONFIG} of '{config.name_or_path}' names no class in `architectures`.")


def _for_config(kind: Any, config: Any) -> Any:
    """The Auto classes go by the configuration, and take only the task from the class. A Ministral
    is saved as a `MistralForCausalLM`, for example, and is built as a `MinistralForCausalLM`."""
    if kind.config_class is None or isinstance(config, kind.config_class):
        return kind
    saved, meant = (x.__name__.removesuffix("Config") for x in (kind.config_class, type(config)))
    other = getattr(transformers, meant + kind.__name__.removeprefix(saved), None)
    if other is None:
        raise ModelError(
            f"the {CONFIG} of '{config.name_or_path}' has the model_type '{config.model_type}', "
            f"which does not go with {kind.__name__} in its `architectures`. Correct one of them."
        )
    return other


def built(kind: Any, config: Any) -> nn.Module:
    """The model, with its parameters on the meta device. A first build has its buffers there too,
    so that one that is too large is refused before it takes any memory."""
    count = 0

    def counted(*_: object) -> None:
        nonlocal count
        count += 1
        if count > MOST_MODULES:
            raise ValueError(f"it has more than the limit of {MOST_MODULES:,} modules")

    try:
        with register_module_module_registration_hook(counted), torch.device("meta"):
            size = sum(buffer.nbytes for buffer in kind(copy.deepcopy(config)).buffers())
        if size > MOST_BUFFER_BYTES:
            limit = format_bytes(MOST_BUFFER_BYTES)
            raise ValueError(f"its buffers take {format_bytes(size)}, and the limit is {limit}")
        return skeleton(kind, config).train()
    except Exception as error:  # each class fails in its own way
        raise ModelError(
            f"cannot build {kind.__name__} from the {CONFIG} of '{config.name_or_path}': {error}"
        ) from error
