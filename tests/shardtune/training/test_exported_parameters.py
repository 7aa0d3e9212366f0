"""A file that an exporter has rearranged trains as its module does in PyTorch, or is refused."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import shardtune
from tests.support.onnx_files import model_of, normal, onnxruntime_outputs

X, LABELS = normal(5, 4, 4), normal(5, 2, seed=1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, on_threads, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Fresh(nn.Module):
    """As it is before training: with equal norms, zero biases, a copied layer and a tied one.
    A padding row and `detach` stop some of its gradients."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = nn.Conv1d(4, 4, 1), nn.Linear(16, 2)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.batch, self.group = nn.BatchNorm1d(4), nn.GroupNorm(4, 4)
        self.up, self.tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.copy, self.tied.weight = copy.deepcopy(self.up), self.up.weight
        self.table = nn.Embedding(4, 4, padding_idx=1)
        nn.init.zeros_(self.conv.bias), nn.init.zeros_(self.head.bias)

    def forward(self, x):
        x = x + self.table(x.argmax(-1))
        x = x * x.detach().sigmoid() + nn.functional.linear(x.detach(), self.up.weight)
        return self.layers(x)

    def layers(self, x):
        x = self.batch(self.second(self.up(self.first(self.conv(x)))).tanh())
        return self.head((self.group(self.tied(self.copy(x))) + torch.ones(4) * x).flatten(1))


def exported(model, **options):
    torch.onnx.export(model, (torch.tensor(X),), "m.onnx", input_names=["x"], **options)


def search(out="run", **options):
    options |= {"train": True, "loss": "mse", "lr": 0.05, "predict_only": True}
    return shardtune.search("m.onnx", 1, trials=1, out=out, **options)


def assert_trains_as(model, **options):
    with search(**options) as run:
        losses = run.train([{"x": X, "labels": LABELS}] * 4, save_model="trained.onnx")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for got in losses:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(torch.tensor(X)), torch.tensor(LABELS))
        loss.backward()
        optimizer.step()
        assert got == pytest.approx(loss.item(), rel=1e-4)
    [y] = onnxruntime_outputs("trained.onnx", x=X).values()
    np.testing.assert_allclose(y, model.eval()(torch.tensor(X)).detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_merged_parameters_and_running_statistics_are_restored(training):
    model = Fresh().train(training)
    exported(model, verbose=False)
    assert "second.weight" not in {each.name for each in onnx.load("m.onnx").graph.initializer}
    assert_trains_as(model)


@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporters_named_copies_are_restored_and_its_others_refused():
    model = Fresh().eval()
    model.forward = model.layers  # This exporter keeps no record of where gradients stop.
    exported(model, dynamo=False)
    with pytest.raises(shardtune.ModelError, match=r"'onnx::MatMul_\d+' are read by several"):
        search()
    for layer in (model.up, model.copy):
        layer.weight.requires_grad_(False)
    assert_trains_as(model, freeze=["onnx::MatMul*"])


class Folded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Linear(16, 2)
        self.scale, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Linear(2, 3)

    def forward(self, x):
        return self.head((self.norm(self.conv(x)).tanh() * self.scale).flatten(1))


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_restored_is_refused_and_both_remedies_work():
    model = Folded().eval()
    exported(model, verbose=False)
    with pytest.raises(shardtune.ModelError, match=r"(?s)'scale', 'norm\.weight'.*'conv\.weight'"):
        search()
    with pytest.raises(shardtune.ModelError, match=r"computed from 'conv\.bias'"):
        search(freeze=["scale", "norm.*", "unused.*"])
    frozen = copy.deepcopy(model).requires_grad_(False)
    frozen.head.requires_grad_()
    assert_trains_as(frozen, freeze=["*"], unfreeze=["head.*"])
    exported(model, verbose=False, optimize=False)
    assert_trains_as(model, out="unoptimized")


W = normal(4, 4)
NORM = "BatchNormalization<training_mode=1>"


@pytest.mark.parametrize(
    ("body", "tensors", "fault"),
    [
        ("a = Add(x, b) t = Tanh(a) y = Add(t, b)", {"b": np.zeros(4, "f")}, "probably merged"),
        ("a = MatMul(x, b) y = MatMul(a, c)", {"b": W, "c": W.T}, "tied weight twice"),
    ],
)
def test_without_a_record_the_user_may_vouch_for_a_doubtful_tensor(body, tensors, fault):
    onnx.save(model_of(f"(float[5,4] x) => (float[] y) {{ {body} }}", **tensors), "m.onnx")
    with pytest.raises(shardtune.ModelError, match=f"{fault}.*--freeze"):
        search()
    assert len(search(unfreeze=list(tensors)).results) == 1


def test_statistics_that_two_layers_share_are_refused():
    body = f"a, m1, v1 = {NORM}(x, s, b, m, v) y, m2, v2 = {NORM}(a, s, b, m, v)"
    tensors = dict(zip("sbmv", np.abs(W), strict=True))
    onnx.save(model_of(f"(float[5,4] x) => (float[] y) {{ {body} }}", **tensors), "m.onnx")
    with pytest.raises(shardtune.ModelError, match="'m', 'v' would not be updated"):
        search()
