"""Kills a search's driver with SIGKILL at random moments, and continues it each time.

After each kill, every finished trial must be there once, every file must be readable, and no
process, shared segment or scratch folder may be left.
"""

import json
import os
import random
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

from shardtune.options.search import MOST_TRIALS
from shardtune.storage.runs.reader import RunFolder

KILLS = 20
_MARK = "SHARDTUNE_KILL_DRIVER"
_CLEAN_UP_SECONDS = 45


def marked(mark: str, cleaners_too: bool) -> list[psutil.Process]:
    """The live processes that inherited the mark, whoever their parent is by now."""
    processes = psutil.process_iter(["environ", "name"])
    found = [p for p in processes if (p.info["environ"] or {}).get(_MARK) == mark]
    return [p for p in found if cleaners_too or p.info["name"] not in ("sh", "sleep")]


def temporary_files() -> set[Path]:
    scratch = Path("/tmp").glob("shardtune-" + "[0-9a-f]" * 8)
    return {*scratch, *Path("/dev/shm").glob("*shardtune-*")}


def wait_until_clean(mark: str, others: set[Path], cleaners_too: bool) -> None:
    """The shell that sweeps up after a kill stays for half a minute, so only the end awaits it."""
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    while left := [*marked(mark, cleaners_too), *(temporary_files() - others)]:
        assert time.monotonic() < deadline, f"left behind: {left}"
        time.sleep(0.2)


def finished(out: Path) -> list[tuple[str, str]]:
    """Reads every file. Gives each trial's plan key and the time when it finished."""
    if not (out / "run.json").exists():
        return []
    run = RunFolder(out)
    records = run.history.records()
    assert [record.row["trial"] for record in records] == list(range(len(records)))
    assert len({record.key for record in records}) == len(records), "a plan was measured twice"
    if (out / "results.parquet").exists():
        assert len(records) - len(pd.read_parquet(out / "results.parquet")) in (0, 1)
    if (out / "best.plan.json").exists():
        run.plan(json.loads((out / "best.plan.json").read_text())["trial"])
    return [(record.key, record.row["finished_at"]) for record in records]


def start(out: Path, trials: int, mark: str) -> subprocess.Popen:
    options = f"--devices 2 --dim width=32 --dim hidden=64 --sampler random --trials {trials}"
    return subprocess.Popen(
        [sys.executable, "-m", "shardtune", "search", "mlp", *options.split(), "--out", out],
        env=os.environ | {_MARK: mark, "SPT_NOENV": "1"},  # Ray's process titles would erase it
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_no_trial_is_lost_or_doubled_and_nothing_is_left_behind(tmp_path):
    rng, mark, others = random.Random(0), secrets.token_hex(8), temporary_files()
    kept, start_up = [], 5.0
    for kill in range(KILLS):
        began = time.monotonic()
        driver = start(tmp_path, MOST_TRIALS, mark)
        try:
            # Half of the kills come while it starts, and half among the trials.
            among_trials = kill % 2 == 0
            lines = (line for line in driver.stderr if not line.startswith("still "))
            log = next(lines, "") if among_trials else ""
            start_up = time.monotonic() - began if among_trials else start_up
            time.sleep(rng.uniform(0, 1.5 if among_trials else start_up))
            assert driver.poll() is None, driver.stderr.read()
        finally:
            driver.kill()
        log += driver.communicate(timeout=_CLEAN_UP_SECONDS)[1]
        wait_until_clean(mark, others, cleaners_too=False)
        now = finished(tmp_path)
        reported = sum(line.startswith("trial ") for line in log.splitlines())
        assert now[: len(kept)] == kept and len(now) >= len(kept) + reported, "a trial is lost"
        kept = now
    driver = start(tmp_path, len(kept) + 3, mark)
    assert driver.wait() == 0, driver.stderr.read()
    now = finished(tmp_path)
    assert now[: len(kept)] == kept and len(now) == len(kept) + 3
    wait_until_clean(mark, others, cleaners_too=True)
