"""Trains a tiny model through `parallelize` on Gloo ranks, and in one plain process."""

import random
from dataclasses import replace
from unittest import mock

import torch

import shardtune
from shardtune.storage.runs.reader import RunFolder
from strategy.space.space import Request
from tests.support import torch_models
from tests.support.plans import make_space

ROWS = (6, 6, 6, 6, 5)
"""Of each step's batch. The last is smaller."""
CLIP = 0.5


def batches(name):
    return [torch_models.batch(name, rows=rows, seed=seed) for seed, rows in enumerate(ROWS)]


def optimizer_of(module):
    """Adam would turn the rounding errors of a gradient that is zero in theory, such as that of a
    key's bias, into whole steps, if its epsilon were the usual 1e-8."""
    return torch.optim.AdamW(module.parameters(), lr=3e-3, eps=1e-5)


def search(name, devices, out, *, dropout=0.0, layers=1, **options):
    model = torch_models.build(name, dropout=dropout, layers=layers)
    options = {"train": True, "optimizer": "adamw", "dynamic": ["batch"], "trials": 3} | options
    inputs = torch_models.batch(name)
    return shardtune.search(model, devices, inputs=inputs, out=out, predict_only=True, **options)


def random_plan(run, mesh, seed, trial=None):
    """Any layout for every node and every held value of the graph of one of the run's plans."""
    folder, rng = RunFolder(run), random.Random(seed)
    plan = folder.plan(folder.trial(trial))
    space = make_space(plan.graph, mesh)
    allowed = {variable: [rng.randrange(len(each))] for variable, each in enumerate(space.choices)}
    passes = {*plan.rewrites.passes, "shard-optimizer", "fuse-collectives"}
    passes -= {"fuse-collectives"} if seed % 2 else set()
    return space.complete(Request(allowed, replace(plan.rewrites, passes=tuple(sorted(passes)))))


def parallelize(model, run, plan=None, **options):
    """With `plan`, as if the run held that plan."""
    with mock.patch.object(RunFolder, "plan", RunFolder.plan if plan is None else lambda *_: plan):
        return shardtune.parallelize(model, run, **options)


def take_steps(sharded, optimizer, data):
    """Each step's loss and gradient norm."""
    history = []
    for batch in data:
        loss = sharded.train_step(**batch)
        history.append((loss.item(), sharded.clip_grad_norm_(CLIP).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def train_sharded(name, run, plan=None, options=None, layers=1):
    """Only rank 0 starts with the right weights."""
    model = torch_models.build(name, seed=torch.distributed.get_rank(), layers=layers)
    sharded = parallelize(model, run, plan, **(options or {}))
    history = take_steps(sharded, optimizer_of(sharded), batches(name))
    return history, sharded.full_state_dict()


def train_plain(name, layers=1):
    model = torch_models.build(name, layers=layers)
    optimizer, history = optimizer_of(model), []
    for batch in batches(name):
        loss = torch_models.loss_of(model(**batch))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        history.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return history, model.state_dict()


def assert_trains_alike(ranks, size, name, run, plan=None, layers=1, **options):
    """Gives the largest difference from a plain process in any loss."""
    history, state = train_plain(name, layers)
    results = ranks.run(size, train_sharded, name, run, plan, options, layers)
    for result in results:
        assert not isinstance(result, Exception), result
        assert result[0] == results[0][0], "the ranks disagree"
        torch.testing.assert_close(result[1], results[0][1], rtol=0, atol=0)
    (losses, norms), (wanted_losses, wanted_norms) = (
        torch.tensor(each).T for each in (results[0][0], history)
    )
    torch.testing.assert_close(losses, wanted_losses, rtol=0, atol=1e-4)
    torch.testing.assert_close(norms, wanted_norms, rtol=1e-3, atol=0)
    model = torch_models.build(name, seed=9, layers=layers)
    model.load_state_dict(results[0][1], strict=True)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=1e-4)
    return (losses - wanted_losses).abs().max().item()
