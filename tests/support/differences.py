"""Checks autodiff against central differences, in float64."""

import numpy as np

from opgraph.build.rewrite import Rewriter, in_float64
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.verify import verify
from opgraph.training.autodiff import gradients

STEP = 1e-6


def _irregular(like, seed):
    """Values of both signs, in a shape that may be dynamic."""
    positions = like.builder.apply(
        "Range", shape=(like.value.size,), start=seed + 1, dtype="float64"
    )
    return (positions * positions).apply("Sin").reshape(like.shape)


def _with_gradients(graph, outputs, wrt):
    """The graph of a weighted sum of these outputs, with its gradients."""
    b = Rewriter(graph)
    for node in graph.nodes:
        b.keep(node)
    loss = sum((y * _irregular(y, n)).sum().reshape(()) for n, y in enumerate(b.tensors(outputs)))
    by_weight = {name: g.value for name, g in gradients(b, b.result().nodes, loss, wrt)}
    return b.result(outputs={"loss": loss.value}, gradients=by_weight)


def assert_gradients_match_differences(graph, inputs):
    """For every float input, along random directions; for all outputs, and for each alone."""
    graph = in_float64(graph)
    inputs = {v.name: np.asarray(inputs[v.name], v.dtype) for v in graph.inputs}
    wrt = [value.name for value in graph.inputs if value.is_float]
    floats = tuple(value for value in graph.outputs.values() if value.is_float)
    assert wrt and floats
    rng = np.random.default_rng(3)
    for outputs in dict.fromkeys([floats, *zip(floats)]):
        step = _with_gradients(graph, outputs, wrt)
        verify(step)
        found = evaluate(step, inputs).gradients
        for name in wrt * 2:
            direction = rng.normal(size=inputs[name].shape)
            above, below = (
                evaluate(step, {**inputs, name: inputs[name] + shift * direction}).outputs["loss"]
                for shift in (STEP, -STEP)
            )
            slope = (found.get(name, 0) * direction).sum()
            difference = (above - below) / (2 * STEP)
            np.testing.assert_allclose(slope, difference, rtol=1e-6, atol=1e-6, err_msg=name)
