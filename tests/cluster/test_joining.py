"""Clusters that were there before the search. Each node is a Ray node on loopback."""

import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import ray
from ray.cluster_utils import Cluster

import shardtune
from runtime.ray_backend import pool as pools
from runtime.ray_backend.private import loopback_settings
from tests.cluster.support import SEARCH, SMALL, free_port, is_listening, wait_until
from tests.support import cli

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster():
    with loopback_settings() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        # Ray Client's server starts a process for each client, which gRPC's fork handlers can kill.
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        port = free_port()
        head = NODE | {"include_dashboard": False, "ray_client_server_port": port}
        cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)
        cluster.client_port = port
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


@pytest.mark.parametrize("address", ["127.0.0.1", "ray://:1", "127.0.0.1:port"])
def test_not_an_address(tmp_path, address):
    with pytest.raises(shardtune.ClusterError, match="HOST:PORT"):
        search(tmp_path, address=address)


def test_the_variable_holds_the_address_for_submitting_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(shardtune.ClusterError, match=r"RAY_ADDRESS is http.*dashboard.*unset it"):
        search(tmp_path)


def test_the_clusters_authentication_is_off(tmp_path):
    """The server stands in for a head that answers without asking for a token."""
    answers = {"GetClusterId": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    service = grpc.method_handlers_generic_handler("ray.rpc.NodeInfoGcsService", answers)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "", "HOME": str(tmp_path)}
        assert "has authentication switched off" in refusal(tmp_path / "run", address, **variables)
        with pytest.raises(shardtune.ClusterError, match="Leave out ray://"):
            search(tmp_path / "run", address=f"ray://{address}")
    finally:
        server.stop(0).wait()


def test_what_listens_never_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.ray_backend.joining._CONNECT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(shardtune.ClusterError, match="is not a Ray head"):
            search(tmp_path, address=address)


@pytest.mark.sample(0, "wrong")
@pytest.mark.parametrize(
    "variables", [{"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_TOKEN": ""}], ids=str
)
def test_the_token_is_wrong(tmp_path, cluster, variables):
    message = refusal(tmp_path, cluster.address, **variables)
    assert "RAY_AUTH_TOKEN" in message and "disabled" not in message


def test_the_cluster_runs_another_version(tmp_path, cluster, monkeypatch):
    expected = f"it runs Ray {ray.__version__} on Python .*, and this process runs Ray 2.0.0 on"
    monkeypatch.setattr(ray, "__version__", "2.0.0")
    with pytest.raises(shardtune.ClusterError, match=expected):
        search(tmp_path, address=cluster.address)
    assert not ray.is_initialized()


def test_too_few_cpus(tmp_path, cluster, monkeypatch):
    assert pools._PLACEMENT_SECONDS < 30
    monkeypatch.setattr(pools, "_PLACEMENT_SECONDS", 1)
    options = "--devices=2", f"--address={cluster.address}", f"--out={tmp_path}"
    message = cli.refusal("search", "mlp", *(f"--dim={n}={s}" for n, s in SMALL.items()), *options)
    assert "2 devices need 2 CPUs, but the cluster has 1, of which 1 are free" in message


def test_a_search_runs_through_ray_client(tmp_path, cluster, uncalibrated):
    wait_until(lambda: is_listening(cluster.client_port))
    run = search(tmp_path, devices=1, address=f"ray://127.0.0.1:{cluster.client_port}")
    assert set(run.results["status"]) == {"ok"} and not ray.is_initialized()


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
