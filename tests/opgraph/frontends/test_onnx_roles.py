"""Which tensors of a file are trained when the file does not say."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.ir.roles import Role
from opgraph.serialize import graph_from_json, graph_to_json
from tests.support.onnx_files import imported, model_of, normal
from tests.support.plans import CASES, load_case

BELOW = np.tri(4, dtype="float32")
ANGLES = np.outer(np.arange(4), [1, 0.1, 0.01, 0.001]).astype("float32")
PADDED_EMBEDDING = normal(4, 4) * 0.02 * (np.arange(4) > 0)[:, None]


def trained(model, folder):
    return {name for name, weight in imported(model, folder).weights.items() if weight.trainable}


def on_x(body, **tensors):
    tensors = {name: np.asarray(array, "float32") for name, array in tensors.items()}
    return model_of(f"(float[4,4] x) => (float[] y) {{ {body} }}", 20, **tensors)


@pytest.mark.parametrize(
    ("table", "is_trained"),
    [
        (np.where(BELOW, 0, -np.inf), False),
        (np.where(BELOW, 0, np.finfo("float32").min), False),
        (np.where(BELOW, 0, -10000), False),
        (BELOW, False),
        (np.hstack([np.sin(ANGLES[:, :2]), np.cos(ANGLES[:, :2])]), False),
        (np.float32(1e-5), False),
        ([1e-5], False),
        (normal(4, 4), True),
        (PADDED_EMBEDDING, True),
        (np.eye(4), True),
        (np.zeros(4), True),
        (np.ones(4), True),
    ],
)
def test_a_table_is_known_by_its_values(table, is_trained, tmp_path):
    assert trained(on_x("y = Add(x, t)", t=table), tmp_path) == ({"t"} if is_trained else set())


@pytest.mark.parametrize(
    ("body", "tensors", "parameters"),
    [
        (
            "p = Mul(x, c) q = Mul(x, s) y = Add(p, q)",
            {"c": np.cos(ANGLES), "s": np.sin(ANGLES)},
            "",
        ),
        ("a = Mul(x, f) y = Cos(a)", {"f": ANGLES[1]}, ""),
        ("a = Mul(x, f) y = Tanh(a)", {"f": ANGLES[1]}, "f"),
        ("a = MatMul(x, w) y = Sin(a)", {"w": normal(4, 4)}, "w"),
        ("p = MatMul(x, w) y = Add(p, b)", {"w": normal(4, 1), "b": [0]}, "wb"),
        ("y = PRelu(x, a)", {"a": [0.25]}, "a"),
        ("c = Less(x, t) y = Where(c, x, w)", {"t": normal(4), "w": normal(4)}, "w"),
        (
            "s = Constant<value_ints=[1,2,8]>() g = Reshape(x, s) "
            "y = InstanceNormalization(g, a, b)",
            {"a": [1, 1], "b": [0, 0]},
            "",
        ),
    ],
)
def test_a_tensor_is_known_by_its_readers(body, tensors, parameters, tmp_path):
    assert trained(on_x(body, **tensors), tmp_path) == set(parameters)


@pytest.mark.parametrize("producer", ["pytorch", "paddle", ""])
@pytest.mark.parametrize("in_constants", [False, True])
def test_constant_nodes_are_parameters_only_if_the_weights_are(producer, in_constants, tmp_path):
    weights = {"w": normal(4, 4)}
    model = on_x("p = Pow(x, e) y = Gemm(p, w, b)", **({} if in_constants else weights))
    constants = {"b": normal(4), "e": np.float32([1, 2, 3, 4])} | (weights if in_constants else {})
    for name, values in constants.items():
        node = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
        model.graph.node.insert(0, node)
    model.producer_name = producer
    assert trained(model, tmp_path) == set("wb" if in_constants else "w")


def test_floats_that_become_a_shape_are_still_folded(tmp_path):
    body = "f = Constant<value=float[2] {2, 8}>() s = Cast<to=7>(f) y = Reshape(x, s)"
    assert imported(on_x(body), tmp_path).outputs["y"].shape == (2, 8)


def test_rotary_frequencies_are_found_without_a_record():
    roles = load_case(CASES / "models" / "llama.onnx").roles
    tables = [name for name, role in roles.items() if not role.trained and "val_" not in name]
    assert tables == ["model.model.rotary_emb.inv_freq"]


def test_the_exporters_record_is_read_and_stored():
    graph = import_onnx(OnnxFile(CASES / "reports" / "exported-masked-encoder.onnx"), {}, {})
    assert graph.roles["val_4"] == Role(True, False, "layer.self_attn.in_proj_weight", "transposed")
    assert graph.roles["unsqueeze_2"] == Role(trained=False, guessed=False)
    assert graph_from_json(graph_to_json(graph)).roles == graph.roles
