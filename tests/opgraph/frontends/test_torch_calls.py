"""What converters do not express: calls into PyTorch, complex numbers and `x[mask]`."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opgraph.errors import InputError, ModelError
from opgraph.frontends.torch import lookup
from opgraph.frontends.torch.calls import splitting
from opgraph.ir.graph import Type
from opgraph.ops.torch_kernel import operator_named
from opgraph.serialize import graph_from_json, graph_to_json
from opgraph.training.autodiff import is_linear_in_cotangent
from opgraph.training.step import Training, training_step
from passes.graph.micro_batch import MixesRows
from passes.variants import StepVariants
from strategy.plan import Variant
from tests.support.torch_modules import Between, assert_trains_alike, rows, run_in_torch
from tests.support.torch_oracle import assert_same_step, imported, run_graph


@torch.library.custom_op("acme::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    """Its gradient is scaled by a norm over all rows."""
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(lambda context, g: g / g.norm())


@torch.library.custom_op("acme::shake", mutates_args=())
def shake(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("acme::read", mutates_args=())
def read(x: torch.Tensor, path: str) -> torch.Tensor:
    return x.clone()


shake.register_fake(torch.empty_like)


def labels_of(graph):
    return {n.attrs["target"]: n.attrs["labels"] for n in graph.nodes if n.op.name == "TorchCall"}


def row_wise_calls(self, h, labels):
    grid = h[:, :2, :4].reshape(-1, 2, 2, 2).tanh()
    sampled = F.grid_sample(h[:, None], grid, align_corners=False)
    values, _ = h.cummax(1)
    spectrum = torch.fft.rfft(h) * torch.polar(torch.ones(4), torch.arange(4.0))
    scores = torch.fft.irfft(spectrum).log_softmax(-1).transpose(0, 1)
    lengths = labels[:, 0].clamp(1, 2)
    aligned = F.ctc_loss(scores, labels.clamp(min=1), lengths + 3, lengths)
    return sampled.mean() + values.atan2(self.linear.bias).mean() + aligned


def test_calls_that_work_row_by_row_are_split_and_stored():
    model = Between(row_wise_calls)
    graph = imported(model, rows(), Training(), ["batch"])
    labels = labels_of(graph)
    assert labels["aten.cummax.default"] == ((0, None, 2),) * 3
    assert labels["aten.ctc_loss.Tensor"] == ((None, 0, None), (0, None), (0,), (0,), (0,))
    assert is_linear_in_cotangent(graph)

    stored = graph_from_json(json.loads(json.dumps(graph_to_json(graph))))
    graph = replace(stored, weights=graph.weights)
    assert_same_step(graph, model, rows(1))
    assert_trains_alike(graph, model, rows(), micro_batches=2, stages=2)


def test_calls_that_mix_rows_stay_whole():
    def function(self, h, labels):
        patches = self.linear.weight[:2].expand(20, 2, 6)
        h = h.masked_scatter((labels > 2)[..., None], patches).cummin(0).values
        return (cube(h) * labels[..., None]).mean()

    model = Between(function)
    graph = imported(model, rows(), Training())
    assert all(own[0] is None for labels in labels_of(graph).values() for own in labels)
    assert not is_linear_in_cotangent(graph)
    assert_trains_alike(graph, model, rows())
    with pytest.raises(MixesRows):
        StepVariants(graph, Training()).graph(Variant(micro_batches=2))


@pytest.mark.parametrize("name", ["lu_unpack", "native_batch_norm", "ormqr", "_reshape_alias"])
def test_a_kernel_that_may_trust_its_operands_is_not_run_on_made_up_ones(name, monkeypatch):
    tried = []
    monkeypatch.setattr(splitting, "call", lambda *arguments: tried.append(arguments))
    attrs = ("target", f"aten.{name}.default"), ("args", ()), ("keywords", ())
    types = (Type(np.dtype("float32"), (4, 4)),)
    assert splitting.find_labels(attrs, types, types, ()) == ((None, None),) * 2 and not tried


def test_a_converter_may_leave_a_call_to_pytorch(monkeypatch):
    monkeypatch.setitem(lookup.CONVERTERS, "softmax", lambda *arguments: NotImplemented)
    monkeypatch.setitem(lookup.CONVERTERS, "softmax.int", lambda *arguments: NotImplemented)
    model = Between(lambda self, h, labels: h.softmax(1).square().mean())
    graph = imported(model, rows(), Training())
    assert labels_of(graph) == {"aten.softmax.int": ((0, None, 2),) * 2}
    assert_same_step(graph, model, rows())


@pytest.mark.parametrize(
    "target",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.add_.Tensor",
        "debugprims.load_tensor.default",
        "acme.read.default",
        "os.system.default",
        "aten.add.__class__",
        "load_library",
    ],
)
def test_a_stored_call_can_name_nothing_but_a_pure_operator(target):
    with pytest.raises(ModelError, match=r"has no operator|cannot be called from a plan"):
        operator_named(target)


def test_a_graph_with_a_call_is_read_and_priced_without_torch():
    graph = imported(Between(lambda self, h, labels: h.digamma().mean()), rows(), Training())
    script = (
        "import json, sys\n"
        "from opgraph.ir.verify import verify\n"
        "from opgraph.serialize import graph_from_json\n"
        "graph = graph_from_json(json.load(sys.stdin))\n"
        "verify(graph)\n"
        "assert all(n.op.work(n).streamed for n in graph.nodes if 'Torch' in n.op.name)\n"
        "assert 'torch' not in sys.modules"
    )
    stored = json.dumps(graph_to_json(training_step(graph, Training())))
    assert "TorchCallGrad" in stored
    subprocess.run([sys.executable, "-c", script], input=stored, text=True, check=True)


def test_complex_numbers_are_pairs_of_reals():
    def function(self, h, labels):
        pairs = torch.view_as_complex(h.unflatten(-1, (3, 2)))
        turned = pairs * self.turns[None, : h.shape[1]] + 2j * pairs.conj() - h[..., :3]
        turned = torch.cat([turned / 3, torch.exp(1j * h[..., 3:])], -1)
        return (torch.view_as_real(turned).flatten(-2) * labels[..., None]).tanh().mean()

    model = Between(function)
    model.register_buffer("turns", torch.randn(9, 3, dtype=torch.complex64))
    graph = imported(model, rows(), Training())
    assert not labels_of(graph)
    assert_trains_alike(graph, model, rows(), micro_batches=2)


def selected_rows(self, h, labels):
    """The rows that are not selected hold labels out of range, and targets that are NaN."""
    chosen = self.linear(h.flatten(0, 1)[labels.flatten() >= 0].tanh())
    targets = torch.where(labels >= 0, labels.float(), torch.nan)
    h = h.clone()
    h[labels >= 0] = chosen * 2
    return (
        F.cross_entropy(chosen, labels[labels >= 0])
        + F.mse_loss(h[..., 0][labels >= 0], targets[labels >= 0])
        + (self.linear.bias / labels[labels > 0][:, None]).view(-1).mean()
        + h.masked_select(h > 0).log().sum() / 50
        + h.square().mean()
    )


def test_a_boolean_index_disappears_in_a_reduction():
    model = Between(selected_rows)
    graph = imported(model, rows(), Training(), ["batch"])
    assert_same_step(graph, model, rows(3))
    assert_trains_alike(graph, model, rows(), micro_batches=2)


def test_a_count_that_does_not_fit_fails_the_step():
    def function(self, h, labels):
        mask, h = labels == -7, h.clone()
        if labels.max() > 5:
            raise ValueError
        if not (labels >= -7).all():
            raise ValueError
        torch._check((labels == 5).sum().item() < 9)
        h[mask] = self.linear.weight[:2]
        return (h * h.mean().item()).square().mean()

    model, good = Between(function), rows()
    good["labels"][0, :2] = -7
    graph = imported(model, good, Training())
    assert_same_step(graph, model, good)
    step = training_step(graph, Training())
    for place, value, cause in [
        ((1, 0), -7, "index_put"),
        ((1, 0), 6, r"if labels\.max\(\) > 5"),
        ((1, 0), -8, "if not .labels >= -7"),
        (slice(2, 6), 5, r"torch\._check\("),
    ]:
        bad = {**good, "labels": good["labels"].clone()}
        bad["labels"][place] = value
        with pytest.raises(InputError, match=cause):
            run_graph(step, bad)
        with pytest.raises(InputError, match=cause):
            run_in_torch(step, bad)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda s, h, y: h[y > 0].cumsum(0).mean(), r"(?s)CumSum.*h\[y > 0\].*torch\.where"),
        (lambda s, h, y: (h[y > 0] - h[y < 5]).mean(), r"(?s)depends on the values.*one mask"),
        (lambda s, h, y: h.mean() * y.unique().sum(), r"(?s)calls\.py:\d+:.*unique.*torch\.where"),
        (lambda s, h, y: shake(h).mean(), "other results each time"),
        (lambda s, h, y: (h * torch._standard_gamma(h.exp())).mean(), "PyTorch's generator"),
    ],
)
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(ModelError, match=cause):
        imported(Between(function), rows(), Training())


def test_a_refusal_shows_only_lines_of_the_model():
    class Distinct(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).mean() * x.unique().sum()

    with pytest.raises(ModelError) as refused:
        imported(Distinct(3, 3), {"x": torch.ones(4, 3)}, Training())
    assert str(refused.value).count(".py:") == 1, refused.value
