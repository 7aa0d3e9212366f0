"""Gradients at zeros, bounds and ties, where finite differences say nothing, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.frontends.onnx.roles import Role
from opgraph.training.step import Training, training_step
from passes.variants import expanded, prepare
from tests.support.onnx_files import model_of, normal

POINTS = np.array([-500, -6, -3, -2, -1, 0, 0.5, 1, 2, 3, 6, 500], "float32")
PAIRS = np.meshgrid(*[np.array([-2, -1, 0, 0.5, 1, 2], "float32")] * 2)
TIES = np.array([[[[0, 0, 0, 0], [1, 1, -2, 0], [-1, 3, 3, -1], [2, 2, 2, 2]]]], "float32")
CONSTANTS = """zero = Constant<value_float=0.0>() one = Constant<value_float=1.0>()
    two = Constant<value_float=2.0>() half = Constant<value_float=0.5>()
    last = Constant<value_ints=[-1]>() ones = Constant<value_floats=[1.0, 1.0, 1.0, 1.0]>()"""

AT_POINTS = {
    **{
        f"y = {op}(a)": getattr(torch, op.lower())
        for op in ("Abs", "Erf", "Exp", "Log", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Tanh")
    },
    **{
        f"y = {op}(a)": getattr(functional, op.lower())
        for op in ("Elu", "Gelu", "HardSwish", "Mish", "Softplus", "Softsign")
    },
    'y = Gelu<approximate="tanh">(a)': lambda a: functional.gelu(a, approximate="tanh"),
    "y = Elu<alpha=2.0>(a)": lambda a: functional.elu(a, 2),
    "y = LeakyRelu(a)": functional.leaky_relu,
    "y = HardSigmoid<alpha=0.16666667>(a)": functional.hardsigmoid,
    "y = Swish(a)": functional.silu,
    "y = Clip(a, zero, one)": lambda a: a.clamp(0, 1),
    "y = Clip(a, zero)": lambda a: a.clamp(min=0),
    "y = Clip(a, , two)": lambda a: a.clamp(max=2),
    "y = Clip(a, one, one)": lambda a: a.clamp(1, 1),
    "y = Pow(a, zero)": lambda a: a**0,
    "y = Pow(a, one)": lambda a: a**1,
    "y = Pow(a, two)": lambda a: a**2,
    "y = Pow(a, half)": lambda a: a**0.5,
    # Sqrt sends back an infinite gradient where the operator before it has no slope.
    "h = Relu(a) y = Sqrt(h)": lambda a: a.relu().sqrt(),
    "h = Clip(a, zero) y = Sqrt(h)": lambda a: a.clamp(min=0).sqrt(),
    "h = Max(a, zero) y = Sqrt(h)": lambda a: a.maximum(torch.zeros(())).sqrt(),
}
AT_PAIRS = {
    "y = Max(a, b)": torch.maximum,
    "y = Min(a, b)": torch.minimum,
    "y = Pow(a, b)": torch.pow,
    "y = Div(a, b)": torch.div,
    "y = PRelu(a, b)": lambda a, b: functional.prelu(a.view(1, -1), b.flatten()).view(a.shape),
    "h = Abs(b) d = Add(h, one) y = Mod<fmod=1>(a, d)": lambda a, b: a.fmod(b.abs() + 1),
    "y = Clip(a, b)": lambda a, b: a.clamp(min=b),
    "y = Clip(a, , b)": lambda a, b: a.clamp(max=b),
}
AT_TIES = {
    "y = ReduceMax(a, last)": lambda a: a.amax(-1, keepdim=True),
    "y = ReduceMin(a, last)": lambda a: a.amin(-1, keepdim=True),
    "y = ReduceL1(a, last)": lambda a: a.norm(1, -1, keepdim=True),
    "y = ReduceL2(a, last)": lambda a: a.norm(2, -1, keepdim=True),
    "y = MaxPool<kernel_shape=[2,2]>(a)": lambda a: functional.max_pool2d(a, 2, 1),
    "y = Softmax(a)": lambda a: a.softmax(-1),
    "y = LogSoftmax(a)": lambda a: a.log_softmax(-1),
    "y = LayerNormalization(a, ones)": lambda a: functional.layer_norm(a, (4,)),
    "y = RMSNormalization(a, ones)": lambda a: functional.rms_norm(a, (4,), eps=1e-5),
}
CASES = [
    pytest.param(body, function, operands, id=body)
    for table, operands in ((AT_POINTS, [POINTS]), (AT_PAIRS, PAIRS), (AT_TIES, [TIES]))
    for body, function in table.items()
]


def assert_gradients_as_in_pytorch(body, function, operands, folder, source=""):
    leaves = [torch.tensor(each, requires_grad=True) for each in operands]
    y = function(*leaves)
    g = normal(*y.shape)
    y.backward(torch.tensor(g))
    sizes = ",".join(map(str, y.shape))
    text = f"(float[{sizes}] g) => (float[] loss)"
    text += f"{{ {CONSTANTS} {body} weighted = Mul(y, g) loss = ReduceSum(weighted) }}"
    model = model_of(text, 24, **dict(zip("ab", operands, strict=False)))
    for node in model.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=source)
    onnx.save(model, folder / "model.onnx")
    # The roles are given, since an exponent is not trained by default.
    roles = {each.name: Role(trained=True) for each in model.graph.initializer}
    graph = import_onnx(OnnxFile(folder / "model.onnx").with_sample({}), {}, {}, roles)
    for step in (training_step(graph, Training()), expanded(prepare(graph, Training())[-1].graph)):
        gradients = evaluate(step, {"g": g}).gradients
        for name, leaf in zip("ab", leaves, strict=False):
            np.testing.assert_allclose(gradients[name], leaf.grad, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(("body", "function", "operands"), CASES)
def test_gradient_is_that_of_pytorch(body, function, operands, tmp_path):
    assert_gradients_as_in_pytorch(body, function, operands, tmp_path)


def test_clip_that_was_a_hardtanh_has_no_slope_at_its_bounds(tmp_path):
    source = "%hardtanh : [num_users=1] = call_function[target=torch.ops.aten.hardtanh.default]"
    body, hardtanh = "y = Clip(a, zero, two)", lambda a: functional.hardtanh(a, 0, 2)
    assert_gradients_as_in_pytorch(body, hardtanh, [POINTS], tmp_path, source)
