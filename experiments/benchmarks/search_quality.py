"""How good is the plan of `--trials auto`, and how well does the cost model predict?

    python experiments/benchmarks/search_quality.py --models DIR [--long 200] [--only WORK...]

For each workload: a search with `--trials auto`, which is then continued to `--long` trials, and 20
trials of `--sampler random`. Their best plans, the solver's first, data parallel and the best
recipe are timed afresh, in turns. It writes search_quality.csv to experiments/out.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from harness import OUT, benchmarking, in_turns, plan_timer, stored_plan

import shardtune
from shardtune.training.devices import start_group

RANDOM_TRIALS = 20
TEXT = {"batch": 4, "sequence": 32, "width": 256, "heads": 4, "layers": 2, "vocab": 1024}
TALL = {"batch": 256, "width": 256, "hidden": 1024, "layers": 2}
LIMITED = {"train": True, "optimizer": "adamw"}
WORKLOADS: dict[str, tuple[str, dict[str, int], dict]] = {
    "minilm": ("minilm.onnx", {"batch_size": 2, "sequence_length": 64}, {}),
    "distilgpt2": ("distilgpt2.onnx", {"batch": 2, "sequence": 8}, {}),
    "mlp": ("mlp", {"batch": 64, "width": 1024, "hidden": 4096, "layers": 2}, {}),
    "llama": ("llama", {**TEXT, "sequence": 128, "hidden": 768}, {}),
    "mlp training": ("mlp", TALL, {"train": True}),
    "gpt training": ("gpt", TEXT, {"train": True}),
    "mlp in 12 MiB": ("mlp", TALL | {"batch": 512}, LIMITED | {"memory_limit": "12MiB"}),
    "gpt in 20 MiB": ("gpt", TEXT, LIMITED | {"memory_limit": "20MiB"}),
}


def prediction_quality(results: pd.DataFrame) -> dict[str, float]:
    """Each prediction was made before its plan had run."""
    ran = results[results["status"] == "ok"]
    off = (ran["predicted_ms"] / ran["step_ms"] - 1).abs()
    memory = (ran["predicted_peak_bytes"] / ran["peak_bytes"] - 1).abs()
    return {
        "time error": off.median(),
        "rank correlation": ran["predicted_ms"].corr(ran["step_ms"], method="spearman"),
        "memory error": memory.median(),
    }


def study(work: str, arguments: argparse.Namespace, folder: Path) -> dict:
    model, dims, options = WORKLOADS[work]
    model = arguments.models / model if model.endswith(".onnx") else model

    def search(sampler: str, trials: int | str) -> pd.DataFrame:
        chosen = {"sampler": sampler, "trials": trials, "out": folder / sampler}
        return shardtune.search(model, 2, dims=dims, **options, **chosen).results

    short = search("tpe", "auto")
    plans, fitting = {"chosen": stored_plan(folder / "tpe")}, short[short["status"] == "ok"]
    for origin, trial in fitting.groupby("origin")["trial"].first().items():
        if origin in ("data_parallel", "solver", "recipe"):
            plans[origin] = stored_plan(folder / "tpe", trial)
    long, random = search("tpe", arguments.long), search("random", RANDOM_TRIALS)
    plans["long"] = stored_plan(folder / "tpe")
    # Every sampler begins with the same baselines, so only the random proposals count.
    drawn = random.query("status == 'ok' and origin == 'sampled'")
    for trial in drawn.nsmallest(1, "step_ms")["trial"]:
        plans["random"] = stored_plan(folder / "random", trial)
    with start_group(2, None, "auto") as group:
        seconds = in_turns({name: plan_timer(group, p) for name, p in plans.items()}, 8, steps=5)
    chosen = seconds.pop("chosen")
    return {
        "work": work,
        "ms": chosen * 1e3,
        "auto trials": len(short),
        "long trials": len(long),
        **{f"/ {name}": chosen / each for name, each in seconds.items()},
        **prediction_quality(pd.concat([long, random])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path())
    parser.add_argument("--long", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    arguments, rows = parser.parse_args(), []
    with benchmarking():
        for work in arguments.only:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(study(work, arguments, Path(folder)))
            table = pd.DataFrame(rows)
            print(table[-1:].to_string(index=False, float_format="{:.3f}".format), flush=True)
            table.to_csv(OUT / "search_quality.csv", index=False)


if __name__ == "__main__":
    main()
