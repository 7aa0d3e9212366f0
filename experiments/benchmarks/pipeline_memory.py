"""Measures the peak memory of each stage of a pipeline, beside the prediction.

    python experiments/benchmarks/pipeline_memory.py [--backend torch] [--transport tcp]

Four stages train `gpt` on 8 micro-batches, under each schedule. GPipe keeps every micro-batch, so
its peaks with 8 and with 4 of them give the bytes that a stage keeps for one. From those follows
how many 1F1B keeps, by measurements alone.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
from harness import benchmarking, plan_timer

from opgraph.build.rewrite import with_sizes
from opgraph.frontends.builtin import gpt
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.step import Training
from passes.variants import StepVariants
from runtime.group import Backend, DeviceGroup
from shardtune.training.devices import start_group
from strategy.cost.hardware import Hardware
from strategy.cost.memory import footprints
from strategy.cost.model import CostModel
from strategy.plan import Plan, Rewrites
from strategy.space.cutting import Blocks
from strategy.space.space import FactoredGraph, Request, Space

GPT = {"sequence": 128, "width": 128, "heads": 4, "layers": 8, "vocab": 512}
STAGES, MICRO_BATCHES, ROWS = 4, 8, 2
"""`ROWS` is the size of a micro-batch."""
TOLERANCE = 0.05


def pipeline(rewrites: Rewrites) -> Plan:
    sizes = {"batch": ROWS * rewrites.micro_batches, "sequence": GPT["sequence"]}
    model = with_sizes(gpt(**GPT | sizes), sizes)
    step = StepVariants(model, Training("causal-lm", optimizer="momentum")).graph(rewrites.variant)
    cost = CostModel(Hardware(devices_per_host=STAGES), devices=STAGES)
    space = Space(FactoredGraph.of(step), (1,), cost, micro_batches=rewrites.micro_batches)
    blocks = Blocks(space.graph)
    cuts = tuple(blocks.starts[block].name for block in blocks.even_cuts(rewrites.chunks))
    return space.complete(Request(rewrites=replace(rewrites, cuts=cuts)))


def peaks(group: DeviceGroup, rewrites: Rewrites) -> tuple[np.ndarray, np.ndarray]:
    """Each stage's measured and predicted bytes."""
    plan_timer(group, pipeline(rewrites))(1)
    measured = [profile.peak_bytes for profile in group.profile()]
    predicted = [each.peak for each in footprints(group.job, group.pool.link_bytes)]
    return np.array(measured), np.array(predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["numpy", "torch"], default="numpy")
    parser.add_argument("--transport", default="auto")
    options = parser.parse_args()
    usual = Rewrites(
        ("fuse-attention",), stages=STAGES, micro_batches=MICRO_BATCHES, backend=options.backend
    )
    backend = Backend(options.backend)
    with (
        benchmarking(STAGES),
        start_group(STAGES, None, options.transport, backend=backend) as group,
    ):
        found = {name: peaks(group, replace(usual, schedule=name)) for name in SCHEDULES}
        half, _ = peaks(group, replace(usual, schedule="gpipe", micro_batches=MICRO_BATCHES // 2))
    for name, (measured, predicted) in found.items():
        pairs = zip(measured / 2**20, predicted / measured - 1, strict=True)
        print(f"{name:12}", *(f"{size:6.1f} MiB (predicted {off:+.1%})" for size, off in pairs))
    gpipe, alternating = found["gpipe"][0], found["1f1b"][0]
    kept = MICRO_BATCHES - (gpipe - alternating) / (gpipe - half) * (MICRO_BATCHES // 2)
    print("1F1B keeps", *(f"{count:.2f}" for count in kept), "micro-batches")
    if list(kept.round()) != usual.in_flight:
        sys.exit(f"1F1B should keep {usual.in_flight}")
    if (
        max(abs(predicted / measured - 1).max() for measured, predicted in found.values())
        > TOLERANCE
    ):
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
