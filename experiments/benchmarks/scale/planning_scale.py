"""Plans training steps of large models for absent GPUs, and times each whole command.

    python experiments/benchmarks/scale/planning_scale.py [CASE ...]

Every case is `shardtune search --train --optimizer adamw --dtype bfloat16 --predict-only`, with the
options in CASES. The time includes the command's imports and its report.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shardtune

FILE = Path(__file__).parents[3] / "examples" / "clusters" / "h100-8x8.toml"
LARGER = FILE.with_name("h100-32x8.toml")
RECIPE_70B = "--recipe=dp=8,tp=4,pp=4,cp=2,virtual=5,zero=1,sp=on,micro_batch=1 --trials=1"
CASES = {
    "70b-recipe": f"llama3-70b --cluster={LARGER} --dim=batch=512 {RECIPE_70B}",
    "8b-64": f"llama3-8b --cluster={FILE} --dim=batch=128",
    # Memory grows with the layers, so that the problem stays the same.
    "8b-64-deep": f"llama3-8b --cluster={FILE} --dim=batch=128 --dim=layers=320 "
    "--memory-limit=790GiB",
    "405b-16384": "llama3-405b --cluster=h100:2048x8 --dim=batch=2048",
    "8b-64-long": f"llama3-8b --cluster={FILE} --dim=batch=8 --dim=sequence=131072",
    "70b-64": f"llama3-70b --cluster={FILE} --dim=batch=64",
    "8b-8": f"llama3-8b --cluster={FILE} --devices=8 --dim=batch=128",
    "8b-8-recipe": f"llama3-8b --cluster={FILE} --devices=8 --dim=batch=128 "
    "--recipe=dp=4,cp=2,zero=1,micro_batch=1 --trials=1",
    "70b-256": f"llama3-70b --cluster={LARGER} --dim=batch=512",
}
COMMON = "--train --optimizer=adamw --dtype=bfloat16 --predict-only --dim=sequence=8192"


def plan(name: str, out: str) -> None:
    command = [sys.executable, "-m", "shardtune", "search", *COMMON.split(), *CASES[name].split()]
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    search = subprocess.Popen([*command, f"--out={out}"], text=True, **pipes)
    printed = search.stdout.read()
    _, status, usage = os.wait4(search.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0, printed
    results = shardtune.load(out).results
    fitting = results[results["status"] == "predicted"].sort_values("predicted_ms")
    best, recipes = fitting.iloc[0], fitting[fitting["recipe"] != ""]
    print(
        f"{name}: {len(results)} trials in {seconds:.1f} s and {usage.ru_maxrss / 1e6:.2f} GB. "
        f"Predicted: {best['predicted_ms'] / 1e3:.3f} s and "
        f"{best['predicted_peak_bytes'] / 2**30:.1f} GiB; the best recipe "
        f"{recipes['predicted_ms'].min() / 1e3:.3f} s.",
        *(line for line in printed.splitlines() if line.startswith("The best")),
        sep="\n    ",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            plan(case, folder)
