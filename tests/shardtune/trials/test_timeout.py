"""`--timeout` ends a search in whichever stage it is. Each test makes one stage stall.

tests/opgraph/test_deadline.py shows that the real stages check the deadline.
"""

import subprocess
import sys
import threading
import time
from pkgutil import resolve_name

import pytest

import shardtune
from opgraph.deadline import check_deadline
from shardtune import api
from shardtune.storage.runs.writer import RunWriter
from tests.support.cli import invoke

pytestmark = [pytest.mark.report, pytest.mark.usefixtures("on_threads")]

SMALL = {"batch": 6, "width": 10, "hidden": 14, "layers": 1}


@pytest.fixture
def stall(monkeypatch):
    """`stall(name, after)` makes a function slow once it has been called `after` times.

    It moves the clock on and does not sleep, so a timeout can be long enough for a busy machine.
    """
    finished, skipped, clock = [], [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + len(skipped) / 10)

    def arrange(name, after=0):
        real, calls = resolve_name(name), []

        def stalling(*arguments, **options):
            calls.append(None)
            if len(calls) > after:
                for _ in range(2000):
                    check_deadline()
                    skipped.append(None)
                finished.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(name, stalling)

    monkeypatch.setattr("shardtune.report.html.page.render", lambda *_: "<p>a report</p>")
    yield arrange
    assert not finished, "the search waited for it"


def search(out, timeout, trials=3):
    return shardtune.search("mlp", 2, dims=SMALL, out=out, trials=trials, timeout=timeout)


@pytest.mark.parametrize(
    "stage",
    [
        "shardtune.api.Checker",
        "shardtune.training.devices.start_group",
        "shardtune.api.calibrate_cached",
        "shardtune.api.make_planner",
        "shardtune.planner.study.Study.ask",
        "runtime.group.DeviceGroup.load",
    ],
)
def test_before_the_first_trial_it_leaves_a_run_that_continues(stage, stall, tmp_path, monkeypatch):
    real = resolve_name(stage)
    stall(stage)
    assert search(tmp_path, 60).results.empty
    monkeypatch.setattr(stage, real)
    assert list(search(tmp_path, None, trials=1).results["status"]) == ["ok"]


@pytest.mark.parametrize(
    ("stage", "after", "trials"),
    [
        ("shardtune.planner.study.Study.ask", 2, 3),
        ("shardtune.trials.retiming.Retiming._set_up", 0, 2),
    ],
)
def test_finished_trials_are_kept(stage, after, trials, stall, tmp_path):
    stall(stage, after)
    assert list(search(tmp_path, 60, trials).results["status"]) == ["ok"] * 2
    assert (tmp_path / "report.html").exists()


def test_while_the_model_is_read_it_is_an_error_that_leaves_nothing(stall, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_READING_SECONDS", 0)
    stall("shardtune.api.make_workload")
    with pytest.raises(shardtune.Error, match="--timeout ran out") as caught:
        search(tmp_path, 60)
    assert caught.value.exit_status == 1 and not list(tmp_path.iterdir())


def test_a_report_that_takes_too_long_is_left_out(stall, tmp_path, caplog):
    search(tmp_path, None, trials=1)
    stall("shardtune.report.html.page.render")
    assert len(search(tmp_path, 0.01).results) == 1
    assert "no time for the report" in caplog.text and not (tmp_path / "report.html").exists()


def test_the_command_ends_even_in_a_step_that_cannot_be_interrupted(tmp_path):
    (tmp_path / "plugin.py").write_text("import time\ntime.sleep(600)\n")
    script = "from shardtune.cli import main, timeout; timeout.GRACE_SECONDS = 2; main()"
    command = [sys.executable, "-c", script, "search", "mlp", "--plugin", tmp_path / "plugin.py"]
    done = subprocess.run([*command, "--timeout=0.2"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "--timeout ran out" in done.stderr


def test_the_watchdog_lets_a_late_run_be_stored(tmp_path, monkeypatch):
    timers, may_exit = [], []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    monkeypatch.setattr(api, "write_report", lambda *_: may_exit.append(armed()))
    monkeypatch.setattr(RunWriter, "finish", lambda _: may_exit.append(armed()))

    def armed():
        return any(not timer.finished.is_set() for timer in timers)

    sizes = [f"--dim={name}={size}" for name, size in SMALL.items()]
    options = ["--devices=2", "--predict-only", "--trials=1", "--timeout=600"]
    invoke("search", "mlp", *sizes, *options, "--out", tmp_path)
    assert may_exit == [True, False]
    shardtune.search("mlp", 2, dims=SMALL, out=tmp_path, predict_only=True, trials=1, timeout=600)
    assert len(timers) == 1, "a call of the library starts no watchdog"
