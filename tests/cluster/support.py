"""What the tests of clusters share."""

import socket
import sys
import time

import psutil

SMALL = {"batch": 8, "width": 16, "hidden": 32}
SEARCH = [sys.executable, "-m", "shardtune", "search", "mlp"]
SEARCH += [f"--dim={name}={size}" for name, size in SMALL.items()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def device_process(pool, rank):
    import ray

    return psutil.Process(
        ray.get(pool._actors[rank].__ray_call__.remote(lambda _: psutil.Process().pid))
    )
