"""Real device actors, on one private Ray: collectives, faults and pools side by side."""

import os
import time
from contextlib import closing

import pytest

import shardtune
from runtime.group import DeviceGroup
from runtime.ray_backend import pool as pools
from runtime.ray_backend.connection import CONNECTION
from runtime.ray_backend.pool import RayPool
from tests.cluster.support import SMALL, device_process, is_gone, wait_until
from tests.runtime.collectives.test_collectives import layouts
from tests.support.layouts import assert_moves


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    CONNECTION.acquire(2, None)
    yield
    CONNECTION.release()


def search(out, **options):
    return shardtune.search("mlp", 2, dims=SMALL, train=True, trials=3, out=out, **options).results


@pytest.mark.parametrize("transport", ["auto", "tcp", "ray"])
def test_collectives(transport):
    with DeviceGroup(RayPool(4, transport=transport)) as group:
        assert (group.pool.link_bytes > 0) == (transport != "ray")
        for name in (
            "all-reduce-of-two",
            "reduce-scatter",
            "broadcast",
            "all-to-all",
            "send-and-receive",
        ):
            for shape in ((7, (3, 5)), (1, 2), (1201, (9, 113))):
                assert_moves(group, *layouts(name, *shape))
        sockets = [
            each for r in range(4) for each in device_process(group.pool, r).net_connections()
        ]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


@pytest.mark.sample(0, "auto")
@pytest.mark.parametrize("transport", ["auto", "tcp", "ray"])
def test_a_device_is_killed_in_mid_collective(tmp_path, strike, caplog, transport):
    strike(lambda pool: device_process(pool, 1).kill)
    assert list(search(tmp_path, transport=transport)["status"]) == ["ok"] * 3
    assert caplog.text.count("starting the devices again") == 1


def test_a_plan_that_loses_a_device_twice_fails_and_the_search_goes_on(tmp_path, strike):
    strike(lambda pool: device_process(pool, 0).kill, count=2)
    results = search(tmp_path)
    assert list(results["status"]) == ["ok", "failed", "ok"]
    assert "DeviceLost" in results["error"][1]


def test_a_stopped_device_is_replaced_and_ended(tmp_path, strike, caplog, monkeypatch):
    monkeypatch.setattr(pools, "SILENCE_SECONDS", 6)
    victims = []

    def prepare(pool):
        victims.extend(device_process(pool, rank) for rank in (0, 1))
        return victims[1].suspend

    strike(prepare)
    assert list(search(tmp_path)["status"]) == ["ok"] * 3
    assert "device 1 has not answered for 6 s" in caplog.text
    wait_until(lambda: all(map(is_gone, victims)), 20)


@pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="no affinity"
)
def test_pools_side_by_side_have_cores_of_their_own():
    with closing(RayPool(1, pools=2)) as first, closing(RayPool(1, index=1, pools=2)) as second:
        cores = [
            {
                frozenset(os.sched_getaffinity(thread.id))
                for thread in device_process(pool, 0).threads()
            }
            for pool in (first, second)
        ]
    [one], [other] = cores
    assert not one & other


def test_trials_run_side_by_side(tmp_path, uncalibrated, monkeypatch):
    spans, timed = [], DeviceGroup.time

    def slow(group, steps):
        start = time.monotonic()
        time.sleep(0.5)
        spans.append((group, start, time.monotonic()))
        return timed(group, steps)

    monkeypatch.setattr(DeviceGroup, "time", slow)
    results = search(tmp_path, parallel=2)
    assert list(results["trial"]) == [0, 1, 2] and set(results["status"]) == {"ok"}
    assert any(a is not b and start < at < end for a, start, end in spans for b, at, _ in spans)
