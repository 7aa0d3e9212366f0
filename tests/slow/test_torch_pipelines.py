"""Trains pipelines with PyTorch, and compares their losses with those of one plain process.

    python -m experiments.torch_pipelines [--models vit gpt2] [--schedules 1f1b] [--seed 0]

Each model runs with 2, 3 and 4 stages, and with 2 stages of 2 sharded devices, under each schedule.
vit, llama and bert are ONNX files that run as with `--backend torch`, with random cuts and layouts.
Tied GPT-2 and T5 go through `parallelize`, with the search's cuts and random layouts.
"""

import argparse
import sys
import tempfile
from itertools import product

import numpy as np

from opgraph.ir.schedules import SCHEDULES
from tests.support import torch_training
from tests.support.ranks import Ranks
from tests.support.torch_pool import case_losses

ON_DEVICES, THROUGH_PARALLELIZE = ("vit", "llama", "bert"), ("gpt2", "t5")
SHAPES = ((2, 1), (3, 1), (4, 1), (2, 2))
"""Stages, and the devices of each."""


def loss_error(ranks: Ranks, name: str, width: int, seed: int, choices: dict) -> float:
    if name in ON_DEVICES:
        losses, want = case_losses(ranks, name, (width,), seed, **choices)
        np.testing.assert_allclose(losses, want, rtol=0, atol=1e-3)
        return float(np.abs(np.subtract(losses, want)).max())
    size = choices["stages"] * width
    with tempfile.TemporaryDirectory() as run:
        torch_training.search(name, size, run, trials=1, **choices)
        plan = torch_training.random_plan(run, (width,), seed)
        return torch_training.assert_trains_alike(ranks, size, name, run, plan)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=[*ON_DEVICES, *THROUGH_PARALLELIZE])
    parser.add_argument("--schedules", nargs="+", default=SCHEDULES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ranks, failures = Ranks(), 0
    cases = product(SHAPES, options.models, options.schedules)
    for seed, ((stages, width), name, schedule) in enumerate(cases, options.seed):
        choices = {"stages": stages, "schedule": schedule, "micro_batches": 2 + seed // 2 % 2}
        try:
            outcome = f"losses within {loss_error(ranks, name, width, seed, choices):.1e}"
        except AssertionError as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{name:6} {stages} stages of {width}  {schedule:12} {outcome}", flush=True)
    ranks.close()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
