"""What the benchmarks share: peers as processes, plans on devices, and timing in turns."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from peers.protocol import PREFIX

from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.inputs import make_up
from opgraph.ir.sources import Detached
from passes.compile import compile_plan
from runtime.group import DeviceGroup, summarize
from runtime.ray_backend.connection import CONNECTION
from shardtune.models.model_kinds import open_model
from shardtune.storage.runs.reader import RunFolder
from strategy.plan import Plan

PEERS = Path(__file__).parent / "peers"
OUT = Path(__file__).parents[1] / "out"

Timer = Callable[[int], Sequence[float]]
"""Takes that many steps, and gives their seconds."""


@contextmanager
def benchmarking(devices: int = 2) -> Iterator[None]:
    """One private Ray for all that follows, with BLAS free to use its best kernels."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    OUT.mkdir(exist_ok=True)
    CONNECTION.acquire(devices, None)
    try:
        yield
    finally:
        CONNECTION.release()


class Peer:
    def __init__(self, *command: object) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([str(word) for word in command], text=True, **pipes)
        self.greeting = self._read()

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate("\n")

    def ask(self, *request: object) -> Any:
        print(json.dumps(request) + "\n", end="", file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        for line in self._process.stdout or ():
            if line.startswith(PREFIX):
                return json.loads(line.removeprefix(PREFIX))
        raise RuntimeError(f"{self._process.args} ended without an answer")


def stored_plan(run: Path, trial: int | None = None) -> Plan:
    """A plan of a run, by default the best, with its weights attached."""
    folder = RunFolder(run)
    plan = folder.plan(folder.trial(trial))
    if any(isinstance(weight.source, Detached) for weight in plan.graph.weights.values()):
        model = open_model(folder.description["model"]["path"], folder.identity["dims"])
        return replace(plan, graph=plan.graph.with_sources(model.sources()))
    return plan


def plan_timer(group: DeviceGroup, plan: Plan, inputs: Arrays | None = None) -> Timer:
    job, batch = compile_plan(plan).job, inputs or make_up(plan.graph)

    def timer(steps: int) -> Sequence[float]:
        if group.job is not job:
            group.load(job, plan.graph.weights)
            group.feed(batch, plan.graph.sizes)
        return summarize(group.time(steps)).steps

    return timer


def in_turns(timers: Mapping[Any, Timer], rounds: int, steps: int) -> dict[Any, float]:
    """Median seconds. Each turn begins with a step that does not count."""
    seconds: dict[Any, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            seconds[name] += timer(steps + 1)[1:]
    return {name: float(np.median(each)) for name, each in seconds.items()}
