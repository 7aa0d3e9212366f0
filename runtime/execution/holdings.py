"""What devices of every kind do alike with the tensors that they hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from runtime.execution.protocol import DeviceProtocol
from runtime.execution.tasks import Task

Tensor = TypeVar("Tensor")


class Holdings(DeviceProtocol, Generic[Tensor]):
    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._aside: dict[str, Tensor] = {}

    def perform(self, tasks: Sequence[Task]) -> list[Any]:
        with np.errstate(all="ignore"):
            return [task.perform(self._shard) for task in tasks]

    def set_aside(self) -> None:
        self._weights, self._aside = {}, self._weights

    def take_back(self) -> None:
        self._weights, self._aside = self._aside, {}

    def _shard(self, name: str) -> np.ndarray:
        return self.state([name])[name]
