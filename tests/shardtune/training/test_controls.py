"""A rate per step, weight decay, clipping and evaluation follow PyTorch under any plan."""

import numpy as np
import pytest
import torch

from opgraph.build.builder import Builder
from opgraph.training.step import Training
from passes.compile import compile_plan
from runtime.group import DeviceGroup
from shardtune.models.model_kinds import open_model
from shardtune.training.controls import GRADIENT_NORM, RATE, with_controls
from shardtune.training.devices import outputs_of
from shardtune.training.forward_only import forward_only
from tests.support.plans import run_plan, variant_plan
from tests.support.threads import ThreadPool
from tests.support.torch_pool import TorchPool

RNG = np.random.default_rng(0)
SHAPES = {"tied": (7, 6), "up": (6, 10), "bias": (10,), "down": (10, 6), "scale": ()}
WEIGHTS = {name: np.asarray(RNG.normal(0, 0.5, shape), "f") for name, shape in SHAPES.items()}
BATCH = {name: RNG.standard_normal((8, 7), np.float32) for name in ("x", "labels")}
RATES = [0.0, 0.02, 0.05, 0.01]
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "nesterov": lambda *args, **more: torch.optim.SGD(*args, momentum=0.9, nesterov=True, **more),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def model():
    b = Builder()
    w = {name: b.weight(name, values) for name, values in WEIGHTS.items()}
    with b.scope("first"):
        x = (b.input("x", (8, 7)) @ w["tied"]).apply("Tanh")
    with b.scope("second"):
        x = (x @ w["up"] + w["bias"]).apply("Tanh") @ w["down"]
    with b.scope("third"):
        return b.finish({"y": (x * w["scale"]).apply("MatMul", w["tied"], transpose_b=True)})


def in_pytorch(optimizer, decay, clip):
    w = {name: torch.tensor(values, requires_grad=True) for name, values in WEIGHTS.items()}
    x, labels = (torch.tensor(BATCH[name]) for name in ("x", "labels"))
    stepper, results = OPTIMIZERS[optimizer](w.values(), lr=1, weight_decay=decay), []
    for stepper.param_groups[0]["lr"] in RATES:
        hidden = ((x @ w["tied"]).tanh() @ w["up"] + w["bias"]).tanh() @ w["down"]
        loss = (((hidden * w["scale"]) @ w["tied"].T - labels) ** 2).mean()
        stepper.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(w.values(), clip) if clip else 0
        stepper.step()
        results.append([loss.item(), float(norm)])
    return results


def on_devices(group, plan, backend):
    """Each step is preceded by an evaluation, which must give its loss and change nothing."""
    step, evaluation = (
        compile_plan(each, backend).job for each in (plan, forward_only(plan, is_training=False))
    )
    group.load(step, plan.graph.weights)
    results = []
    for rate in RATES:
        batch = {**BATCH, RATE: np.array(rate, "f")}
        group.switch(evaluation)
        evaluated = outputs_of(group, plan.graph, batch)["loss"]
        group.switch(step)
        outputs = outputs_of(group, plan.graph, batch)
        assert evaluated == pytest.approx(outputs["loss"], rel=1e-5)
        results.append([outputs["loss"], outputs.get(GRADIENT_NORM, 0)])
    return results


EVERY_PASS = ("expand", "concat-matmul", "fuse-collectives", "shard-optimizer")
PLANS = [
    ((3,), {}),
    ((2, 2), {"passes": EVERY_PASS}),
    ((2,), {"micro_batches": 3, "recompute": "cheap"}),
    ((2,), {"stages": 2, "micro_batches": 2, "passes": EVERY_PASS}),
    ((1,), {"stages": 3}),
    ((1,), {"stages": 2, "micro_batches": 2, "schedule": "interleaved"}),
]


@pytest.mark.sample(4)
@pytest.mark.parametrize("clip", [None, 0.4])
@pytest.mark.parametrize("case", range(len(PLANS)))
def test_random_plans_follow_pytorch(case, clip):
    (mesh, choices), optimizer = PLANS[case], list(OPTIMIZERS)[(case + bool(clip)) % 4]
    training = Training("mse", optimizer=optimizer)
    plan = variant_plan(model(), training, mesh, case, **choices)
    with DeviceGroup(ThreadPool(plan.devices)) as group:
        got = on_devices(group, with_controls(plan, training, 0.3, clip), "numpy")
    np.testing.assert_allclose(got, in_pytorch(optimizer, 0.3, clip), rtol=2e-5)


@pytest.mark.parametrize(("mesh", "choices"), [((2,), {}), ((1,), {"stages": 2})])
def test_pytorch_devices_do_too(mesh, choices, ranks):
    training = Training("mse", optimizer="adamw")
    plan = with_controls(variant_plan(model(), training, mesh, 1, **choices), training, 0.3, 0.4)
    got = on_devices(DeviceGroup(TorchPool(ranks, 2)), plan, "torch")
    np.testing.assert_allclose(got, in_pytorch("adamw", 0.3, 0.4), rtol=2e-5)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(7, 6), torch.nn.BatchNorm1d(6)
        self.norm.running_mean += 0.3
        self.norm.running_var *= 2

    def forward(self, x):
        x = torch.nn.functional.dropout(self.norm(self.first(x)), 0.3, self.training)
        heads = x.reshape(2, 2, 4, 3)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(heads, heads, heads, dropout_p=0.3 * self.training).square().mean()


@pytest.mark.parametrize("passes", [(), ("expand", "fuse-attention")])
def test_evaluation_is_pytorchs_eval_mode(passes):
    torch.manual_seed(0)
    module, batch, training = Network(), {"x": BATCH["x"]}, Training()
    graph = open_model(module, {}).called_with(batch, training)[0].graph({"batch": 8}, {})
    plan = forward_only(variant_plan(graph, training, (2,), 0, passes=passes), is_training=False)
    want = module.eval()(torch.tensor(batch["x"])).item()
    assert run_plan(plan, batch)[0]["loss"] == pytest.approx(want, rel=1e-5)
