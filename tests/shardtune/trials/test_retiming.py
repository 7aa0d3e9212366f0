"""Searches whose timings are scripted: noise, disturbances and ties."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from itertools import cycle

import numpy as np
import pandas as pd
import pytest

import shardtune
from opgraph.deadline import TimeIsUp
from runtime.group import DeviceGroup
from runtime.system.preemption import preemption_clock
from runtime.system.slowdown import SlowdownMeter
from shardtune.storage.runs.reader import RunFolder
from shardtune.trials.retiming import Retiming, entrants
from shardtune.trials.timing.steps import Steps
from strategy.cost.model import CostModel
from tests.support.cli import invoke

SMALL = {"batch": 6, "width": 10, "hidden": 14, "layers": 1}


@pytest.fixture
def script(on_threads, monkeypatch, tmp_path):
    """Searches with `times(trial, is_retiming)`: a step's milliseconds, and those preempted."""
    monkeypatch.setattr("shardtune.trials.timing.steps.DISTURBED_SHARE", 0.1)
    monkeypatch.setattr("shardtune.trials.retiming._MOST_ROUNDS", 4)
    monkeypatch.setattr("shardtune.trials.retiming._PATIENCE_SECONDS", 0)
    real_time, real_turn, turn_of = DeviceGroup.time, Retiming.turn, []

    def search(times, trials=4):
        jobs = []

        def scripted(group, steps):
            timings = real_time(group, steps) * 0
            jobs.extend([group.job] * (group.job not in jobs))
            trial = turn_of[-1] if turn_of else jobs.index(group.job)
            timings[..., [0, 3]] = np.array(times(trial, bool(turn_of))) / 1e3
            return timings

        def noting(retiming, trial, fewest):
            turn_of.append(trial)
            return real_turn(retiming, trial, fewest)

        monkeypatch.setattr(DeviceGroup, "time", scripted)
        monkeypatch.setattr(Retiming, "turn", noting)
        return shardtune.search("mlp", 2, out=tmp_path, dims=SMALL, trials=trials)

    return search


def steps_of(seconds, preempted):
    return Steps(np.array([[(s, 0, 0, p) for s, p in zip(seconds, preempted, strict=True)]]))


def test_disturbed_steps_do_not_count_while_there_are_quiet_ones():
    steps = steps_of([0.1, 0.25, 0.11, 0.3, 0.2], [0, 0.14, 0.001, 0.2, 0.1])
    assert not steps.is_disturbed and steps.measurement.steps == (0.1, 0.11)
    low, high = steps.interval
    assert low < 0.1 and high > 0.11
    all_slowed = steps_of([0.2, 0.21], [0.1, 0.11])
    assert all_slowed.is_disturbed and all_slowed.estimate == pytest.approx(0.1)
    assert all_slowed.measurement.median == pytest.approx(0.205)


def test_the_clock_sees_a_rival_for_the_core_but_not_a_sleep():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    loop = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(loop, stdout=subprocess.PIPE) as rival, preemption_clock() as preempted:
        try:
            rival.stdout.readline()
            start, before = time.thread_time(), preempted()
            while time.thread_time() < start + 0.1:
                pass
            shared, before = preempted() - before, preempted()
            time.sleep(0.5)
            slept = preempted() - before
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    if not os.path.exists("/proc/thread-self/schedstat"):  # noqa: PTH110
        pytest.skip("this system does not count preemption")
    assert shared > 0.03 and slept < 0.25


def test_the_meter_sees_a_slow_spell_but_not_what_more_devices_always_cost(monkeypatch):
    readings = iter([50, 52, 49, 60, 50, 66, 102, 100, 100])
    monkeypatch.setattr(SlowdownMeter, "_read", lambda _: next(readings))
    meter = SlowdownMeter()
    shares = [meter.lost_share(devices) for devices in [1] * 7 + [2] * 2]
    assert shares == pytest.approx([0] * 6 + [0.5, 0, 0])


@pytest.mark.parametrize(("shares", "lost"), [((0.5, 0.6), True), ((0.5, 0), False)])
def test_steps_between_two_slow_readings_are_disturbed(
    on_threads, monkeypatch, tmp_path, shares, lost
):
    readings = cycle(shares)
    monkeypatch.setattr(SlowdownMeter, "lost_share", lambda *_: next(readings))
    monkeypatch.setattr("runtime.execution.device.preemption_clock", lambda: nullcontext(lambda: 0))
    run = shardtune.search("mlp", 1, out=tmp_path, dims=SMALL, trials=1)
    assert list(run.steps["lost_ms"]) == pytest.approx(list(run.steps["step_ms"] * 0.5 * lost))


def test_a_race_takes_the_fastest_measured_and_the_fastest_predicted():
    assert entrants(pd.Series([105, 100, 200, 160]), [3]) == [1, 3, 0]


def test_a_lucky_timing_is_replaced(script):
    run = script(lambda trial, again: ([95, 100, 200, 300][trial] + 13 * again * (trial == 0), 0))
    assert run.best.trial == 1 and list(run.results["standing"]) == ["", "best", "", ""]
    assert list(run.results["step_ms"]) == pytest.approx([108, 100, 200, 300])
    steps = run.steps.query("trial == 0").groupby("turn")["step_ms"].median()
    assert steps.iloc[0] == pytest.approx(95) and list(steps[1:]) == pytest.approx([108] * 2)


