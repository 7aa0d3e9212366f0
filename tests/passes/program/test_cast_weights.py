"""Frozen weights rest in their module's dtype, in shards, and are cast only for their readers."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import shardtune
from opgraph.ir.dtypes import BFLOAT16
from opgraph.serialize import graph_from_json, graph_to_json
from opgraph.training.step import Training
from passes.compile import compile_plan
from runtime.group import assemble
from shardtune.storage.runs.reader import RunFolder
from shardtune.training.forward_only import forward_only
from strategy.cost.memory import Use, footprints
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import Request
from tests.support import torch_pool
from tests.support.plans import make_space, run_plan, variant_plan
from tests.support.torch_oracle import assert_close, imported

WIDTH, LAYERS = 192, 6
MATRIX = WIDTH * WIDTH
BATCH = {"tokens": torch.randint(0, 50, (4, 3), generator=torch.Generator().manual_seed(0))}


class Adapted(nn.Module):
    """A frozen base, with a trained float32 adapter beside each of its layers."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, WIDTH, dtype=dtype).requires_grad_(False)
        self.base = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(LAYERS))
        self.base.requires_grad_(False)
        self.down = nn.ModuleList(nn.Linear(WIDTH, 1, bias=False) for _ in range(LAYERS))

    def forward(self, tokens):
        x = self.table(tokens)
        for base, down in zip(self.base, self.down, strict=True):
            x = x + (base(x) + down(x.float())).tanh().to(x.dtype)
        return x.float().square().mean()


@cache
def adapted(dtype):
    module = Adapted(dtype)
    return module, imported(module, BATCH, Training())


def fully_sharded(dtype, step_dtype="float32"):
    step = variant_plan(adapted(dtype)[1], Training(), (2,), dtype=step_dtype).graph
    space = make_space(graph_from_json(json.loads(json.dumps(graph_to_json(step)))), (2,))
    return space.complete(Request(data_parallel(space) | sharded_state(space, weights=True)))


def assert_as_in_pytorch(module, loss, gradients):
    widened = copy.deepcopy(module).float()
    want = widened(**BATCH)
    want.backward()
    assert_close(loss, want)
    assert gradients.keys() == {f"down.{n}.weight" for n in range(LAYERS)}
    for name, gradient in gradients.items():
        assert_close(gradient, widened.get_parameter(name).grad, name)


@pytest.mark.parametrize(
    ("dtype", "mesh", "choices"),
    [
        (torch.bfloat16, (3,), {"passes": ("concat-matmul", "fuse-collectives", "overlap")}),
        (torch.float16, (2, 2), {"micro_batches": 2, "recompute": "layers"}),
        (torch.bfloat16, (2,), {"micro_batches": 2, "stages": 2}),
    ],
)
def test_a_random_plan_computes_what_the_widened_module_does(dtype, mesh, choices):
    module, model = adapted(dtype)
    plan = variant_plan(model, Training(), mesh, seed=1, **choices)
    outputs, _, gradients = run_plan(plan, {"tokens": BATCH["tokens"].numpy()})
    assert_as_in_pytorch(module, outputs["loss"], gradients)


def test_pytorch_devices_compute_the_same(ranks):
    module, model = adapted(torch.bfloat16)
    group = torch_pool.loaded(ranks, variant_plan(model, Training(), (2,), seed=2))
    [(outputs, by_weight)] = group.run({"tokens": BATCH["tokens"].numpy()}, {}, with_gradients=True)
    gradients = {name: assemble(shards) for name, shards in by_weight.items()}
    assert_as_in_pytorch(module, assemble(outputs["loss"]), gradients)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_sharded_base_takes_its_own_bytes_and_one_widened_matrix(backend):
    job = compile_plan(fully_sharded(torch.bfloat16), backend).job
    graph = job.program.graph
    assert graph.weights["base.0.weight"].value.type == (BFLOAT16, (WIDTH // 2, WIDTH))
    gathered = [n.outputs[0] for n in graph.nodes if n.op.name == "AllGather"]
    assert {value.dtype for value in gathered if value.size == MATRIX} == {BFLOAT16}
    at_rest, one_reader = LAYERS * MATRIX + 50 * WIDTH, (2 + 4) * MATRIX
    weights = footprints(job)[0].at_peak[Use.WEIGHTS]
    assert weights == pytest.approx(at_rest + one_reader, rel=0.05)


def test_a_float32_base_rests_unrounded_in_a_bfloat16_step_and_travels_rounded():
    graph = compile_plan(fully_sharded(torch.float32, "bfloat16")).program.graph
    assert graph.weights["base.0.weight"].value.dtype == np.float32
    gathered = [n.outputs[0] for n in graph.nodes if n.op.name == "AllGather"]
    assert {value.dtype for value in gathered if value.size == MATRIX} == {BFLOAT16}


def test_a_half_precision_weight_that_is_trained_is_float32_in_evaluation_too():
    training = Training(unfreeze=("base.0.*",))
    plan = variant_plan(adapted(torch.bfloat16)[1], training, (2,))
    for each in (plan, forward_only(plan, is_training=False)):
        weights = compile_plan(each).program.graph.weights
        dtypes = [weights[f"base.{n}.weight"].value.dtype for n in (0, 1)]
        assert dtypes == [np.float32, BFLOAT16]


@pytest.mark.parametrize(("zero", "share"), [(1, 1), (3, 4)])
def test_a_recipe_shards_frozen_weights_at_zero_3(tmp_path, zero, share):
    options = {"train": True, "predict_only": True, "trials": 1, "recipes": [f"dp=4,zero={zero}"]}
    run = shardtune.search(Adapted(torch.bfloat16), 4, inputs=BATCH, out=tmp_path, **options)
    folder = RunFolder(run.path)
    weights = compile_plan(folder.plan(folder.trial(None))).program.graph.weights
    assert weights["base.3.weight"].value.size == MATRIX // share


def test_the_solver_shards_frozen_weights_only_for_a_memory_limit():
    space = make_space(fully_sharded(torch.bfloat16).graph, (4,))
    by_rows = {n: each for n, each in data_parallel(space).items() if n < len(space.choices)}

    def splits(limit):
        plan = space.complete(Request(by_rows, memory_limit=limit))
        return [np.prod(plan.held[f"base.{n}.weight"].splits) for n in range(LAYERS)]

    assert splits(None) == [1] * LAYERS
    assert splits(LAYERS * MATRIX).count(4) >= LAYERS - 2  # half of what the base takes whole
