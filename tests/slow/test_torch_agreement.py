"""Trains eight tiny architectures through `parallelize`, and compares with one plain process.

    python -m experiments.torch_agreement [--models llama bert] [--ranks 2 3 4] [--random 2]

Each takes five steps of AdamW with padding, clipping and a smaller last batch, on Gloo ranks, under
the best predicted plan and under random ones. A random plan draws its mesh, its stages, its passes,
its micro-batches, its recomputation and every operator's layout. Losses must be within 1e-4, and
the full state dict must load back strictly and agree.
"""

import argparse
import json
import random
import sys
import tempfile
from functools import cache
from pathlib import Path

from opgraph.ir.graph import Graph
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.recompute import POLICIES
from opgraph.training.step import Training
from passes.compile import OPTIONAL
from shardtune.storage.runs.reader import RunFolder
from strategy.plan import Plan
from tests.support import torch_models, torch_training
from tests.support.plans import variant_plan
from tests.support.ranks import Ranks
from tests.support.torch_oracle import imported

TRAINING = Training(optimizer="adamw")
SHAPES = {
    2: [(1, (2,)), (1, (2,)), (2, (1,))],
    3: [(1, (3,)), (1, (3,)), (3, (1,))],
    4: [(1, (4,)), (1, (2, 2)), (2, (2,))],
}
"""For each number of ranks, the stages and the mesh of each that a random plan draws from."""


@cache
def graph_of(name: str, layers: int) -> Graph:
    model = torch_models.build(name, layers=layers)
    return imported(model, torch_models.batch(name), TRAINING, ["batch"])


def random_plan(name: str, layers: int, size: int, seed: int) -> Plan:
    rng = random.Random(f"{name} {size} {seed}")
    mixes_rows = name == "resnet"  # BatchNorm allows only one micro-batch
    stages, mesh = rng.choice(SHAPES[size])
    choices = {
        "passes": tuple(sorted(each for each in OPTIONAL if rng.random() < 0.5)),
        "bucket_bytes": rng.choice([1 << 10, 1 << 20]),
        "micro_batches": 1 if mixes_rows else rng.choice([1, 2, 3]),
        "recompute": rng.choice(POLICIES),
        "stages": stages,
        "schedule": rng.choice(SCHEDULES),
    }
    return variant_plan(graph_of(name, layers), TRAINING, mesh, rng.getrandbits(32), **choices)


def describe(plan: Plan) -> str:
    how = plan.rewrites
    stages = f"{how.stages} stages ({how.schedule}) of " * how.is_pipelined
    return f"{stages}{plan.mesh}, {how.micro_batches} micro, {how.recompute}, {how.passes}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=list(torch_models.MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--random", type=int, default=2, help="random plans for each case")
    parser.add_argument("--seed", type=int, default=0, help="of the first random plan")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--search", type=json.loads, default={}, help="more options, as JSON")
    options = parser.parse_args()
    ranks, failures = Ranks(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for size in options.ranks:
            for name in options.models:
                run = Path(scratch) / f"{name}-{size}"
                torch_training.search(name, size, run, layers=options.layers, **options.search)
                plans = {"best": RunFolder(run).plan(RunFolder(run).trial(None))}
                for seed in range(options.seed, options.seed + options.random):
                    plans[f"random {seed}"] = random_plan(name, options.layers, size, seed)
                for label, plan in plans.items():
                    case = ranks, size, name, run, None if label == "best" else plan, options.layers
                    try:
                        outcome = f"losses within {torch_training.assert_trains_alike(*case):.1e}"
                    except AssertionError as error:
                        outcome, failures = f"FAILED: {error}", failures + 1
                    print(f"{name:8} {size} {label:9} {outcome}  {describe(plan)}", flush=True)
    ranks.close()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
