"""A small module around any function, and checks that its plans train as it does."""

from contextlib import nullcontext

import torch
from torch import nn

import shardtune
from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.training.step import Training
from passes.variants import prepare
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.tensors import from_numpy, to_numpy
from tests.support import torch_models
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
    wanted = [value.name for value in (*step.gradients.values(), *step.outputs.values())]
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
    return dict(zip(step.gradients, map(to_numpy, results), strict=False))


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


def _with_everything(self, h, labels):
    h.register_hook(lambda g: g.clamp(-0.01, 0.01))
    pairs = torch.view_as_complex(h.unflatten(-1, (3, 2)))
    turned = torch.view_as_real(pairs * self.turns).flatten(-2).cummax(1).values
    return nn.functional.cross_entropy(turned[labels >= 0], labels[labels >= 0])


def model_and_batch(name):
    """One of `torch_models`, or "everything": hooks, complex numbers, a call and `x[mask]`."""
    if name != "everything":
        return torch_models.build(name), torch_models.batch(name)
    model = Between(_with_everything)
    model.register_buffer("turns", torch.exp(1j * torch.arange(15.0).view(5, 3)))
    model.first.weight.register_hook(lambda g: 0.5 * g / g.norm())
    return model, rows(6)


def steps_on_rank(name, run=None):
    """The losses and the final state after two steps on this rank's rows of a batch. Without a
    run, those of one plain process."""
    model, batch = model_and_batch(name)
    torch.manual_seed(0)
    if run:
        shardtune.parallelize(model, run)
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        batch = {key: x.chunk(size)[rank] for key, x in batch.items()}
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(2):
        loss = loss_of(model(**batch))
        (3 * loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), dict(model.full_state_dict() if run else model.state_dict())
