"""Random operators: their distributions, and the same numbers in a module that runs eagerly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.draws import same_draws
from opgraph.frontends.torch.tracing import import_module
from opgraph.ir.dims import symbol
from opgraph.ir.graph import Value
from opgraph.ir.sources import InMemory
from opgraph.training.step import Training, training_step
from tests.support.torch_oracle import assert_close

DRAWS = {
    "dropout": lambda x: F.dropout(x.t(), 0.3),
    "dropout_in_place": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "native_dropout": lambda x: torch.mul(*torch.native_dropout(x, 0.3, True)),
    "channel_dropout": lambda x: F.dropout1d(x[..., None], 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "rand": lambda x: torch.rand(x.shape, generator=None),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 10**6),
    "randperm": lambda x: torch.randperm(x.shape[0]),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "uniform": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, 2.0),
    "normal_in_place": lambda x: torch.empty_like(x).normal_(1, 3),
    "exponential": lambda x: torch.empty_like(x).exponential_(2),
    "geometric": lambda x: torch.empty_like(x).geometric_(0.3),
    "log_normal": lambda x: torch.empty_like(x).log_normal_(0, 0.5),
    "cauchy": lambda x: torch.empty_like(x).cauchy_(1, 2).clamp(-9, 9),
    "random": lambda x: torch.empty_like(x).random_(2, 9),
    "multinomial": lambda x: torch.multinomial(x.exp(), 2),
    "with_replacement": lambda x: torch.multinomial(x.exp(), 9, True),
    "rrelu": lambda x: F.rrelu(x, training=True),
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def captured(module, *shape, training=None, dynamic=True):
    arguments = Arguments((Value("x", np.dtype("float32"), (symbol("batch"), *shape)),))
    sizes = ({}, {"batch": 5}) if dynamic else ({"batch": 3}, {})
    return import_module(module, arguments, *sizes, training)


def run_at(graph, counter, x):
    start = InMemory(lambda: np.array(counter, np.int32))
    return evaluate(graph.with_sources({STEP_COUNTER: start}), {"x": x.numpy()})


@pytest.fixture(scope="module")
def all_draws():
    module = Function(lambda x: {name: draw(x) for name, draw in DRAWS.items()})
    return module, captured(module, 4)


@pytest.mark.parametrize("counter", [0, 2**31 - 1, -123456789])
def test_the_module_sees_the_numbers_of_the_graph(all_draws, counter):
    module, imported = all_draws
    x, before = torch.linspace(-2, 2, 28).reshape(7, 4), torch.get_rng_state()
    with same_draws(imported, counter, {"batch": 7}):
        want = module(x)
    assert torch.equal(torch.get_rng_state(), before)
    for name, got in run_at(imported.graph, counter, x).outputs.items():
        assert_close(got, want[name], name)


def test_the_distributions_are_pytorchs(all_draws):
    module, imported = all_draws
    x = torch.linspace(-2, 2, 4).repeat(4000, 1)
    torch.manual_seed(0)
    want = module(x)
    for name, got in run_at(imported.graph, 7, x).outputs.items():
        ours, theirs = np.sort(got, None), np.sort(want[name].numpy(), None)
        points = theirs + 1e-5
        gap = np.abs(ours.searchsorted(points, "right") - theirs.searchsorted(points, "right"))
        assert gap.max() / ours.size < 0.025, name  # the test of Kolmogorov and Smirnov


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, 3, batch_first=True, dropout=0.3)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True)

    def forward(self, x):
        torch.rand([])  # no result depends on this call
        with torch.no_grad():
            x = x + torch.randn_like(x)
        x = checkpoint(self.layer, self.rnn(x)[0], use_reentrant=False)
        return (F.dropout(x, 0.1) * torch.arange(4)).sum()


def test_gradients_agree_through_attention_recurrence_and_checkpointing():
    torch.manual_seed(0)
    module, x = Noisy(), torch.randn(3, 2, 4)
    imported = captured(module, 2, 4, training=Training(), dynamic=False)
    got = run_at(training_step(imported.graph, Training()), -5, x)
    with same_draws(imported, -5, {}):
        module(x).backward()
    for name, parameter in module.named_parameters():
        assert_close(got.gradients[name], parameter.grad, name, 1e-5)


def test_subclasses_and_inference_mode_see_the_same_numbers():
    module, x = Function(lambda x: F.dropout(x, 0.5) + torch.bernoulli(x)), torch.ones(6, 4)
    imported = captured(module, 4)
    (want,) = run_at(imported.graph, 3, x).outputs.values()
    with same_draws(imported, 3, {"batch": 6}):
        pair = module(TwoTensor(x, x.clone()))
    with torch.inference_mode(), same_draws(imported, 3, {"batch": 6}):
        plain = module(x)
    for got in (pair.a, pair.b, plain):
        assert_close(want, got)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: x, "makes 0 random calls instead of 1"),
        (lambda x: torch.rand_like(torch.rand_like(x)), "after the 1 random calls"),
        (lambda x: torch.rand(4), r"of shape \[4\]"),
        (lambda x: (torch.manual_seed(0), torch.rand_like(x)), "seeds PyTorch's generator"),
    ],
)
def test_other_draws_than_those_captured_are_an_error(other, message):
    imported = captured(Function(torch.rand_like), 4)
    with pytest.raises(ModelError, match=message), same_draws(imported, 0, {"batch": 2}):
        other(torch.ones(2, 4))


def test_draws_that_a_plan_cannot_repeat_are_refused():
    own = torch.Generator()
    with pytest.raises(ModelError, match="Generator of its own"):
        captured(Function(lambda x: x + torch.rand(4, generator=own)), 4)
    with pytest.raises(ModelError, match="poisson"):
        captured(Function(torch.poisson), 4)
