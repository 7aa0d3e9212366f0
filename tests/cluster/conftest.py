import subprocess
import sys
import threading

import pytest
from pyarrow import fs

from runtime.group import DeviceGroup
from shardtune.trials import calibration
from tests.cluster.support import free_port, is_listening, wait_until


@pytest.fixture
def uncalibrated(monkeypatch):
    """Searches take default hardware figures and few timed steps."""
    monkeypatch.setattr(calibration, "calibrate", calibration.layout_of)
    monkeypatch.setattr("shardtune.trials.timing.step_budget._MOST", 3)


@pytest.fixture
def strike(monkeypatch, uncalibrated):
    """`strike(prepare)` sets up faults, each in a plan's endless stream of collectives.

    `prepare(pool)` gives the function that causes one.
    """
    time = DeviceGroup.time

    def arrange(prepare, count=1):
        left = [prepare] * count

        def time_until_struck(group, steps):
            if left and group.job.devices > 1:
                threading.Timer(0.5, left.pop()(group.pool)).start()
                steps = 10**9
            return time(group, steps)

        monkeypatch.setattr(DeviceGroup, "time", time_until_struck)

    return arrange


@pytest.fixture(scope="session")
def s3():
    """Gives the URI of a folder in a bucket of a server on loopback."""
    port = free_port()
    variables = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    query = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: is_listening(port))
                system, bucket = fs.FileSystem.from_uri(
                    f"s3://runs?{query}&allow_bucket_creation=true"
                )
                system.create_dir(bucket)
                yield lambda name: f"s3://runs/{name}?{query}"
            finally:
                server.kill()
