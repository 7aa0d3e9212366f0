"""Clusters that were there before the search. Each node is a Ray node on loopback."""

import os
import socket
import subprocess
import time

import pytest
import ray
from ray.cluster_utils import Cluster

import shardtune
from runtime.ray_backend import pool as pools
from runtime.ray_backend.private import loopback_settings
from tests.cluster.support import SEARCH, SMALL, free_port

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster():
    with loopback_settings() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        cluster = Cluster(
            True, head_node_args=NODE | {"include_dashboard": False}, shutdown_at_exit=False
        )
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def search(out, devices=2, **options):
    return shardtune.search("mlp", devices, dims=SMALL, train=True, trials=3, out=out, **options)


def refusal(out, address, *options, **variables):
    began = time.monotonic()
    command = [*SEARCH, "--devices=2", f"--address={address}", f"--out={out}", *options]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert time.monotonic() - began < 30
    return done.stderr


def test_nothing_listens(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(shardtune.ClusterError, match=f"cannot reach a Ray cluster at {address}"):
        search(tmp_path, address=address)


@pytest.mark.parametrize("address", ["127.0.0.1", "http://127.0.0.1:8265", "127.0.0.1:port"])
def test_not_an_address(tmp_path, address):
    with pytest.raises(shardtune.ClusterError, match="HOST:PORT"):
        search(tmp_path, address=address)


def test_what_listens_never_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.ray_backend.joining._CONNECT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(shardtune.ClusterError, match="is not a Ray head"):
            search(tmp_path, address=address)


@pytest.mark.parametrize(
    "variables", [{"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_TOKEN": ""}], ids=str
)
def test_the_token_is_wrong(tmp_path, cluster, variables):
    assert "RAY_AUTH_TOKEN" in refusal(tmp_path, cluster.address, **variables)


def test_too_few_cpus(tmp_path, cluster):
    message = refusal(tmp_path, cluster.address)
    assert "2 devices need 2 CPUs, but the cluster has 1, of which 1 are free" in message


def test_the_users_ray_is_used_and_left_running(tmp_path, cluster, uncalibrated):
    ray.init(cluster.address)
    try:
        assert set(search(tmp_path, devices=1).results["status"]) == {"ok"}
        assert len(ray.util.placement_group_table()) >= 1
        assert ray.get(ray.remote(lambda: 7).remote(), timeout=60) == 7
    finally:
        ray.shutdown()


def test_a_node_is_removed_and_another_takes_its_place(tmp_path, cluster, strike, caplog):
    nodes = [cluster.add_node(**NODE)]

    def replace():
        cluster.remove_node(nodes.pop(), allow_graceful=False)
        nodes.append(cluster.add_node(wait=False, **NODE))

    def prepare(pool):
        assert len(set(pool.hosts)) == 2
        return replace

    strike(prepare)
    assert list(search(tmp_path, address=cluster.address).results["status"]) == ["ok"] * 3
    assert "starting the devices again" in caplog.text
    cluster.remove_node(nodes.pop())


def test_a_node_is_removed_for_good(tmp_path, cluster, strike, monkeypatch):
    monkeypatch.setattr(pools, "_REPLACEMENT_SECONDS", 2)
    node = cluster.add_node(**NODE)
    strike(lambda pool: lambda: cluster.remove_node(node))
    with pytest.raises(shardtune.ClusterError, match="need 2 CPUs"):
        search(tmp_path, address=cluster.address)
    assert list(shardtune.load(tmp_path).results["status"]) == ["ok"]
