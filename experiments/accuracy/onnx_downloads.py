"""Searches real ONNX files as they are, and compares each best plan's outputs with onnxruntime's.

    python experiments/accuracy/onnx_downloads.py FOLDER [NAME ...] [--devices 2] [--trials 4]

`onnx_exports.py` fills FOLDER. An error is relative to the output's largest value. A file that
quantises its activations may differ by as much as onnxruntime differs from itself: with its graph
optimizations on and off, and with each of the file's float weights moved by its last bit.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import shardtune
from opgraph.evaluation.compare import error_scale, relative_error
from opgraph.evaluation.evaluate import Arrays
from runtime.ray_backend.connection import CONNECTION
from shardtune.trials.check import TOLERANCE


def onnxruntime_outputs(model: Path | bytes, inputs: Arrays, optimized: bool = True) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def difference(got: Arrays, want: Arrays) -> float:
    return max(relative_error(got[name], x, error_scale(x)) for name, x in want.items())


def own_rounding(path: Path, inputs: Arrays, want: Arrays) -> float:
    """How far onnxruntime's outputs move for reasons that change a float's last bit."""
    model = onnx.load(path, load_external_data=False)
    if not any(node.op_type.startswith(("Quantize", "DynamicQuant")) for node in model.graph.node):
        return 0.0
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            moved = np.nextafter(numpy_helper.to_array(tensor), np.float32(np.inf))
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    runs = (
        onnxruntime_outputs(path, inputs, optimized=False),
        onnxruntime_outputs(model.SerializeToString(), inputs),
    )
    return max(difference(each, want) for each in runs)


def passes(path: Path, devices: int, trials: int) -> bool:
    inputs = dict(np.load(path.with_suffix(".inputs.npz")))
    want = onnxruntime_outputs(path, inputs)
    with (
        tempfile.TemporaryDirectory() as out,
        shardtune.search(path, devices, out=out, inputs=inputs, trials=trials) as run,
    ):
        results, error = run.results, difference(run.execute(inputs), want)
        single, best = results.iloc[0], results.iloc[run.best.trial]
    statuses, noise = results["status"].value_counts().to_dict(), own_rounding(path, inputs, want)
    print(
        f"{path.stem:22} {statuses}, best {best['origin']}, error {error:.1e}"
        + f", onnxruntime's own {noise:.1e}" * bool(noise)
        + f", weights {single['weight_bytes'] / 1e6:.0f} MB and peak "
        f"{single['peak_bytes'] / 1e6:.0f} MB on one device",
        flush=True,
    )
    return [*statuses] == ["ok"] and error <= max(TOLERANCE, 2 * noise)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--trials", type=int, default=4)
    arguments = parser.parse_args()
    paths = [arguments.folder / f"{name}.onnx" for name in arguments.names]
    faults = 0
    CONNECTION.acquire(arguments.devices, None)  # one private Ray for all the searches
    for path in paths or sorted(arguments.folder.glob("*.onnx")):
        try:
            faults += not passes(path, arguments.devices, arguments.trials)
        except shardtune.Error as error:
            faults += 1
            print(f"{path.stem:22} refused: {error}", flush=True)
    CONNECTION.release()
    print(f"{faults} files with a fault")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
