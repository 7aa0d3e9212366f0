"""Checks another version of Ray: a search on the private Ray, with every socket on loopback.

    pip install --no-deps --target /tmp/ray-2.57 ray==2.57.1
    PYTHONPATH=/tmp/ray-2.57 python tests/slow/test_ray_versions.py

Run it only in a network namespace with no route out, since the version may ignore the settings
that keep Ray on this machine. Read also, in that version's source, that the file
`~/ray_bootstrap_config.yaml` keeps `get_cluster_config_to_report` from asking the cloud metadata
addresses. If both hold, add the version to `PRIVATE_RAY_VERSIONS`.
"""

import ipaddress
import sys
import tempfile
import time

import numpy as np
import psutil
import ray

import shardtune
from runtime.ray_backend import connection


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def main() -> int:
    if set(psutil.net_if_addrs()) != {"lo"}:
        sys.exit("This network namespace has other interfaces than loopback.")
    sizes, me = {"batch": 8, "width": 16, "hidden": 32}, psutil.Process()
    connection.PRIVATE_RAY_VERSIONS += (ray.__version__.rpartition(".")[0],)
    connection.CONNECTION.acquire(2, None)
    with (
        tempfile.TemporaryDirectory() as out,
        shardtune.search("mlp", 2, dims=sizes, trials=3, out=out) as run,
    ):
        statuses = set(run.results["status"])
        run.execute({"x": np.ones((8, 16), np.float32)}, trial=1)
        family = me.children(recursive=True)
        # The namespace's sockets are those of this process and of Ray.
        sockets = psutil.net_connections()
        exposed = [
            f"{psutil.Process(each.pid).name()} on {each.laddr.ip}:{each.laddr.port}"
            for each in sockets
            if each.laddr and not is_loopback(each.laddr.ip)
        ]
    connection.CONNECTION.release()
    time.sleep(2)
    left = [p.name() for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    print(f"Ray {ray.__version__}: trials {statuses}, {len(sockets)} sockets")
    print(f"beyond loopback: {exposed}; left running: {left}")
    return int(statuses != {"ok"} or bool(exposed or left))


if __name__ == "__main__":
    sys.exit(main())
