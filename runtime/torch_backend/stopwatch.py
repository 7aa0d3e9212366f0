"""Times the parts of a step, by the host's clock on a CPU and by CUDA events on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from copy import deepcopy
from itertools import pairwise
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from runtime.torch_backend.collectives import functional
from runtime.torch_backend.tracer import graph_module


def _starts_collective(node: fx.Node) -> bool:
    is_functional = getattr(node.target, "namespace", None) == functional.name
    return is_functional and node.target is not functional.wait_tensor.default


class _HostEvent:
    """The part of `torch.cuda.Event` that a stopwatch needs, for work that is done when asked."""

    def record(self) -> None:
        self._seconds = perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _HostEvent) -> float:
        """In milliseconds."""
        return (end._seconds - self._seconds) * 1e3


class Stopwatch:
    """Adds up the time under each label. `label_of` gives the label for the name of a node.

    What happens between graphs, such as waiting for the last sends, has the label None. With
    `blocking`, each collective is waited for at once, so that all of its time is under its label.
    """

    def __init__(
        self, device: torch.device, label_of: Callable[[str], Hashable], blocking: bool = False
    ) -> None:
        self._blocking = blocking
        self._on_gpu, self._label_of = device.type == "cuda", label_of
        self._marks: list[tuple[Hashable, Any]] = []
        self._instrumented: WeakKeyDictionary[fx.GraphModule, Callable] = WeakKeyDictionary()

    def instrument(self, module: fx.GraphModule) -> Callable:
        """A copy of an emitted graph that notes the time wherever the label changes."""
        if module not in self._instrumented:

            def mark(label: Hashable) -> None:  # fx cannot call a bound method
                self._mark(label)

            graph, current = deepcopy(module.graph), None
            for node in [each for each in graph.nodes if each.op != "placeholder"]:
                label = None if node.op == "output" else self._label_of(node.meta["node"])
                if label != current:
                    with graph.inserting_before(node):
                        graph.call_function(mark, (current := label,))  # type: ignore[arg-type]
                if self._blocking and _starts_collective(node):
                    with graph.inserting_after(node):
                        graph.call_function(functional.wait_tensor.default, (node,))
            self._instrumented[module] = graph_module(module, graph).forward
        return self._instrumented[module]

    def time(self, step: Callable[[], object]) -> dict[Hashable, float]:
        """The seconds under each label while `step` runs instrumented graphs."""
        self._marks.clear()
        self._mark(None)
        step()
        self._mark(None)
        self._marks[-1][1].synchronize()
        seconds: dict[Hashable, float] = defaultdict(float)
        for (label, start), (_, end) in pairwise(self._marks):
            seconds[label] += start.elapsed_time(end) / 1e3
        return seconds

    def _mark(self, label: Hashable) -> None:
        event: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        self._marks.append((label, event))
