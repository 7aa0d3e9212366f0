"""Trains pipelines with PyTorch, and compares their losses with those of one plain process.

Each model runs with 2, 3 and 4 stages, and with 2 stages of 2 sharded devices, under each schedule.
vit, llama and bert are ONNX files that run as with `--backend torch`, with random cuts and layouts.
Tied GPT-2 and T5 go through `parallelize`, with the search's cuts and random layouts.
"""

from itertools import product

import numpy as np
import pytest

from opgraph.ir.schedules import SCHEDULES
from tests.support import torch_training
from tests.support.torch_pool import case_losses

ON_DEVICES, THROUGH_PARALLELIZE = ("vit", "llama", "bert"), ("gpt2", "t5")
MODELS = ON_DEVICES + THROUGH_PARALLELIZE
SHAPES = ((2, 1), (3, 1), (4, 1), (2, 2))
"""Stages, and the devices of each."""


@pytest.mark.parametrize(
    ("seed", "stages", "width", "name", "schedule"),
    [
        (seed, *shape, name, schedule)
        for seed, (shape, name, schedule) in enumerate(product(SHAPES, MODELS, SCHEDULES))
    ],
)
def test_losses_are_those_of_one_process(seed, stages, width, name, schedule, ranks, tmp_path):
    choices = {"stages": stages, "schedule": schedule, "micro_batches": 2 + seed // 2 % 2}
    if name in ON_DEVICES:
        losses, want = case_losses(ranks, name, (width,), seed, **choices)
        np.testing.assert_allclose(losses, want, rtol=0, atol=1e-3)
    else:
        torch_training.search(name, stages * width, tmp_path, trials=1, **choices)
        plan = torch_training.random_plan(tmp_path, (width,), seed)
        torch_training.assert_trains_alike(ranks, stages * width, name, tmp_path, plan)
