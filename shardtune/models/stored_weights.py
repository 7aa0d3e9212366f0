"""Matches a module's tensors with those in files. Importing this file imports torch.

Files must account for every tensor of the state dict. The exceptions are tensors that are plainly
new: adapters, and a head of which the files have nothing.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from opgraph.errors import ModelError, RunError
from opgraph.frontends.torch.skeleton import is_hugging_face
from opgraph.frontends.torch.tensors import OwnedTensors
from opgraph.ir.dims import format_shape
from opgraph.ir.sources import Shape
from opgraph.names import some_of
from opgraph.structure.layers import LAYER_NUMBER
from shardtune.storage.checkpoints.reader import StoredTensors

if TYPE_CHECKING:
    from shardtune.storage.checkpoints.hugging_face_names import Converted

logger = logging.getLogger(__name__)

_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
"""What peft puts into the name of a tensor whose layer it has wrapped."""
_ADAPTER = re.compile(r"(^|[._])(lora|adapters?|ia3|prompt_encoder)([._]|$)", re.IGNORECASE)
_HEAD = re.compile(r"(\w+_)?(head|classifier)|fc|score")


@dataclass(frozen=True)
class Matched:
    found: Mapping[str, str | Converted]
    """By each tensor's first name: its name in the files, or how it is made from theirs."""
    new: list[str]
    """The tensors that the files rightly lack."""


def match_weights(module: nn.Module, owned: OwnedTensors, stored: StoredTensors) -> Matched:
    """Refuse files that are not those of this module, and name the tensors that are new."""
    located = _locate(module, owned, stored)
    if not located:
        raise RunError(f"'{stored.path}' holds none of the module's tensors.")
    used = _keys_in(located)
    unused = [key for key in stored.shapes if key not in used]
    heads = _head_tensors(module, owned, stored)
    found: dict[str, str | Converted] = {}
    for name, each in located.items():
        shape = _shape_of(each, stored)
        if shape == owned[name].shape:
            found.setdefault(owned[name].name, each)
        elif not (name in heads and _counts_classes(name, shape, owned[name].shape)):
            sizes = f"{format_shape(shape)}, not {format_shape(owned[name].shape)}"
            raise RunError(f"'{name}' in '{stored.path}' has shape {sizes}.")
    if not stored.is_checkpoint and not any(hugging_face_models(module)):
        _check_depth(owned, unused, stored)
    lacking = [n for n, x in owned.items() if x.saved and n == x.name and n not in found]
    lacking = [name for name in lacking if not _is_left_to_the_module(name, owned, stored)]
    # A layer of which the files have a part is not new.
    loaded = {_owner(name) for name in found}
    adapters = set() if any(map(_ADAPTER.search, unused)) else set(adapter_tensors(module, owned))
    new = [n for n in lacking if n in adapters or (n in heads and _owner(n) not in loaded)]
    if len(new) < len(lacking):
        others = f" It has {some_of(unused, 3)}, which the module lacks." if unused else ""
        raise ModelError(
            f"'{stored.path}' lacks {some_of([name for name in lacking if name not in new])}."
            f"{others} Give the weights of this very model: only adapters and a head may be new."
        )
    if new:
        logger.warning("%s are not in '%s', and start as new tensors.", some_of(new), stored.path)
    return Matched(found, new)


