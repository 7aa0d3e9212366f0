"""ONNX's own node tests, for every supported operator. docs/models.md lists the exclusions."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from opgraph.evaluate import evaluate
from opgraph.onnx.file import OnnxFile
from opgraph.onnx.importer import CONVERTERS, import_onnx

# Operands that give a shape. The node tests feed them as inputs; we need them as constants.
STATIC_OPERANDS = {
    "ConstantOfShape": [0],
    "Range": [0, 1, 2],
    "Slice": [1, 2, 3, 4],
    **{op: [1] for op in ("Expand", "Reshape", "Split", "Squeeze", "TopK", "Unsqueeze")},
    **{op: [1] for op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")},
}
SUPPORTED_TYPES = {
    getattr(TensorProto, name)
    for name in ["BOOL", "FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}


def excluded(case):
    graph = case.model.graph
    types = {info.type.tensor_type.elem_type for info in [*graph.input, *graph.output]}
    with_indices = graph.node[0].op_type == "MaxPool" and len(graph.output) > 1
    return not types <= SUPPORTED_TYPES or with_indices


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases()
    return [
        case
        for case in everything
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in CONVERTERS
        and not case.name.endswith("_expanded")
        and not excluded(case)
    ]


CASES = cases()


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else np.asarray(data)


def test_every_supported_operator_has_node_tests():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(CONVERTERS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, tmp_path):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    given, expected = case.data_sets[0]
    inputs = {
        info.name: as_array(data) for info, data in zip(model.graph.input, given, strict=True)
    }
    for index, name in enumerate(node.input):
        if name and index in STATIC_OPERANDS.get(node.op_type, ()):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    onnx.save(model, tmp_path / "node.onnx")

    outputs = evaluate(import_onnx(OnnxFile(tmp_path / "node.onnx"), {}, {}), inputs).outputs

    for got, want in zip(outputs.values(), map(as_array, expected), strict=True):
        assert got.shape == want.shape
        if want.dtype.name in ("float16", "bfloat16"):  # computed and returned in float32
            got, want = (array.astype(want.dtype).astype("float32") for array in (got, want))
        assert got.dtype == want.dtype
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(got, want)
