"""Checks another version of Ray: a search on the private Ray, with every socket on loopback.

    pip install --no-deps --target /tmp/ray-2.57 ray==2.57.1
    PYTHONPATH=/tmp/ray-2.57 python -m pytest tests/slow/test_ray_versions.py

It runs only in a network namespace with no route out, since the version may ignore the settings
that keep Ray on this machine. Read also, in that version's source, that the file
`~/ray_bootstrap_config.yaml` keeps `get_cluster_config_to_report` from asking the cloud metadata
addresses. If both hold, add the version to `PRIVATE_RAY_VERSIONS`.
"""

import ipaddress

import numpy as np
import psutil
import pytest
import ray

import shardtune
from runtime.ray_backend import connection
from tests.cluster.support import SMALL, is_gone, wait_until


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(
    set(psutil.net_if_addrs()) != {"lo"}, reason="this network has other interfaces than loopback"
)
def test_every_socket_is_on_loopback_and_no_process_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "PRIVATE_RAY_VERSIONS", (ray.__version__.rpartition(".")[0],))
    before = set(psutil.Process().children(recursive=True))
    connection.CONNECTION.acquire(2, None)
    try:
        with shardtune.search("mlp", 2, dims=SMALL, trials=3, out=tmp_path) as run:
            assert set(run.results["status"]) == {"ok"}
            run.execute({"x": np.ones((8, 16), np.float32)}, trial=1)
            family = set(psutil.Process().children(recursive=True)) - before
            # The namespace's sockets are those of this process and of Ray.
            bound = [each for each in psutil.net_connections() if each.laddr]
            assert bound and not [each for each in bound if not is_loopback(each.laddr.ip)]
    finally:
        connection.CONNECTION.release()
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
