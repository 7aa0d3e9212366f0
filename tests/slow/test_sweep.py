"""Searches every case that has expected outputs under random plans, and executes each plan.

The quick tests run a seeded part of this on threads. This runs all of it on Ray.
"""

from pathlib import Path

import numpy as np
import pytest

import shardtune
from opgraph.evaluation.compare import error_scale, relative_error
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.onnx.file import OnnxFile
from runtime.ray_backend.connection import CONNECTION
from tests.support.plans import CASES

RANDOM = CASES / "reports" / "dropout-in-training-mode.onnx"
"""Its expected outputs have another generator's mask."""
MODELS = sorted(
    path
    for path in CASES.glob("*/*.onnx")
    if path.with_suffix(".expected.npz").exists() and path != RANDOM
)
DEVICES = (2, 3, 4)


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


@pytest.fixture(scope="module", autouse=True)
def one_private_ray():
    CONNECTION.acquire(max(DEVICES), None)
    yield
    CONNECTION.release()


@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_random_plans_give_the_expected_outputs(model, devices, tmp_path):
    options = {"inputs": model.with_suffix(".inputs.npz"), "dynamic": varying_sizes(model)}
    with shardtune.search(
        model, devices, out=tmp_path, sampler="random", trials=20, **options
    ) as run:
        assert set(run.results["status"]) == {"ok"}
        assert worst_error(run, model) <= 1e-4
