"""Passes and prices know an operator by the fields of its record, and not by its name."""

from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Type
from opgraph.ops import OPERATORS
from opgraph.ops.record import Matrices, Operator
from opgraph.training.recompute import recomputable_layers
from opgraph.training.step import Training, training_step
from passes.graph.mixed_precision import mixed_precision
from strategy.cost.gpu_kernels import kernel_seconds
from strategy.cost.presets import preset

PROJECT = Operator(
    "Project",
    lambda x, w: Type(x.dtype, (x.shape[0], w.shape[1])),
    kernel=np.matmul,
    gradient=lambda g, y, x, w: (
        g.apply("MatMul", w, transpose_b=True),
        x.apply("MatMul", g, transpose_a=True),
    ),
    product=lambda node: Matrices(1, *node.inputs[0].shape, node.outputs[0].shape[1]),
)
UNDECLARED = replace(PROJECT, product=None, precision=Operator.precision)


def model(op):
    b = Builder()
    x = b.input("x", (4096, 1024))
    for layer in range(2):
        wide = b.apply(op, x, b.weight(f"up{layer}", (1024, 4096)))
        x = b.apply(op, wide.apply("Gelu"), b.weight(f"down{layer}", (4096, 1024)))
    return b.finish({"y": x})


def nodes_of(graph, op):
    return [node for node in graph.nodes if node.op is op]


@pytest.mark.parametrize("op", [PROJECT, UNDECLARED])
def test_a_new_product_runs_in_bfloat16(op):
    b = Builder()
    graph = b.finish({"y": b.apply(op, b.input("a", (4, 8)), b.input("b", (8, 4)))})
    (node,) = nodes_of(mixed_precision(graph), op)
    assert (node.outputs[0].dtype == BFLOAT16) == (op is PROJECT)


def test_a_new_product_is_recomputed_as_matmul_is():
    def recomputed(op, policy):
        step = training_step(model(op), Training("mse"))
        names = {name for each in recomputable_layers(step, policy) for name in each.nodes}
        return [node.op for node in step.nodes if node.name in names and node.inputs]

    assert recomputed(PROJECT, "cheap") == [OPERATORS["Gelu"]] * 2
    assert PROJECT in recomputed(PROJECT, "layers")
    assert UNDECLARED in recomputed(UNDECLARED, "cheap")


def test_a_new_product_has_the_gpu_price_of_matmul():
    def seconds(op):
        h100 = preset("h100")
        return kernel_seconds(h100, h100.gpu, nodes_of(model(op), op)[0])

    assert seconds(PROJECT) == seconds(OPERATORS["MatMul"]) > 5 * seconds(UNDECLARED)
