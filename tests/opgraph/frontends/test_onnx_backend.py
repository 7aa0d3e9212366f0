"""ONNX's own node tests, for every supported operator. `refusal` lists the exclusions."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import CONVERTERS, import_onnx
from tests.support.onnx_files import onnxruntime_outputs

# Operands that give a shape. The node tests feed them as inputs; we need them as constants.
STATIC_OPERANDS = {
    "ConstantOfShape": [0],
    "Dropout": [1, 2],
    "If": [0],
    "Loop": [0, 1],
    "OneHot": [1],
    "Pad": [1, 3],
    "Resize": [1, 2, 3],
    "SplitToSequence": [1],
    "Upsample": [1],
    "Range": [0, 1, 2],
    "Slice": [1, 2, 3, 4],
    **{op: [1] for op in ("Expand", "Reshape", "Split", "Squeeze", "TopK", "Unsqueeze")},
    **{op: [1] for op in CONVERTERS if op.startswith("Reduce") or op in ("CumSum", "Tile")},
}
SUPPORTED_TYPES = {
    getattr(TensorProto, name)
    for name in ["BOOL", "FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}


def refusal(case):
    """What the error says, for a case that is excluded."""
    graph = case.model.graph
    types = [info.type for info in [*graph.input, *graph.output]]
    if not all(each.HasField("tensor_type") for each in types):
        return "not a tensor|Optional"
    if not {each.tensor_type.elem_type for each in types} <= SUPPORTED_TYPES:
        return "element type .* is not supported"
    if graph.node[0].op_type == "MaxPool" and len(graph.output) > 1:
        return "Indices output is not supported"
    return None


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
        # These store the masks of numpy's generator, which the standard does not prescribe.
        and not (case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name)
    ]


EVERY_CASE = cases()
CASES = [case for case in EVERY_CASE if not refusal(case)]


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else np.asarray(data)


def test_every_supported_operator_has_node_tests():
    """A sequence is never a model's input or output, so its operators are tested in loops."""
    standard = {op for op in CONVERTERS if onnx.defs.has(op) and "Sequence" not in op}
    assert {case.model.graph.node[0].op_type for case in CASES} == standard


def inputs_of(case):
    pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {info.name: as_array(data) for info, data in pairs if not isinstance(data, list)}


def expected_of(case):
    """The stored outputs, except where they are not what ONNX's own runtime computes."""
    inputs = inputs_of(case)
    if case.name.endswith("count_include_pad_is_1_ceil_mode_is_True"):
        # The stored mean also counts positions beyond the padding.
        return onnxruntime_outputs(case.model, **inputs).values()
    if case.name.startswith("test_attention") and case.name.endswith("bf16"):
        # The stored values were rounded to bfloat16 after every operation.
        wide = {
            k: x.astype("float32") if x.dtype.name == "bfloat16" else x for k, x in inputs.items()
        }
        return ReferenceEvaluator(case.model).run(None, wide)
    return map(as_array, case.data_sets[0][1])


def run(case, folder):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    inputs = inputs_of(case)
    for index, name in enumerate(node.input):
        if name and index in STATIC_OPERANDS.get(node.op_type, ()):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    onnx.save(model, folder / "node.onnx")
    return evaluate(import_onnx(OnnxFile(folder / "node.onnx"), {}, {}), inputs).outputs


@pytest.mark.parametrize("case", list(filter(refusal, EVERY_CASE)), ids=lambda case: case.name)
def test_excluded_node_is_refused(case, tmp_path):
    with pytest.raises(ModelError, match=refusal(case)):
        run(case, tmp_path)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, tmp_path):
    for got, want in zip(run(case, tmp_path).values(), expected_of(case), strict=True):
        assert got.shape == want.shape
        if want.dtype.name in ("float16", "bfloat16"):  # computed and returned in float32
            got, want = (array.astype(want.dtype).astype("float32") for array in (got, want))
        assert got.dtype == want.dtype
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(got, want)


LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.mark.sample(0, "shufflenet", "squeezenet")
@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_opset_9_cnn_agrees_with_onnxruntime(path, tmp_path):
    # Their logits are equal and huge, so a Softmax would show nothing but rounding.
    onnxruntime, model = pytest.importorskip("onnxruntime"), onnx.load(path)
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.output[0].name = model.graph.node.pop().input[0]
    onnx.save(model, tmp_path / path.name)
    graph = import_onnx(OnnxFile(tmp_path / path.name), {}, {})
    (image,) = graph.inputs
    inputs = {image.name: np.linspace(0, 1, image.size, dtype="f").reshape(image.shape)}
    (got,) = evaluate(graph, inputs).outputs.values()
    (want,) = onnxruntime.InferenceSession(tmp_path / path.name).run(None, inputs)
    np.testing.assert_allclose(got, want, rtol=1e-3, strict=True)
