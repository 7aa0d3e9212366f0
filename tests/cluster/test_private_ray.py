"""The Ray that a search starts for itself stays on this machine, and leaves nothing behind."""

import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import ray_constants, services, utils, worker

import shardtune
from runtime.ray_backend.connection import CONNECTION
from tests.cluster.support import SEARCH, free_port, is_gone, wait_until


def test_the_settings_come_before_any_ray_process_and_are_undone(monkeypatch, tmp_path, capsys):
    """The first attempt to start fails halfway, so the settings are checked for a second too."""
    monkeypatch.setenv("HOME", str(tmp_path))
    start, homes, started = services.start_ray_process, [], []

    def checked(*arguments, **options):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert os.environ["RAY_USAGE_STATS_REPORT_URL"].startswith("file:")
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert os.environ["RAY_AUTH_MODE"] == "token"
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        homes.append(Path.home())
        if len(homes) == 2:
            raise TimeoutError("The current node timed out during startup.")
        info = start(*arguments, **options)
        started.append(psutil.Process(info.process.pid))
        return info

    def state():
        return dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, signal.getsignal(signal.SIGTERM)

    monkeypatch.setattr(services, "start_ray_process", checked)
    before = state()
    CONNECTION.acquire(1, None)
    try:
        assert Path.home() == tmp_path
        assert is_gone(started[0]) and not all(map(is_gone, started))
        utils.push_error_to_driver(worker.global_worker, "test", "a worker died")
        printed = []
        wait_until(
            lambda: printed.append(capsys.readouterr()) or "a worker died" in printed[-1].err
        )
        print("a result")
        assert "".join(each.out for each in (*printed, capsys.readouterr())) == "a result\n"
        with pytest.raises(shardtune.ClusterError, match="while this process uses a private Ray"):
            CONNECTION.acquire(1, f"127.0.0.1:{free_port()}")
    finally:
        CONNECTION.release()
    assert len(homes) >= 2 and not any(home.exists() for home in homes)
    assert state() == before and not ray.is_initialized()
    assert not list(tmp_path.iterdir())


def test_a_version_that_may_listen_anywhere_is_not_started(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.99.0")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(shardtune.ClusterError, match=r"Ray 2\.99\.0 is not known to stay"):
        CONNECTION.acquire(1, None)


def test_a_ray_that_never_starts_gets_a_message(monkeypatch):
    attempts = []

    def fail(*arguments, **options):
        attempts.append(None)
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", fail)
    with pytest.raises(shardtune.ClusterError, match="in 3 attempts: The current node timed out"):
        CONNECTION.acquire(1, None)
    assert len(attempts) == 3 and not CONNECTION.private


def test_sigterm_while_ray_starts_leaves_no_agents():
    script = (
        "import signal\n"
        "from runtime.ray_backend.connection import CONNECTION\n"
        "signal.signal(signal.SIGTERM, signal.default_int_handler)\n"
        "CONNECTION.acquire(1, None)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    family = set()
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as driver:

        def has_agents():
            with suppress(psutil.Error):
                family.update(psutil.Process(driver.pid).children(recursive=True))
                return any(p.name() == "raylet" and len(p.children()) >= 2 for p in family - gone())

        def gone():
            return set(filter(is_gone, family))

        try:
            wait_until(has_agents, 120)
            driver.terminate()
            driver.wait(20)
        finally:
            driver.kill()
    wait_until(lambda: gone() == family, 2)


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.sample(0, "None", "9", "15")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_it_listens_on_loopback_and_nothing_outlives_it(tmp_path, ending):
    home, out = tmp_path / "home", tmp_path / "run"
    home.mkdir()
    trials = 1000 if ending else 8
    command = [*SEARCH, "--devices=2", f"--trials={trials}", "--sampler=random", f"--out={out}"]
    with subprocess.Popen(
        command,
        env=os.environ | {"HOME": str(home), "RAY_AUTH_MODE": "disabled"},  # it has its own token
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    ) as search:
        try:
            lines = (line for line in search.stderr if "Ray did not start, and" not in line)
            lines = (line for line in lines if not line.startswith("still "))
            assert next(lines).startswith("trial 0")
            search.send_signal(signal.SIGSTOP)
            family = psutil.Process(search.pid).children(recursive=True)
            [raylet] = [p for p in family if p.name() == "raylet"]
            scratch = Path(raylet.environ()["HOME"])
            alive = [p for p in (psutil.Process(search.pid), *family) if not is_gone(p)]
            sockets = [each for p in alive for each in p.net_connections()]
            assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 4
            assert all(is_loopback(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end)
            maps = "".join(Path(f"/proc/{p.pid}/maps").read_text() for p in alive).splitlines()
            rings = [line for line in maps if "/dev/shm/shardtune-" in line]
            assert rings and all(line.endswith("(deleted)") for line in rings)
            search.send_signal(signal.SIGCONT)
            if ending == signal.SIGTERM:  # to every process, as `timeout` sends it
                os.killpg(search.pid, ending)
            elif ending:
                search.send_signal(ending)
            assert "Traceback" not in search.communicate(timeout=30 if ending else 60)[1]
        finally:
            search.kill()
    assert (
        search.returncode
        == {None: 0, signal.SIGINT: 1, signal.SIGTERM: 1, signal.SIGKILL: -9}[ending]
    )
    wait_until(lambda: all(map(is_gone, family)) and not scratch.exists(), 20 if ending == 9 else 2)
    assert not list(home.iterdir())
    assert shardtune.load(out).best.step_ms > 0


def test_a_ring_goes_if_its_device_is_killed_before_a_peer_attaches():
    script = (
        "from runtime.ray_backend.actor import DeviceActor\n"
        "device = DeviceActor.__ray_actor_class__(0, [])\n"
        "print(*device.open_rings([1], 4096)[1].files, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as device:
        ring, *_ = map(Path, device.stdout.readline().split())
        assert ring.exists()
        device.kill()
    wait_until(lambda: not list(ring.parent.glob(f"*{ring.name}*")), 10)
