"""`hf:NAME_OR_FOLDER`: a model of the `transformers` library, from its configuration.

Only classes of that library are built, and only safetensors files are read, so nothing that a
repository holds is run.
"""

from __future__ import annotations

import glob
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
from opgraph.frontends.torch.tensors import HALVES, OwnedTensor, owned_tensors, to_numpy
from opgraph.ir.dims import Sizes
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Deferred, InMemory, Source
from shardtune.common.digests import remembered_digest
from shardtune.common.files import user_path
from shardtune.models.fresh_tensors import fresh_tensors
from shardtune.models.hugging_face.config import CONFIG, built, model_class, read_config
from shardtune.models.lora import with_peft
from shardtune.models.repeated_layers import imported_by_kinds
from shardtune.models.seeds import fixed_seed
from shardtune.models.stored_weights import Matched, match_weights
from shardtune.models.torch_model import ModuleModel
from shardtune.storage.checkpoints.reader import INDEX_FILE, WEIGHTS_FILE, StoredTensors


class _Repository:
    """A folder, or a repository on the hub, of which only what is needed is downloaded."""

    def __init__(self, name: str) -> None:
        folder = user_path(name)
        self._local = folder.is_dir()
        self.name = str(folder.absolute()) if self._local else name
        self.config = read_config(self.folder())

    def folder(self, *patterns: str) -> Path:
        if self._local:
            return Path(self.name)
        try:
            wanted = [CONFIG, "config.*.json", *patterns]
            return Path(snapshot_download(self.name, allow_patterns=wanted))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"'{self.name}' is not a folder, and cannot be fetched from the Hugging Face Hub: "
                f"{cause}"
            ) from error


@dataclass(eq=False)
class _Weights:
    """A repository's tensors. Nothing is downloaded or opened until one of them is needed."""

    repository: _Repository
    module: Any
    owned: Mapping[str, OwnedTensor]

    @cached_property
    def folder(self) -> Path:
        folder = self.repository.folder(WEIGHTS_FILE, INDEX_FILE)
        if (folder / WEIGHTS_FILE).exists():
            return folder
        if not (folder / INDEX_FILE).exists():
            raise ModelError(
                f"'{self.repository.name}' has no {WEIGHTS_FILE}. Weights in other files are "
                "pickles, which can run code, so they are not read. Without weights, search with "
                "--predict-only."
            )
        with self._reading():
            shards = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
            if not all(shard.endswith(".safetensors") for shard in shards):
                raise ValueError(f"{INDEX_FILE} lists files that are not safetensors")
        return self.repository.folder(INDEX_FILE, *map(glob.escape, sorted(shards)))

    @cached_property
    def _stored(self) -> StoredTensors:
        """The folder may hold a checkpoint of ours too, which transformers would not read."""
        single = self.folder / WEIGHTS_FILE
        return StoredTensors.open(single if single.exists() else self.folder / INDEX_FILE)

    @cached_property
    def _matched(self) -> Matched:
        return match_weights(self.module, self.owned, self._stored)

    @cached_property
    def _drawn(self) -> dict[str, torch.Tensor]:
        """A new head, and adapters."""
        with fixed_seed():
            return fresh_tensors(self.module, self._matched.new, self.repository.config.dtype)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            name = self.repository.name
            raise ModelError(f"cannot read the weights of '{name}': {error}") from error

    def source(self, name: str) -> Source:
        if name in self._matched.new:
            return InMemory(lambda: to_numpy(self._drawn[name]))
        found = self._matched.found[name]
        if not isinstance(found, str):
            return found.source
        [(_, source)] = self._stored.source(found).pieces
        return source


@dataclass(kw_only=True)
class _HubModel(ModuleModel):
    weights: _Weights

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        """A prediction compares nothing with the module, so it need not trace every layer."""
        importing = partial(super().graph, static, dynamic)
        quick = (
            None if self.hashes_values else imported_by_kinds(self.module, self.owned, importing)
        )
        return quick or importing()

    def digest(self) -> str:
        if not self.hashes_values:
            return super().digest()
        folder = self.weights.folder
        files = [folder / CONFIG, *folder.glob(INDEX_FILE), *folder.glob("*.safetensors")]
        what = f"state dict under transformers {transformers.__version__}"
        return remembered_digest(what, sorted(files), super().digest)


def hub_model(name: str, predict_only: bool, lora: int | None = None) -> ModuleModel:
    """Its weights are not touched until a value is needed, which a prediction never does."""
    repository = _Repository(name)
    module = built(model_class(repository.config), repository.config)
    module = with_peft(module, lora) if lora else module
    # `from_pretrained` would give the parameters this dtype.
    dtype = repository.config.dtype if repository.config.dtype in HALVES else torch.float32
    weights = _Weights(repository, module, owned_tensors(module))
    owned = {
        path: replace(each, source=Deferred(partial(weights.source, each.name)))
        if each.saved
        else each
        for path, each in weights.owned.items()
    }
    parameters = dict(module.named_parameters(remove_duplicate=False))
    owned |= {
        path: replace(owned[path], dtype=dtype)
        for path, parameter in parameters.items()
        # peft keeps adapters in float32.
        if parameter.dtype == torch.float32 and not (lora and ".lora_" in path)
    }
    short, reference = Path(repository.name).name, f"hf:{repository.name}"
    return _HubModel(
        owned, short, reference, module=module, hashes_values=not predict_only, weights=weights
    )
