"""Two hosts for benchmarks: Linux namespaces joined by one link, with no route out.

    hosts = start_hosts(devices_per_host=1)  # first of all, since it runs the script again
    hosts.limit("200mbit")
    shardtune.search("gpt", 2, address=ADDRESS)

Each host has half of the cores, its own 64 MB /dev/shm and its own Ray node. The namespaces' names
hold the script's process id, so several scripts may run at once, and they end with the script.
This needs root, util-linux and iproute2.
"""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runtime.system.host import share_of_cores

IPS = ("10.77.0.1", "10.77.0.2")
ADDRESS = f"{IPS[0]}:6379"
_NAME = "SHARDTUNE_HOSTS"
"""The variable that gives the run inside the namespaces their name."""


class Hosts:
    """This process is on the first host. It is the first of its process namespace, too, so
    whatever it starts ends with it."""

    def __init__(self, name: str, scratch: Path) -> None:
        self.scratch, self._names = scratch, [f"{name}-{host}" for host in (0, 1)]
        mount = "mount --mkdir -t tmpfs none /run/netns"
        subprocess.run(f"{mount} && ip netns attach {self._names[0]} 1", shell=True, check=True)
        self.shell(0, f"ip netns add {self._names[1]}")
        self.shell(0, f"ip link add name link0 type veth peer name link1 netns {self._names[1]}")
        command = ["unshare", "--mount", "sh", "-c", "echo; exec sleep infinity"]
        self._second = subprocess.Popen(command, stdout=subprocess.PIPE)  # holds its mounts
        self._second.stdout.readline()
        (scratch / "ray").mkdir()
        # While this file exists, Ray does not ask the cloud metadata addresses where it runs.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        for host, ip in enumerate(IPS):
            self.shell(host, f"ip addr add {ip}/24 dev link{host}; ip link set link{host} up")
            self.shell(host, "ip link set lo up; mount -t tmpfs -o size=64m none /dev/shm")
            self.shell(host, f"mount -t tmpfs none {scratch}/ray")

    def on(self, host: int, command: Sequence[object]) -> list[str]:
        """The command line that runs `command` on a host."""
        enter = ["nsenter", f"--net=/run/netns/{self._names[host]}"]
        if host:
            enter += [f"--target={self._second.pid}", "--mount", "--wd"]
        cores = ",".join(map(str, share_of_cores(host, 2)))
        return [*enter, "taskset", "--cpu-list", cores, *map(str, command)]

    def shell(self, host: int, script: str) -> None:
        subprocess.run(self.on(host, ["sh", "-ec", script]), check=True)

    def start_ray(self, cpus: int) -> None:
        for host, role in enumerate(["--head --include-dashboard=false", f"--address={ADDRESS}"]):
            options = f"{role} --node-ip-address={IPS[host]} --num-cpus={cpus}"
            options += " --disable-usage-stats --object-store-memory=1000000000"
            self.shell(host, f"{sys.executable} -m ray.scripts.scripts start {options} >/dev/null")

    def limit(self, rate: str) -> None:
        """Limit each direction of the link to a rate as `tc` takes it, such as `200mbit`."""
        for host in (0, 1):
            bucket = f"tbf rate {rate} burst 128kb latency 200ms"
            self.shell(host, f"tc qdisc replace dev link{host} root {bucket}")


def bytes_crossed() -> int:
    """By the kernel's count, in both directions."""
    [line] = [each for each in Path("/proc/net/dev").read_text().splitlines() if "link0:" in each]
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def start_hosts(devices_per_host: int) -> Hosts:
    """Run this script again in new namespaces, and exit. There, this call returns the hosts."""
    if os.getpid() != 1 or _NAME not in os.environ:
        sys.exit(_run_isolated())
    hosts = Hosts(os.environ[_NAME], Path(os.environ["RAY_TMPDIR"]))
    hosts.start_ray(devices_per_host)
    return hosts


def _run_isolated() -> int:
    """With the settings that Ray reads on import."""
    with tempfile.TemporaryDirectory(prefix="hosts-", dir="/tmp") as scratch:
        variables = {
            _NAME: f"shardtune-{os.getpid()}",
            "HOME": scratch,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        command = [*unshare, sys.executable, *sys.argv]
        return subprocess.run(command, env=os.environ | variables).returncode
