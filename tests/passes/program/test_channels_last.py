import numpy as np
import pytest
import torch
from torch.nn import functional

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from passes.compile import compile_plan
from passes.manager import checked
from passes.program.channels_last import channels_last
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    load_case,
    make_space,
    random_plan,
    run_plan,
)

RESNET = CASES / "models" / "resnet.onnx"


def converted(graph):
    return checked("channels-last", channels_last(graph, (1,)))


def work_of(graph):
    return [node.op.name for node in graph.nodes if not (node.op.view or node.origin.once)]


def residual_block(shape, kernel, **window):
    b = Builder()
    x, channels = b.input("x", shape), shape[1]
    y = x.apply("Conv", b.weight("w", (channels, channels, *kernel), deviation=0.1), **window)
    y = y.apply("BiasAdd", b.weight("bias", (channels,)))
    return b.finish({"y": (y + b.input("residual", y.shape)).apply("Relu")})


def in_pytorch(graph, inputs, strides=1, dilations=1, pads=(0, 0, 0, 0)):
    w, bias = (torch.tensor(graph.weights[name].load()) for name in ("w", "bias"))
    x = functional.pad(torch.tensor(inputs["x"]), (pads[1], pads[3], pads[0], pads[2]))
    y = functional.conv2d(x, w, bias, strides, dilation=dilations)
    return {"y": (y + torch.tensor(inputs["residual"])).relu().numpy()}


def draw(graph):
    rng = np.random.default_rng(0)
    return {value.name: rng.normal(size=value.shape).astype(np.float32) for value in graph.inputs}


@pytest.mark.parametrize(
    ("shape", "kernel", "window", "is_winograd"),
    [
        ((5, 3, 7, 6), (1, 1), {}, False),
        ((2, 3, 9, 8), (1, 1), {"strides": (2, 3)}, False),
        ((2, 4, 61, 70), (3, 2), {"pads": (2, 0, 1, 1), "dilations": (1, 2)}, False),
        ((30, 2, 9, 9), (3, 3), {"pads": (1, 1, 1, 1), "strides": (2, 1)}, False),
        ((15, 64, 7, 6), (3, 3), {"pads": (1, 0, 1, 2)}, True),
    ],
)
def test_a_residual_block_is_one_kernel_that_agrees_with_pytorch(
    shape, kernel, window, is_winograd
):
    graph = residual_block(shape, kernel, **window)
    result, inputs = converted(graph), draw(graph)
    assert work_of(result) == ["ChannelsLastConv"]
    assert [n.attrs["for_winograd"] for n in result.nodes if n.origin.once] == [is_winograd]
    assert_close(evaluate(result, inputs).outputs, in_pytorch(graph, inputs, **window))


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    graph = residual_block((4, 64, 8, 8), (3, 3), pads=(1, 1, 1, 1))
    inputs = draw(graph)
    inputs["x"][3, 0, 0, 0] = np.inf
    got, want = (evaluate(each, inputs).outputs["y"] for each in (converted(graph), graph))
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_other_readers_follow_or_get_the_channels_first():
    b = Builder()
    y = b.input("x", (2, 3, 8, 6)).apply("Conv", b.weight("w", (4, 3, 3, 3)))
    z = y.apply("Relu") * b.weight("scale", (4, 1, 1)) + b.weight("by_column", (4,))
    z = z.apply("Concat", y + y, axis=1).apply("Slice", axis=2, start=1, count=5)
    z = z.apply("MaxPool", kernel=(3, 2), strides=(2, 1), pads=(1, 0, 0, 1))
    graph = b.finish({"y": y, "z": z.apply("Softmax", axis=1)})
    result, inputs = converted(graph), draw(graph)
    assert work_of(result).count("ChannelsLastConv") == 1
    assert_close(evaluate(result, inputs).outputs, evaluate(graph, inputs).outputs)


def test_a_weight_that_is_no_constant_is_left_alone():
    b = Builder()
    graph = b.finish({"y": b.input("x", (2, 3, 8, 6)).apply("Conv", b.input("w", (4, 3, 3, 3)))})
    assert channels_last(graph, (1,)) is graph


@pytest.mark.parametrize(("mesh", "seed"), [((2,), 0), ((3,), 1), ((2, 2), 2), ((4,), 3)])
def test_random_plans_of_a_resnet_match_onnxruntime(mesh, seed):
    graph, inputs = load_case(RESNET), arrays(RESNET, "inputs")
    plan = random_plan(make_space(graph, mesh), seed, passes=("channels-last",))
    assert "channels-last" in compile_plan(plan).passes
    assert_close(run_plan(plan, inputs)[0], arrays(RESNET, "expected"))
