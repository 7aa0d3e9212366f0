"""Trains eight tiny architectures through `parallelize`, and compares with one plain process.

    python -m experiments.torch_agreement [--models llama bert] [--ranks 2 3 4] [--random 2]

Each takes five steps of AdamW with padding, clipping and a smaller last batch, on Gloo ranks, under
the best predicted plan and under plans in which every operator's layout is drawn at random. Losses
must be within 1e-4, and the full state dict must load back strictly and agree.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.support import torch_models, torch_training
from tests.support.ranks import Ranks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=list(torch_models.MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3, 4])
    parser.add_argument("--random", type=int, default=2, help="random plans for each case")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--search", type=json.loads, default={}, help="more options, as JSON")
    options = parser.parse_args()
    ranks, failures = Ranks(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for size in options.ranks:
            for name in options.models:
                run = Path(scratch) / f"{name}-{size}"
                torch_training.search(name, size, run, layers=options.layers, **options.search)
                plans = {"best": None}
                for seed in range(options.random):
                    mesh = (2, size // 2) if size > 2 and size % 2 == seed % 2 == 0 else (size,)
                    plans[f"random {seed} on {mesh}"] = torch_training.random_plan(run, mesh, seed)
                for label, plan in plans.items():
                    case = ranks, size, name, run, plan, options.layers
                    try:
                        outcome = f"losses within {torch_training.assert_trains_alike(*case):.1e}"
                    except AssertionError as error:
                        outcome, failures = f"FAILED: {error}", failures + 1
                    print(f"{name:8} {size} ranks  {label:20} {outcome}", flush=True)
    ranks.close()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
