"""Measures how much communication `overlap` hides, on the two hosts of `hosts.py`.

    python experiments/benchmarks/overlap.py [--backend torch] [--plans fsdp] [--dim width=256 ...]

Each plan trains `gpt` with its batch split over two devices. The link is limited to the rate at
which the plan's traffic takes as long as its backward pass; with micro-batches, as that of the
last one. The plan is then timed with and without the pass, in turns. The hidden share is the time
that the pass saves, over the time that the plan spends in collectives without it.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
from hosts import ADDRESS, Hosts, bytes_crossed, start_hosts

from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import gpt
from opgraph.ir.graph import Phase
from opgraph.ir.job import Job
from opgraph.ops.collectives import COMMUNICATION
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from runtime.group import Backend, DeviceGroup, Measurement, summarize
from shardtune.training.devices import start_group
from shardtune.trials.calibration import calibrate
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.cost.simulate import Simulation, simulate
from strategy.plan import Plan, Rewrites
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import FactoredGraph, Request, Space

GPT = {"batch": 16, "sequence": 128, "width": 256, "heads": 4, "layers": 6, "vocab": 2048}
PLANS = {
    "data-parallel": Rewrites(("fuse-attention",)),
    "buckets": Rewrites(("fuse-attention", "fuse-collectives"), bucket_bytes=2 << 20),
    "micro-batches": Rewrites(("fuse-attention",), micro_batches=2),
    "fsdp": Rewrites(("fuse-attention", "shard-optimizer")),
}
TARGET = 0.5
_ROUNDS, _STEPS = 3, 2


def split_batch(dims: dict[str, int], rewrites: Rewrites) -> Plan:
    model = with_sizes(gpt(**dims), {name: dims[name] for name in ("batch", "sequence")})
    step = StepVariants(model, Training("causal-lm", optimizer="momentum")).graph(rewrites.variant)
    cost = CostModel(Hardware(hosts=2), devices=2)
    space = Space(FactoredGraph.of(step), (2,), cost, micro_batches=rewrites.micro_batches)
    allowed = data_parallel(space)
    if "shard-optimizer" in rewrites.passes:
        allowed |= sharded_state(space, weights=True)
    return space.complete(Request(allowed, rewrites))


def load(group: DeviceGroup, plan: Plan, job: Job) -> None:
    group.load(job, plan.graph.weights)
    group.feed(make_up(plan.graph), plan.graph.sizes)
    group.time(1)


def match_link(hosts: Hosts, group: DeviceGroup, plan: Plan, job: Job) -> float:
    """Limit the link so that a step's traffic takes as long as the backward pass, which is
    returned in seconds."""
    hosts.limit("100gbit")
    load(group, plan, job)
    before = bytes_crossed()
    group.time(1)
    bits = 8 * (bytes_crossed() - before) / 2
    seconds = np.mean([each.node_seconds for each in group.profile()], axis=0)
    nodes = job.program.graph.nodes
    counted = [n.origin.phase == Phase.BACKWARD and n.op not in COMMUNICATION for n in nodes]
    backward = float(seconds[counted].sum()) / job.micro_batches
    hosts.limit(f"{bits / backward / 1e3:.0f}kbit")
    return backward


def predicted(job: Job, hardware: Hardware) -> Simulation:
    cost = CostModel(hardware, devices=job.devices)
    return simulate(job, cost.predict(cost.node_costs(job)), hardware)


def in_turns(group: DeviceGroup, plan: Plan, jobs: list[Job]) -> list[Measurement]:
    timings: list[list[np.ndarray]] = [[] for _ in jobs]
    for _ in range(_ROUNDS):
        for job, found in zip(jobs, timings, strict=True):
            load(group, plan, job)
            found.append(group.time(_STEPS))
    return [summarize(np.concatenate(each, axis=1)) for each in timings]


def hidden_share(hosts: Hosts, group: DeviceGroup, name: str, plan: Plan) -> float:
    overlapped = replace(plan.rewrites, passes=(*plan.rewrites.passes, "overlap"))
    jobs = [compile_plan(each).job for each in (plan, replace(plan, rewrites=overlapped))]
    backward = match_link(hosts, group, plan, jobs[0])
    hardware = calibrate(group)
    measured, expected = in_turns(group, plan, jobs), [predicted(job, hardware) for job in jobs]
    link = f"{hardware.between_hosts.bandwidth / 1e6:.0f} MB/s"
    link += f" with contention {hardware.contention(between_hosts=True):.2f}"
    print(f"{name}: the backward pass takes {backward * 1e3:.0f} ms, and the link has {link}")
    for label, timing, model in zip(("without", "with"), measured, expected, strict=True):
        print(
            f"  {label:8} step {timing.median * 1e3:5.0f} ms (predicted {model.step * 1e3:5.0f}), "
            f"exposed {timing.comm * 1e3:5.0f} ms (predicted {model.exposed_comm * 1e3:5.0f})"
        )
    share = (measured[0].median - measured[1].median) / measured[0].comm
    foreseen = (expected[0].step - expected[1].step) / expected[0].exposed_comm
    print(f"  hidden   {share:.0%} (predicted {foreseen:.0%})", flush=True)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["numpy", "torch"], default="numpy")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--dim", action="append", default=[], help="of gpt, as NAME=SIZE")
    options = parser.parse_args()
    dims = GPT | {name: int(size) for name, size in (each.split("=") for each in options.dim)}
    hosts, shares = start_hosts(1), []
    with start_group(2, ADDRESS, "auto", backend=Backend(options.backend)) as group:
        for name in options.plans:
            plan = split_batch(dims, replace(PLANS[name], backend=options.backend))
            shares.append(hidden_share(hosts, group, name, plan))
    if min(shares) < TARGET:
        sys.exit(f"overlap hid less than {TARGET:.0%} of the communication")


if __name__ == "__main__":
    main()
