"""Compares the graph of a PyTorch module with what PyTorch itself computes."""

import copy

import torch

from opgraph.evaluation.compare import error_scale, is_exact, relative_error
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes, conform
from opgraph.frontends.torch.arguments import arrays_among
from opgraph.frontends.torch.outputs import take_apart
from opgraph.frontends.torch.tensors import named_tensors, owned_tensors
from opgraph.ir.sources import InMemory
from opgraph.ir.verify import verify
from opgraph.training.step import Training, training_step
from shardtune.models.model_kinds import open_model
from tests.support.torch_models import loss_of


def imported(model, batch, training=None, dynamic=()):
    """The graph of any kind of MODEL, at the sizes of `batch`."""
    source, arrays = open_model(model, {}).called_with(batch, training)
    sizes = bind_sizes(source.inputs, arrays)
    static = {name: size for name, size in sizes.items() if name not in dynamic}
    graph = source.graph(static, {name: sizes[name] for name in dynamic})
    verify(graph)
    return graph


def run_graph(graph, batch):
    return evaluate(graph, conform(graph, arrays_among(batch)))


def assert_close(got, want, name="", floor=1e-7):
    """To float32's rounding, relative to the largest element that is no outlier, or exactly."""
    want = want.numpy(force=True)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    error = relative_error(got, want, 2e-5 * error_scale(want) + floor)
    assert error == 0 if is_exact(want.dtype) else error <= 1, f"'{name}':\n{got}\nis not\n{want}"


def assert_same_outputs(graph, module, batch):
    with torch.no_grad():
        want, _ = take_apart(copy.deepcopy(module).eval()(**batch))
    got = run_graph(graph, batch).outputs
    assert list(got) == list(want)
    for name, array in got.items():
        assert_close(array, want[name], name)


def assert_same_training(graph, module, batches):
    """The losses of several steps of SGD, and the tensors after them. This trains `module`."""
    step = training_step(graph, Training(lr=0.1))
    verify(step)
    state = {name: weight.load().copy() for name, weight in step.weights.items()}
    owned, saved = owned_tensors(module), copy.deepcopy(module.state_dict())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for batch in batches:
        sources = {name: InMemory(array.copy) for name, array in state.items()}
        got = run_graph(step.with_sources(sources), batch)
        state |= got.updates
        loss = loss_of(module(**copy.deepcopy(batch)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(got.outputs["loss"], loss, "loss", 1e-6)
    for name, tensor in named_tensors(module):
        if name in owned and owned[name].name in state:
            assert_close(state[owned[name].name], tensor, name, 1e-6)
        elif name in saved:
            assert torch.equal(tensor, saved[name]), f"PyTorch changed '{name}'"


def assert_same_step(graph, module, batch):
    """The loss, every gradient and every buffer after one step."""
    step = training_step(graph, Training())
    verify(step)
    got = run_graph(step, batch)
    module = copy.deepcopy(module)
    loss = loss_of(module(**batch))
    loss.backward()
    assert_close(got.outputs["loss"], loss, "loss")
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert got.gradients.keys() == gradients.keys()
    # A gradient that is zero in theory, such as that of a key's bias, is rounding error in both.
    floor = 1e-6 * max(gradient.abs().max().item() for gradient in gradients.values())
    for name, gradient in gradients.items():
        assert_close(got.gradients[name], gradient, name, floor)
    for name, buffer in module.named_buffers():
        if name in step.weights:
            assert_close(got.updates.get(name, step.weights[name].load()), buffer, name)
