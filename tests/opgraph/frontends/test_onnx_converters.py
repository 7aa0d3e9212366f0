"""What ONNX's node tests leave out: dynamic sizes, sharding and gradients of converted nodes."""

import random

import numpy as np
import pytest

from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.dims import concrete
from opgraph.training.step import Training, training_step
from passes.variants import prepare
from tests.support.differences import assert_gradients_match_differences
from tests.support.layouts import picked_plan
from tests.support.onnx_files import (
    assert_agrees_with_onnxruntime,
    imported,
    model_of,
    node_model,
    normal,
    onnxruntime_outputs,
    outputs_of,
)
from tests.support.plans import assert_close, make_space, run_plan

IMAGE, TEXT = "float[n,4,m,5] x", "float[n,m,8] x"
CHANNELS = f"{IMAGE}, float[4] a, float[4] b"
STORED = {
    "mean": normal(4),
    "variance": normal(4) ** 2 + 0.5,
    "low": np.float32(-0.5),
    "high": np.float32(0.7),
    "one": 1,
    "pads": [0, 1, 1, -1, 0, 0, 2, 2],
    "repeats": [2, 1, 3],
    "last": [-1],
    "doubled": np.float32([1, 1, 2, 1.5]),
    "halved": np.float32([1, 1, 0.5, 0.6]),
    "rows": [[1], [0], [1]],
    "pairs": [[1, 2], [0, 4]],
    "places": [[[3, 0], [-1, 2]]],
}
POOL = "kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1]"
NODES = [
    *((TEXT, f"{op}(x)") for op in ("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish")),
    *((TEXT, f"{op}(x)") for op in ("Softplus", "Softsign", "Dropout", "Trilu<upper=0>")),
    *((TEXT, f"Reduce{op}(x, last)") for op in ("L1", "L2", "SumSquare")),
    *((TEXT, f"Reduce{op}(x, last)") for op in ("LogSumExp", "Prod")),
    *((TEXT, f"{op}(x)") for op in ("Celu", "Selu", "Shrink<bias=0.2>", "ThresholdedRelu")),
    (TEXT, "LpNormalization(x)"),
    (IMAGE, 'Resize(x, "", doubled)'),
    (
        IMAGE,
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", doubled)',
    ),
    (IMAGE, 'Resize<mode="cubic">(x, "", doubled)'),
    ("float[n,4,6,5] x", 'Resize<mode="linear", antialias=1>(x, "", halved)'),
    (f"{IMAGE}, float[4,3,3,2] w", "ConvTranspose<strides=[2,3], pads=[1,0,0,1], group=2>(x, w)"),
    (
        f"{IMAGE}, float[4,2,3,3] w, float[2] b",
        "ConvTranspose<strides=[2,2], dilations=[2,1], output_padding=[1,1]>(x, w, b)",
    ),
    (f"{IMAGE}, float[4,2,3,3] w", 'ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, w)'),
    *((IMAGE, f'DepthToSpace<blocksize=2, mode="{mode}">(x)') for mode in ("DCR", "CRD")),
    ("float[n,3,4,6] x", "SpaceToDepth<blocksize=2>(x)"),
    (f"{TEXT}, float[2,8] u", "ScatterND(x, pairs, u)"),
    *(
        (f"{TEXT}, float[3,m,8] u", f'ScatterND<reduction="{reduction}">(x, rows, u)')
        for reduction in ("add", "mul", "max")
    ),
    *(
        (f"{TEXT}, float[1,2,2] u", f'ScatterElements<axis=2, reduction="{each}">(x, places, u)')
        for each in ("none", "add", "min")
    ),
    (TEXT, "Clip(x, low, high)"),
    (TEXT, "CumSum<exclusive=1>(x, one)"),
    (TEXT, "Tile(x, repeats)"),
    (f"{TEXT}, float[8] a", "PRelu(x, a)"),
    (f"{TEXT}, float[8] a", "RMSNormalization(x, a)"),
    (IMAGE, f"AveragePool<{POOL}>(x)"),
    (IMAGE, f"AveragePool<{POOL}, count_include_pad=1>(x)"),
    ("float[n,4,6,5] x", f"AveragePool<{POOL}, count_include_pad=1, ceil_mode=1>(x)"),
    *((IMAGE, f"{op}(x)") for op in ("GlobalAveragePool", "GlobalMaxPool")),
    (IMAGE, "LRN<size=3, alpha=0.5>(x)"),
    *((IMAGE, f'Pad<mode="{mode}">(x, pads)') for mode in ("constant", "edge", "reflect", "wrap")),
    (CHANNELS, "BatchNormalization(x, a, b, mean, variance)"),
    (CHANNELS, "GroupNormalization<num_groups=2>(x, a, b)"),
    (CHANNELS, "InstanceNormalization(x, a, b)"),
    (f"{TEXT}, float[2,8,3] a", 'Einsum<equation="bsd,hdk->bhsk">(x, a)'),
    (f"{TEXT}, float[8,3] a", 'Einsum<equation="...id,dk,...je->...kji">(x, a, x)'),
    (
        f"{TEXT}, float[n,m,4] k, float[n,m,4] v",
        "Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(x, k, v)",
    ),
    (f"{TEXT}, float[n,m,2] c, float[n,m,2] s", "RotaryEmbedding<num_heads=2>(x, c, s)"),
]


