"""PyTorch devices as Ray actors, on one private Ray."""

import pytest

import shardtune
from runtime.group import Backend
from runtime.ray_backend import pool as pools
from runtime.ray_backend.connection import CONNECTION
from runtime.ray_backend.pool import RayPool
from tests.cluster.support import SMALL, device_process


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    CONNECTION.acquire(2, None)
    yield
    CONNECTION.release()


def test_devices_stay_on_loopback_and_restart_when_one_is_killed(tmp_path, strike, caplog):
    addresses = set()

    def prepare(pool):
        processes = [device_process(pool, rank) for rank in (0, 1)]
        for connection in (each for process in processes for each in process.net_connections()):
            addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
        return processes[1].kill

    strike(prepare)
    options = {"train": True, "trials": 2, "stages": 2, "micro_batches": 2, "backend": "torch"}
    results = shardtune.search("mlp", 2, dims=SMALL, out=tmp_path, **options).results
    assert list(results["status"]) == ["ok"] * 2
    assert caplog.text.count("starting the devices again") == 1
    assert addresses == {"127.0.0.1"}


def test_a_ray_without_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(pools, "_PLACEMENT_SECONDS", 0)
    with pytest.raises(
        shardtune.ClusterError, match="2 devices need 2 GPUs, but the cluster has 0"
    ):
        RayPool(2, backend=Backend("torch", "cuda"))
