"""The module in hand decides what is computed, and its own code is the judge of that."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn

import shardtune
from shardtune import InputError, ModelError, OptionError
from tests.support.habits import whole


class Net(nn.Module):
    def __init__(self, fault=None, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.up, self.drop, self.down = nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 3)
        self.register_buffer("shift", torch.zeros(8), persistent=False)
        self.register_buffer("level", torch.zeros(()))
        self.gain, self.fault = 1.0, fault

    def forward(self, x, y):
        h = self.drop(torch.tanh(self.up(x) * self.gain + self.shift))
        if x.shape[0] > 1:
            h = h - h.mean(0).detach()
        self.level += 0.1 * h.detach().square().mean()
        scores = self.down(self.fault(self, h) if self.fault else h)
        loss = nn.functional.cross_entropy(scores, y)
        return {"loss": loss, "scores": scores, "right": (scores.argmax(1) == y).sum()}


def batch(rows=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(rows, 4, generator=generator), "y": torch.arange(rows) % 3}


def search(model, out, devices=1, **options):
    usual = {"inputs": batch(), "train": True, "predict_only": True, "trials": 1}
    return shardtune.search(model, devices, out=out, **usual | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return search(Net().eval(), tmp_path_factory.mktemp("run")).path


def other_value(net, h):
    if torch.compiler.is_exporting():
        return h * 1.5
    return h


def slightly_other_value(net, h):
    return h * 1.01 if torch.compiler.is_exporting() else h


def lost_gradient(net, h):
    return h.detach() + 0 * h if torch.compiler.is_exporting() else h


def lost_write(net, h):
    if not torch.compiler.is_exporting():
        net.level += 1e-2
    return h


def lost_clipping(net, h):
    if not torch.compiler.is_exporting():
        h.register_hook(lambda gradient: gradient.clamp(-5, 5))
    return h


def lost_second_step(net, h):
    if not torch.compiler.is_exporting():
        net.calls = getattr(net, "calls", 0) + 1
    return h * getattr(net, "calls", 1)


def lost_draw(net, h):
    return h if torch.compiler.is_exporting() else h + 0 * random.random()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (other_value, r"(?s)in step 1, the output 'loss' .* only when it is exported.*h \* 1\.5"),
        (lost_gradient, r"in step 1, the gradient of 'up\.\w+' differs"),
        (lost_write, "the new value of 'level' differs"),
        (lost_clipping, r"in step 2, the gradient of 'up\.\w+' differs"),
        (lost_second_step, "in step 2, the output 'loss' differs"),
        (lost_draw, "draws random numbers with Python's generator"),
    ],
)
def test_what_the_export_loses_is_refused_by_the_search_and_by_parallelize(
    run, tmp_path, fault, words
):
    model, generator = Net(fault), torch.get_rng_state()
    with pytest.raises(ModelError, match=words):
        search(model, tmp_path)
    with pytest.raises(ModelError, match=words):
        shardtune.parallelize(model, run)
    assert vars(model).keys() == vars(Net()).keys() and torch.equal(
        generator, torch.get_rng_state()
    )
    assert all(type(x) is nn.Parameter and x.grad is None for x in model.parameters())
    torch.testing.assert_close(model.state_dict(), Net().state_dict(), rtol=0, atol=0)


def test_a_fault_that_the_loss_hides_shows_in_the_first_other_result(run, tmp_path):
    """A search keeps only the loss, which hardly moves here. `parallelize` keeps all outputs."""
    with pytest.raises(ModelError, match=r"in step 1, the gradient of 'up\.weight' .* by 0\.01 "):
        search(Net(slightly_other_value), tmp_path)
    with pytest.raises(ModelError, match="in step 1, the output 'scores' differs"):
        shardtune.parallelize(Net(slightly_other_value), run)


def image_classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten())


def test_digits_that_pytorch_loses_in_a_long_sum_are_no_fault_of_the_graph(tmp_path):
    inputs = {"input": torch.randn(3, 3, 224, 224), "labels": torch.arange(3)}
    search(image_classifier(), tmp_path, inputs=inputs, loss="cross-entropy")
    model, plain = shardtune.parallelize(image_classifier(), tmp_path), image_classifier().double()
    model.train_step(**inputs)
    nn.functional.cross_entropy(plain(inputs["input"].double()), inputs["labels"]).backward()
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), exact.grad.float(), rtol=1e-4, atol=1e-5)


class Confident(nn.Module):
    """Most classes are each too unlikely to change a float32 sum, but together they do."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 200_000, bias=False)
        self.head.weight.data.zero_()[0] = 8.5

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.head(x).float(), labels)}


def test_a_cast_to_float32_does_not_spoil_the_comparison_in_float64(tmp_path):
    inputs = {"x": torch.ones(3, 2), "labels": torch.arange(1, 4)}
    search(Confident(), tmp_path, inputs=inputs, with_passes=["chunk-loss"])
    model, exact = shardtune.parallelize(Confident(), tmp_path), Confident().double()
    model.train_step(**inputs)
    nn.functional.cross_entropy(exact.head(inputs["x"].double()), inputs["labels"]).backward()
    ours = whole(model.head.weight.grad)
    torch.testing.assert_close(ours, exact.head.weight.grad.float(), rtol=1e-4, atol=0)


