import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.errors import OptionError
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import gpt, mlp
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from strategy.cost.memory import Use, footprints
from tests.support.layouts import collectives
from tests.support.plans import assert_close, case_plan, plan_losses, run_plan, variant_plan


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "mesh", "micro_batches", "recompute", "passes"),
    [
        ("vit", (1,), 3, "layers", ("fuse-attention",)),
        ("vit", (3,), 2, "attention", ()),
        ("llama", (2,), 3, "cheap", ("fuse-attention", "concat-matmul")),
        ("llama", (2, 2), 1, "layers", ("expand",)),
        ("bert", (4,), 2, "none", ("fuse-attention", "fuse-collectives")),
        ("bert", (2,), 3, "layers", ()),
    ],
)
def test_random_plans_give_the_losses_of_pytorch(name, mesh, micro_batches, recompute, passes):
    choices = {"micro_batches": micro_batches, "recompute": recompute, "passes": passes}
    plan, batch, want = case_plan(name, mesh, 1, dynamic=True, **choices)
    np.testing.assert_allclose(plan_losses(plan, batch, len(want)), want, rtol=1e-4)


@pytest.mark.parametrize("micro_batches", [2, 3, 5])
def test_unequal_micro_batches_and_ignored_labels_are_exact(micro_batches):
    model = with_sizes(gpt(5, 6, 8, 2, 1, 11), {"batch": 5, "sequence": 6})
    training = Training("causal-lm")
    step = prepare(model, training)[-1].graph
    batch = make_up(step)
    batch["labels"][:2] = -100  # so the first micro-batch may count no label at all
    batch["labels"][4, 3:] = -100
    outputs, _, gradients = run_plan(
        variant_plan(model, training, (2,), micro_batches=micro_batches), batch
    )
    want = evaluate(step, batch)
    assert_close(outputs, want.outputs, tolerance=1e-6)
    assert_close(gradients, want.gradients, floor=1e-3, tolerance=1e-5)


def tall_mlp():
    return with_sizes(mlp(4096, 16, 32, 2), {"batch": 4096})


def test_gradients_are_reduced_once_a_step_and_activations_shrink():
    one, four = (
        compile_plan(variant_plan(tall_mlp(), Training("mse"), (2,), micro_batches=count)).job
        for count in (1, 4)
    )
    assert len(collectives(four.program)) == len(collectives(one.program)) == 5
    assert {four.repeats(node) for node in collectives(four.program)} == {1}
    inputs = 2 * 4096 * 16 * 4
    whole, cut = (footprints(job)[0].at_peak[Use.ACTIVATIONS] for job in (one, four))
    assert cut - inputs == pytest.approx((whole - inputs / 2) / 4, rel=0.1)


def test_the_node_that_mixes_rows_is_named():
    b = Builder()
    hidden = b.input("x", (6, 4)) @ b.weight("w", (4, 4))
    with b.scope("centre"):
        model = b.finish({"y": hidden - hidden.mean([0])})
    with pytest.raises(OptionError, match=r"ReduceMean 'centre\.ReduceMean' mixes its rows"):
        variant_plan(model, Training("mse"), (1,), micro_batches=2)


def test_more_micro_batches_than_rows_are_refused():
    with pytest.raises(OptionError, match="is 4097, but the batch has only 4096 rows"):
        variant_plan(tall_mlp(), Training("mse"), (1,), micro_batches=4097)
