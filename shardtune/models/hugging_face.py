"""`hf:NAME_OR_FOLDER`: a model of the `transformers` library, from its configuration.

Only classes of that library are built, and only safetensors files are read, so nothing that a
repository holds is run.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from opgraph.errors import ModelError
from opgraph.frontends.torch.skeleton import skeleton
from opgraph.frontends.torch.tensors import Held, held_tensors, to_numpy
from opgraph.ir.sources import Deferred, InMemory, Source
from shardtune.common.digests import remembered_digest
from shardtune.common.files import user_path
from shardtune.models.torch_model import ModuleModel
from shardtune.storage.checkpoints.hugging_face_names import names_in_files
from shardtune.storage.checkpoints.reader import StoredTensors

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

    def folder(self, *patterns: str) -> Path:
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
        path = self.folder() / _CONFIG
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


@dataclass(eq=False)
class _Weights:
    """A repository's tensors. Nothing is downloaded or opened until one of them is needed."""

    repository: _Repository
    module: Any
    held: Mapping[str, Held]

    @cached_property
    def folder(self) -> Path:
        folder = self.repository.folder(_WEIGHTS, _INDEX, "model-*.safetensors")
        if not (folder / _WEIGHTS).exists() and not (folder / _INDEX).exists():
            raise ModelError(
                f"'{self.repository.name}' has no {_WEIGHTS}. Weights in other files are pickles, "
                "which can run code, so they are not read. Without weights, search with "
                "--predict-only."
            )
        with self._reading():
            if (folder / _INDEX).exists():
                shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
                if not all(shard.endswith(".safetensors") for shard in shards):
                    raise ValueError(f"{_INDEX} lists files that are not safetensors")
        return folder

    @cached_property
    def _in_files(self) -> dict[str, Source]:
        """The tensors that lie in a file just as the module needs them, by their first names."""
        folder, found = self.folder, {}
        with self._reading():
            stored = StoredTensors.open(folder)
            for name, key in names_in_files(self.module, stored.shapes).items():
                held = self.held.get(name)
                is_wanted = held and (name == held.name or held.name not in found)
                if held and is_wanted and stored.shapes[key] == held.shape:
                    [(_, found[held.name])] = stored.source(key).pieces
        return found

    @cached_property
    def _loaded(self) -> dict[str, torch.Tensor]:
        """For the others. transformers rearranges tensors as its class needs them, and draws those
        that a checkpoint lacks, such as a new head, so the seed is fixed."""
        folder, repository = self.folder, self.repository
        with self._reading(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return repository.kind.from_pretrained(
                folder, config=repository.config, use_safetensors=True, dtype="auto"
            ).state_dict()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # safetensors and transformers have many kinds of error
            name = self.repository.name
            raise ModelError(f"cannot read the weights of '{name}': {error}") from error

    def source(self, name: str) -> Source:
        return self._in_files.get(name) or InMemory(lambda: to_numpy(self._loaded[name]))


@dataclass(kw_only=True)
class _HubModel(ModuleModel):
    weights: _Weights

    def digest(self) -> str:
        if not self.hashes_values:
            return super().digest()
        folder = self.weights.folder
        files = [folder / _CONFIG, *folder.glob(_INDEX), *folder.glob("*.safetensors")]
        what = f"state dict under transformers {transformers.__version__}"
        return remembered_digest(what, sorted(files), super().digest)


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
    if repository.config.dtype in (torch.bfloat16, torch.float16):
        dtype = repository.config.dtype  # `from_pretrained` would give the parameters this dtype.
    else:
        dtype = torch.float32
    weights = _Weights(repository, module, held_tensors(module))
    held = {
        path: replace(each, source=Deferred(partial(weights.source, each.name)))
        if each.saved
        else each
        for path, each in weights.held.items()
    }
    parameters = dict(module.named_parameters(remove_duplicate=False))
    held |= {
        path: replace(held[path], dtype=dtype)
        for path, parameter in parameters.items()
        if parameter.dtype == torch.float32
    }
    short, reference = Path(repository.name).name, f"hf:{repository.name}"
    return _HubModel(
        held, short, reference, module=module, hashes_values=not predict_only, weights=weights
    )
