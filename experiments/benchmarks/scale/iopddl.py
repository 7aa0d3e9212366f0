"""Runs the solver on the IOPDDL contest's instances, within the contest's time limits.

    SHARDTUNE_REFERENCE_DIR=... python experiments/benchmarks/scale/iopddl.py [--quick] [NAME ...]

The instances are read from $SHARDTUNE_REFERENCE_DIR/iopddl. Each answer is checked against the
file by code that shares nothing with the solver.
"""

import argparse
import gzip
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from strategy.solver import solve
from strategy.solver.iopddl import exact_cost, read_problem

# The time limit in seconds, and the best cost that an entrant reached (on 8 cores).
CONTEST = {
    "B": (60, 532_843),
    "G": (120, 217_039),
    "A": (60, 6_548_641_531),
    "P": (240, 662_197_407_330),
    "S": (240, 1_534_613_444),
}


def check(path: Path, choices: Sequence[int]) -> tuple[int, bool]:
    """The cost of the choices by the contest's rules, and whether they fit in memory."""
    problem = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    cost = sum(costs[choice] for costs, choice in zip(nodes["costs"], choices, strict=True))
    for (a, b), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[choices[a] * len(nodes["costs"][b]) + choices[b]]
    changes: Counter[int] = Counter()
    for (start, end), usages, choice in zip(
        nodes["intervals"], nodes["usages"], choices, strict=True
    ):
        if start < end:
            changes[start] += usages[choice]
            changes[end] -= usages[choice]
    peak = max(accumulate(changes[moment] for moment in sorted(changes)))
    return cost, peak <= problem["usage_limit"]


def run(name: str, folder: Path, quick: bool, seed: int) -> str:
    limit, best = CONTEST[name]
    path = folder / f"asplos-2025-iopddl-{name}.json.gz"
    start = time.monotonic()
    problem = read_problem(path)
    timeout = None if quick else limit - (time.monotonic() - start)
    solution = solve(problem, timeout=timeout, seed=seed)
    seconds = time.monotonic() - start
    cost, fits = check(path, solution.choices)
    if (cost, fits) != (exact_cost(problem, solution.choices), solution.feasible):
        raise SystemExit(
            f"{name}: the file gives cost {cost} and fits={fits}; the solver disagrees"
        )
    gap = cost / solution.lower_bound - 1
    return (
        f"| {name} | {len(problem.costs):,} | {seconds:.1f} of {limit} | {'yes' if fits else 'NO'} "
        f"| {cost:,} | {cost / best:.4f} | {gap:.2%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(CONTEST)}")
    parser.add_argument("--quick", action="store_true", help="one pass, as the search calls it")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CONTEST):
        parser.error(f"no result is on record for {', '.join(sorted(unknown))}")
    folder = Path(os.environ.get("SHARDTUNE_REFERENCE_DIR", "")) / "iopddl"
    if not folder.is_dir():
        parser.error("set SHARDTUNE_REFERENCE_DIR to a folder with the instances in iopddl/")
    print("| Instance | Nodes | Seconds | Fits | Cost | Cost / best | Above the bound |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names or CONTEST:
        print(run(name, folder, options.quick, options.seed), flush=True)


if __name__ == "__main__":
    main()
