"""What a module means beyond its operators: modes, state, stopped gradients, and refusals."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardtune
from opgraph.errors import InputError, ModelError, OptionError
from opgraph.frontends.torch.arguments import Arguments, named_inputs
from opgraph.frontends.torch.tracing import import_module
from opgraph.training.step import Training, training_step
from tests.support.plugins import forget_plugins
from tests.support.torch_oracle import (
    assert_close,
    assert_same_outputs,
    assert_same_step,
    imported,
    run_graph,
)


class Around(nn.Module):
    """A Linear, then `function(self, x)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.linear, self.plain = function, nn.Linear(6, 6), torch.arange(6.0)
        self.register_buffer("average", torch.ones(6))
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, self.linear(x))


def sample(rows=4, length=5):
    return {"x": torch.randn(rows, length, 6, generator=torch.Generator().manual_seed(0))}


def test_stopped_gradients_frozen_parameters_and_buffers_keep_their_meaning():
    def function(self, x):
        with torch.no_grad():
            teacher = self.linear(x)
            self.average.mul_(0.9).add_(teacher.mean((0, 1)))
        y = self.frozen(x) - teacher + self.average * self.plain + self.linear.bias.data
        y[:, 0] += x.detach()[:, 1]
        return checkpoint(self.linear, y, use_reentrant=True).square().mean()

    model = Around(function, frozen=nn.Linear(6, 6).requires_grad_(False), unused=nn.Linear(1, 1))
    before = copy.deepcopy(model.state_dict())
    graph = imported(model, sample(), Training())

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(graph.updates) == ["average"]
    assert {node.origin.scope for node in graph.nodes} == {"", "linear", "frozen"}
    assert_same_step(graph, model, sample())


def test_every_part_of_the_module_is_left_in_its_mode():
    model = Around(lambda self, x: self.drop(self.fixed(x)), drop=nn.Dropout(), fixed=nn.Dropout())
    model.fixed.eval()
    inference = imported(model, sample())
    training = imported(model, sample(), Training("mse"))

    assert [part.training for part in model.modules()] == [True, True, True, False]
    assert_same_outputs(inference, model, sample())
    assert [node.origin.scope for node in training.nodes if node.op.name == "Dropout"] == ["drop"]


def test_random_operators_have_their_distributions():
    def function(self, x):
        ones = torch.ones(64, 32, 8)
        return {
            "uniform": torch.rand(ones.shape),
            "normal": torch.randn_like(ones),
            "coin": torch.empty_like(ones).bernoulli_(0.2),
            "channels": F.dropout1d(ones, 0.25),
        }

    drawn = run_graph(imported(Around(function), sample()), sample()).outputs
    moments = [(y.mean(), y.var()) for y in drawn.values()]
    np.testing.assert_allclose(moments, [(0.5, 1 / 12), (0, 1), (0.2, 0.16), (1, 1 / 3)], atol=0.04)
    assert 0 <= drawn["uniform"].min() < drawn["uniform"].max() < 1
    assert np.all(drawn["channels"] == drawn["channels"][..., :1])


def test_a_result_of_any_structure_is_rebuilt():
    pair = namedtuple("pair", "first second")
    model = Around(lambda self, x: (x, {"more": pair(x + 1, None)}, 3))
    arguments = Arguments(named_inputs({"x": sample()["x"].numpy()}, np.dtype("float32")))
    graph, rebuild, *_ = import_module(model, arguments, {"batch": 4, "sequence": 5}, {})

    assert list(graph.outputs) == ["output.0", "output.1.more.first"]
    rebuilt = rebuild(dict(zip(graph.outputs, "ab", strict=True)))
    assert rebuilt == ("a", {"more": pair("b", None)}, 3) and rebuilt[1]["more"].first == "b"


def test_a_named_loss_takes_the_logits_and_keeps_the_labels_from_the_model():
    model = Around(lambda self, x: {"hidden": -x, "logits": x})
    batch, training = (
        sample() | {"labels": torch.arange(20).view(4, 5) % 6},
        Training("cross-entropy"),
    )
    loss = run_graph(training_step(imported(model, batch, training), training), batch).outputs
    assert_close(loss["loss"], F.cross_entropy(model(batch["x"])["logits"].mT, batch["labels"]))
    with pytest.raises(OptionError, match="--loss-output must name one of the outputs"):
        imported(model, sample(), Training("mse", "absent"))


def test_a_transformer_with_a_causal_mask_is_dynamic():
    def function(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.encoder(x / x.shape[1] ** 0.5, mask)[..., 0].mean()

    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    model = Around(function, encoder=nn.TransformerEncoder(layer, 1))
    graph = imported(model, sample(), Training(), ["batch", "sequence"])
    assert_same_step(graph, model, sample(1, 7))


def test_len_leaves_the_batch_dynamic():
    def function(self, x):
        scores = x.mean(1) @ x.amax(1).T / len(x[0]) ** 0.5
        return F.cross_entropy(scores, torch.arange(len(scores))) * len([x, x]) / len(x)

    model = Around(function)
    graph = imported(model, sample(), Training(), ["batch", "sequence"])
    assert_same_step(graph, model, sample(7, 3))
    assert "len" not in globals()


def test_a_branch_on_a_dynamic_size_becomes_a_guard():
    model = Around(lambda self, x: x * 2 if x.shape[1] % 2 and x.shape[0] < 9 else x)
    graph = imported(model, sample(), dynamic=["batch", "sequence"])
    assert_same_outputs(graph, model, sample(8, 7))
    for rows, length in [(9, 5), (4, 6)]:
        with pytest.raises(InputError, match="traced on that assumption"):
            run_graph(graph, sample(rows, length))
    with pytest.raises(ModelError, match=r"sequence = 5\. Drop --dynamic sequence"):
        imported(Around(lambda self, x: x + torch.ones(5, 1)), sample(), dynamic=["sequence"])


def test_a_converter_can_be_added():
    model = Around(lambda self, x: x.atan())
    try:
        shardtune.add_operator("acme.Atan", np.arctan, "...->...")
        shardtune.add_converter("aten.atan.default", lambda x: x.apply("acme.Atan"))
        graph = imported(model, sample())
        assert graph.nodes[-1].op.name == "acme.Atan"
        assert_same_outputs(graph, model, sample())
    finally:
        forget_plugins()


def test_bad_models_and_arguments_name_the_cause():
    with pytest.raises(ModelError, match=r"(?s)branches on.*test_torch_import\.py.*x\.sum\(\) > 0"):
        imported(Around(lambda self, x: x if x.sum() > 0 else -x), sample())
    with pytest.raises(InputError, match=r"not the arguments of Linear\.forward\(input\)"):
        imported(nn.Linear(6, 6), sample())
    with pytest.raises(InputError, match="'input' is a list, but an argument must be a tensor"):
        imported(nn.Linear(6, 6), {"input": [object()]})
    with pytest.raises(InputError, match="needs a sample of the keyword arguments"):
        imported(nn.Linear(6, 6), None)
    with pytest.raises(OptionError, match=r"'logits', but no scalar loss.*hold `labels`"):
        imported(Around(lambda self, x: {"logits": x}), sample(), Training())
