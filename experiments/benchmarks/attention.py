"""What `fuse-attention` does to the memory and the time of a training step, on one device.

    python experiments/benchmarks/attention.py

Each program is measured beside the same one with its attention written out. `attention` is causal
attention alone, whose queries, keys and values are trained; `gpt` and `llama` have one layer.
"""

import pandas as pd
from harness import benchmarking, in_turns, plan_timer

from opgraph.build.builder import Builder
from opgraph.ir.graph import Graph
from opgraph.training.step import Training
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from passes.variants import prepare
from runtime.group import DeviceGroup
from shardtune.models.model_kinds import open_model
from shardtune.training.devices import start_group
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Plan
from strategy.space.space import FactoredGraph, Request, Space

MODELS = ("attention", "gpt", "llama")
MEMORY_AT = (512, 5120)
TIME_AT = 2048
HEADS, SIZE = 4, 64


def causal_attention(length: int) -> Graph:
    b = Builder()
    q, k, v = (b.weight(name, (1, HEADS, length, SIZE), deviation=1.0) for name in "qkv")
    positions = b.apply("Range", shape=(length,))
    visible = positions.apply("LessOrEqual", positions.reshape((length, 1)))
    mask = visible.apply("Where", b.constant(0), float("-inf"))
    scores = (q * SIZE**-0.5).apply("MatMul", k, transpose_b=True) + mask
    return b.finish({"y": scores.apply("Softmax") @ v})


def plans(name: str, length: int, train: bool = True) -> dict[str, Plan]:
    if name == "attention":
        model, loss = causal_attention(length), "mse"
    else:
        source = open_model(name, {"batch": 1, "sequence": length, "layers": 1})
        model, loss = source.graph(source.sizes, {}), "causal-lm"
    training = Training(loss) if train else None
    found = {}
    for form, graph in ("written out", model), ("fused", fuse_attention(clean_up(model), training)):
        step = FactoredGraph.of(prepare(graph, training)[-1].graph)
        found[form] = Space(step, (1,), CostModel(Hardware(devices_per_host=1))).complete(Request())
    return found


def peak_mib(group: DeviceGroup, plan: Plan) -> float:
    plan_timer(group, plan)(1)
    return group.profile()[0].peak_bytes / 2**20


def main() -> None:
    memory: dict[tuple[str, str], dict[int, float]] = {}
    times = {}
    with benchmarking(1), start_group(1, None, "auto") as group:
        for name in MODELS:
            for length in MEMORY_AT:
                for form, plan in plans(name, length).items():
                    memory.setdefault((name, form), {})[length] = peak_mib(group, plan)
            for work, train in ("inference", False), ("training", True):
                timers = {f: plan_timer(group, p) for f, p in plans(name, TIME_AT, train).items()}
                times[name, work] = {f: t * 1e3 for f, t in in_turns(timers, 3, 3).items()}
    peaks, steps = pd.DataFrame(memory).T, pd.DataFrame(times).T
    peaks["growth"] = peaks[MEMORY_AT[1]] / peaks[MEMORY_AT[0]]
    steps["speed-up"] = steps["written out"] / steps["fused"]
    print("Measured peak of a training step in MiB, by sequence length")
    print(peaks.to_string(float_format="{:.1f}".format))
    print(f"\nMedian step in ms, at sequence length {TIME_AT}")
    print(steps.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
