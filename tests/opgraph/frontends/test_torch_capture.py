"""What `forward` does beside computing: it trains as in PyTorch, or is refused with the cause."""

import copy
import functools
import itertools
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import shardtune
from opgraph.errors import InputError, ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.torch.arguments import Arguments, as_arrays, flatten_call, named_inputs
from opgraph.frontends.torch.state import changed, snapshot
from opgraph.frontends.torch.tensors import owned_tensors
from opgraph.frontends.torch.tracing import import_module
from opgraph.training.step import Training, training_step
from passes.graph.mixed_precision import mixed_precision
from tests.support.torch_oracle import assert_same_step, assert_same_training, imported, run_graph

CALLS = 0
SCALE = 1.0


class Net(nn.Module):
    """Two layers around `middle(self, h)`. Tensors among `parts` are buffers."""

    def __init__(self, middle=lambda self, h: h, **parts):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(4, 6), nn.Linear(6, 2), middle
        self.register_buffer("level", torch.rand(6))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return (self.down(self.middle(self, self.up(x))) - 1).square().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batches(rows=4):
    return [{"x": torch.randn(rows, 4)} for _ in range(3)]


def leaving_no_trace(model, batch, **options):
    def everything():
        generators = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()  # noqa: NPY002
        return snapshot(model) | {"generators": repr(generators) + str(generators[2].sum())}

    before = everything()
    try:
        return imported(model, batch, Training(), **options)
    finally:
        assert changed(before, everything()) == []


def unseen_writes(self, h):
    h = h * 3
    h[0, 0] = torch.inf
    with torch.no_grad():
        h.float().clamp_(-1, 1)
        h[:, 1].mul_(h[:, 2])
        target = torch.zeros_like(h)
        h.data[1:, 3] = 0.5
        with torch.enable_grad():
            live = h.sin()
    live.data[0] = 2
    target[:2] = live[2:]
    own = h.cos().detach()
    own += live
    with torch.inference_mode():
        self.level.mul_(0.5)
    return h * self.level + target + own


def written_parameters(self, h):
    with torch.no_grad():
        self.down.weight.clamp_(-0.2, 0.2)
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.up.parameters()), 0.3)
    nn.init.constant_(self.down.bias[:1], 0.3)
    self.down.bias.data = self.down.bias.data * 0.5
    return h + self.teacher(h[:, :4].detach())


def assignments(self, h):
    old = self.level
    self.level = 0.5 * old + h.detach().mean(0)
    self.centre = self.centre * 0.5 + h.detach().mean(0)
    self.twice.add_(1)
    h = h + 0
    h.data = h.data.round()
    for parameter in self.listed:
        h = h * parameter
    return h + old - self.level * self.centre + self.inner.twice


def statistics(self, h):
    h = checkpoint(self.norm, h.tanh(), use_reentrant=True)
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        other = self.same(h.square())
    other = other + F.batch_norm(h, self.norm.running_mean.clone(), self.level + 1)
    return checkpoint(self.cumulative, h * other + 1, use_reentrant=False)


@functools.lru_cache
def ramp(size):
    return torch.arange(size) / size


def caches(self, h):
    if h.shape[0] > self.rows:
        self.rows = h.shape[0]
        self.table = torch.outer(ramp(self.rows), self.level.float()).type_as(h)
    self.penalty = h.square()
    skips = torch.rand([]) < 0.0 or torch.rand(1).item() < 0
    return h if skips else h * self.table + self.penalty


def with_assignments():
    model = Net(assignments, centre=torch.ones(6), inner=nn.Module())
    model.register_buffer("twice", torch.zeros(6))
    model.inner.register_buffer("twice", model.twice)
    model.listed = [model.up.bias]
    return model


def with_statistics():
    norm = nn.BatchNorm1d(6)
    return Net(statistics, norm=norm, same=norm, cumulative=nn.BatchNorm1d(6, momentum=None))


def with_caches():
    model = Net(caches, rows=0)
    prune.l1_unstructured(model.up, "weight", 0.5)
    return model


