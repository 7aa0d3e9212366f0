"""Files that onnxruntime runs although they are untidy, old, or vague about their inputs."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import shardtune
from opgraph.errors import InputError, ModelError
from passes.variants import prepare
from tests.support.layouts import picked_plan
from tests.support.onnx_files import (
    assert_agrees_with_onnxruntime,
    imported,
    model_of,
    normal,
    onnxruntime_outputs,
    outputs_of,
)
from tests.support.plans import CASES, arrays, assert_close, load_case, make_space, run_plan

NAMES = """casts-out-of-order classifier-in-opset-8 dense-as-tensordot float-positions
    fused-by-onnxruntime input-of-unknown-rank mask-past-plus-one one-name-for-two-sizes
    quantised-weights"""


@pytest.mark.parametrize("name", NAMES.split())
def test_reported_file_under_random_plans(name):
    model, rng = CASES / "reports" / f"{name}.onnx", random.Random(0)
    kinds = ["", "other."] if model.with_suffix(".other.inputs.npz").exists() else [""]
    graph = prepare(load_case(model, dynamic="other." in kinds), None)[-1].graph
    for mesh in [(2,), (3,), (2, 2)]:
        plan = picked_plan(make_space(graph, mesh), rng.choice)
        for kind in kinds:
            outputs = run_plan(plan, arrays(model, f"{kind}inputs"))[0]
            assert_close(outputs, arrays(model, f"{kind}expected"))


@pytest.mark.parametrize(("first", "then"), [("", "other."), ("other.", "")])
def test_a_cache_may_be_empty_whichever_the_sample_is(first, then, tmp_path, on_threads):
    model = CASES / "reports" / "mask-past-plus-one.onnx"
    options = {"inputs": arrays(model, f"{first}inputs"), "dynamic": ["past", "sequence"]}
    with shardtune.search(model, 2, out=tmp_path, trials=3, **options) as run:
        assert_close(run.execute(arrays(model, f"{then}inputs")), arrays(model, f"{then}expected"))


def test_a_branch_on_an_empty_cache_is_guarded(tmp_path):
    """The mask's length is related to the others in the first import, and again in the second."""
    text = """(float[past] cache, float[new] x, float[total] mask) => (float[] y) {
        all = Concat<axis=0>(cache, x) masked = Add(all, mask) s = Shape(cache)
        some = Greater(s, zero) y = If(some) <then_branch = t () => (float[] r) { r = Neg(masked) },
        else_branch = e () => (float[] r) { r = Exp(masked) }> }"""
    graph = imported(model_of(text, zero=[0]), tmp_path, past=2, new=3, total=5)
    with pytest.raises(InputError, match="does not hold at past = 0"):
        outputs_of(graph, cache=normal(0), x=normal(3), mask=normal(3))


def test_sizes_of_one_name_that_cannot_differ_are_refused(tmp_path):
    model = model_of("(float[n] a, float[n] b) => (float[] y) { y = Add(a, b) }")
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="'n' is 3 in input 'b' but 2 in input 'a'"):
        shardtune.search(tmp_path / "m.onnx", 1, inputs={"a": normal(2), "b": normal(3)})


def with_sparse_weight(indices, shape=(3, 4)):
    model = model_of("(float[2,3] x) => (float[] y) { y = MatMul(x, w) }")
    parts = numpy_helper.from_array(normal(3), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return model


@pytest.mark.parametrize("indices", [[1, 6, 11], [[0, 1], [1, 2], [2, 3]]])
def test_sparse_initializer(indices, tmp_path):
    assert_agrees_with_onnxruntime(with_sparse_weight(indices), {"x": normal(2, 3)}, tmp_path)


def test_sparse_initializer_that_is_wrong_or_huge(tmp_path):
    with pytest.raises(ModelError, match="indices of the sparse tensor 'w' do not fit"):
        imported(with_sparse_weight([1, 6, 12]), tmp_path)
    with pytest.raises(ModelError, match="bytes when dense; the limit"):
        imported(with_sparse_weight([1, 6, 11], (3, 2**40)), tmp_path)


def with_function(body, opset, own):
    function = f'<domain: "local", opset_import: ["" : {own}]> F(a) => (b) {{ {body} }}'
    return model_of(f"(float[2,3,4] x) => (float[] y) {{ y = local.F(x) }} {function}", opset)


@pytest.mark.parametrize(("opset", "own"), [(18, 14), (14, 18), (21, 13)])
def test_function_at_another_opset(opset, own, tmp_path):
    body, x = "t = Relu(a) u = Cast<to=1>(t) b = Softmax(u)", normal(2, 3, 4)
    got = outputs_of(imported(with_function(body, opset, own), tmp_path), x=x)
    assert_close(got, onnxruntime_outputs(with_function(body, own, own), x=x))


@pytest.mark.parametrize(
    ("body", "opset", "own"), [("b = Softmax(a)", 13, 12), ("b = ReduceMean<axes=[1]>(a)", 18, 17)]
)
def test_function_that_means_something_else_in_the_models_opset(body, opset, own, tmp_path):
    with pytest.raises(ModelError, match=f"'F' has opset {own}"):
        imported(with_function(body, opset, own), tmp_path)


def test_a_size_that_is_scaled_in_floats(tmp_path):
    text = """(float[n] x) => (float[] y) { s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half)
        r = Floor(h) end = Cast<to=7>(r) y = Slice(x, zero, end) }"""
    model, x = model_of(text, half=np.float32(0.5), zero=[0]), normal(9)
    graph = imported(model, tmp_path, n=4)
    assert_close(outputs_of(graph, x=x), onnxruntime_outputs(model, x=x))
