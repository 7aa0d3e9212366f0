"""What a tight memory limit costs a training step at a long sequence, on 2 devices.

    python experiments/benchmarks/memory_limit.py [llama] [gpt] [--fraction 8] [--trials 5]

The baseline is plain data parallel, whose attention is written out. The limit is a fraction of its
measured peak. The plan that a search finds under that limit is then timed beside it, in turns.
Searches are kept in experiments/out, and the same command continues them.
"""

import argparse

import pandas as pd
from harness import OUT, benchmarking, in_turns, plan_timer, stored_plan

import shardtune
from opgraph.training.step import Training
from passes.variants import prepare
from runtime.group import DeviceGroup
from shardtune.models.model_kinds import open_model
from shardtune.report.trial import TrialView
from shardtune.storage.runs.reader import RunFolder
from shardtune.training.devices import start_group
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph
from strategy.plan import Plan
from strategy.space.baselines import data_parallel
from strategy.space.space import Request, Space

DEVICES, OPTIMIZER, MIB = 2, "adamw", 2**20


def baseline(name: str, dims: dict[str, int]) -> Plan:
    source = open_model(name, dims)
    step = prepare(source.graph(source.sizes, {}), Training("causal-lm", optimizer=OPTIMIZER))
    cost = CostModel(Hardware(devices_per_host=DEVICES))
    space = Space(FactoredGraph.of(step[-1].graph), (DEVICES,), cost)
    return space.complete(Request(data_parallel(space)))


def peak_bytes(group: DeviceGroup, plan: Plan) -> int:
    plan_timer(group, plan)(1)
    return max(profile.peak_bytes for profile in group.profile())


def compare(name: str, dims: dict[str, int], fraction: int, trials: int) -> dict[str, object]:
    plain = baseline(name, dims)
    with start_group(DEVICES, None, "auto") as group:
        peak = peak_bytes(group, plain)
    limit = peak // fraction // MIB * MIB
    out = OUT / f"memory-{name}-{dims['batch']}x{dims['sequence']}-{limit // MIB}MiB"
    options = {"train": True, "optimizer": OPTIMIZER, "memory_limit": limit, "trials": trials}
    run = shardtune.search(name, DEVICES, out=out, dims=dims, **options)
    best = TrialView(RunFolder(out), run.best.trial)
    print(f"{name}: {best.words.sentence()}", flush=True)
    with start_group(DEVICES, None, "auto") as group:
        plans = {"baseline": plain, "fitted": stored_plan(out)}
        seconds = in_turns({key: plan_timer(group, plan) for key, plan in plans.items()}, 2, 2)
    ran = run.results.dropna(subset="peak_bytes")
    errors = ran["predicted_peak_bytes"] / ran["peak_bytes"] - 1
    return {
        "baseline MiB": peak / MIB,
        "limit MiB": limit / MIB,
        "measured MiB": best.row["peak_bytes"] / MIB,
        "predicted MiB": best.row["predicted_peak_bytes"] / MIB,
        "worst error of any trial's peak, %": errors.abs().max() * 100,
        "baseline ms": seconds["baseline"] * 1e3,
        "fitted ms": seconds["fitted"] * 1e3,
        "time / baseline's": seconds["fitted"] / seconds["baseline"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama", "gpt"])
    for option, default in {"batch": 4, "sequence": 2048, "fraction": 8, "trials": 5}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args = parser.parse_args()
    dims = {"batch": args.batch, "sequence": args.sequence}
    with benchmarking(DEVICES):
        for name in args.models:
            found = compare(name, dims, args.fraction, args.trials)
            print(pd.Series(found).to_string(float_format="{:.2f}".format), flush=True)


if __name__ == "__main__":
    main()
