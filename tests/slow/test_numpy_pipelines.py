"""Trains pipelines on the numpy devices, and compares their losses with those of PyTorch.

Each model runs with 2, 3 and 4 stages, and with 2 stages of 2 sharded devices, under each schedule,
with random cuts and layouts. The devices are threads. If `overlap` changes the job, it runs with
and without that pass, and the losses must be the same to the bit.
"""

from itertools import product

import numpy as np
import pytest

from opgraph.ir.schedules import SCHEDULES
from passes.compile import compile_plan
from tests.support.overlap import with_passes
from tests.support.plans import case_plan, plan_losses

MODELS = ("vit", "llama", "bert")
SHAPES = ((2, 1), (3, 1), (4, 1), (2, 2))
"""Stages, and the devices of each."""
TOLERANCE = 1e-3


def loss_errors(name: str, width: int, seed: int, choices: dict) -> list[np.ndarray]:
    """For each step, without `overlap` and then with it."""
    plain, batch, want = case_plan(name, (width,), seed, **choices)
    overlapped = with_passes(plain, "overlap")
    plans = [plain, overlapped] if "overlap" in compile_plan(overlapped).passes else [plain]
    return [np.subtract(plan_losses(plan, batch, len(want)), want) for plan in plans]


@pytest.mark.parametrize(
    ("seed", "stages", "width", "name", "schedule"),
    [
        (seed, *shape, name, schedule)
        for seed, (shape, name, schedule) in enumerate(product(SHAPES, MODELS, SCHEDULES))
    ],
)
def test_losses_are_those_of_pytorch(seed, stages, width, name, schedule):
    choices = {"stages": stages, "schedule": schedule, "micro_batches": 2 + seed // 2 % 2}
    errors = loss_errors(name, width, seed, choices)
    assert np.abs(errors).max() <= TOLERANCE
    np.testing.assert_array_equal(errors[-1], errors[0], "overlap changed a loss")
