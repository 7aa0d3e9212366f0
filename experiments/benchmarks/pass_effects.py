"""What each optional pass does to the time of a step on 2 devices, all else being equal.

    python experiments/benchmarks/pass_effects.py

Each plan is data parallel, with one pass forced on. They are timed in turns
beside the same plan with no optional pass.
"""

import pandas as pd
from harness import benchmarking, in_turns, plan_timer

from opgraph.training.step import Training
from passes.compile import OPTIONAL, compile_plan
from passes.variants import expanded, prepare
from shardtune.models.model_kinds import open_model
from shardtune.training.devices import start_group
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Plan, Rewrites
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import FactoredGraph, Request, Space

SMALL = {"sequence": 16, "width": 64, "vocab": 256, "layers": 4}
WORKLOADS = {
    "gpt training": ("gpt", {}, Training("causal-lm", optimizer="adam")),
    "small gpt training": ("gpt", SMALL, Training("causal-lm", optimizer="adam")),
    "llama inference": ("llama", {}, None),
    "small llama inference": ("llama", {**SMALL, "hidden": 192}, None),
}
VARIANTS = {
    **{name: Rewrites((name,)) for name in OPTIONAL},
    "ascend profile": Rewrites(device_profile="ascend"),
}


def make_plan(work: str, rewrites: Rewrites) -> Plan:
    name, dims, training = WORKLOADS[work]
    model = open_model(name, dims)
    graph = prepare(model.graph(model.sizes, {}), training)[-1].graph
    graph = expanded(graph) if "expand" in rewrites.passes else graph
    space = Space(FactoredGraph.of(graph), (2,), CostModel(Hardware(devices_per_host=2)))
    sharded = sharded_state(space, weights=False) if "shard-optimizer" in rewrites.passes else {}
    return space.complete(Request(data_parallel(space) | sharded, rewrites))


def main() -> None:
    table = {}
    with benchmarking(), start_group(2, None, "auto") as group:
        for work in WORKLOADS:
            plans = {name: make_plan(work, rewrites) for name, rewrites in VARIANTS.items()}
            acting = {n: p for n, p in plans.items() if n not in OPTIONAL or compile_plan(p).passes}
            acting["none"] = make_plan(work, Rewrites())
            seconds = in_turns({name: plan_timer(group, p) for name, p in acting.items()}, 4, 6)
            plain = seconds.pop("none")
            table[work] = {"ms with none": plain * 1e3} | {n: t / plain for n, t in seconds.items()}
    print(pd.DataFrame(table).to_string(float_format="{:.2f}".format, na_rep="no change"))


if __name__ == "__main__":
    main()