@pytest.mark.parametrize(("inputs", "node"), NODES, ids=[node.split("(")[0] for _, node in NODES])
def test_node_is_right_at_other_sizes_sharded_and_differentiated(inputs, node, tmp_path):
    model = model_of(f"({inputs}) => (float[] y) {{ y = {node} }}", 23, **STORED)
    graph = imported(model, tmp_path, n=2, m=6)
    data = {
        value.name: normal(*concrete(value.shape, {"n": 3, "m": 5}), seed=seed)
        for seed, value in enumerate(graph.inputs)
    }
    want = onnxruntime_outputs(model, **data)
    assert_close(outputs_of(graph, **data), want, tolerance=1e-5)

    space, rng = make_space(prepare(graph, None)[-1].graph, (2, 2)), random.Random(0)
    for _ in range(2):
        assert_close(run_plan(picked_plan(space, rng.choice), data)[0], want, tolerance=1e-5)
    assert_gradients_match_differences(graph, data)


def test_one_hot_splits_its_rows_and_its_classes(tmp_path):
    operands = np.array([[0, 7, -2], [9, 3, 1]]), 8, np.float32([0.5, 2])
    model, inputs = node_model("OneHot", operands, stored=[1, 2], axis=1)
    assert_agrees_with_onnxruntime(model, inputs, tmp_path)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji,j->ij", [(3, 2, 3), (2,)]),
        ("ij,ij->", [(2, 3), (2, 1)]),
        ("i,j", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("a...b, ...bC", [(2, 5, 1, 3), (4, 3, 2)]),
        ("ab,bc,cb->ca", [(2, 3), (3, 4), (4, 3)]),
    ],
)
def test_einsum_is_numpys(equation, shapes, tmp_path):
    data = {f"x{index}": normal(*shape, seed=index) for index, shape in enumerate(shapes)}
    inputs = ", ".join(f"float{list(x.shape) or ''} {name}" for name, x in data.items())
    text = f'({inputs}) => (float[] y) {{ y = Einsum<equation="{equation}">({", ".join(data)}) }}'
    want = {"y": np.einsum(equation, *data.values())}
    assert_close(outputs_of(imported(model_of(text), tmp_path), **data), want, tolerance=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *(
            (f'y = Einsum<equation="{equation}">(x)', "does not fit its operands")
            for equation in ("i", "ij,jk", "ij->k", "ij->ii", "i1", "ijk...")
        ),
        ('y = Einsum<equation="ii">(x)', "differ in size"),
        ('y = Pad<mode="odd">(x, pads)', "no mode 'odd'"),
        ("y = Pad(x, last)", "two pads for each of 2 axes"),
        ("y = Attention(x, x, x)", "rank 4, or 3 with q_num_heads"),
    ],
)
def test_bad_node_is_explained(body, message, tmp_path):
    model = model_of(f"(float[2,3] x) => (float[] y) {{ {body} }}", 23, pads=[1] * 4, last=[1])
    with pytest.raises(ModelError, match=message):
        imported(model, tmp_path)


def test_running_statistics_and_rotary_tables_are_not_trained(tmp_path):
    text = """(float[2,4,3,2] x, int64[2,3] positions) => (float[] y) {
        same = Identity(variance) h = BatchNormalization(x, scale, bias, mean, same)
        y = RotaryEmbedding(h, cos, sin, positions) }"""
    weights = {"scale": normal(4), "bias": normal(4), "cos": normal(9, 1), "sin": normal(9, 1)}
    graph = imported(model_of(text, 23, **weights, **STORED), tmp_path)
    assert set(training_step(graph, Training("mse")).updates) == {"scale", "bias"}


@pytest.mark.parametrize(
    ("node", "slopes"),
    [("Elu(x)", [0, 1, 1]), ("Softplus(x)", [0, 0.5, 1]), ("ReduceL2(x, last)", [-1, 0, 1])],
)
def test_gradient_at_zero_and_far_from_it(node, slopes, tmp_path):
    text = f"() => (float[] y) {{ h = {node} y = ReduceSum(h) }}"
    x = np.array([[-500], [0], [500]], "float32")
    step = training_step(imported(model_of(text, x=x, last=[-1]), tmp_path), Training())
    assert evaluate(step, {}).gradients["x"].ravel().tolist() == slopes


def test_remainder_of_a_dynamic_size_is_folded(tmp_path):
    text = "(float[n] x) => (float[] y) { s = Shape(x) r = Mod(s, four) y = ConstantOfShape(r) }"
    graph = imported(model_of(text, four=[4]), tmp_path, n=5)
    assert outputs_of(graph, x=normal(11))["y"].shape == (3,)
