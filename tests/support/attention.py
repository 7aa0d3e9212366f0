"""Fusing attention, and comparing the result with the graph that it came from."""

import numpy as np

from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.verify import verify
from opgraph.training.step import Training, training_step
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from tests.support.plans import assert_close


def fused(model):
    graph = fuse_attention(clean_up(model), Training())
    verify(graph)
    return graph


def attention_nodes(graph):
    return [node for node in graph.nodes if node.op.name == "Attention"]


def quadratic_values(graph):
    """The values whose last two sizes are those of some attention's scores."""
    scores = {(n.inputs[0].shape[2], n.inputs[1].shape[2]) for n in attention_nodes(graph)}
    return [value for value in graph.values.values() if value.shape[-2:] in scores]


def assert_same_step(model, graph, inputs):
    """Both give the same first output and, under a loss of all its elements, the same gradients."""
    name, y = next(iter(evaluate(model, inputs).outputs.items()))
    assert_close({name: evaluate(graph, inputs).outputs[name]}, {name: y})
    training = Training("mse" if y.ndim else None, name)
    inputs = {"labels": np.random.default_rng(0).normal(size=y.shape), **inputs}
    want, got = (evaluate(clean_up(training_step(g, training)), inputs) for g in (model, graph))
    largest = max(np.abs(gradient).max() for gradient in want.gradients.values())
    assert np.isfinite(largest)
    assert_close(got.gradients, want.gradients, floor=1e-2 * largest)
