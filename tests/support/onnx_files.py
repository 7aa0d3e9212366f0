"""Small ONNX files, written in ONNX's text syntax."""

import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import conform
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from tests.support.layouts import picked_plan
from tests.support.plans import assert_close, make_space, run_plan


def model_of(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = parser.parse_model(f"{header} main {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()
    )
    return model


def node_model(op, operands, outputs=1, stored=(), opset=21, **attrs):
    """A model of one node, and its inputs. An operand is an array, or None if it is left out.
    Those at the positions `stored` are initializers. `outputs` may be a list of positions."""
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    inputs = {name: x for name, x in arrays.items() if int(name[1:]) not in stored}
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    domain, _, op = op.rpartition(".")
    model = model_of("() => () {}", opset, **{k: x for k, x in arrays.items() if k not in inputs})
    names = [f"x{n}" * (x is not None) for n, x in enumerate(operands)]
    results = [f"y{n}" * (n in wanted) for n in range(max(wanted) + 1)]
    model.graph.node.append(helper.make_node(op, names, results, domain=domain, **attrs))
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    )
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, filter(None, results)))
    return model, inputs


def imported(model, folder, sample=None, **dynamic):
    onnx.save(model, folder / "model.onnx")
    return import_onnx(OnnxFile(folder / "model.onnx").with_sample(sample or {}), {}, dynamic)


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


def assert_agrees_with_onnxruntime(model, inputs, folder, tolerance=1e-5):
    """Unsharded, and under a random plan of each of its variants. Gives the graph."""
    graph, want = imported(model, folder, inputs), onnxruntime_outputs(model, **inputs)
    assert_close(outputs_of(graph, **inputs), want, tolerance=tolerance)
    for seed, variant in enumerate([clean_up(graph), fuse_attention(clean_up(graph))]):
        plan = picked_plan(make_space(variant, (2 + seed,)), random.Random(seed).choice)
        assert_close(run_plan(plan, inputs)[0], want, tolerance=tolerance)
    return graph
