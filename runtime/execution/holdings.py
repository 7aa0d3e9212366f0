"""What devices of every kind do alike with the tensors that they hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from runtime.execution.protocol import DeviceProtocol
from runtime.execution.tasks import WEIGHTS, Own, Task
from runtime.system.spool import Spool

Tensor = TypeVar("Tensor")


class Holdings(DeviceProtocol, Generic[Tensor]):
    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._aside: dict[str, Tensor] = {}
        self._recorded = Spool()

    def perform(self, tasks: Sequence[Task]) -> list[Any]:
        with np.errstate(all="ignore"):
            return [task.perform(self._shard) for task in tasks]

    def drop_record(self) -> None:
        self._recorded = Spool()

    def set_aside(self) -> None:
        self._weights, self._aside = {}, self._weights

    def take_back(self) -> None:
        self._weights, self._aside = self._aside, {}

    def _keep(self, kind: str, name: str, array: np.ndarray) -> None:
        self._recorded[kind, name] = array

    def _shard(self, own: Own) -> np.ndarray:
        index = own.region.index if own.region else ...
        if own.kind == WEIGHTS:
            return self._as_array(self._weights[own.name], index)
        return self._recorded[own.kind, own.name][index]

    def _as_array(self, tensor: Tensor, index: Any) -> np.ndarray:
        """These elements of a tensor."""
        raise NotImplementedError
