"""Trains vit, llama and bert under random plans, and compares the losses with PyTorch's.

    python tests/slow/test_training_sweep.py [--plans 12] [--dtype bfloat16] [--seed 0]

Each plan has a random mesh of 1 to 4 devices, random layouts, 1 to 3 micro-batches, a policy for
recomputation, and fused or written-out attention. Devices are threads, as in the tests.
"""

import argparse
import json
import random
import sys
from itertools import cycle
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent))  # for the tests' helpers

from opgraph.evaluation.inputs import conform
from opgraph.training.recompute import POLICIES
from opgraph.training.step import Training
from tests.support.plans import CASES, arrays, load_case, plan_losses, variant_plan

MESHES = [(1,), (2,), (3,), (4,), (2, 2)]
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.02}


def worst_error(name: str, plans: int, dtype: str, rng: random.Random) -> float:
    """Every value of every choice comes up in turn, each list in an order of its own."""
    path = CASES / "models" / f"{name}.onnx"
    settings = json.loads(path.with_suffix(".training.json").read_text())
    want, model = np.array(settings.pop("losses")), load_case(path, dynamic=True)
    options = MESHES, [1, 2, 3], ["none", *POLICIES]
    turns = zip(
        range(plans), *(cycle(rng.sample(each, len(each))) for each in options), strict=False
    )
    errors = []
    for _, mesh, count, policy in turns:
        passes = ("fuse-attention",) * rng.randrange(2)
        choices = {"micro_batches": count, "recompute": policy, "passes": passes}
        plan = variant_plan(model, Training(**settings), mesh, rng.random(), dtype, **choices)
        losses = plan_losses(plan, conform(plan.graph, arrays(path, "training")), len(want))
        errors.append(np.abs(losses / want - 1).max())
        print(f"{name:6} {mesh!s:7} {count} {policy:10} {''.join(passes):15} {errors[-1]:.1e}")
    return float(np.max(errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", type=int, default=12, help="for each model")
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="float32")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    errors = [worst_error(name, args.plans, args.dtype, rng) for name in ("vit", "llama", "bert")]
    print(f"The largest relative error of a loss: {np.max(errors):.1e}")
    return not np.max(errors) <= TOLERANCES[args.dtype]


if __name__ == "__main__":
    sys.exit(main())
