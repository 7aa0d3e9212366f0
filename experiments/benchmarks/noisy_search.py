"""Checks that a search finds its winner on a busy machine, and calls a tie a tie.

    python experiments/benchmarks/noisy_search.py busy [--tries 10]
    python experiments/benchmarks/noisy_search.py ties [--tries 20]

`busy` runs a busy loop on one core for a random third of each search. The chosen plans are then
timed in turns beside that of a quiet search, and each row that is not marked as disturbed is
compared with a fresh timing of its plan. The quiet search's rows show how much of that difference
is the machine's own noise. `ties` searches two copies of one plan.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import benchmarking, in_turns, plan_timer, stored_plan

import shardtune
from runtime.group import DeviceGroup
from shardtune.training.devices import start_group

WORK = {
    "model": "gpt",
    "devices": 2,
    "train": True,
    "dims": {"batch": 4, "sequence": 32, "width": 256, "heads": 4, "layers": 2, "vocab": 1024},
}
BUSY_LOOP = """
import os, sys, time
core, delay, seconds = map(float, sys.argv[1:])
os.sched_setaffinity(0, [int(core)])
time.sleep(delay)
end = time.monotonic() + seconds
while time.monotonic() < end:
    pass
"""


def worst_unmarked(group: DeviceGroup, run: shardtune.Run) -> float:
    """The largest ratio of a row that is not marked as disturbed to a fresh timing of its plan."""
    rows = run.results.query("status == 'ok' and not disturbed")
    each = {trial: plan_timer(group, stored_plan(run.path, trial)) for trial in rows["trial"]}
    fresh = np.array(list(in_turns(each, rounds=2, steps=4).values())) * 1e3
    return float((rows["step_ms"] / fresh).max())


def busy(folder: Path, tries: int, trials: int) -> None:
    rng = np.random.default_rng(0)
    shardtune.search(**WORK, trials=1, out=folder / "first")  # It calibrates.
    for number in range(tries):
        start = time.monotonic()
        quiet = shardtune.search(**WORK, trials=trials, seed=number, out=folder / f"quiet{number}")
        third = (time.monotonic() - start) / 3
        core = rng.choice(sorted(os.sched_getaffinity(0)))
        words = map(str, (core, rng.uniform(0, 2 * third), third))
        with subprocess.Popen([sys.executable, "-c", BUSY_LOOP, *words]):
            run = shardtune.search(**WORK, trials=trials, seed=number, out=folder / str(number))
        with start_group(2, None, "auto") as group:
            pair = {each: plan_timer(group, stored_plan(each)) for each in (run.path, quiet.path)}
            seconds = in_turns(pair, rounds=30, steps=3)
            worst, worst_if_quiet = worst_unmarked(group, run), worst_unmarked(group, quiet)
        print(
            f"chosen / quiet search's: {seconds[run.path] / seconds[quiet.path]:.3f}; "
            f"{run.steps['disturbed'].sum()} of {len(run.steps)} steps disturbed, "
            f"{run.results['disturbed'].sum()} rows marked; worst unmarked row / fresh timing: "
            f"{worst:.2f}, and {worst_if_quiet:.2f} in the quiet search",
            flush=True,
        )


def ties(folder: Path, tries: int) -> None:
    found = 0
    for number in range(tries):
        run = shardtune.search(**WORK, recipes=["dp=2"] * 2, trials=2, out=folder / str(number))
        found += set(run.results["standing"]) == {"best", "tied"}
    print(f"two copies of a plan were tied in {found} of {tries} searches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=("busy", "ties"))
    parser.add_argument("--tries", type=int)
    parser.add_argument("--trials", type=int, default=10)
    arguments = parser.parse_args()
    with benchmarking(), tempfile.TemporaryDirectory() as folder:
        if arguments.experiment == "busy":
            busy(Path(folder), arguments.tries or 10, arguments.trials)
        else:
            ties(Path(folder), arguments.tries or 20)


if __name__ == "__main__":
    main()
