"""Quantised files: their results, the size of their weights, and what training leaves alone."""

from itertools import count

import ml_dtypes
import numpy as np
import onnx
import pytest

import shardtune
from opgraph.training.step import Training, training_step
from tests.support.onnx_files import (
    assert_agrees_with_onnxruntime,
    imported,
    model_of,
    node_model,
    normal,
    onnxruntime_outputs,
)
from tests.support.plans import assert_close

_seeds = count()
RANGES = {"int4": (-8, 8), "uint4": (0, 16), "int8": (-64, 64), "uint8": (0, 256)}
"""Some processors saturate sums of products with larger int8 weights."""


def r(*shape):
    return normal(*shape, seed=next(_seeds))


def scales(*shape):
    return np.asarray(np.abs(r(*shape)) / 20 + 0.01, "float32")


def q(dtype, *shape):
    values = np.random.default_rng(next(_seeds)).integers(*RANGES[dtype], shape)
    return np.asarray(values).astype(getattr(ml_dtypes, dtype, dtype))


def case(name, op, *operands, **options):
    """All operands but the first are stored."""
    options = {"stored": range(1, len(operands)), **options}
    return pytest.param(op, operands, options, id=f"{op.rpartition('.')[2]}-{name}")


def n_bits(name, *others, bits=4, inner=48, **options):
    operands = r(2, 3, inner), q("uint8", 5, 3, 2 * bits), scales(5, 3), *others
    options = {"K": inner, "N": 5, "bits": bits, "block_size": 16, **options}
    return case(name, "com.microsoft.MatMulNBits", *operands, **options)


def weight(name, *operands, **options):
    return case(name, "DequantizeLinear", *operands, stored=range(3), **options)


CASES = [
    weight("per-tensor", q("uint8", 6, 5), scales(), q("uint8")),
    weight("per-axis", q("int8", 6, 5), scales(6), q("int8", 6), axis=0),
    weight("blocked", q("int8", 6, 32), scales(6, 2), q("int8", 6, 2), block_size=16),
    weight("short-block", q("uint8", 7, 5), scales(2, 5), axis=0, block_size=4),
    weight("4-bits", q("int4", 8, 6), scales(2, 6), q("int4", 2, 6), axis=0, block_size=4),
    weight("4-bits-in-odd-rows", q("uint4", 5, 3), scales(3), q("uint4", 3)),
    case("per-axis", "QuantizeLinear", r(6, 5) * 4, scales(5), q("int8", 5)),
    case("blocked", "QuantizeLinear", r(6, 8), scales(6, 2), q("uint8", 6, 2), block_size=4),
    case("plain", "DynamicQuantizeLinear", r(6, 5), outputs=3),
    case("positive", "DynamicQuantizeLinear", scales(6, 5), outputs=3),
    case("zeros", "DynamicQuantizeLinear", r(6, 5) * 0, outputs=3),
    case("plain", "MatMulInteger", q("uint8", 2, 3, 300), q("int8", 300, 5)),
    case("columns", "MatMulInteger", q("uint8", 4, 7), q("int8", 7, 5), q("uint8"), q("int8", 5)),
    case("plain", "ConvInteger", q("uint8", 1, 2, 6, 5), q("uint8", 4, 2, 3, 3), q("uint8")),
    case(
        "columns",
        "com.microsoft.DynamicQuantizeMatMul",
        *(r(2, 3, 7), q("int8", 7, 5), scales(5), q("int8", 5), r(5)),
    ),
    case(
        "columns",
        "com.microsoft.MatMulIntegerToFloat",
        *(q("uint8", 2, 3, 7), q("int8", 7, 5), scales(1), scales(5), q("uint8", 1), None, r(5)),
    ),
    case(
        "padding",
        "com.microsoft.QAttention",
        *(q("uint8", 2, 3, 8), q("int8", 8, 24), r(24), scales() / 9, scales(24)),
        *(np.array([3, 2], "int32"), q("uint8"), q("int8", 24)),
        num_heads=2,
    ),
    case(
        "past",
        "com.microsoft.QAttention",
        *(q("uint8", 2, 3, 8), q("int8", 8, 24), r(24), scales() / 9, scales() / 9),
        *(None, None, None, r(2, 2, 2, 4, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    n_bits("plain"),
    n_bits("short-block", q("uint8", 5, 2), inner=40),
    n_bits("flat-zero-points", q("uint8", 10), None, r(5)),
    n_bits("float-zero-points", r(5, 3)),
    n_bits("reordered", None, (np.arange(48) % 3).astype("int32")),
    n_bits("2-bits", q("uint8", 5, 1), bits=2),
    n_bits("8-bits", q("uint8", 5, 3), bits=8),
    *(
        case(
            name,
            "com.microsoft.GatherBlockQuantized",
            *(table, np.array([[5, 0, 2]]), scales(6, 2), zeros),
            stored=[0, 2, 3],
            block_size=16,
        )
        for name, table, zeros in [
            ("4-bits", q("int4", 6, 32), q("int4", 6, 2)),
            ("unsigned", q("uint4", 6, 32), None),
            ("bytes", q("uint8", 6, 16), None),
            ("bytes-and-zero-points", q("uint8", 6, 16), q("uint8", 6, 1)),
        ]
    ),
]


@pytest.mark.parametrize(("op", "operands", "options"), CASES)
def test_node_agrees_with_onnxruntime(op, operands, options, tmp_path):
    assert_agrees_with_onnxruntime(*node_model(op, operands, **options), tmp_path)


def layers(dtype, depth, width):
    """As onnxruntime's quantizer writes them: every DequantizeLinear comes first."""
    stored, first, second = {"bias": r(width)}, [], []
    for n in range(depth):
        stored |= {f"q{n}": q(dtype, width, width), f"s{n}": scales(width) / 9}
        first.append(f"w{n} = DequantizeLinear(q{n}, s{n})")
        second.append(f"p{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(p{n})")
    body = " ".join(["h0 = Add(x, bias)", *first, *second])
    return model_of(f"(float[2,{width}] x) => (float[] h{depth}) {{ {body} }}", 21, **stored)


@pytest.mark.parametrize("bits", [8, 4])
def test_weights_stay_small_on_the_devices(bits, tmp_path, on_threads):
    depth, width = 12, 256
    onnx.save(layers(f"int{bits}", depth, width), tmp_path / "m.onnx")
    run = shardtune.search(tmp_path / "m.onnx", 2, out=tmp_path / "run", trials=3)
    single, floats = run.results.iloc[0], depth * width * width * 4
    assert single["weight_bytes"] < 1.05 * floats * bits / 32
    assert single["peak_bytes"] < floats * (bits / 32 + 0.25)
    assert run.results["weight_bytes"].min() < 0.55 * single["weight_bytes"]


def test_scales_are_not_trained_and_a_saved_model_keeps_its_bits(tmp_path, on_threads):
    model, x = layers("int4", 2, 8), r(2, 8)
    assert set(training_step(imported(model, tmp_path), Training("mse")).gradients) == {"bias"}
    batch, options = (
        {"x": x, "labels": r(2, 8)},
        {"train": True, "loss": "mse", "lr": 1e-6, "trials": 2},
    )
    with shardtune.search(tmp_path / "model.onnx", 2, out=tmp_path / "run", **options) as run:
        run.train([batch], save_model=tmp_path / "saved.onnx")
    saved = onnxruntime_outputs(str(tmp_path / "saved.onnx"), x=x)
    assert_close(saved, onnxruntime_outputs(model, x=x), tolerance=1e-3)
