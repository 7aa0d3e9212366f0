"""An autograd Function's own backward, and hooks that change gradients."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import torch
from torch.autograd.function import once_differentiable

from opgraph.errors import InputError, ModelError
from opgraph.serialize import graph_from_json, graph_to_json
from opgraph.training.autodiff import is_linear_in_cotangent
from opgraph.training.step import Training, training_step
from tests.support.torch_modules import Between, assert_trains_alike, rows
from tests.support.torch_oracle import assert_same_outputs, assert_same_step, imported, run_graph


def with_backward(backward):
    """The identity, with `backward(gradient)` as its gradient."""

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient)

    return Own.apply


class Quantize(torch.autograd.Function):
    """Has several operands and results, of which one has no gradient and one is not used."""

    @staticmethod
    def forward(x, step, levels):
        codes = (x / step).round().clamp(-levels, levels)
        return codes * step, codes, x * 2

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.save_for_backward(inputs[0], outputs[0])
        context.mark_non_differentiable(outputs[1])

    @staticmethod
    @once_differentiable
    def backward(context, gradient, of_codes, of_double):
        x, y = context.saved_tensors
        return gradient * (x.abs() < 1) + of_codes + of_double, gradient * (y - x), None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient.mul(3).tanh_()


clip = with_backward(lambda g: g.clamp(-1, 1))


def test_functions_have_their_own_gradients():
    def function(self, h, labels):
        y, codes, _ = Quantize.apply(h, self.linear.bias.abs() + 0.1, 3)
        DoubleInPlace.apply(z := y + codes)
        both = clip(h) * labels[..., None] + clip(h) * z
        return (both @ clip(self.linear.weight)).square().sum() / 9

    model = Between(function)
    graph = imported(model, rows(), Training(), ["batch"])
    assert not is_linear_in_cotangent(graph)
    stored = graph_from_json(json.loads(json.dumps(graph_to_json(graph))))
    graph = replace(stored, weights=graph.weights)
    assert_trains_alike(graph, model, rows(), (None, 0, 1), micro_batches=3, stages=2)
    assert_same_outputs(imported(model, rows()), model, rows())


def test_hooks_see_the_whole_gradient():
    def function(self, h, labels):
        early = h.square()
        h.register_hook(lambda g: g.clamp(-1, 1) * late.sigmoid())
        h.register_hook(lambda g: g + 0.1)
        h.register_hook(torch.zeros_like).remove()
        late = self.again(h.tanh())
        return (early + late * labels[..., None]).sum()

    model = Between(function)
    model.again = torch.nn.Linear(6, 6)
    model.again.weight = weight = model.linear.weight
    weight.register_hook(lambda g: g / g.norm() + 0.1 * weight.detach())
    model.first.bias.register_hook(lambda g: g * torch.tensor([1, 0, 1, 0, 1, 1]))
    graph = imported(model, rows(), Training())
    with torch.no_grad():
        weight += 0.5
    assert_trains_alike(graph, model, rows(), (None, 0, 1), micro_batches=2)


def test_a_backward_checks_what_it_asserts():
    def backward(g):
        if g.abs().max() > 5:
            raise ValueError
        return g

    own, batch = with_backward(backward), rows()
    model = Between(lambda self, h, labels: (own(h) * labels[..., None]).sum())
    graph = imported(model, batch, Training())
    assert_same_step(graph, model, batch)
    batch["labels"][0, 0] = 6
    with pytest.raises(InputError, match=r"g\.abs\(\)\.max\(\) > 5"):
        run_graph(training_step(graph, Training()), batch)


SEEN = []
COUNTER = itertools.count(1)


@pytest.mark.parametrize(
    ("backward", "cause"),
    [
        (lambda g: SEEN.append(1) or g * len(SEEN), r"keeps state in Python \(.*SEEN"),
        (lambda g: g * next(COUNTER), r"keeps state in Python \(.*COUNTER"),
        (lambda g: g * random.random(), "random numbers from Python"),
        (lambda g: g + torch.randn_like(g), "draws random numbers"),
        (lambda g: g if g.norm() < 1 else g / 2, r"(?s)backward of Own.*branches.*g\.norm"),
    ],
)
def test_a_backward_that_a_plan_cannot_follow_is_refused(backward, cause):
    own = with_backward(backward)
    with pytest.raises(ModelError, match=cause):
        imported(Between(lambda self, h, labels: own(h).mean()), rows(), Training())


def test_hooks_that_a_plan_cannot_follow_are_refused():
    model = Between(lambda self, h, labels: h.mean())
    model.register_buffer("total", torch.zeros(6))
    bias = model.linear.bias
    for register, hook, cause in [
        (bias.register_hook, lambda g: g / model.total.add_(g.abs()), "writes to a tensor"),
        (bias.register_hook, lambda g: print(g.shape), "only watches"),
        (bias.register_post_accumulate_grad_hook, lambda p: None, "after its gradient is"),
    ]:
        with register(hook), pytest.raises(ModelError, match=cause):
            imported(model, rows(), Training())
