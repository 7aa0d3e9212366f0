"""Times whole search commands beside those of an older shardtune, in turns.

    python experiments/benchmarks/search_time.py OLD_CHECKOUT --models DIR [--rounds 3]

The older one takes its default of 20 trials, and this one `--trials auto`. The plans that they
choose are then timed in turns on today's devices. DIR holds minilm.onnx.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import benchmarking, in_turns, plan_timer, stored_plan

from shardtune.training.devices import start_group

ROOT = Path(__file__).parents[2]
SEARCHES = {
    "make search": "gpt --train",
    "minilm": "{models}/minilm.onnx --dim batch_size=8 --dim sequence_length=128",
}


def seconds_of(checkout: Path, words: list[str], out: Path) -> float:
    command = [sys.executable, "-m", "shardtune", "search", "--devices=2", f"--out={out}", *words]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start = time.monotonic()
    subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    return time.monotonic() - start


def compare(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    words = [each.format(models=arguments.models.resolve()) for each in SEARCHES[name].split()]
    sides = {"old": (arguments.old.resolve(), words), "new": (ROOT, [*words, "--trials=auto"])}
    runs = [(side, folder / f"{side}{turn}") for turn in range(arguments.rounds) for side in sides]
    took = {(side, out): seconds_of(*sides[side], out) for side, out in runs}
    with benchmarking(), start_group(2, None, "auto") as group:
        steps = in_turns({run: plan_timer(group, stored_plan(run[1])) for run in runs}, 4, steps=3)
    for what, found in (("the command", took), ("its plan's step", steps)):
        old, new = (median(found[run] for run in runs if run[0] == side) for side in sides)
        print(f"{name}, {what}: {new:.3g} s over {old:.3g} s = {new / old:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("--models", type=Path, default=Path())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments, Path(folder))


if __name__ == "__main__":
    main()