@pytest.mark.report
def test_a_disturbed_trial_is_timed_again_and_may_win(script, tmp_path):
    def times(trial, again):
        return (230, 140) if trial == 3 and not again else ([200, 100, 150, 90][trial], 0)

    run = script(times)
    assert run.best.trial == 3 and not run.results["disturbed"].any()
    assert run.steps.query("trial == 3 and turn == 0")["disturbed"].all()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.report
def test_what_stays_disturbed_is_marked_and_teaches_nothing(script, tmp_path, monkeypatch):
    learned = []
    monkeypatch.setattr(CostModel, "learn", lambda *arguments: learned.append(arguments[-1]))
    run = script(lambda trial, _: (400, 200) if trial == 2 else (100 + 30 * trial, 0))
    assert list(run.results["disturbed"]) == [False, False, True, False]
    assert learned == pytest.approx([0.1, 0.13, 0.19])
    for text in (invoke("show", tmp_path).stdout, (tmp_path / "report.html").read_text()):
        assert "ok, disturbed" in text and "disturbed the timing of trial 2" in text


def test_a_winner_on_a_busy_machine_is_in_doubt_until_the_command_is_repeated(script, tmp_path):
    run = script(lambda trial, _: (220, 120) if trial == 0 else ([0, 100, 200, 200][trial], 0))
    assert list(run.results["standing"]) == ["tied", "best", "", ""]
    assert "in doubt, since the machine was busy" in invoke("show", tmp_path).stdout
    run = script(lambda trial, _: ([90, 100, 200, 200][trial], 0))
    assert run.best.trial == 0 and "doubt" not in invoke("show", tmp_path).stdout


def test_a_race_that_runs_out_of_time_calls_no_tie(script, tmp_path):
    turns = []

    def times(trial, again):
        turns.extend([trial] * again)
        if len(turns) > 4:
            raise TimeIsUp
        return [105, 100, 110, 112][trial] * (1 + again * trial), 0

    assert list(script(times).results["standing"]) == ["best", "", "", ""]
    assert "in doubt, since time ran out" in invoke("show", tmp_path).stdout


def test_a_tie_is_called_and_goes_to_the_simpler_plan(script, tmp_path):
    run = script(lambda trial, _: ([100.5, 100, 200, 200][trial], 0))
    assert list(run.results["standing"]) == ["best", "tied", "", ""]
    assert json.loads((tmp_path / "best.plan.json").read_text())["trial"] == 0
    assert "A tie: timed in turns, trial 1 could not" in invoke("show", tmp_path).stdout
    assert "This is a tie" in invoke("show", tmp_path, "--against", 1).stdout


def test_a_machine_that_slows_down_does_not_choose_a_slow_plan(script):
    run = script(lambda trial, again: ([120, 100, 130, 132][trial] * (1 + again / 2), 0))
    assert run.best.trial == 1 and run.results["retimed"].all()


def test_explanations_add_up_to_the_step(script, tmp_path):
    run = script(lambda trial, again: ([200, 100, 150, 160][trial] + 7 * again, 0))
    parts = run.operators.groupby("trial")[["measured_ms", "measured_comm_ms"]].sum()
    np.testing.assert_allclose(parts.sum(axis=1), run.results["step_ms"])
    steps = [f"{run.results['step_ms'][trial]:.3g} ms" for trial in (1, 0)]
    shown = invoke("show", tmp_path, "--against", 0).stdout
    assert f"The whole step  ({steps[0]} against {steps[1]}" in shown


def test_auto_stops_says_why_and_is_then_finished(on_threads, tmp_path, request):
    command = ["search", "mlp", "--devices=2", "--trials=auto", "--out", tmp_path]
    assert "The search stopped because" in invoke(*command).stdout
    results = shardtune.load(tmp_path).results
    assert list(results["origin"][:2]) == ["single", "data_parallel"] and len(results) < 40
    request.getfixturevalue("no_devices")
    assert "The search stopped because" in invoke(*command).stdout


def test_auto_tries_only_predicted_gains_and_finds_the_best_of_a_longer_search(tmp_path):
    def search(trials):
        options = {"predict_only": True, "train": True, "out": tmp_path / str(trials)}
        return shardtune.search("mlp", 4, trials=trials, **options)

    short, long = search("auto"), search(30)
    assert len(short.results) < 12
    assert short.best.predicted_ms <= 1.03 * long.best.predicted_ms


def test_a_continued_search_remembers_timed_calls_from_another_process(on_threads, tmp_path):
    """Python's own hashes differ between processes, so they would not do as keys."""
    program = (
        "import sys, pytest, shardtune, tests.conftest as c\n"
        "c.on_threads.__wrapped__(pytest.MonkeyPatch())\n"
        f"shardtune.search('mlp', 2, out=sys.argv[1], dims={SMALL}, trials=2)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    before = RunFolder(tmp_path).history.note("corrections")["timed"]
    shardtune.search("mlp", 2, out=tmp_path, dims=SMALL, trials=8)
    after = {key: rest for key, *rest in RunFolder(tmp_path).history.note("corrections")["timed"]}
    assert all(after[key][: len(seconds)] == seconds for key, *seconds in before)
    assert any(len(after[key]) > len(seconds) for key, *seconds in before)