def with_teacher():
    return Net(written_parameters, teacher=nn.Linear(4, 6).requires_grad_(False))


@pytest.mark.parametrize(
    "make",
    [lambda: Net(unseen_writes), with_teacher, with_assignments, with_statistics, with_caches],
)
def test_what_forward_changes_trains_as_in_pytorch(make):
    model, data = make(), batches()
    assert_same_training(leaving_no_trace(model, data[0]), model, data)


def test_an_exported_file_keeps_the_gradients_of_unseen_writes(tmp_path):
    def middle(self, h):
        with torch.no_grad():
            self.down.weight.clamp_(-0.2, 0.2)
            h.clamp_(-0.3, 0.3)
        return h

    model, data = Net(middle), batches()
    torch.export.save(torch.export.export(model, (), data[0]), tmp_path / "net.pt2")
    assert_same_training(imported(tmp_path / "net.pt2", data[0], Training()), model, data)


def test_global_hooks_reach_the_users_modules_and_no_others():
    def doubling(module, inputs, output):
        return output * 2

    model, data = Net(), batches()
    with nn.modules.module.register_module_forward_hook(doubling):
        assert_same_training(leaving_no_trace(model, data[0]), model, data)
    hook = nn.modules.module.register_module_full_backward_pre_hook(print)
    with hook, pytest.raises(ModelError, match="backward hook"):
        leaving_no_trace(Net(), data[0])


def test_a_written_weight_keeps_its_small_updates_in_bfloat16():
    model, batch, training = with_teacher(), batches()[0], Training(lr=1e-5)
    step = training_step(imported(model, batch, training), training)
    want, got = (run_graph(x, batch).updates for x in (step, mixed_precision(step)))
    np.testing.assert_allclose(got["down.weight"], want["down.weight"], atol=2e-7, rtol=0)


