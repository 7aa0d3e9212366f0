"""Keeps the graph of an `hf:` model in the cache, so that another question need not import it.

A prediction reads only the model's `config.json`. So that file and the versions of the importer
decide the graph, and with both unchanged, neither torch nor transformers is loaded.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import opgraph
from opgraph.frontends.torch.arguments import Arguments
from opgraph.ir.dims import Sizes
from opgraph.ir.graph import Graph, Value
from opgraph.ir.sources import Source
from opgraph.serialize import Json, graph_from_json, graph_to_json
from opgraph.training.step import Training
from shardtune.common.cache import cache_folder
from shardtune.common.files import user_path, write_atomically
from shardtune.models.model import Given, Model
from shardtune.models.model_kinds import ModelSpec, open_model
from shardtune.options.settings import Settings
from shardtune.storage.runs.identity import importer_versions


def _configs(name: str) -> list[Path]:
    """The files from which a prediction builds the model. Empty if they cannot be found."""
    folder = user_path(name).absolute()
    if not folder.is_dir():
        try:
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(name, allow_patterns=["config.json", "config.*.json"]))
        except (ImportError, OSError, ValueError):  # Opening the model says what is wrong.
            return []
    return sorted(folder.glob("config*.json"))


def _importer() -> str:
    """With the time of its latest edit, since a checkout changes under one version."""
    edited = max(path.stat().st_mtime for path in Path(opgraph.__path__[0]).rglob("*.py"))
    return f"{importer_versions()} {edited}"


def open_remembering(spec: ModelSpec, settings: Settings, has_sample: bool) -> Model:
    @cache
    def opened() -> Model:
        return open_model(spec, settings.dims, True, settings.lora)

    if has_sample or not (isinstance(spec, str) and spec.startswith("hf:")):
        return opened()
    try:
        files = [(str(path), path.read_bytes()) for path in _configs(spec.removeprefix("hf:"))]
        adapters = settings.lora and (settings.lora, version("peft"))
        key = repr((files, adapters, settings.training, _importer()))
        return _Remembered(opened, settings.training, cache_folder(), key) if files else opened()
    except (OSError, ImportError):
        return opened()


class _Remembered(Model):
    """Answers from the cache, and opens the real model only for what is not there."""

    def __init__(
        self, opened: Callable[[], Model], training: Training | None, folder: Path, key: str
    ) -> None:
        self._opened, self._training, self._folder, self._key = opened, training, folder, key
        self._facts = self._kept("facts", self._read_facts)
        self.name, self.reference = self._facts["name"], self._facts["reference"]
        self.sizes, self.loss = self._facts["sizes"], None

    @cached_property
    def _model(self) -> Model:
        return self._opened().called_with(None, self._training)[0]

    def _read_facts(self) -> Json:
        model = self._model
        facts = {"name": model.name, "reference": model.reference, "sizes": dict(model.sizes)}
        return facts | {"details": model.details, "digest": model.digest()}

    def _kept(self, what: str, make: Callable[[], Json]) -> Json:
        digest = hashlib.sha256(f"{self._key} {what}".encode()).hexdigest()
        path = self._folder / f"model-{digest}.json"
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        text = json.dumps(make())
        with suppress(OSError):
            write_atomically(path, text.encode())
        return json.loads(text)

    def called_with(self, given: Given, training: Training | None) -> tuple[Model, Given]:
        return self, None

    @property
    def inputs(self) -> Sequence[Value]:
        return Arguments.from_json(self.details["arguments"]).inputs

    @property
    def details(self) -> Json:
        return self._facts["details"]

    @property
    def state_dict(self) -> dict:
        """It is a PyTorch model, of which a prediction reads no tensor."""
        return {}

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph:
        sizes = repr((sorted(static.items()), sorted(dynamic.items())))
        return graph_from_json(
            self._kept(sizes, lambda: graph_to_json(self._model.graph(static, dynamic)))
        )

    def digest(self) -> str:
        return self._facts["digest"]

    def sources(self) -> Mapping[str, Source]:
        return self._model.sources()
