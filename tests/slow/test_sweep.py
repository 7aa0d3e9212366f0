"""Searches every case that has expected outputs under random plans, and executes each plan.

    python tests/slow/test_sweep.py [--devices 2 3 4] [--trials 20] [--with-pass NAME]...

The tests run a seeded part of this on threads. This runs all of it on Ray.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardtune
from opgraph.evaluation.compare import error_scale, relative_error
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.onnx.file import OnnxFile
from runtime.ray_backend.connection import CONNECTION

CASES = Path(__file__).parent.parent / "tests" / "cases"
RANDOM = CASES / "reports" / "dropout-in-training-mode.onnx"
"""Its expected outputs have another generator's mask."""


def worst_error(run: shardtune.Run, model: Path) -> float:
    """Of all plans, executed, against onnxruntime's outputs."""
    errors = []
    for path in model.parent.glob(f"{model.stem}.*inputs.npz"):
        expected = np.load(path.with_name(path.name.replace(".inputs.", ".expected.")))
        for trial in run.results["trial"]:
            outputs = run.execute(dict(np.load(path)), trial)
            errors += [relative_error(outputs[k], v, error_scale(v)) for k, v in expected.items()]
    return float(np.max(errors))


def varying_sizes(model: Path) -> list[str]:
    """The sizes in which a case's other data differs from its sample."""
    inputs = OnnxFile(model).inputs if model.with_suffix(".other.inputs.npz").exists() else []
    paths = model.parent.glob(f"{model.stem}.*inputs.npz")
    first, *others = (bind_sizes(inputs, np.load(path)) for path in paths)
    return [name for name, size in first.items() if any(each[name] != size for each in others)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--with-pass", action="append", default=[])
    parser.add_argument("--device-profile", default="cpu")
    parser.add_argument("--only", nargs="+", default=["*"], help="globs of the cases' names")
    arguments = parser.parse_args()
    faults = 0
    CONNECTION.acquire(max(arguments.devices), None)  # one private Ray for all the searches
    models = {path for glob in arguments.only for path in CASES.glob(f"*/{glob}.onnx")}
    models = {path for path in models if path.with_suffix(".expected.npz").exists()}
    for model in sorted(models - {RANDOM}):
        for devices in arguments.devices:
            with (
                tempfile.TemporaryDirectory() as out,
                shardtune.search(
                    model,
                    devices,
                    out=out,
                    inputs=model.with_suffix(".inputs.npz"),
                    dynamic=varying_sizes(model),
                    trials=arguments.trials,
                    sampler="random",
                    with_passes=arguments.with_pass,
                    device_profile=arguments.device_profile,
                ) as run,
            ):
                statuses, error = run.results["status"].value_counts(), worst_error(run, model)
            faults += list(statuses.index) != ["ok"] or not error <= 1e-4
            print(f"{model.stem:26} {devices} devices {statuses.to_dict()} {error:.1e}", flush=True)
    CONNECTION.release()
    print(f"{faults} searches with a fault")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
