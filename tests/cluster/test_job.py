"""Searches as Ray jobs, on a head whose Python has the dependencies but not shardtune."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import pandas as pd
import psutil
import pytest
from pyarrow import fs
from ray.job_submission import JobSubmissionClient

import shardtune
from runtime.ray_backend.private import loopback_settings
from tests.cluster.support import SEARCH, free_port, is_gone, is_listening, wait_until
from tests.manual.blocks import blocks

ROOT = Path(__file__).parents[2]
SUBMIT = ROOT / "examples/job/submit.sh"


def python_without_shardtune(folder):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "shardtune" not in each.name:
            (packages / each.name).symlink_to(each)
    python = folder / "bin/python"
    command = [python, "-E", "-c", "import shardtune"]  # the head gets no PYTHONPATH either
    assert subprocess.run(command, cwd=folder, capture_output=True).returncode
    return python


@pytest.fixture(scope="module")
def head(tmp_path_factory, s3):
    """The addresses of the dashboard and of the head. Its jobs inherit the keys to `s3`."""
    folder = tmp_path_factory.mktemp("head")
    python, port, dashboard = python_without_shardtune(folder), free_port(), free_port()
    command = [python, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2"]
    command += [f"--port={port}", f"--dashboard-port={dashboard}", "--disable-usage-stats"]
    command += [
        f"--{name}-port={free_port()}" for name in ("ray-client-server", "dashboard-agent-listen")
    ]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"]
    with loopback_settings() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        environment = os.environ | {
            "PATH": f"{python.parent}:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PYTHONUNBUFFERED": "1",
        }
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as ray:
            try:
                assert any("Ray runtime started" in line for line in ray.stdout)
                wait_until(lambda: is_listening(dashboard))
                yield f"http://127.0.0.1:{dashboard}", f"127.0.0.1:{port}"
            finally:
                family = psutil.Process(ray.pid).children(recursive=True)
                ray.kill()
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                wait_until(lambda: all(map(is_gone, family)))


def test_a_job_is_stopped_and_another_finishes_its_run(head, s3):
    out, client = s3("job"), JobSubmissionClient(head[0])
    command = [SUBMIT, head[0], out, "--sampler=random", "--dim=width=32"]
    with subprocess.Popen([*command, "--trials=1000"], stdout=subprocess.PIPE, text=True) as first:
        log = list(takewhile(lambda line: not line.startswith("trial 1 "), first.stdout))
        assert any(line.startswith("trial 0 (1/1000, single): ok") for line in log), "".join(log)
        [job] = [job.submission_id for job in client.list_jobs() if job.submission_id]
        client.stop_job(job)
        first.communicate(timeout=60)
    assert client.get_job_status(job) == "STOPPED"
    kept = shardtune.load(out).results
    assert len(kept) >= 2

    second = subprocess.run(
        [*command, f"--trials={len(kept) + 2}"], capture_output=True, text=True, timeout=120
    )
    assert second.returncode == 0, second.stdout + second.stderr
    system, root = fs.FileSystem.from_uri(out)
    results = pd.read_parquet(f"{root}/results.parquet", filesystem=system)
    assert list(results["status"]) == ["ok"] * (len(kept) + 2)
    assert list(results["finished_at"][: len(kept)]) == list(kept["finished_at"])


def test_a_job_with_a_relative_folder_is_refused(head):
    done = subprocess.run([SUBMIT, head[0], "runs/x"], capture_output=True, text=True, timeout=120)
    assert done.returncode and "error: inside a Ray job" in done.stdout


def test_joining_a_cluster_that_lacks_the_package_says_so(head, tmp_path):
    command = [*SEARCH, "--devices=1", f"--address={head[1]}", "--out=run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "Every node needs shardtune" in done.stderr, done.stderr


@pytest.mark.slow
def test_the_job_of_the_manual(head, tmp_path):
    """Our head has another port, and lacks the packages."""
    [shown] = (x.text for x in blocks("docs/how-to/search-on-ray.md") if "job submit" in x.text)
    packages = [str(ROOT / x) for x in ("opgraph", "passes", "runtime", "shardtune", "strategy")]
    ours = f"{head[0]} --runtime-env-json '{json.dumps({'py_modules': packages})}'"
    command = shown.replace("http://127.0.0.1:8265", ours)
    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(shardtune.load(tmp_path / "runs/job").results["status"]) == ["ok"] * 8
