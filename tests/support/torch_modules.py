"""A small module around any function, and checks that its plans train as it does."""

from contextlib import nullcontext

import torch
from torch import nn

from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.training.step import Training
from passes.variants import prepare
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.tensors import from_numpy, to_numpy
from tests.support.plans import assert_close, run_plan, variant_plan
from tests.support.torch_models import loss_of


class Between(nn.Module):
    """A Linear, and then `function(self, h, labels)`, which gives the loss."""

    def __init__(self, function):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.function, self.first, self.linear = function, nn.Linear(4, 6), nn.Linear(6, 6)

    def forward(self, x, labels):
        return self.function(self, self.linear(self.first(x)), labels)


def rows(count=7):
    generator = torch.Generator().manual_seed(0)
    return {
        "x": 2 * torch.randn(count, 5, 4, generator=generator),
        "labels": torch.randint(-2, 6, (count, 5), generator=generator),
    }


def run_in_torch(step, batch):
    """The gradients of a step, as the PyTorch backend computes them on one device."""
    sizes = bind_sizes(step.inputs, {name: x.numpy() for name, x in batch.items()})
    wanted = [value.name for value in (*step.probes.values(), *step.outputs.values())]
    emitted = emit(step.nodes, Target(Place((1,), 0), torch.device("cpu"), sizes), {}, wanted)
    weights = {
        name: from_numpy(weight.load().astype(weight.value.dtype))
        for name, weight in step.weights.items()
    }
    with torch.no_grad():
        results, seen = emitted.module(weights | batch)
    for check, (least, greatest) in zip(emitted.checks, seen, strict=True):
        if least < check.low or greatest >= check.high:
            raise InputError(check.message)
    return dict(zip(step.probes, map(to_numpy, results), strict=False))


def assert_trains_alike(graph, module, batch, seeds=(None, 0), draws=None, **rewrites):
    """The loss and every gradient are PyTorch's, under the solver's plan and a random one with
    these rewrites, and in the PyTorch backend."""
    module.zero_grad()
    with draws or nullcontext():
        loss = loss_of(module(**batch))
        loss.backward()
    trained = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    want = {name: gradient.numpy() for name, gradient in trained.items()}
    floor = 1e-2 * max(abs(gradient).max() for gradient in want.values())
    arrays = {name: x.numpy() for name, x in batch.items()}
    for seed in seeds:
        plan = variant_plan(graph, Training(), (2,), seed, **({} if seed is None else rewrites))
        outputs, _, gradients = run_plan(plan, arrays)
        assert_close(outputs, {"loss": loss.numpy(force=True)})
        assert_close(gradients, want, floor)
    assert_close(run_in_torch(prepare(graph, Training())[-1].graph, batch), want, floor)
