"""Applies exported plans in real JAX and real DTensor, with the very lines of docs/export.md.

python tests/slow/test_apply_export.py --peers PYTHON_WITH_JAX_AND_TORCH

For `mlp` and a tiny BERT, it takes every plan of a random search that splits weights on a 2x2
mesh. Each rank must hold the slice that the plan gives it, and `mlp` must give the same outputs.
The frameworks run in this same file under the other Python, which need not have shardtune.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
BERT = ROOT / "tests" / "cases" / "models" / "bert.onnx"
MLP = {"batch": 8, "width": 16, "hidden": 30, "layers": 2}
DEVICES, TOLERANCE = 4, 1e-4


def write_cases(model: str | Path, target: str, folder: Path, trials: int) -> None:
    """For each plan, its export, and an .npz of whole tensors, our shards and our outputs."""
    import shardtune
    from opgraph.ir.box import coordinates
    from shardtune.cli import cli
    from shardtune.models.model_kinds import open_model
    from shardtune.storage.runs.reader import RunFolder

    is_mlp, name = model == "mlp", Path(model).stem
    x = np.random.default_rng(0).standard_normal((MLP["batch"], MLP["width"]), np.float32)
    inputs = {"x": x} if is_mlp else dict(np.load(BERT.with_suffix(".inputs.npz")))
    dims = MLP if is_mlp else {}
    options = {"dims": dims, "inputs": inputs, "for_": target, "sampler": "random"}
    with shardtune.search(model, DEVICES, out=folder / name, trials=trials, **options) as run:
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
            command = "export", run.path, "--to", target, "--trial", trial, "--output", case
            cli(list(map(str, command)), standalone_mode=False)
            np.savez(case.with_suffix(".npz"), **wholes, **shards, **run.execute(inputs, trial))
    assert list(folder.glob(f"{name}-*.json")), f"no plan of {name} splits weights on a 2x2 mesh"


def write_module_cases(name: str, folder: Path, trials: int) -> None:
    """The same for a PyTorch module in training. The .npz holds all its parameters and buffers."""
    sys.path.insert(0, str(ROOT))
    import shardtune
    from opgraph.ir.box import coordinates
    from shardtune.cli import cli
    from shardtune.storage.runs.reader import RunFolder
    from tests.support import torch_models

    model, batch = torch_models.build(name, dropout=0.1), torch_models.batch(name, rows=8)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers()) | batch
    wholes = {key: tensor.detach().numpy() for key, tensor in tensors.items()}
    options = {"train": True, "predict_only": True, "for_": "dtensor", "sampler": "random"}
    run = shardtune.search(
        model, DEVICES, inputs=batch, out=folder / name, trials=trials, **options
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
        command = "export", run.path, "--to", "dtensor", "--trial", trial, "--output", case
        cli(list(map(str, command)), standalone_mode=False)
        np.savez(case.with_suffix(".npz"), **wholes, **shards)
    assert list(folder.glob(f"module-{name}-*.json")), f"no plan of {name} is on a 2x2 mesh"


def from_manual(function: str) -> Callable[..., Any]:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.S)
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


def verdict(name: str, plan: dict, arrays: Mapping[str, np.ndarray], y: np.ndarray | None) -> str:
    weights = [weight["name"] for weight in plan["weights"]]
    split = sum(arrays[f"{each}@0"].size < arrays[each].size for each in weights)
    text = f"{plan['target']} {name}: {split} of {len(weights)} weights split, all slices agree"
    if y is None:
        return text
    error = np.abs(y - arrays["y"]).max() / np.abs(arrays["y"]).max()
    assert error < TOLERANCE, f"{name}: the output is off by {error:.1e}"
    return f"{text}, output within {error:.1e}"


def check_jax(folder: Path) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for name, plan, arrays in read_cases(folder):
        placed = from_manual("place_in_jax")(plan, arrays)
        for key, array in placed.items():
            assert len(array.addressable_shards) == DEVICES
            for shard in array.addressable_shards:
                assert np.array_equal(shard.data, arrays[f"{key}@{shard.device.id}"]), (name, key)
        y = jax.jit(mlp, static_argnums=1)(placed, jax.nn.relu) if "x" in placed else None
        print(verdict(name, plan, arrays, y))


def check_dtensor_rank(rank: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=DEVICES)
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
        y = mlp(placed, torch.relu).full_tensor().numpy() if "x" in placed else None
        text = verdict(name, plan, arrays, y)
        dist.barrier()
        if rank == 0:
            print(text, flush=True)
    dist.destroy_process_group()


def check_dtensor(folder: Path) -> None:
    import torch.multiprocessing

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.spawn(check_dtensor_rank, (folder,), DEVICES)


CHECKS = {"jax": check_jax, "dtensor": check_dtensor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a Python with jax and torch")
    parser.add_argument("--to", choices=CHECKS, action="append", help="default: both")
    parser.add_argument("--trials", type=int, default=12, help="of each search")
    parser.add_argument("--check", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for target in options.to or CHECKS:
        if options.check:
            CHECKS[target](options.check)
            continue
        with tempfile.TemporaryDirectory() as folder:
            for model in ("mlp", BERT):
                write_cases(model, target, Path(folder), options.trials)
            for name in ("llama", "resnet") if target == "dtensor" else ():
                write_module_cases(name, Path(folder), options.trials)
            subprocess.run([options.peers, __file__, "--to", target, "--check", folder], check=True)


if __name__ == "__main__":
    main()
