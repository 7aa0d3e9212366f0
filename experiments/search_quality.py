"""How good is the plan of a short search, and how well does the cost model predict?

    python experiments/search_quality.py --models DIR [--long 200] [--only WORK...]

For each workload: a 20-trial search, which is then continued to `--long` trials, and 20 trials of
`--sampler random`. Their best plans, the solver's first, data parallel and a Megatron-style plan
are timed afresh, in turns. It writes search_quality.csv and search_quality.png to experiments/out.
"""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from harness import OUT, benchmarking, in_turns, plan_timer, stored_plan

import shardtune
from opgraph.ir.graph import Phase
from shardtune.executing.devices import start_group
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Plan
from strategy.space.space import FactoredGraph, Request, Space

SHORT = 20
TEXT = {"batch": 4, "sequence": 32, "width": 256, "heads": 4, "layers": 2, "vocab": 1024}
WORKLOADS = {
    "minilm": ("minilm.onnx", {"batch_size": 2, "sequence_length": 64}, False),
    "distilgpt2": ("distilgpt2.onnx", {"batch": 2, "sequence": 8}, False),
    "mlp": ("mlp", {"batch": 64, "width": 1024, "hidden": 4096, "layers": 2}, False),
    "llama": ("llama", {**TEXT, "sequence": 128, "hidden": 768}, False),
    "mlp training": ("mlp", {"batch": 256, "width": 256, "hidden": 1024, "layers": 2}, True),
    "gpt training": ("gpt", TEXT, True),
}


def megatron(like: Plan) -> Plan:
    """Every product with a weight splits its columns, or its rows if it narrows the tensor or
    follows attention. The rest is as good as the solver can make it."""
    graph = like.graph
    space = Space(FactoredGraph.of(graph), (2,), CostModel(Hardware(devices_per_host=2)))
    allowed, after_attention = {}, False
    for variable, node in enumerate(graph.nodes):
        if node.op.name != "MatMul" or node.origin.phase != Phase.FORWARD:
            continue
        if node.inputs[1].name not in graph.weights:
            after_attention = True
            continue
        by_rows = after_attention or node.inputs[0].shape[-1] >= 3 * node.outputs[0].shape[-1]
        splits = (2, 1) if by_rows != node.attrs["transpose_b"] else (1, 2)
        choices = enumerate(space.choices[variable])
        allowed[variable] = [number for number, each in choices if each.strategy[1] == splits]
        after_attention = False
    return space.complete(Request(allowed))


def prediction_quality(results: pd.DataFrame) -> dict[str, float]:
    """Each prediction was made before its plan had run."""
    ran = results[results["status"] == "ok"]
    off = (ran["predicted_ms"] / ran["step_ms"] - 1).abs()
    memory = (ran["predicted_peak_bytes"] / ran["peak_bytes"] - 1).abs()
    return {
        "time error": off.median(),
        "rank correlation": ran["predicted_ms"].corr(ran["step_ms"], method="spearman"),
        "memory error": memory.median(),
        "worst memory error": memory.max(),
    }


def study(work: str, arguments: argparse.Namespace, folder: Path, axes: plt.Axes) -> dict:
    model, dims, train = WORKLOADS[work]
    model = arguments.models / model if model.endswith(".onnx") else model

    def search(name: str, trials: int, **options: str) -> pd.DataFrame:
        out = folder / name
        run = shardtune.search(model, 2, out=out, dims=dims, train=train, trials=trials, **options)
        return run.results

    short = search("tpe", SHORT)
    plans = {"chosen": stored_plan(folder / "tpe")}
    for origin in ("data_parallel", "solver"):
        for trial in short["trial"][short["origin"] == origin]:
            plans[origin] = stored_plan(folder / "tpe", trial)
    plans["megatron"] = megatron(plans["data_parallel"])
    long, random = search("tpe", arguments.long), search("random", SHORT, sampler="random")
    plans["long"] = stored_plan(folder / "tpe")
    sample = random[random["trial"] % 2 == 0]
    again = {trial: stored_plan(folder / "random", trial) for trial in sample["trial"]}
    with start_group(2, None, "auto") as group:
        repeated = in_turns({trial: plan_timer(group, p) for trial, p in again.items()}, 1, steps=3)
        seconds = in_turns({name: plan_timer(group, p) for name, p in plans.items()}, 8, steps=4)
    # The first trials of every sampler are the same three, so the random curve leaves them out.
    for label, results in (("tpe", long), ("random", random[random["origin"] == "sampled"])):
        axes.step(results["trial"] + 1, results["step_ms"].cummin(), where="post", label=label)
    axes.set(title=work, xscale="log", xlabel="trials", ylabel="best ms so far")
    axes.legend()
    ratios = {f"chosen / {name}": seconds["chosen"] / each for name, each in seconds.items()}
    del ratios["chosen / chosen"]
    both = pd.concat([long, random])
    both.to_csv(OUT / f"trials of {work}.csv", index=False)
    return {
        "work": work,
        "ms": seconds["chosen"] * 1e3,
        **ratios,
        "trials": len(long),
        **prediction_quality(both),
        # No prediction can beat a second measurement of the same plan.
        "repeat error": (pd.Series(repeated) * 1e3 / sample["step_ms"] - 1).abs().median(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path())
    parser.add_argument("--long", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    arguments, rows = parser.parse_args(), []
    figure, panels = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    with benchmarking():
        for work, axes in zip(arguments.only, panels.flat, strict=False):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(study(work, arguments, Path(folder), axes))
            print(
                pd.DataFrame(rows[-1:]).to_string(index=False, float_format="{:.3f}".format),
                flush=True,
            )
            pd.DataFrame(rows).to_csv(OUT / "search_quality.csv", index=False)
            figure.savefig(OUT / "search_quality.png", dpi=80)


if __name__ == "__main__":
    main()
