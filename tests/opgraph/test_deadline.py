import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from opgraph import deadline
from opgraph.build.builder import Builder
from opgraph.deadline import TimeIsUp, check_deadline, time_limit
from opgraph.evaluation.evaluate import evaluate
from passes.compile import compile_plan
from runtime.group import DeviceGroup
from shardtune.common.digests import digest_of_files
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph
from strategy.space.space import Request, Space
from tests.support.threads import ThreadPool


def build():
    b = Builder()
    hidden = (b.input("x", (8, 16)) @ b.weight("up", (16, 32))).apply("Relu")
    return b.finish({"y": hidden @ b.weight("down", (32, 16))})


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_every_stage_checks_the_deadline_and_works_again_afterwards(clock, tmp_path):
    graph, cost = build(), CostModel(Hardware(devices_per_host=2))
    factored = FactoredGraph.of(graph)
    space = Space(factored, (2,), cost)
    plan = space.complete(Request())
    job = compile_plan(plan).job
    (tmp_path / "weights").write_bytes(b"weights")
    with DeviceGroup(ThreadPool(2)) as group:
        stages = [
            build,
            lambda: digest_of_files([tmp_path / "weights"]),
            lambda: evaluate(graph, {"x": np.ones((8, 16), np.float32)}),
            lambda: Space(factored, (2,), cost),
            lambda: space.complete(Request()),
            lambda: compile_plan(plan),
            lambda: group.load(job, graph.weights),
        ]
        for stage in stages:
            with time_limit(clock.now + 1):
                clock.now += 2
                with pytest.raises(TimeIsUp):
                    stage()
            stage()


def test_an_inner_limit_cannot_extend_an_outer_one(clock):
    with time_limit(1), time_limit(10):
        clock.now = 2
        with pytest.raises(TimeIsUp):
            check_deadline()


def test_nothing_is_interrupted_and_other_threads_have_no_limit():
    with time_limit(time.monotonic() + 0.5), ThreadPoolExecutor() as threads:
        time.sleep(0.5)
        assert threads.submit(check_deadline).exception() is None
        with pytest.raises(TimeIsUp):
            check_deadline()
