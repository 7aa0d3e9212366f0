"""Training steps of PyTorch modules on our own devices: seeds, class weights and tiny images."""

import copy
import json

import numpy as np
import torch
from torch import nn

import shardtune
from shardtune.models.seeds import fixed_seed


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.linspace(1, 2, 64))

    def forward(self, x):
        return nn.functional.dropout(x * self.scale).mean()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


ONES = {"x": torch.ones(4, 64)}


def searched(model, batch, out, **options):
    return shardtune.search(model, 2, inputs=batch, out=out, **{"trials": 1} | options)


def test_masks_follow_the_seed_and_continue_from_a_checkpoint(on_threads, tmp_path):
    model, out = Dropping(), tmp_path / "run"

    def losses_with(seed, steps=3, **options):
        """The weights hardly change, so the losses show the masks."""
        torch.seed() if seed is None else torch.manual_seed(seed)
        with shardtune.load(out, model=model) as run:
            return run.train([ONES] * steps, lr=1e-30, **options).tolist()

    torch.manual_seed(7)
    searched(model, ONES, out, train=True).close()
    torch.manual_seed(8)
    with searched(model, ONES, out, train=True, trials=2) as run:
        assert len(run.results) == 2
        first = run.execute(ONES)["losses"].tolist()
    seven, eight = losses_with(7, trial=0), losses_with(8)
    assert len({*seven, *eight}) == 6
    assert first == eight[:1]
    np.testing.assert_allclose(losses_with(None, trial=1), seven, rtol=1e-6)
    losses_with(8, 2, checkpoint=tmp_path / "saved")
    assert losses_with(9, checkpoint=tmp_path / "saved")[-1] == eight[-1]

    description = json.loads((out / "run.json").read_text())
    del description["seed"]  # as releases before 0.3 wrote it
    (out / "run.json").write_text(json.dumps(description))
    assert losses_with(7) == losses_with(8) != seven


def test_each_inference_draws_anew_until_the_seed_is_set_again(on_threads, tmp_path):
    with searched(Noisy(), ONES, tmp_path) as run:
        found = []
        for _ in range(2):
            torch.manual_seed(1)
            found.append([run.execute(ONES)["output"] for _ in range(2)])
    np.testing.assert_array_equal(*found)
    assert not np.isclose(*found[0]).all()


class Classifier(nn.Module):
    def __init__(self, layers, loss):
        super().__init__()
        self.layers, self.loss = layers, loss

    def forward(self, x, labels):
        return self.loss(self.layers(x), labels)


def assert_trains_as_in_pytorch(model, batch, out, **options):
    plain, want = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        want.append(plain(**batch))
        want[-1].backward()
        optimizer.step()
    with searched(model, batch, out, train=True, lr=0.1, trials=3, **options) as run:
        assert set(run.results["status"]) == {"ok"}
        np.testing.assert_allclose(run.train([batch] * 2), [x.item() for x in want], rtol=1e-4)


def test_class_weights_smoothing_and_ignored_labels_in_micro_batches(on_threads, tmp_path):
    torch.manual_seed(0)
    loss = nn.CrossEntropyLoss(torch.rand(5) + 0.1, label_smoothing=0.2)
    labels = torch.randint(5, (4, 6))
    labels[0, 1:] = -100
    batch = {"x": torch.randn(4, 3, 6), "labels": labels}
    model = Classifier(nn.Conv1d(3, 5, 1), loss)
    assert_trains_as_in_pytorch(model, batch, tmp_path, micro_batches=2)


def test_an_image_that_shrinks_to_one_pixel(on_threads, tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2, 2, ceil_mode=True)),
        *(nn.Conv2d(4, 4, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    batch = {"x": torch.randn(8, 3, 2, 2), "labels": torch.arange(8) % 4}
    assert_trains_as_in_pytorch(Classifier(layers, nn.CrossEntropyLoss()), batch, tmp_path)


def test_drawing_new_weights_leaves_the_seeds_of_the_user(monkeypatch):
    of_gpus = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", of_gpus.append)
    drawn = []
    for seed in (7, 8):
        before = torch.manual_seed(seed).get_state()
        with fixed_seed():
            drawn.append(torch.rand(3))
        assert torch.equal(torch.get_rng_state(), before)
        assert of_gpus[-1] == seed
    assert torch.equal(*drawn)