def test_a_search_checks_and_trains_written_weights(on_threads, tmp_path):
    model, data = with_teacher(), batches()
    options = {"train": True, "optimizer": "adamw", "trials": 2, "out": tmp_path / "run"}
    with shardtune.search(model, 2, inputs=(data[0]["x"],), **options) as run:
        assert set(run.results.status) == {"ok"}
        got = run.train([batch["x"] for batch in data], lr=0.05, weight_decay=0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    for batch, loss in zip(data, got, strict=True):
        want = model(**batch)
        want.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss == pytest.approx(want.item(), rel=1e-4)


def test_parameters_over_one_memory_are_searched_but_not_trained_apart(on_threads, tmp_path):
    model, batch = (
        Net(lambda self, h: h + self.other(h[:, :4]), other=nn.Linear(4, 6)),
        batches()[0],
    )
    model.other.weight.data = model.up.weight.data
    model.other.bias.data, model.up.bias.data = torch.randn(6, 2).unbind(1)
    run = shardtune.search(model, 1, inputs=batch, train=True, trials=1, out=tmp_path)
    with run, pytest.raises(ModelError, match=r"'up.weight' and 'other.weight'.*assigning"):
        run.train([batch])


def counting(self, h):
    global CALLS
    CALLS += 1
    return h


def remembering(self, h):
    previous, self.last = getattr(self, "last", 0), h.detach()
    return h + previous


def first_time(self, h):
    if not self.flags:
        self.flags.add("ready")
        self.level.copy_(h.detach().std(0))
    return h / self.level


def stale(self, h):
    if not hasattr(self, "gain"):
        self.gain = self.up.bias.detach() * 2
    return h * self.gain


def hooked(hook, register="register_forward_hook"):
    model = Net()
    getattr(model.up, register)(hook)
    return model


def collecting(kept):
    return hooked(lambda layer, inputs, output: kept.update(up=output.detach()))


def with_view_of_buffer():
    model = Net(lambda self, h: h * self.level.mul_(2) * self.part)
    model.register_buffer("part", model.level[:1])
    return model


REFUSED = {
    "state in Python, in '.*CALLS'": lambda: Net(counting),
    "state in Python, in 'last'": lambda: Net(remembering),
    "state in Python, in 'flags'": lambda: Net(first_time, flags=set()),
    "state in Python, in 'gain'": lambda: Net(stale),
    "state in Python, in 'seen": lambda: Net(lambda self, h: self.seen.append(1) or h, seen=[]),
    r"activation in .*kept\['up'\]": lambda: collecting({}),
    "only watches.*in 'up'": lambda: hooked(lambda layer, inputs, output: print(output.shape)),
    "retain_grad.*in 'up'": lambda: hooked(lambda layer, inputs, output: output.retain_grad()),
    "backward hook.*in 'up'": lambda: hooked(print, "register_full_backward_pre_hook"),
    r"Python's generator.*random\.random": lambda: Net(lambda self, h: h * random.random()),
    r"numpy's generator.*self\.rng\.beta": lambda: Net(
        lambda self, h: h * self.rng.beta(1, 1), rng=np.random.default_rng(0)
    ),
    "branches on a random number": lambda: Net(lambda self, h: h if torch.rand([]) < 0.5 else -h),
    "reads the values of 'level'": lambda: Net(lambda self, h: h if self.level.sum() > 1 else -h),
    "gradients inside `forward`": lambda: Net(lambda self, h: torch.autograd.grad(h.sum(), h)[0]),
    r"'extra\[0\]', which needs a gradient": lambda: Net(
        lambda self, h: h * self.extra[0], extra=[nn.Parameter(torch.ones(6))]
    ),
    "'level' and 'part' are two tensors over the same memory": with_view_of_buffer,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_graph_would_drop_is_refused(cause):
    with pytest.raises(ModelError, match=f"(?s){cause}"):
        leaving_no_trace(REFUSED[cause](), batches()[0])


def test_state_that_cannot_be_put_back_is_refused_too():
    steps, total = itertools.count(), torch.zeros(6)
    with pytest.raises(ModelError, match="state in Python"):
        imported(Net(lambda self, h: h * next(steps)), batches()[0], Training())
    with pytest.raises(ModelError, match="Register the tensor as a buffer"):
        imported(Net(lambda self, h: h * total.add_(1)), batches()[0], Training())
    assert not total.any()


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ({"apply_spec_augment": True}, "apply_spec_augment=False"),
        ({"encoder_layerdrop": 0.1}, "encoder_layerdrop=0.0"),
    ],
)
def test_a_refusal_names_the_setting_of_a_hugging_face_model(setting, remedy):
    sizes = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 8, "encoder_layers": 1}
    config = transformers.WhisperConfig(**sizes, **setting, encoder_attention_heads=1)
    config.update({"decoder_layers": 0, "vocab_size": 8, "pad_token_id": 0, "encoder_ffn_dim": 8})
    batch = {"input_features": torch.randn(2, 4, 16), "decoder_input_ids": torch.ones(2, 2).long()}
    with pytest.raises(ModelError, match=f"(?s)modeling_whisper.py.*with {remedy} in its config"):
        leaving_no_trace(transformers.WhisperModel(config).train(), batch)


def test_a_comparison_with_a_batch_of_one_is_a_guard():
    model = Net(lambda self, h: h - h.mean(0) if h.shape[0] > 1 else h)
    graph = imported(model, batches()[0], Training(), ["batch"])
    assert_same_step(graph, model, batches(2)[0])
    with pytest.raises(InputError, match="needs batch >= 2"):
        run_graph(graph, batches(1)[0])


