"""Trains the modules of `torch_cases.py` under `parallelize`, and in one plain process."""

import inspect
import random

import numpy as np
import pytest
import torch

import shardtune
from tests.support import torch_cases

CASES = {
    name: case
    for name, case in vars(torch_cases).items()
    if inspect.isfunction(case) and case.__module__ == torch_cases.__name__ and name[0] != "_"
}
REFUSED = {
    "step_counter_in_python": "keeps state in Python",
    "layer_drop_by_python_random": "random numbers with Python's generator",
    "time_masks_drawn_by_numpy": "random numbers with numpy's generator",
    "module_backward_hook": "has the backward hook",
    "fake_quantisation": "its Python code reads the values of",
    "gradient_penalty": "autograd",
}
"""The words with which each of the cases that cannot be captured is refused."""

# On this cluster, splitting always pays.
_CLUSTER = """hosts = 1
devices_per_host = 2
flops = "0.001 GFLOP/s"
memory = "1 GB"
memory_bandwidth = "0.01 GB/s"
[within_host]
latency = "1 us"
bandwidth = "100 GB/s"
"""


def built(name):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    return CASES[name]()


def train(name, run=None):
    """The losses and the final state. Under `parallelize`, each rank passes the whole batch."""
    model, batches, _ = built(name)
    if run:
        shardtune.parallelize(model, run)
    # With the usual epsilon, Adam hides a gradient's scale and magnifies rounding errors.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
    losses = []
    for batch in batches:
        if run:
            losses.append(model.train_step(**batch))
        else:
            result = model(**batch)
            losses.append(result if torch.is_tensor(result) else result["loss"])
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    state = model.full_state_dict() if run else model.state_dict()
    return {"losses": torch.stack(losses).detach(), **state}


def assert_is_right_or_refused(ranks, name, folder):
    (cluster := folder / "cluster.toml").write_text(_CLUSTER)
    model, batches, keywords = built(name)
    options = {"model": model, "inputs": batches[0], "train": True, "optimizer": "adamw"}
    options |= {"cluster": cluster, "predict_only": True, "trials": 3, "out": folder / "run"}
    if name in REFUSED:
        with pytest.raises(shardtune.Error, match=REFUSED[name]):
            shardtune.search(**options | keywords)
        return
    shardtune.search(**options | keywords)
    wanted = train(name)
    for found in ranks.run(2, train, name, folder / "run"):
        assert isinstance(found, dict), found
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)