def test_in_bfloat16_each_tensor_is_bounded(tmp_path):
    search(Net(), tmp_path, dtype="bfloat16")
    shardtune.parallelize(Net(), tmp_path).train_step(**batch())
    with pytest.raises(ModelError, match=r"the gradient of 'up\.\w+' differs"):
        shardtune.parallelize(Net(lost_gradient), tmp_path)


def observe(model, inputs):
    x = inputs["x"].clone().requires_grad_()
    result = model(x, inputs["y"])
    (result["loss"] / 3).backward()
    gradients = {name: p.grad is not None and whole(p.grad) for name, p in model.named_parameters()}
    model.zero_grad()
    assert not result["right"].requires_grad
    return result, x.grad, gradients, model.level.clone()


def test_a_change_takes_effect_on_the_next_call(run):
    plain, sharded = Net(), shardtune.parallelize(Net(), run)
    changes = [
        lambda net: setattr(net, "gain", 2.5),
        lambda net: net.shift.data.add_(torch.arange(8.0)),
        lambda net: setattr(net, "shift", -net.shift),
        lambda net: net.up.bias.requires_grad_(False),
        lambda net: net.down.register_forward_hook(lambda _, inputs, output: output * 3),
        lambda net: net.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1, inputs[1])),
        lambda net: setattr(net.up.weight, "data", torch.arange(32.0).view(8, 4).cos()),
        lambda net: setattr(net.down, "bias", nn.Parameter(torch.ones(3))),
    ]
    for seed, change in enumerate(changes):
        change(plain), change(sharded)
        inputs = batch(5 + seed % 2, seed)
        torch.testing.assert_close(observe(sharded, inputs), observe(plain, inputs))
    torch.testing.assert_close(observe(sharded, batch(1)), observe(plain, batch(1)))
    copied = copy.deepcopy(sharded)
    nn.init.zeros_(sharded.up.weight)
    torch.testing.assert_close(observe(copied, batch()), observe(plain, batch()))


def test_dropout_follows_the_mode_and_the_seed(run):
    """The plan was searched in eval mode, without dropout."""
    model = shardtune.parallelize(Net(dropout=0.5), run)

    def losses(seed):
        torch.manual_seed(seed)
        return [model.train_step(**batch()).item() for _ in range(2)]

    first = losses(1)
    assert len({*first, *losses(2)}) == 4 and losses(1) == first
    model.eval()
    assert losses(1) == [pytest.approx(Net()(**batch())["loss"].item())] * 2


def test_a_gradient_that_is_not_linear_in_the_loss_sees_the_true_scale(run):
    def clipped(net, h):
        h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return h

    sharded = shardtune.parallelize(Net(clipped), run)
    torch.testing.assert_close(observe(sharded, batch()), observe(Net(clipped), batch()))


def test_outputs_that_are_not_kept_cost_no_memory_and_cannot_be_misread(run, tmp_path):
    lean, full = (shardtune.parallelize(Net(), run, outputs=x) for x in ([], ["scores"]))
    result = lean(**batch())
    torch.testing.assert_close(result["loss"], full(**batch())["loss"])
    with pytest.raises(OptionError, match="'scores' was left out"):
        result["scores"].sum()
    with torch.no_grad():
        torch.testing.assert_close(lean(**batch())["scores"], Net()(**batch())["scores"])
    sample = {"inputs": batch(4096), "micro_batches": 1}
    peaks = [
        search(
            Net(), tmp_path / str(len(kept)), keep_outputs=kept, **sample
        ).results.predicted_peak_bytes[0]
        for kept in ([], ["scores"])
    ]
    assert peaks[0] < peaks[1] <= peaks[0] + 2 * 4096 * 3 * 4


def test_a_step_after_the_weights_changed_is_refused(run):
    model = shardtune.parallelize(Net(), run)
    scores = model(**batch())["scores"]
    with torch.no_grad():
        model.up.weight.mul_(2)
    with pytest.raises(OptionError, match="changed in place between"):
        scores.sum().backward()


class Pooled(nn.Module):
    """Padding would change its mean."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, ids):
        return self.table(ids).mean(1).square().mean()


def with_own_lengths(run):
    model = Pooled()
    storage = weakref.ref(model.table.weight.untyped_storage())
    shardtune.parallelize(model, run)
    gc.collect()
    assert storage() is None, "the whole weight is still in memory"
    model(torch.ones(2, 6 + torch.distributed.get_rank(), dtype=torch.long))


def test_lengths_may_differ_only_where_padding_changes_nothing(ranks, tmp_path):
    search(Pooled(), tmp_path, 2, inputs={"ids": torch.ones(4, 6, dtype=torch.long)})
    for error in ranks.run(2, with_own_lengths, tmp_path):
        assert isinstance(error, InputError) and "padding them changes the output 'output'" in str(
            error
        )
