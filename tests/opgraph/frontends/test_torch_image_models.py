"""Models of images that need calls into PyTorch, assertions or random numbers of their own."""

import pytest

from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.torch.arguments import Arguments, named_inputs
from opgraph.frontends.torch.draws import same_draws
from opgraph.frontends.torch.tracing import import_module
from opgraph.ir.dtypes import FLOAT32
from opgraph.training.step import Training
from tests.support import torch_models
from tests.support.torch_modules import assert_trains_alike
from tests.support.torch_oracle import run_graph


@pytest.mark.parametrize("name", torch_models.IMAGE_MODELS)
def test_the_loss_and_every_gradient_are_pytorchs(name):
    model, batch = torch_models.build(name), torch_models.batch(name)
    arrays = {key: x.numpy() for key, x in batch.items()}
    inputs = named_inputs(arrays, FLOAT32)
    sizes = bind_sizes(inputs, arrays)
    imported = import_module(model, Arguments(inputs), sizes, {}, Training())
    assert_trains_alike(imported.graph, model, batch, [0], same_draws(imported, 0, {}))

    if name in ("llava", "gemma3"):  # masked_scatter itself would accept too few places
        batch["input_ids"][0] = 1
        with pytest.raises(InputError, match="condition that the model asserts"):
            run_graph(imported.graph, batch)
