"""Searches every model and trap in tests/cases under random plans, and executes each plan.

    python experiments/sweep.py [--devices 2 3 4] [--trials 20] [--with-pass NAME]...

The tests run a seeded part of this on threads. This runs all of it on Ray.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardtune
from opgraph.compare import error_scale, relative_error
from runtime.ray_backend.connection import CONNECTION

CASES = Path(__file__).parent.parent / "tests" / "cases"


def worst_error(run: shardtune.Run, model: Path) -> float:
    """Of all plans, executed, against onnxruntime's outputs."""
    inputs = dict(np.load(model.with_suffix(".inputs.npz")))
    expected = dict(np.load(model.with_suffix(".expected.npz")))
    errors = []
    for trial in run.results["trial"]:
        outputs = run.execute(inputs, trial)
        errors += [relative_error(outputs[k], v, error_scale(v)) for k, v in expected.items()]
    return float(np.max(errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--with-pass", action="append", default=[])
    parser.add_argument("--device-profile", default="cpu")
    parser.add_argument("--only", default="*", help="a glob of the cases' names")
    arguments = parser.parse_args()
    faults = 0
    CONNECTION.acquire(max(arguments.devices), None)  # one private Ray for all the searches
    for model in sorted(CASES.glob(f"*/{arguments.only}.onnx")):
        for devices in arguments.devices if model.stem != "dlrm-bag" else ():
            with (
                tempfile.TemporaryDirectory() as out,
                shardtune.search(
                    model,
                    devices,
                    out=out,
                    inputs=model.with_suffix(".inputs.npz"),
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