def hugging_face_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers in a module, each with the prefix of its names."""
    if is_hugging_face(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from hugging_face_models(child, f"{prefix}{name}.")


def adapter_tensors(module: nn.Module, owned: OwnedTensors) -> Iterator[str]:
    """Those in peft's layers that are not the wrapped layer's, and those that are named so."""
    prefixes = tuple(
        f"{path}.{name}."
        for path, layer in module.named_modules()
        for name in getattr(type(layer), "adapter_layer_names", ())
    )
    return (name for name in owned if name.startswith(prefixes) or _ADAPTER.search(name))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _keys_in(located: Mapping[str, str | Converted]) -> set[str]:
    return {key for x in located.values() for key in ([x] if isinstance(x, str) else x.keys)}


def _shape_of(found: str | Converted, stored: StoredTensors) -> Shape:
    return stored.shapes[found] if isinstance(found, str) else found.shape


def _locate(
    module: nn.Module, owned: OwnedTensors, stored: StoredTensors
) -> dict[str, str | Converted]:
    plain = {name: _WRAPPED.sub("", name) for name in owned}
    direct: dict[str, str | Converted] = {
        name: key for name in owned for key in (plain[name], name) if key in stored.shapes
    }
    models = list(hugging_face_models(module))
    if stored.is_checkpoint or not models or _is_a_state_dict(owned, stored):
        return direct
    from shardtune.storage.checkpoints.hugging_face_names import tensors_in_files

    located: dict[str, str | Converted] = {}
    state = module.state_dict(keep_vars=True)
    for prefix, model in models:
        keys = {key.removeprefix(prefix): key for key in stored.shapes if key.startswith(prefix)}
        names = {
            n: plain[n].removeprefix(prefix) for n in state if n in owned and n.startswith(prefix)
        }
        wanted = {inner: state[name] for name, inner in names.items()}
        found = tensors_in_files(model, wanted, keys, stored)
        if not found and len(models) == 1:  # These are the files of the inner model alone.
            found = tensors_in_files(model, wanted, {key: key for key in stored.shapes}, stored)
        located |= {name: found[inner] for name, inner in names.items() if inner in found}
    used = _keys_in(located)
    exact = {name: key for name, key in direct.items() if key not in used and owned[name].saved}
    return exact | located | {name: key for name, key in exact.items() if plain[name] != key}


def _is_a_state_dict(owned: OwnedTensors, stored: StoredTensors) -> bool:
    """A lone file that has each tensor under the module's name, as `--save-model` writes it."""
    name = stored.path.name
    present = {each.name for alias, each in owned.items() if alias in stored.shapes}
    is_complete = all(each.name in present for each in owned.values() if each.saved)
    return is_complete and name.endswith(".safetensors") and name != "model.safetensors"


def _head_tensors(module: nn.Module, owned: OwnedTensors, stored: StoredTensors) -> set[str]:
    """The tensors that a new task may have added on top of the stored model."""
    if stored.is_checkpoint:
        return set()
    models = list(hugging_face_models(module))
    if len(models) != 1:
        return {name for name in owned if _HEAD.fullmatch(name.partition(".")[0])}
    [(prefix, model)] = models
    base = f"{model.base_model_prefix}."
    has_base = model.base_model is not model
    output_layer = model.get_output_embeddings()
    # Files of a model with a head have the prefix. If they lack its output layer, they are damaged.
    had_a_head = any(key.startswith(base) for key in stored.shapes)
    required = tuple(
        f"{path}." for path, layer in model.named_modules() if layer is output_layer and had_a_head
    )
    optional = model._keys_to_ignore_on_load_missing or ()

    def is_head(name: str) -> bool:
        if not name.startswith(prefix):
            return not any(key.startswith(prefix) for key in stored.shapes)
        inner = name.removeprefix(prefix)
        if inner.startswith(required):
            return _owner(inner).count(".") > 0  # It is a part of a larger head, which may be new.
        if "pooler" in inner.split(".")[:2] or any(re.search(each, inner) for each in optional):
            return True
        return not inner.startswith(base) if has_base else bool(_HEAD.fullmatch(_owner(inner)))

    return set(filter(is_head, owned))


def _counts_classes(name: str, stored: Shape, wanted: Shape) -> bool:
    """Whether a head differs only in its number of classes. A vocabulary's size is not that."""
    is_for_tokens = re.search(r"lm_head|decoder|predictions|embed", name)
    return stored[1:] == wanted[1:] and not is_for_tokens


def _is_left_to_the_module(name: str, owned: OwnedTensors, stored: StoredTensors) -> bool:
    """A checkpoint leaves out what training did not change."""
    aliases = (alias for alias, each in owned.items() if each.name == name)
    return any(stored.contents.leaves_out(alias, owned[name].trainable) for alias in aliases)


def _check_depth(owned: OwnedTensors, unused: list[str], stored: StoredTensors) -> None:
    kinds = {LAYER_NUMBER.sub("*", name) for name in owned}
    extra = [key for key in unused if key not in owned and LAYER_NUMBER.sub("*", key) in kinds]
    if extra:
        raise RunError(
            f"'{stored.path}' is of a model with more layers: the module lacks {some_of(extra)}."
        )
