"""Trains eight tiny architectures through `parallelize`, and compares with one plain process.

Each takes five steps of AdamW with padding, clipping and a smaller last batch, on Gloo ranks, under
the best predicted plan and under random ones. A random plan draws its mesh, its stages, its passes,
its micro-batches, its recomputation and every operator's layout. Losses must be within 1e-4, and
the full state dict must load back strictly and agree.
"""

import random
from functools import cache

import pytest

from opgraph.ir.graph import Graph
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.recompute import POLICIES
from opgraph.training.step import Training
from passes.compile import OPTIONAL
from strategy.plan import Plan
from tests.support import torch_models, torch_training
from tests.support.plans import variant_plan
from tests.support.torch_oracle import imported

TRAINING = Training(optimizer="adamw")
SHAPES = {
    2: [(1, (2,)), (1, (2,)), (2, (1,))],
    3: [(1, (3,)), (1, (3,)), (3, (1,))],
    4: [(1, (4,)), (1, (2, 2)), (2, (2,))],
}
"""For each number of ranks, the stages and the mesh of each that a random plan draws from."""


@cache
def graph_of(name: str) -> Graph:
    model = torch_models.build(name, layers=1)
    return imported(model, torch_models.batch(name), TRAINING, ["batch"])


def random_plan(name: str, size: int, seed: int) -> Plan:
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
    return variant_plan(graph_of(name), TRAINING, mesh, rng.getrandbits(32), **choices)


@pytest.mark.parametrize("name", torch_models.MODELS)
@pytest.mark.parametrize("size", SHAPES)
def test_the_best_plan_and_random_ones_train_like_one_process(name, size, ranks, tmp_path):
    torch_training.search(name, size, tmp_path, layers=1)
    for plan in (None, random_plan(name, size, 0), random_plan(name, size, 1)):
        torch_training.assert_trains_alike(ranks, size, name, tmp_path, plan, 1)
