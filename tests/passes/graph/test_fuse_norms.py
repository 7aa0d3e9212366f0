"""RMS normalisations that are written out, against PyTorch's autograd."""

import pytest
import torch
from torch import nn

from opgraph.training.step import Training
from passes.compile import pass_switches
from passes.graph.clean_up import clean_up
from passes.graph.fuse_norms import fuse_norms
from passes.manager import Situation
from strategy.cost.hardware import Hardware
from strategy.cost.presets import preset
from tests.support.torch_oracle import assert_same_step, imported

DATA = {"x": torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))}


def inverse(x, axis=-1):
    return torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.scale = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.function = function

    def forward(self, x):
        return self.function(self.first(x), self.scale).sin().sum()


def model_and_graph(function):
    model = Norm(function)
    return model, clean_up(imported(model, DATA, Training()))


CASES = {
    "llama": (1, lambda x, w: w * (x * inverse(x))),
    "gemma": (1, lambda x, w: x * inverse(x) * (1 + w)),
    "built in": (1, lambda x, w: nn.functional.rms_norm(x, [4], w, 0.1)),
    "read twice": (1, lambda x, w: w * (x * inverse(x)) + inverse(x)),
    "another axis": (0, lambda x, w: w * (x * inverse(x, 1))),
    "another tensor": (0, lambda x, w: w * (x * inverse(x + 1))),
    "a scale for each row": (0, lambda x, w: w[:, None] * (x * inverse(x))),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_true_norm_is_fused_and_the_step_stays_the_same(case):
    count, function = CASES[case]
    model, graph = model_and_graph(function)
    fused = fuse_norms(graph)
    assert sum(node.op.name == "RMSNorm" for node in fused.nodes) == count
    assert_same_step(fused, model, DATA)


def test_it_is_on_for_gpus_and_pytorch_unless_it_is_refused_or_a_part_is_pinned():
    _, graph = model_and_graph(CASES["llama"][1])

    def switch(hardware, *never, backend="numpy"):
        return pass_switches(Situation(graph, True, backend, hardware), (), never)["fuse-norms"]

    found = switch(preset("h100")), switch(preset("h100"), "fuse-norms"), switch(Hardware())
    assert found == (True, False, False) and switch(Hardware(), backend="torch")
    assert fuse_norms(graph, ["ReduceMean"]) is graph
