"""Corners of ONNX's specification. A file is read as the specification says, or refused."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import shardtune
from opgraph.errors import ModelError
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from passes.graph.fuse_attention import fuse_attention
from tests.support.onnx_files import imported, model_of, normal, onnxruntime_outputs, outputs_of
from tests.support.plans import CASES, assert_close

LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
X = normal(2, 3, 4)


def on_x(body, opset=18, functions=""):
    return model_of(f"(float[2,3,4] x) => (float[] y) {{ {body} }} {functions}", opset)


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("Inner(x)", 0.5),
        ("Inner<slope=2.0>(x)", 2),
        ("PassesOn(x)", 0.5),
        ("PassesOn<s=3.0>(x)", 3),
        ("HasDefault(x)", 4),
    ],
)
def test_default_attributes_of_local_functions(call, slope, tmp_path):
    functions = f"""
        {LOCAL} Inner<slope: float=0.5>(a) => (b) {{ b = LeakyRelu<alpha: float=@slope>(a) }}
        {LOCAL} PassesOn<s>(a) => (b) {{ b = local.Inner<slope: float=@s>(a) }}
        {LOCAL} HasDefault<t: float=4.0>(a) => (b) {{ b = local.PassesOn<s: float=@t>(a) }}"""
    model = on_x(
        f"same = local.PassesOn<s=1.0>(x) y = local.{call.replace('x', 'same')}", 18, functions
    )
    got = outputs_of(imported(model, tmp_path), x=X)
    assert_close(got, {"y": np.where(X > 0, X, X * slope)})


def test_functions_that_each_call_the_last_twice_are_refused(tmp_path):
    functions = f"{LOCAL} F0(a) => (b) {{ b = Neg(a) }}" + "".join(
        f"{LOCAL} F{n + 1}(a) => (b) {{ t = local.F{n}(a) b = local.F{n}(t) }}" for n in range(30)
    )
    with pytest.raises(ModelError, match="1,073,741,824 nodes; the limit"):
        imported(on_x("y = local.F30(x)", 18, functions), tmp_path)


def test_constant_concatenated_with_itself_is_refused(tmp_path, no_devices):
    doublings = " ".join(f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(40))
    text = f"""(float[1] x) => (float[] y) {{
        c0 = Constant<value_ints=[1]>() {doublings} f = Cast<to=1>(c40) y = Add(x, f) }}"""
    onnx.save(model_of(text), tmp_path / "m.onnx")
    with pytest.raises(shardtune.Error, match="this machine has"):
        shardtune.search(tmp_path / "m.onnx", 1, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (18, "y = Softmax<dim=0>(x)", "attribute 'dim'.*attributes are: axis"),
        (18, "y = Relu<alpha=0.1>(x)", "attribute 'alpha'.*none"),
        (13, "y = Clip<min=0.0>(x)", "attribute 'min'.*in opset 13"),
        (onnx.defs.onnx_opset_version() + 1, "y = Relu(x)", "knows opsets only up to"),
    ],
)
def test_what_would_be_ignored_is_refused(opset, body, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        imported(on_x(body, opset), tmp_path)


@pytest.mark.parametrize("versions", [(11, 18), (18, 11)])
@pytest.mark.parametrize("call", ["Softmax", "local.F"])
def test_the_highest_of_two_standard_opsets_counts(versions, call, tmp_path):
    model = on_x(f"y = {call}(x)", versions[0], f"{LOCAL} F(a) => (b) {{ b = Softmax(a) }}")
    model.opset_import.add(domain="ai.onnx", version=versions[1])
    want = onnxruntime_outputs(on_x("y = Softmax(x)", 18), x=X)
    assert_close(outputs_of(imported(model, tmp_path), x=X), want)


def test_a_name_that_is_defined_twice_is_refused(tmp_path):
    text = "(float[2] x) => (float[] y) { d = Sub(x, mean) mean = ReduceMean(d) y = Neg(mean) }"
    with pytest.raises(ModelError, match="defines 'mean' more than once"):
        imported(model_of(text, mean=normal(2)), tmp_path)


def test_file_without_a_standard_opset(tmp_path):
    with pytest.raises(ModelError, match=r"not supported:\n  ai\.onnx\.ml\.LinearRegressor"):
        import_onnx(OnnxFile(CASES / "reports" / "no-default-opset.onnx"), {"rows": 2}, {})
    model = on_x("y = Relu(x)")
    del model.opset_import[0]
    with pytest.raises(ModelError, match="does not say of which opset"):
        imported(model, tmp_path)


def attention(mask, opset):
    text = "(float[1,2,3,4] q, float[1,2,5,4] k) => (float[] y) { y = Attention(q, k, k, mask) }"
    return model_of(text, opset, mask=mask)


@pytest.mark.parametrize("column", [[[True], [False], [True]], normal(3, 1)], ids=["bool", "float"])
def test_attention_23_broadcasts_a_mask_of_one_column(column, tmp_path):
    inputs = {"q": normal(1, 2, 3, 4), "k": normal(1, 2, 5, 4, seed=1)}
    [want] = ReferenceEvaluator(attention(np.tile(column, 5), 23)).run(None, inputs)
    assert_close(outputs_of(imported(attention(column, 23), tmp_path), **inputs), {"y": want})


@pytest.mark.parametrize("fused", [False, True])
def test_attention_keeps_nan_but_zeroes_a_query_that_sees_no_key(fused, tmp_path):
    q, mask = normal(1, 2, 3, 4), np.ones((3, 5), bool)
    q[:, :, 0, 0], mask[1] = np.nan, False
    inputs = "float[1,2,3,4] q, float[1,2,5,4] k, bool[3,5] mask"
    text = f"({inputs}) => (float[] y) {{ y = Attention(q, k, k, mask) }}"
    graph = imported(model_of(text, 23), tmp_path)
    graph = fuse_attention(graph) if fused else graph
    assert any(node.op.name == "Attention" for node in graph.nodes) == fused
    y = outputs_of(graph, q=q, k=normal(1, 2, 5, 4), mask=mask)["y"]
    assert np.isnan(y[:, :, 0]).all()
    assert (y[:, :, 1] == 0).all()
    assert np.isfinite(y[:, :, 2]).all()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_integer_mean_is_exact(dtype, tmp_path):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, high - 1], [low, low, low + 1], [low, high, 0], [1, 2, 2]]
    text = f"({dtype}[4,3] x) => ({dtype}[] y) {{ y = ReduceMean<axes=[1], keepdims=0>(x) }}"
    y = outputs_of(imported(model_of(text, 13), tmp_path), x=np.array(rows, dtype))["y"]
    assert y.tolist() == [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]


def test_integer_power_with_a_negative_exponent(tmp_path):
    model = model_of("(int32[5,1] x, int64[5] e) => (int32[] y) { y = Pow(x, e) }")
    inputs = {
        "x": np.array([[-2], [-1], [1], [2], [3]], "int32"),
        "e": np.array([-3, -2, -1, 0, 3]),
    }
    got = outputs_of(imported(model, tmp_path), **inputs)["y"]
    np.testing.assert_array_equal(got, onnxruntime_outputs(model, **inputs)["y"], strict=True)
