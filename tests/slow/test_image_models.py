"""LLaVA, Gemma 3, a UNet and a ResNet under sharded plans, and a custom operator on Ray."""

import pytest
import torch

import shardtune
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.torch.arguments import Arguments, named_inputs
from opgraph.frontends.torch.draws import same_draws
from opgraph.frontends.torch.tracing import import_module
from opgraph.ir.dtypes import FLOAT32
from opgraph.training.step import Training
from tests.support import torch_models
from tests.support.torch_modules import (
    Between,
    assert_trains_alike,
    model_and_batch,
    rows,
    steps_on_rank,
)


@pytest.mark.parametrize("name", torch_models.IMAGE_MODELS)
def test_a_random_plan_gives_pytorchs_loss_and_gradients(name):
    model, batch = torch_models.build(name), torch_models.batch(name)
    arrays = {key: x.numpy() for key, x in batch.items()}
    inputs = named_inputs(arrays, FLOAT32)
    imported = import_module(model, Arguments(inputs), bind_sizes(inputs, arrays), {}, Training())
    assert_trains_alike(imported.graph, model, batch, [0], same_draws(imported, 0, {}))


@pytest.mark.parametrize("name", ["everything", *torch_models.IMAGE_MODELS])
def test_two_ranks_train_like_one_process(ranks, tmp_path, name):
    """PyTorch would draw other noise for the UNet, so that is compared with a plan for one rank."""
    model, batch = model_and_batch(name)

    def trained(size):
        out = tmp_path / str(size)
        options = {"train": True, "trials": 1, "predict_only": True}
        shardtune.search(model, size, inputs=batch, out=out, **options).close()
        results = ranks.run(size, steps_on_rank, name, out)
        assert not any(isinstance(each, Exception) for each in results), results
        return results

    want = trained(1)[0] if name == "unet" else steps_on_rank(name)
    for got in trained(2):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


SCRIPT = """
import torch

@torch.library.custom_op("acme::soft_sign", mutates_args=())
def soft_sign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())

soft_sign.register_fake(torch.empty_like)
soft_sign.register_autograd(
    lambda ctx, g: g * (1 - soft_sign(*ctx.saved_tensors).abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
"""


def test_an_operator_from_a_script_reaches_the_devices(tmp_path):
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    model = Between(lambda self, h, labels: torch.ops.acme.soft_sign(h).square().mean())
    options = {"inputs": rows(), "train": True, "trials": 2, "out": tmp_path / "run"}
    with shardtune.search(model, 2, **options) as run:
        assert set(run.results.status) == {"ok"}
