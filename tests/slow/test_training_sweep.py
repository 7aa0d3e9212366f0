"""Trains vit, llama and bert under random plans, and compares the losses with PyTorch's.

Each plan has a random mesh of 1 to 4 devices, random layouts, 1 to 3 micro-batches, a policy for
recomputation, and fused or written-out attention. Devices are threads.
"""

import random
from itertools import cycle

import numpy as np
import pytest

from opgraph.evaluation.inputs import conform
from opgraph.training.recompute import POLICIES
from opgraph.training.step import Training
from tests.support.plans import CASES, arrays, load_case, plan_losses, training_of, variant_plan

PLANS = 12
MESHES = [(1,), (2,), (3,), (4,), (2, 2)]
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.02}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ["vit", "llama", "bert"])
def test_losses_are_those_of_pytorch(name, dtype):
    """Every value of every choice comes up in turn, each list in an order of its own."""
    rng = random.Random(name)
    path = CASES / "models" / f"{name}.onnx"
    (settings, want), model = training_of(path), load_case(path, dynamic=True)
    options = MESHES, [1, 2, 3], ["none", *POLICIES]
    turns = zip(
        range(PLANS), *(cycle(rng.sample(each, len(each))) for each in options), strict=False
    )
    for _, mesh, count, policy in turns:
        passes = rng.choice([(), ("fuse-attention",)])
        choices = {"micro_batches": count, "recompute": policy, "passes": passes}
        plan = variant_plan(model, Training(**settings), mesh, rng.random(), dtype, **choices)
        losses = plan_losses(plan, conform(plan.graph, arrays(path, "training")), len(want))
        np.testing.assert_allclose(losses, want, TOLERANCES[dtype], err_msg=f"{mesh} {choices}")
