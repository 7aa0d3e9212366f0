"""Whether `fuse-attention` finds every attention of some ONNX files, and keeps their results.

    python experiments/accuracy/fused_exports.py NAME.onnx...

Each file needs sample data beside it, in NAME.inputs.npz. It is imported with its sizes bound, and
again with them dynamic. The error is that of the fused graph against onnxruntime.
A file fails if it has no attention or keeps a Softmax, as one that routes to experts does.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

from opgraph.evaluation.compare import error_scale, relative_error
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from passes.graph.clean_up import clean_up
from passes.graph.fuse_attention import fuse_attention
from shardtune.trials.check import TOLERANCE


def is_fused(path: Path) -> bool:
    inputs, file = dict(np.load(path.with_suffix(".inputs.npz"))), OnnxFile(path)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    wanted = dict(zip(names, session.run(names, inputs), strict=True))
    sizes, passed = bind_sizes(file.inputs, inputs), True
    for label, (bound, dynamic) in {"bound": (sizes, {}), "dynamic": ({}, sizes)}.items():
        graph = fuse_attention(clean_up(import_onnx(file, bound, dynamic)))
        got = evaluate(graph, inputs).outputs
        error = max(relative_error(got[name], y, error_scale(y)) for name, y in wanted.items())
        kinds = Counter(
            ", ".join(["causal"] * node.attrs["causal"] + [*node.attrs["operands"]]) or "plain"
            for node in graph.nodes
            if node.op.name == "Attention"
        )
        left = sum(node.op.name == "Softmax" for node in graph.nodes)
        print(f"{path.stem}, {label}: fused {dict(kinds)}, {left} Softmax left, error {error:.1e}")
        passed &= bool(kinds) and not left and error <= TOLERANCE
    return passed


if __name__ == "__main__":
    verdicts = [is_fused(Path(each)) for each in sys.argv[1:]]
    sys.exit(not all(verdicts))
