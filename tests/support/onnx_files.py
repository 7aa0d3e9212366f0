"""Small ONNX files, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

from opgraph.evaluate import evaluate
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.inputs import conform


def model_of(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = parser.parse_model(f"{header} main {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()
    )
    return model


def imported(model, folder, **dynamic):
    onnx.save(model, folder / "model.onnx")
    return import_onnx(OnnxFile(folder / "model.onnx"), {}, dynamic)


def outputs_of(graph, **inputs):
    return evaluate(graph, conform(graph, inputs)).outputs


def onnxruntime_outputs(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")
