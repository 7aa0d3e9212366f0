"""Cross-entropy over a large vocabulary."""

import numpy as np
import pytest
import torch

from opgraph.build.builder import Builder
from opgraph.errors import InputError
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.ir.box import coordinates
from opgraph.structure.memory_plan import MemoryPlan
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from strategy.plan import Variant
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.onnx_files import normal
from tests.support.plans import make_space, random_plan, run_plan


def classifier(rows, table, dtype="float32"):
    b = Builder()
    logits = b.input("x", (*rows, 4)) @ b.weight("table", table) + b.weight("bias", table.shape[1:])
    variants = StepVariants(b.finish({"logits": logits}), Training("cross-entropy"), dtype)
    return variants.graph(Variant())


@pytest.mark.parametrize("seed", range(4))
def test_loss_and_gradient_are_pytorchs_however_it_is_split(seed):
    table, x = normal(4, 11) * 100, normal(3, 5, 4, seed=1)
    labels = np.random.default_rng(seed).integers(0, 11, (3, 5))
    labels[0, 1:] = -100
    step = classifier((3, 5), table)
    plan = random_plan(make_space(step, (2, 2)), seed)
    outputs, _, gradients = run_plan(plan, {"x": x, "labels": labels})
    weight = torch.tensor(table, requires_grad=True)
    logits = torch.tensor(x) @ weight + torch.tensor(step.weights["bias"].load())
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).flatten())
    loss.backward()
    np.testing.assert_allclose(outputs["loss"], loss.item(), rtol=1e-5)
    np.testing.assert_allclose(gradients["table"], weight.grad, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("split", [(2, 1, 1), (1, 1, 2)], ids=["rows", "classes"])
def test_a_step_holds_one_copy_of_its_part_of_the_logits(split, dtype):
    step = classifier((4, 64), normal(4, 4096), dtype)
    space = make_space(step, (2,))
    (product,) = (i for i, n in enumerate(step.nodes) if n.name == "MatMul")
    allowed = [n for n, c in enumerate(space.choices[product]) if c.outputs[0].splits == split]
    program = compile_plan(space.complete(Request({product: allowed}))).program
    logits = 4 * 64 * 4096 // 2 * np.dtype(dtype).itemsize
    assert MemoryPlan(program.graph, coordinates((2,), 0)).place() < 1.15 * logits
    assert all(node.inputs[0].shape[-1:] != (2048,) for node in collectives(program))


@pytest.mark.parametrize("label", [-1, 11])
def test_a_label_that_is_no_class_is_refused(label):
    step = classifier((3,), normal(4, 11))
    with pytest.raises(InputError, match=f"label {label} is not a class"):
        evaluate(step, {**make_up(step), "labels": np.array([0, label, -100])})
