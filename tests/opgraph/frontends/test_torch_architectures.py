"""Whole models, unedited, against PyTorch."""

import pytest

from opgraph.training.step import Training
from tests.support import torch_models
from tests.support.torch_oracle import assert_same_outputs, assert_same_step, imported


@pytest.mark.sample(2, "llama", "resnet")
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_loss_gradients_and_buffers_are_pytorchs(name):
    model, batch = torch_models.build(name), torch_models.batch(name)
    assert_same_step(imported(model, batch, Training()), model, batch)


@pytest.mark.parametrize("name", ["gpt2", "encoder"])
def test_without_training_all_outputs_are_those_of_eval_mode(name):
    model, batch = torch_models.build(name, dropout=0.5), torch_models.batch(name)
    assert_same_outputs(imported(model, batch), model, batch)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_dynamic_graph_is_right_at_other_sizes(name):
    model = torch_models.build(name)
    graph = imported(model, torch_models.batch(name), Training(), ["batch", "sequence"])
    for rows, length in [(1, 13), (7, 2)]:
        assert_same_step(graph, model, torch_models.batch(name, rows=rows, length=length))