def test_lengths_are_tied_only_where_the_model_needs_it(on_threads, tmp_path):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 5)

        def forward(self, source, mask, target, labels):
            memory = self.table(source) * mask[..., None]
            scores = F.scaled_dot_product_attention(self.table(target), memory, memory)
            return F.cross_entropy(scores.flatten(0, 1), labels.flatten())

    def batch(rows, *lengths):
        names = "source", "mask", "target", "labels"
        return {name: torch.randint(5, (rows, lengths[n // 2])) for n, name in enumerate(names)}

    model = Translator()
    options = {"train": True, "dynamic": ["batch", "sequence"], "trials": 1, "out": tmp_path}
    with shardtune.search(model, 1, inputs=batch(2, 3, 3), **options) as run:
        other = batch(1, 4, 6)
        assert run.execute(other)["losses"][0] == pytest.approx(model(**other).item(), rel=1e-5)
        with pytest.raises(InputError, match="'target_sequence' is 6 in input 'target' but 4"):
            run.execute(other | {"labels": other["source"]})


def test_parameters_of_a_tensor_subclass_are_never_computed_with():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert func is torch.ops.aten.detach.default
            return cls._make_wrapper_subclass(cls, args[0].shape)

    model, batch = Net(lambda self, h: h * self.listed[0]), batches()[0]
    model.listed = [model.up.bias]
    owned, wrapped = owned_tensors(model), copy.deepcopy(model)
    for layer, name in itertools.product((wrapped.up, wrapped.down), ("weight", "bias")):
        shape = getattr(layer, name).shape
        setattr(layer, name, nn.Parameter(Opaque._make_wrapper_subclass(Opaque, shape)))
    wrapped.listed = [wrapped.up.bias]
    arguments = Arguments(named_inputs(as_arrays(batch), np.dtype("float32")))
    graph = import_module(
        wrapped, arguments, {"batch": 4}, {}, owned=owned, current_modes=True
    ).graph
    assert_same_step(graph, model, batch)


def test_a_call_of_any_structure_is_flattened_and_made_again():
    @dataclass
    class Pair:
        x: torch.Tensor
        scale: float

    class Model(nn.Module):
        def forward(self, pair, *more, options):
            return pair.x * pair.scale + more[0].first[1] + options["shift"]

    named, model, x = namedtuple("named", "first"), Model(), torch.randn(2, 3)
    model.register_forward_hook(lambda module, inputs, output: output * 0)

    def call(scale):
        return (Pair(x, scale), named([None, x + 1])), {"options": {"shift": x * 2}}

    tensors, form = flatten_call(model, *call(2.0))
    assert list(tensors) == ["pair.x", "more.0.first.1", "options.shift"]
    assert {form} == {flatten_call(model, *call(2.0))[1]} != {flatten_call(model, *call(2))[1]}

    arrays = as_arrays(tensors)
    arguments = Arguments(named_inputs(arrays, np.dtype("float32")), form)
    graph = import_module(model, arguments, {"batch": 2}, {}, root_hooks=False).graph
    np.testing.assert_allclose(evaluate(graph, arrays).outputs["output"], x * 5 + 1, rtol=1e-5)
    stored = Arguments.from_json(arguments.to_json())
    assert stored.to_json() == arguments.to_json()
    assert stored.arrays_of(call(2.0)[0]).keys() == {"pair.x", "more.0.first.1"}
    with pytest.raises(InputError, match=r"'pair.scale' is 3.0, but the plan was made for 2.0"):
        stored.arrays_of(call(3.0)[0])


def test_a_snapshot_changes_with_whatever_forward_could_read(monkeypatch):
    class Model(Net):
        rate = 0.5

        def forward(self, x):
            return self.helper(x)

        def helper(self, x):
            return x * SCALE * weights[0]

    weights, model = [1.0], Model(config={"window": [3]})
    model.config["self"] = model.config
    changes = {
        "up.training": model.up.eval,
        "up.bias": lambda: model.up.bias.requires_grad_(False),
        "config['window'][0]": lambda: model.config["window"].__setitem__(0, 4),
        "Model.rate": lambda: setattr(Model, "rate", 0.6),
        f"{__name__}: SCALE": lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        "Model.helper: weights[0]": lambda: weights.__setitem__(0, 2.0),
        "down._forward_hooks": lambda: model.down.register_forward_hook(print),
    }
    for path, change in changes.items():
        before = snapshot(model)
        model.level.add_(1)
        assert snapshot(model) == before
        change()
        assert changed(before, snapshot(model))[0] == path
    assert not any(path.startswith("config") for path in snapshot(model, skip=["config"]))
