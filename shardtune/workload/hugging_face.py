"""`hf:NAME_OR_FOLDER`: a model of the `transformers` library, from its configuration.

Only classes of that library are built, and only safetensors files are read, so nothing that a
repository holds is run.
"""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

from opgraph.errors import ModelError
from opgraph.frontends.torch.skeleton import skeleton
from opgraph.frontends.torch.tensors import held_tensors, to_numpy
from opgraph.ir.sources import InMemory
from shardtune.common.files import user_path
from shardtune.workload.torch_model import ModuleModel

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_NAMES_CODE_OR_FILES = ("attn_implementation", "experts_implementation", "transformers_weights")
"""With these keys, a configuration could ask for a kernel from the hub, or for a pickle."""


class _Repository:
    """A folder, or a repository on the hub, of which only what is needed is downloaded."""

    def __init__(self, name: str) -> None:
        folder = user_path(name)
        self._local = folder.is_dir()
        self.name = str(folder.absolute()) if self._local else name
        self.config = self._read_config()
        self.kind = self._model_class()

    def _folder(self, *patterns: str) -> Path:
        if self._local:
            return Path(self.name)
        try:
            return Path(snapshot_download(self.name, allow_patterns=[_CONFIG, *patterns]))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"'{self.name}' is not a folder, and cannot be fetched from the Hugging Face Hub: "
                f"{cause}"
            ) from error

    def _read_config(self) -> Any:
        path = self._folder() / _CONFIG
        try:
            stored = json.loads(path.read_bytes(), object_hook=_without_code)
            kind = stored.get("model_type")
            if kind not in transformers.CONFIG_MAPPING:
                raise ModelError(
                    f"'{path}' has the model_type {kind!r}, which transformers "
                    f"{transformers.__version__} does not know. A repository's own code is never "
                    "run; build the model yourself, and give it as file.py:function."
                )
            if stored.get("quantization_config"):
                raise ModelError(f"'{self.name}' is quantised, which is not supported.")
            return transformers.CONFIG_MAPPING[kind].from_dict(stored)
        except ModelError:
            raise
        except Exception as error:  # each class of configuration validates in its own way
            raise ModelError(f"cannot read '{path}': {error}") from error

    def _model_class(self) -> Any:
        """The class that the checkpoint was saved from; else a language model, or the bare one."""
        for name in self.config.architectures or ():
            kind = getattr(transformers, str(name), None)
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind
        for mapping in (
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        ):
            if type(self.config) in mapping:
                return mapping[type(self.config)]
        raise ModelError(f"the {_CONFIG} of '{self.name}' names no class in `architectures`.")

    @cached_property
    def _state(self) -> dict[str, torch.Tensor]:
        """transformers renames a checkpoint's tensors as its class needs, and maps the files. It
        draws the tensors that a checkpoint lacks, such as a new head, so the seed is fixed."""
        folder = self._folder(_WEIGHTS, _INDEX, "model-*.safetensors")
        if not (folder / _WEIGHTS).exists() and not (folder / _INDEX).exists():
            raise ModelError(
                f"'{self.name}' has no {_WEIGHTS}. Weights in other files are pickles, which can "
                "run code, so they are not read. Without weights, search with --predict-only."
            )
        try:
            if (folder / _INDEX).exists():
                shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
                if not all(shard.endswith(".safetensors") for shard in shards):
                    raise ValueError(f"{_INDEX} lists files that are not safetensors")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return self.kind.from_pretrained(
                    folder, config=self.config, use_safetensors=True, dtype="auto"
                ).state_dict()
        except Exception as error:  # safetensors and transformers have many kinds of error
            raise ModelError(f"cannot read the weights of '{self.name}': {error}") from error

    def read(self, name: str) -> np.ndarray:
        return to_numpy(self._state[name])


def _without_code(stored: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in stored.items() if not k.lstrip("_").startswith(_NAMES_CODE_OR_FILES)}


def hub_model(name: str, predict_only: bool) -> ModuleModel:
    """Its weights are not touched until a value is needed, which a prediction never does."""
    repository = _Repository(name)
    try:
        module = skeleton(repository.kind, repository.config).train()
    except Exception as error:
        kind = repository.kind.__name__
        raise ModelError(f"cannot build {kind} from the {_CONFIG} of '{name}': {error}") from error
    held = {
        path: replace(each, source=InMemory(partial(repository.read, each.name)))
        if each.saved
        else each
        for path, each in held_tensors(module).items()
    }
    short, reference = Path(repository.name).name, f"hf:{repository.name}"
    return ModuleModel(held, short, reference, module=module, hashes_values=not predict_only)
