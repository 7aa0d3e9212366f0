"""Searches a training step on two hosts of two devices, and times the link beside Gloo.

    python experiments/two_hosts.py search
    python experiments/two_hosts.py gloo --peer-python PYTHON_WITH_TORCH

The hosts are Linux namespaces that this script makes, joined by one link and with no route out.
Each has half of the cores, its own 64 MB /dev/shm and its own Ray folder. It needs root,
util-linux and iproute2.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from collectives import OPS, load

import shardtune
from runtime.group import summarize
from runtime.system.host import share_of_cores
from shardtune.executing.devices import start_group

IPS = ("10.77.0.1", "10.77.0.2")
ADDRESS = f"{IPS[0]}:6379"
DIMS = {"batch": 4096, "width": 64, "hidden": 4096}
KIB = (4, 256, 4096, 32768)
_TURNS, _CALLS = 3, 4
_CHATTER_MB = 0.5
"""Well above what Ray itself sends during a step."""

_GLOO = """
import json, sys, time, torch, torch.distributed as dist
rank, store = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
for line in sys.stdin:
    op, elements, count = json.loads(line)
    whole, part = torch.ones(elements), torch.ones(elements // 4)
    call = {
        "AllReduce": lambda: dist.all_reduce(whole),
        "ReduceScatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "AllGather": lambda: dist.all_gather_into_tensor(whole, part),
    }[op]
    seconds = []
    for _ in range(count):
        dist.barrier()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds), flush=True)
"""


class Hosts:
    """This process is on the first host. It is the first of its process namespace, too, so
    whatever it starts ends with it."""

    def __init__(self, scratch: Path) -> None:
        command = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec sleep infinity"]
        self._second = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._second.stdout.readline()
        self.shell(0, f"ip link add name link0 type veth peer name link1 netns {self._second.pid}")
        (scratch / "ray").mkdir()
        # While this file exists, Ray does not ask the cloud metadata addresses where it runs.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        for host, ip in enumerate(IPS):
            self.shell(host, f"ip addr add {ip}/24 dev link{host}; ip link set link{host} up")
            self.shell(host, "ip link set lo up; mount -t tmpfs -o size=64m none /dev/shm")
            self.shell(host, f"mount -t tmpfs none {scratch}/ray")

    def on(self, host: int, command: Sequence[object]) -> list[str]:
        enter = ["nsenter", f"--target={self._second.pid}", "--net", "--mount"] if host else []
        cores = ",".join(map(str, share_of_cores(host, 2)))
        return [*enter, "taskset", "--cpu-list", cores, *map(str, command)]

    def shell(self, host: int, script: str) -> None:
        subprocess.run(self.on(host, ["sh", "-ec", script]), check=True)

    def start_ray(self) -> None:
        for host, role in enumerate(["--head --include-dashboard=false", f"--address={ADDRESS}"]):
            options = f"{role} --node-ip-address={IPS[host]} --num-cpus=2 --disable-usage-stats"
            ray = f"{sys.executable} -m ray.scripts.scripts"
            self.shell(host, f"{ray} start {options} --object-store-memory=1000000000 >/dev/null")

    def slow_down(self, rate: str) -> None:
        for host in (0, 1):
            self.shell(
                host, f"tc qdisc add dev link{host} root tbf rate {rate} burst 128kb latency 200ms"
            )


def bytes_crossed() -> int:
    """By the kernel's count, in both directions."""
    [line] = [each for each in Path("/proc/net/dev").read_text().splitlines() if "link0:" in each]
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def crossing_per_step(run: shardtune.Run, trial: int) -> float:
    """Of the steps alone, without placing the inputs."""
    shape = DIMS["batch"], DIMS["width"]
    run.execute({name: np.ones(shape, np.float32) for name in ("x", "labels")}, trial)
    before = bytes_crossed()
    run._sessions.idle.group.time(2)
    return (bytes_crossed() - before) / 2


def search(hosts: Hosts, scratch: Path, trials: int, rate: str) -> None:
    best = {}
    for link in ("full speed", rate):
        if link == rate:
            hosts.slow_down(rate)
        options = {"dims": DIMS, "train": True, "trials": trials, "address": ADDRESS}
        with shardtune.search("mlp", 4, out=scratch / link, **options) as run:
            results = run.results[["origin", "status", "mesh", "step_ms", "predicted_ms"]].copy()
            assert set(results["status"]) == {"ok"}, run.results["error"].dropna().tolist()
            results["crossing_MB"] = [crossing_per_step(run, t) / 1e6 for t in results.index]
            hardware = json.loads((run.path / "run.json").read_text())["hardware"]
            assert (hardware["hosts"], hardware["devices_per_host"]) == (2, 2)
            best[link] = results["crossing_MB"][run.best.trial]
            print(f"\nLink at {link}, calibrated as {hardware['between_hosts']}")
            print(f"{results.round(2).to_string()}\nBest: trial {run.best.trial}", flush=True)
    print(
        "\nMB between hosts in a step of the best plan:",
        {k: round(float(v), 2) for k, v in best.items()},
    )
    if best[rate] > best["full speed"] - _CHATTER_MB:
        sys.exit("the slow link did not lead to a plan that sends less")


def gloo(hosts: Hosts, scratch: Path, python: str) -> None:
    peers = [
        subprocess.Popen(
            hosts.on(rank // 2, [python, "-Wignore", "-c", _GLOO, rank, scratch / "store"]),
            env=os.environ | {"GLOO_SOCKET_IFNAME": f"link{rank // 2}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(4)
    ]

    def theirs(*request: object) -> np.ndarray:
        for peer in peers:
            print(json.dumps(request), file=peer.stdin, flush=True)
        return np.max([json.loads(peer.stdout.readline()) for peer in peers], axis=0)

    theirs("AllReduce", 4, 1)
    with start_group(4, ADDRESS, "auto") as group:
        assert len(set(group.pool.hosts)) == 2
        for op, kib in ((op, kib) for op in OPS for kib in KIB):
            assert load(group, op, kib * 256) == (2.5 if op == "AllGather" else 10)
            turns = [  # the first call of a turn warms up
                (summarize(group.time(_CALLS)).steps[1:], theirs(op, kib * 256, _CALLS)[1:])
                for _ in range(_TURNS)
            ]
            ours, peer = np.median(turns, axis=(0, 2)) * 1e3
            print(
                f"{op:14}{kib:6} KiB: {ours:7.2f} ms, Gloo {peer:7.2f} ms, ratio {ours / peer:.2f}",
                flush=True,
            )


def isolate() -> int:
    """Run this script again in new namespaces, with the settings that Ray reads on import."""
    with tempfile.TemporaryDirectory(prefix="hosts-", dir="/tmp") as scratch:
        variables = {
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        command = [*unshare, sys.executable, *sys.argv, "--scratch", scratch]
        return subprocess.run(command, env=os.environ | variables).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["search", "gloo"])
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--rate", default="20mbit", help="of the slowed link, as tc takes it")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.scratch:
        sys.exit(isolate())
    assert os.getpid() == 1, "--scratch is for the run inside the namespaces"
    hosts = Hosts(options.scratch)
    hosts.start_ray()
    if options.part == "search":
        search(hosts, options.scratch, options.trials, options.rate)
    else:
        gloo(hosts, options.scratch, options.peer_python)


if __name__ == "__main__":
    main()
