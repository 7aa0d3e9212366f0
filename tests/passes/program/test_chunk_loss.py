"""The head and its loss in slices. The oracle is plain PyTorch in one process."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import shardtune
from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.program import chunk_loss
from passes.variants import StepVariants
from runtime.group import assemble
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.hardware import Hardware
from strategy.cost.memory import Use, footprints
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph
from strategy.plan import Rewrites
from strategy.space.space import Request, Space
from tests.support.plans import assert_close, run_plan, variant_plan
from tests.support.torch_oracle import imported
from tests.support.torch_pool import loaded

CLASSES, WIDTH = 11, 6
cross_entropy = nn.functional.cross_entropy


def usual(logits, labels):
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def focal(logits, labels):
    losses = cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return ((1 - (-losses).exp()) * losses).mean()


def straight_through(logits, labels):
    class Capped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.tanh())
        backward = staticmethod(lambda ctx, g: g)

    return usual(Capped.apply(logits), labels)


def hooked(logits, labels):
    logits.register_hook(lambda g: 2 * g)
    return usual(logits, labels)


LOSSES = {
    "usual": usual,
    "shifted": lambda z, y: cross_entropy(z[:, :-1].reshape(-1, CLASSES), y[:, 1:].reshape(-1)),
    "scaled": lambda z, y: usual(z * 40, y),
    "capped": lambda z, y: usual((z / 3).tanh() * 3, y),
    "weighted": lambda z, y: cross_entropy(z.transpose(1, 2), y, torch.arange(1.0, CLASSES + 1)),
    "focal": focal,
    "z-loss": lambda z, y: usual(z, y) + z.logsumexp(-1).square().mean(),
    "straight-through": straight_through,
    "hooked": hooked,
}


class Model(nn.Module):
    def __init__(self, loss, head):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.table = LOSSES[loss], nn.Embedding(CLASSES, WIDTH)
        self.layer, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES, head == "bias")
        if head in ("tied", "columns"):
            columns = nn.Parameter(torch.randn(WIDTH, CLASSES))
            self.head.weight = self.table.weight if head == "tied" else columns
        self.is_linear = head != "columns"
        self.requires_grad_(head != "alone").head.requires_grad_(head != "frozen")

    def forward(self, ids, labels):
        hidden = self.layer(self.table(ids)).tanh()
        logits = self.head(hidden) if self.is_linear else hidden @ self.head.weight
        return {"loss": self.loss(logits, labels)}


def batch(rows=4):
    """The first half of the rows has no label at all."""
    ids, labels = torch.randint(CLASSES, (2, rows, 6), generator=torch.Generator().manual_seed(1))
    labels[: rows // 2], labels[-1, 2] = -100, -100
    return {"ids": ids, "labels": labels}


@cache
def graph_of(loss, head):
    return imported(Model(loss, head), batch(), Training())


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(chunk_loss, "LEAST_SLICE", 1)
    monkeypatch.setattr(chunk_loss, "LEAST_ROWS", 1)


def split_plan(graph, mesh, splits, dtype="float32", **choices):
    """The solver's plan in which rows, positions and classes of the logits have these splits."""
    rewrites = Rewrites(("chunk-loss", "overlap", "fuse-collectives"), **choices)
    step = StepVariants(graph, Training(), dtype).graph(rewrites.variant)
    cost = CostModel(Hardware(devices_per_host=int(np.prod(mesh))))
    space = Space(FactoredGraph.of(step), mesh, cost, micro_batches=rewrites.micro_batches)

    def follows(value, layout):
        if value.rank < 2 or value.shape[-1] != CLASSES or value.name in step.weights:
            return True
        rows, classes = splits
        wanted = [tuple(range(len(mesh)))[rows], tuple(range(len(mesh)))[classes]]
        is_logits = value.shape != (WIDTH, CLASSES)
        return not is_logits or [layout.dim_axes[0], layout.dim_axes[-1]] == wanted

    allowed = {
        variable: [
            number
            for number, choice in enumerate(space.choices[variable])
            if all(map(follows, node.inputs + node.outputs, choice.inputs + choice.outputs))
        ]
        for variable, node in enumerate(step.nodes)
    }
    return space.complete(Request(allowed, rewrites))


ROWS, BY_CLASS = ((2,), (np.s_[:], np.s_[:0])), ((3,), (np.s_[:0], np.s_[:]))
BOTH = (2, 2), (np.s_[:1], np.s_[1:])


def head_losses(plan):
    nodes = compile_plan(plan).program.graph.nodes
    return [node for node in nodes if node.op.name == "HeadLoss"]


