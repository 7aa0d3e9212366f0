"""A PyTorch model's sizes are dynamic by default, and its plans are right at all of them."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import shardtune
from opgraph.errors import ModelError
from opgraph.evaluation.inputs import bind_sizes, conform
from passes.compile import compile_plan
from runtime.group import DeviceGroup, assemble
from shardtune.models.model_kinds import open_model
from shardtune.models.workload import make_workload
from shardtune.options.settings import read_settings
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.setup import make_planner
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.hardware import Hardware
from strategy.recipe import Recipe
from tests.support import torch_models
from tests.support.threads import ThreadPool
from tests.support.torch_oracle import assert_close
from tests.support.torch_pool import TorchPool


class Pooling(nn.Module):
    """With `loops`, it goes through those axes in Python, which fixes their sizes."""

    def __init__(self, *loops):
        super().__init__()
        self.table, self.loops = nn.Embedding(7, 4), loops

    def forward(self, ids):
        x = self.table(ids)
        for axis in self.loops:
            x = torch.stack([x.select(axis, at) * at for at in range(x.shape[axis])], axis)
        return x.mean(1)


def workload_of(module, batch, **options):
    settings = read_settings({"devices": 2, "predict_only": True} | options)
    model, arrays = open_model(module, {}).called_with(batch, settings.training)
    return make_workload(model, settings, arrays), settings


def ids(rows=3, length=5):
    return {"ids": torch.ones(rows, length, dtype=torch.long)}


@pytest.mark.parametrize(
    ("loops", "batch", "options", "dynamic"),
    [
        ((), ids(), {}, ("batch", "sequence")),
        ((), ids(1, 1), {}, ("batch", "sequence")),
        ((1,), ids(), {}, ("batch",)),
        ((0,), ids(), {}, ("sequence",)),
        ((), ids(), {"dynamic": []}, ()),
        ((), ids(), {"dynamic": ["none"]}, ()),
        ((), ids(), {"dynamic": ["sequence"]}, ("sequence",)),
        ((), ids(), {"target": "jax"}, ()),
        ((), ids(length=32768), {}, ("batch",)),
    ],
)
def test_which_sizes_are_dynamic(loops, batch, options, dynamic):
    workload, _ = workload_of(Pooling(*loops), batch, **options)
    assert workload.dynamic == tuple(workload.step.sizes) == dynamic


def test_a_size_that_was_asked_for_never_becomes_static():
    with pytest.raises(ModelError, match="sequence"):
        workload_of(Pooling(1), ids(), dynamic=["sequence"])


@pytest.mark.parametrize(("given", "stored"), [(None, ["batch"]), ([], [])])
def test_a_run_continues_with_the_sizes_that_it_has(tmp_path, given, stored):
    module, options = Pooling(1), {"inputs": ids(), "predict_only": True, "out": tmp_path}
    shardtune.search(module, 2, trials=1, dynamic=given, **options)
    assert len(shardtune.search(module, 2, trials=2, **options).results) == 2
    assert RunFolder(tmp_path).identity["dynamic"] == stored


@cache
def language_model(name):
    """The learning rate is too small to change a weight."""
    module, sample = torch_models.build(name, layers=2), torch_models.batch(name, rows=8, length=8)
    return module, *workload_of(module, sample, train=True, lr=1e-30)


def assert_right_at_all_sizes(pool, name, recipe, shapes):
    module, workload, settings = language_model(name)
    settings = replace(settings, devices=pool.size)
    planner = make_planner(workload, settings, Hardware(devices_per_host=pool.size), 0, None)
    plan = RecipePlanner(planner).follow(Recipe.parse(recipe)).plan
    assert "Attention" in {node.op.name for node in plan.graph.nodes}
    with DeviceGroup(pool) as group:
        group.load(compile_plan(plan, pool.backend.library).job, plan.graph.weights)
        for rows, length in shapes:
            longer = torch_models.batch(name, rows=rows, length=length + 1, seed=rows)
            batch = {key: tensor[:, :length].contiguous() for key, tensor in longer.items()}
            arrays = conform(workload.step, {key: x.numpy() for key, x in batch.items()})
            sizes = bind_sizes(workload.step.inputs, arrays)
            [(outputs, gradients)] = group.run(arrays, sizes, with_gradients=True)
            module.zero_grad()
            loss = module(**batch).loss
            loss.backward()
            assert_close(assemble(outputs["loss"]), loss, f"loss at {sizes}")
            floor = 1e-6 * max(each.grad.abs().max().item() for each in module.parameters())
            for key, parameter in module.named_parameters():
                assert_close(assemble(gradients[key]), parameter.grad, f"{key} at {sizes}", floor)


RECIPES = ["dp=2,cp=2,zero=3,micro_batch=2", "tp=2,sp=on,pp=2,micro_batch=2"]


@pytest.mark.sample(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_pytorchs_gradients_at_every_size(ranks, recipe):
    """One row is fewer than there are ranks or micro-batches, and no split divides 5 or 7."""
    assert_right_at_all_sizes(TorchPool(ranks, 4), "llama", recipe, [(1, 2), (5, 7), (8, 12)])


def test_a_batch_may_be_one_token_on_numpy_devices():
    assert_right_at_all_sizes(ThreadPool(4), "bert", RECIPES[0], [(1, 1), (3, 5)])
