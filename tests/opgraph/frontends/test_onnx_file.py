import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

from opgraph.errors import ModelError
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.ir.sources import FileRange
from tests.support.onnx_files import imported, model_of, normal, outputs_of
from tests.support.plans import CASES

X, W, BIAS = normal(2, 3), normal(3, 4, seed=1), normal(4, seed=2)


def linear(element="float", dtype="float32"):
    text = f"({element}[2,3] x) => ({element}[2,4] y) {{ p = MatMul(x, w) y = Add(p, bias) }}"
    return model_of(text, w=W.astype(dtype), bias=BIAS.astype(dtype))


def save_apart(model, folder):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def load(path):
    return import_onnx(OnnxFile(path), {}, {})


def test_external_data_stays_in_its_file(tmp_path):
    path = save_apart(linear(), tmp_path / "modèle à part")
    graph = load(path)
    assert all(isinstance(weight.source, FileRange) for weight in graph.weights.values())
    assert OnnxFile(path).files == [path, path.with_name("weights")]
    np.testing.assert_allclose(outputs_of(graph, x=X)["y"], X @ W + BIAS, rtol=1e-6)


def test_links_as_in_a_hugging_face_cache(tmp_path):
    save_apart(linear(), tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in {"model.onnx": "1a2b", "weights": "3c4d"}.items():
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    got = outputs_of(load(tmp_path / "snapshot" / "model.onnx"), x=X)
    np.testing.assert_allclose(got["y"], X @ W + BIAS, rtol=1e-6)


def test_missing_or_short_weights_file(tmp_path):
    path, data = save_apart(linear(), tmp_path), tmp_path / "weights"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match="weights' is cut short, in 'bias'"):
        load(path)
    data.unlink()
    with pytest.raises(ModelError, match="weights' is missing"):
        load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../weights", "outside the model's folder"),
        ("location", "{folder}/weights", "outside the model's folder"),
        ("offset", "-4", "offset"),
        ("offset", "four", "offset"),
    ],
)
def test_bad_reference_to_external_data(key, value, message, tmp_path):
    path = save_apart(linear(), tmp_path / "model")
    model = onnx.load(path, load_external_data=False)
    (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == key)
    entry.value = value.format(folder=tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=message):
        _ = OnnxFile(path).files


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_half_precision_is_computed_in_float32(element, external, tmp_path):
    half = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, element.upper()))
    model = linear(element, half)
    graph = load(save_apart(model, tmp_path)) if external else imported(model, tmp_path)
    want = X @ W.astype(half).astype("float32") + BIAS.astype(half).astype("float32")
    np.testing.assert_allclose(outputs_of(graph, x=X)["y"], want, rtol=1e-6, strict=True)


def test_weight_with_too_few_values(tmp_path):
    model = linear()
    model.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(ModelError, match=r"'w' .* shape"):
        outputs_of(imported(model, tmp_path), x=X)


def test_empty_external_tensor(tmp_path):
    text = "(float[2] x) => (float[2] y) { y = Concat<axis=0>(x, nothing) }"
    graph = load(save_apart(model_of(text, nothing=normal(0)), tmp_path))
    np.testing.assert_array_equal(outputs_of(graph, x=normal(2))["y"], normal(2))


BERT = (CASES / "models" / "bert.onnx").read_bytes()


@pytest.mark.parametrize(
    "content", [b"", BERT[:9000], BERT[:-9]], ids=["empty", "half", "nearly-all"]
)
def test_file_that_is_no_model(content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="is not an ONNX model, or it is cut short"):
        OnnxFile(tmp_path / "m.onnx")


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (safetensors.numpy.save({"w": W}), "safetensors file"),
        (b"PK\x03\x04", "torch.save"),
        (pickle.dumps({}, 2), "torch.save"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
    ids=["pointer", "safetensors", "zip", "pickle", "html"],
)
def test_file_of_another_format_is_named(content, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        OnnxFile(tmp_path / "m.onnx")


def test_pointer_in_place_of_the_weights_file(tmp_path):
    path = save_apart(linear(), tmp_path)
    (tmp_path / "weights").write_bytes(POINTER)  # longer than the weights, so not "cut short"
    with pytest.raises(ModelError, match="weights' is a Git LFS pointer"):
        load(path)


def test_path_that_is_no_file(tmp_path):
    with pytest.raises(ModelError, match="cannot read"):
        OnnxFile(tmp_path / "absent.onnx")
    save_apart(linear(), tmp_path)
    with pytest.raises(ModelError, match=r"is a folder.*model\.onnx"):
        OnnxFile(tmp_path)


def test_function_that_calls_itself(tmp_path):
    text = """(float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]> F(a) => (b) { b = local.F(a) }"""
    with pytest.raises(ModelError, match="local functions"):
        imported(model_of(text), tmp_path)


def test_unnamed_dimension_gets_a_name(tmp_path):
    onnx.save(model_of("(float[?,n,3] x) => (float[] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert str(OnnxFile(tmp_path / "m.onnx").inputs[0].type) == "float32[x.0, n, 3]"


@pytest.mark.parametrize(
    ("declared", "message"), [("float[] x", "known rank"), ("string[2] x", "element type STRING")]
)
def test_input_that_cannot_be_planned(declared, message, tmp_path):
    with pytest.raises(ModelError, match=f"input 'x' .*{message}"):
        imported(model_of(f"({declared}) => (float[] y) {{ y = Identity(x) }}"), tmp_path)