def assert_as_in_pytorch(plan, model, ranks=None, tolerance=1e-4):
    data = batch()
    (loss := model(**data)["loss"]).backward()
    want = {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}
    arrays = {name: x.numpy() for name, x in data.items()}
    found = [run_plan(plan, arrays)[::2]]
    if ranks:
        sizes = bind_sizes(plan.graph.inputs, arrays)
        (shards,) = loaded(ranks, plan).run(arrays, sizes, with_gradients=True)
        found.append([{name: assemble(x) for name, x in each.items()} for each in shards])
    for outputs, gradients in found:
        assert_close(outputs, {"loss": loss.numpy(force=True)}, tolerance=tolerance)
        assert_close(gradients, want, tolerance=tolerance)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize(
    ("loss", "head", "layout", "choices", "gradients"),
    [
        ("usual", "plain", BOTH, {}, [{"x", "w"}]),
        ("usual", "tied", ROWS, {"micro_batches": 2}, [{"x", "w"}]),
        ("shifted", "frozen", BY_CLASS, {}, [{"x"}]),
        ("scaled", "columns", BY_CLASS, {}, [{"x", "w"}]),
        ("capped", "bias", BY_CLASS, {}, [{"x", "w", "bias"}]),
        ("weighted", "alone", ROWS, {}, [{"w"}]),
        ("focal", "bias", BY_CLASS, {}, [set(), {"x", "w", "bias"}]),
        ("z-loss", "plain", ROWS, {}, []),
        ("straight-through", "plain", ROWS, {}, []),
        ("hooked", "plain", ROWS, {}, []),
    ],
)
def test_both_backends_give_pytorchs_gradients(ranks, loss, head, layout, choices, gradients):
    plan = split_plan(graph_of(loss, head), *layout, **choices)
    fused = head_losses(plan)
    assert [set(node.attrs["gradients"]) for node in fused] == gradients
    assert all(bool(node.attrs["axes"]) == (layout is not ROWS) for node in fused)
    assert_as_in_pytorch(plan, Model(loss, head), ranks if fused else None)


@pytest.mark.usefixtures("small_slices")
def test_bfloat16(ranks):
    plan = split_plan(graph_of("usual", "bias"), *BY_CLASS, dtype="bfloat16")
    assert head_losses(plan)[0].inputs[0].dtype.name == "bfloat16"
    assert_as_in_pytorch(plan, Model("usual", "bias"), ranks, tolerance=0.04)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("loss", ["usual", "focal"])
def test_any_plan_stays_right(loss):
    """Most random layouts move the logits, so one device has the most to show."""
    fused = Counter()
    for seed in range(12):
        mesh, stages = [((1,), 2), ((1,), 3), ((2,), 1)][seed % 3]
        choices = {"stages": stages, "micro_batches": 2, "passes": ("chunk-loss", "overlap")}
        choices["recompute"] = "layers" if seed % 4 == 3 else "none"
        plan = variant_plan(graph_of(loss, "tied"), Training(), mesh, seed, **choices)
        fused[len(head_losses(plan))] += 1
        assert_as_in_pytorch(plan, Model(loss, "tied"))
    assert fused[1 if loss == "usual" else 2]


def test_a_label_that_is_no_class_is_an_error(ranks):
    plan, arrays = split_plan(graph_of("usual", "plain"), *BY_CLASS), batch()
    arrays = {"ids": arrays["ids"].numpy(), "labels": np.full((4, 6), CLASSES)}
    with pytest.raises(InputError, match="label 11 is not a class"):
        run_plan(plan, arrays)
    with pytest.raises(InputError, match="label 11 is not a class"):
        loaded(ranks, plan).run(arrays, bind_sizes(plan.graph.inputs, arrays))


@pytest.mark.parametrize("recipe", ["dp=4,zero=3", "tp=2,cp=2", "pp=2,dp=2,zero=1"])
def test_recipes_on_gpus_do_without_the_logits(tmp_path, recipe):
    dims = {"batch": 4, "sequence": 32768, "width": 1024, "layers": 2, "vocab": 128_000}
    options = {"cluster": "h100:1x4", "dims": dims, "dtype": "bfloat16", "recipes": [recipe]}
    options |= {"train": True, "predict_only": True, "trials": 1}

    def temporaries(out, **more):
        shardtune.search("llama", out=out, **options, **more)
        folder = RunFolder(out)
        job = compile_plan(folder.plan(0)).job
        return max(
            each.curve[:, list(Use).index(Use.TEMPORARIES)].max() for each in footprints(job)
        )

    whole = temporaries(tmp_path / "whole", without_passes=["chunk-loss"])
    assert whole > 7 << 30 and temporaries(tmp_path / "chunked") < 1 << 30
