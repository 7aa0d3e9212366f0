"""Checks that `shardtune search --timeout` ends within its grace, on small and very large models.

python experiments/benchmarks/scale/timeouts.py
"""

import subprocess
import sys
import tempfile
import time

from shardtune.options.search import GRACE_SECONDS

NARROW = ["mlp", "--dim=batch=8", "--dim=width=16", "--dim=hidden=32"]
CASES = {
    "small": (1, NARROW),
    "small, ending as Ray starts": (8, NARROW),
    "2,500 layers, training": (20, [*NARROW, "--dim=layers=2500", "--train"]),
    "600 layers, predicted": (20, [*NARROW, "--dim=layers=600", "--train", "--predict-only"]),
}


def main() -> int:
    late = False
    for name, (timeout, model) in CASES.items():
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "shardtune", "search", *model, "--devices=2"]
            command += ["--trials=1000", f"--timeout={timeout}", f"--out={out}"]
            start = time.monotonic()
            done = subprocess.run(command, capture_output=True, text=True)
            seconds = time.monotonic() - start
        late |= seconds > timeout + GRACE_SECONDS or "Traceback" in done.stderr
        last = done.stderr.strip().rpartition("\n")[2]
        print(f"{name}: --timeout {timeout} took {seconds:.1f} s, status {done.returncode}. {last}")
    return int(late)


if __name__ == "__main__":
    sys.exit(main())
