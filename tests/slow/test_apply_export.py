"""Applies exported plans in real JAX and real DTensor, with the very lines of the manual.

For `mlp` and a tiny BERT, it takes every plan of a random search that splits weights on a 2x2
mesh. Each rank must hold the slice that the plan gives it, and `mlp` must give the same outputs.
JAX comes with the extra `bench`, and its test is skipped without it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import shardtune
from opgraph.ir.box import coordinates
from shardtune.models.model_kinds import open_model
from shardtune.storage.runs.reader import RunFolder
from tests.support import torch_models
from tests.support.cli import invoke
from tests.support.plans import CASES

pytestmark = pytest.mark.usefixtures("on_threads")

MANUAL = Path(__file__).parents[2] / "docs/reference/export.md"
BERT = CASES / "models" / "bert.onnx"
MLP = {"batch": 8, "width": 16, "hidden": 30, "layers": 2}
DEVICES, TRIALS, TOLERANCE = 4, 12, 1e-4


def write_cases(model: str | Path, target: str, folder: Path) -> None:
    """For each plan, its export, and an .npz of whole tensors, our shards and our outputs."""

    is_mlp, name = model == "mlp", Path(model).stem
    x = np.random.default_rng(0).standard_normal((MLP["batch"], MLP["width"]), np.float32)
    inputs = {"x": x} if is_mlp else dict(np.load(BERT.with_suffix(".inputs.npz")))
    dims = MLP if is_mlp else {}
    options = {"dims": dims, "inputs": inputs, "for_": target, "sampler": "random"}
    with shardtune.search(model, DEVICES, out=folder / name, trials=TRIALS, **options) as run:
        for trial in run.results.query("mesh == '2x2' and status == 'ok'")["trial"]:
            plan = RunFolder(run.path).plan(trial)
            if not any(plan.held[weight].used for weight in plan.graph.weights):
                continue
            graph = plan.graph.with_sources(open_model(model, dims).sources())
            wholes = inputs | {key: weight.load() for key, weight in graph.weights.items()}
            shards = {
                f"{key}@{rank}": plan.held[key].box.at(coordinates(plan.mesh, rank)).take(whole)
                for key, whole in wholes.items()
                for rank in range(DEVICES)
            }
            case = folder / f"{name}-{trial}.json"
            invoke("export", run.path, "--to", target, "--trial", trial, "--output", case)
            np.savez(case.with_suffix(".npz"), **wholes, **shards, **run.execute(inputs, trial))
    assert list(folder.glob(f"{name}-*.json")), f"no plan of {name} splits weights on a 2x2 mesh"


def write_module_cases(name: str, folder: Path) -> None:
    """The same for a PyTorch module in training. The .npz holds all its parameters and buffers."""

    model, batch = torch_models.build(name, dropout=0.1), torch_models.batch(name, rows=8)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers()) | batch
    wholes = {key: tensor.detach().numpy() for key, tensor in tensors.items()}
    options = {"train": True, "predict_only": True, "for_": "dtensor", "sampler": "random"}
    run = shardtune.search(
        model, DEVICES, inputs=batch, out=folder / name, trials=TRIALS, **options
    )
    for trial in run.results.query("mesh == '2x2'")["trial"]:
        plan, case = RunFolder(run.path).plan(trial), folder / f"module-{name}-{trial}.json"
        shards = {
            f"{key}@{rank}": plan.held[key].box.at(coordinates(plan.mesh, rank)).take(whole)
            if key in plan.held
            else whole
            for key, whole in wholes.items()
            for rank in range(DEVICES)
        }
        invoke("export", run.path, "--to", "dtensor", "--trial", trial, "--output", case)
        np.savez(case.with_suffix(".npz"), **wholes, **shards)
    assert list(folder.glob(f"module-{name}-*.json")), f"no plan of {name} is on a 2x2 mesh"


def from_manual(function: str) -> Callable[..., Any]:
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    names: dict[str, Any] = {}
    exec(next(block for block in blocks if f"def {function}(" in block), names)
    return names[function]


def read_cases(folder: Path) -> Iterator[tuple[str, dict, dict[str, np.ndarray]]]:
    for path in sorted(folder.glob("*.json")):
        yield path.stem, json.loads(path.read_text()), dict(np.load(path.with_suffix(".npz")))


def mlp(tensors: Mapping[str, Any], relu: Callable[[Any], Any]) -> Any:
    x = tensors["x"]
    for layer in range(MLP["layers"]):
        x = relu(x @ tensors[f"layers.{layer}.up.weight"]) @ tensors[f"layers.{layer}.down.weight"]
    return x


def assert_same_output(name, y, arrays):
    error = np.abs(y - arrays["y"]).max() / np.abs(arrays["y"]).max()
    assert error < TOLERANCE, name


@pytest.mark.parametrize("model", ["mlp", BERT], ids=["mlp", "bert"])
def test_jax_holds_the_slices_of_the_plan(model, tmp_path):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    write_cases(model, "jax", tmp_path)
    for name, plan, arrays in read_cases(tmp_path):
        placed = from_manual("place_in_jax")(plan, arrays)
        for key, array in placed.items():
            assert len(array.addressable_shards) == DEVICES
            for shard in array.addressable_shards:
                assert np.array_equal(shard.data, arrays[f"{key}@{shard.device.id}"]), (name, key)
        if model == "mlp":
            assert_same_output(name, jax.jit(mlp, static_argnums=1)(placed, jax.nn.relu), arrays)


def check_dtensor(folder):
    rank = torch.distributed.get_rank()
    for name, plan, arrays in read_cases(folder):
        # The parameters as PyTorch has them: a Linear's weight is the transpose of the file's.
        keys = {each["name"]: each["name"] for each in plan["inputs"]}
        keys |= {each["name"]: each["parameter"] for each in plan["weights"]}
        if name.startswith("module-"):
            keys = {key: key for key in arrays if "@" not in key}
        flipped = {each["name"] for each in plan["weights"] if each["orientation"] == "transposed"}
        wholes = {keys[k]: arrays[k].T if k in flipped else arrays[k] for k in keys}
        tensors = {key: torch.tensor(whole.copy()) for key, whole in wholes.items()}
        placed = from_manual("place_in_torch")(plan, tensors, "cpu")
        for key, theirs in keys.items():
            local = placed[theirs].to_local().numpy()
            local = local.T if key in flipped else local
            assert np.array_equal(local, arrays[f"{key}@{rank}"]), (name, key, rank)
        if "x" in placed:
            assert_same_output(name, mlp(placed, torch.relu).full_tensor().numpy(), arrays)


@pytest.mark.parametrize("model", ["mlp", BERT, "llama", "resnet"], ids=lambda m: Path(m).stem)
def test_dtensor_holds_the_slices_of_the_plan(model, ranks, tmp_path):
    if model in ("llama", "resnet"):
        write_module_cases(model, tmp_path)
    else:
        write_cases(model, "dtensor", tmp_path)
    assert ranks.run(DEVICES, check_dtensor, tmp_path) == [None] * DEVICES
