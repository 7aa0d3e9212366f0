"""Trains pipelines on the numpy devices, and compares their losses with those of PyTorch.

    python -m experiments.numpy_pipelines [--models vit] [--schedules 1f1b] [--seed 0]

Each model runs with 2, 3 and 4 stages, and with 2 stages of 2 sharded devices, under each schedule,
with random cuts and layouts. The devices are threads. If `overlap` changes the job, it runs with
and without that pass, and the losses must be the same to the bit.
"""

import argparse
import json
import sys
from itertools import product

import numpy as np

from opgraph.evaluation.inputs import conform
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.step import Training
from passes.compile import compile_plan
from tests.support.overlap import with_passes
from tests.support.plans import CASES, arrays, load_case, plan_losses, variant_plan

SHAPES = ((2, 1), (3, 1), (4, 1), (2, 2))
"""Stages, and the devices of each."""
TOLERANCE = 1e-3


def loss_errors(name: str, width: int, seed: int, choices: dict) -> list[np.ndarray]:
    """For each step, without `overlap` and then with it."""
    model = CASES / "models" / f"{name}.onnx"
    training = json.loads(model.with_suffix(".training.json").read_text())
    want = training.pop("losses")
    plain = variant_plan(load_case(model), Training(**training), (width,), seed, **choices)
    batch, overlapped = (
        conform(plain.graph, arrays(model, "training")),
        with_passes(plain, "overlap"),
    )
    plans = [plain, overlapped] if "overlap" in compile_plan(overlapped).passes else [plain]
    return [np.subtract(plan_losses(plan, batch, len(want)), want) for plan in plans]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=["vit", "llama", "bert"])
    parser.add_argument("--schedules", nargs="+", default=SCHEDULES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    failures, cases = 0, product(SHAPES, options.models, options.schedules)
    for seed, ((stages, width), name, schedule) in enumerate(cases, options.seed):
        choices = {"stages": stages, "schedule": schedule, "micro_batches": 2 + seed // 2 % 2}
        errors = loss_errors(name, width, seed, choices)
        worst, agree = np.abs(errors).max(), np.array_equal(errors[0], errors[-1])
        failures += not (worst <= TOLERANCE and agree)
        overlap = f"{'the same' if agree else 'DIFFERENT'} with overlap" * (len(errors) > 1)
        case = f"{name:6} {stages} stages of {width}  {schedule:12}"
        print(f"{case} losses within {worst:.1e}  {overlap}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
