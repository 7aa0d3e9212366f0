"""Models of images that need calls into PyTorch and assertions, or that end on one pixel."""

from types import SimpleNamespace

import pytest
import torch

from opgraph.errors import InputError
from opgraph.training.step import Training
from tests.support import torch_models
from tests.support.torch_modules import Between, assert_trains_alike, rows
from tests.support.torch_oracle import imported, run_graph


@pytest.mark.parametrize("name", ["llava", "shrinking_resnet"])
def test_the_loss_and_every_gradient_are_pytorchs(name):
    """`tests/slow/test_image_models.py` has the other models, and sharded plans."""
    model, batch = torch_models.build(name), torch_models.batch(name)
    graph = imported(model, batch, Training())
    assert_trains_alike(graph, model, batch, [] if name == "llava" else [0])

    if name == "llava":  # masked_scatter itself would accept too few places
        batch["input_ids"][0] = 1
        with pytest.raises(InputError, match="condition that the model asserts"):
            run_graph(graph, batch)


def test_a_schedule_that_is_moved_as_diffusers_does_is_no_state():
    def function(self, h, labels):
        self.scheduler.shares = self.scheduler.shares.to(device=h.device)
        return (h * self.scheduler.shares).square().mean()

    model = Between(function)
    model.scheduler = SimpleNamespace(shares=torch.linspace(0, 1, 6))
    assert_trains_alike(imported(model, rows(), Training()), model, rows(), [])
