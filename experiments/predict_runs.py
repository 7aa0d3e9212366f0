"""Predicts the step time and peak memory of published training runs, through the public API.

    python experiments/predict_runs.py IN.csv OUT.csv [--jobs N]

Each row of IN.csv describes one run, and becomes a built-in model, a recipe and a cluster file.
OUT.csv gets `id`, `predicted_step_s` and `predicted_peak_gib`. A row that cannot be predicted is
named on stderr, and its predictions stay empty. `score_runs.py` compares them with the results.

No prediction reads a row's id, source, framework, notes or results.
"""

from __future__ import annotations

import argparse
import csv
import logging
import re
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import shardtune
from strategy.cost.presets import FLASH2_ON_H100, preset

Row = Mapping[str, str]
DESCRIBING = (
    "layers width heads kv_heads ffn vocab tied activation sequence global_batch micro_batch "
    "micro_batches gpus gpu gpu_memory_gb gpus_per_host network network_gbps_per_gpu tp pp dp cp "
    "virtual_stages schedule zero sequence_parallel recompute attention precision compile "
    "tp_overlap"
)
"""The only columns that a prediction sees."""

RECOMPUTE = {
    "": "none",
    "none": "none",
    "attention": "attention",
    "selective": "attention",
    "selective-op": "cheap",
    "full": "layers",
}
USUAL_VOCABULARY = {"swiglu": 128_256, "gelu": 50_257}
DATASHEET = {"TB/s": 3.35, "W": 700}
"""Of the usual H100, for rows that name a slower kind."""
FRAMEWORK_LAUNCH_COST = "10 us"


def number(row: Row, column: str, default: float = 0) -> int:
    return round(float(row[column] or default))


def has_own_kernels(row: Row) -> bool:
    """True for frameworks such as Megatron, and false for PyTorch, compiled or not."""
    return not row["compile"]


def model_of(row: Row) -> tuple[str, dict[str, int]]:
    is_llama = row["activation"] == "swiglu"
    vocabulary = number(row, "vocab", USUAL_VOCABULARY["swiglu" if is_llama else "gelu"])
    if has_own_kernels(row):  # They pad it, so that each device's part is aligned.
        vocabulary += -vocabulary % (64 * number(row, "tp", 1))
    sizes = {name: number(row, name) for name in ("layers", "width", "heads", "sequence", "tied")}
    sizes |= {"batch": number(row, "global_batch"), "vocab": vocabulary}
    sizes["hidden"] = number(row, "ffn", 4 * sizes["width"])
    if is_llama:  # A device with less than one key head has a copy of it.
        sizes["kv_heads"] = max(number(row, "kv_heads", sizes["heads"]), number(row, "tp", 1))
    return "llama" if is_llama else "gpt", sizes


def recipe_of(row: Row) -> str:
    parts: dict[str, object] = {name: number(row, name, 1) for name in ("tp", "pp", "cp")}
    data = number(row, "gpus") // (
        number(row, "tp", 1) * number(row, "pp", 1) * number(row, "cp", 1)
    )
    rows = number(row, "global_batch") // data // number(row, "micro_batches", 1)
    parts |= {
        "dp": data,
        "zero": number(row, "zero"),
        "sp": "on" if number(row, "sequence_parallel") and parts["tp"] != 1 else "off",
        "micro_batch": number(row, "micro_batch", rows),
        "virtual": number(row, "virtual_stages", 1) if parts["pp"] != 1 else 1,
        "recompute": RECOMPUTE[row["recompute"]],
    }
    return ",".join(f"{name}={value}" for name, value in parts.items())


def _slower_h100(row: Row) -> tuple[list[str], list[str]]:
    """The lines above the first section and under [gpu]. Power grows as the clock's cube."""
    stated = {unit: re.search(rf"([\d.]+) ?{unit}\b", row["gpu"]) for unit in ("TB/s", "W")}
    share = {unit: float(x[1]) / DATASHEET[unit] if x else 1 for unit, x in stated.items()}
    usual, clock = preset("h100"), share["W"] ** (1 / 3)
    assert usual.gpu
    kernel = FLASH2_ON_H100 if row["attention"] in ("flash1", "flash2") else 1
    top = [
        f'flops = "{usual.flops * clock:.6g} FLOP/s"',
        f'memory_bandwidth = "{usual.memory_bandwidth * share["TB/s"]:.6g} B/s"',
    ]
    return top, [f'attention_flops = "{usual.gpu.attention_flops * clock * kernel:.6g} FLOP/s"']


def cluster_of(row: Row) -> str:
    """The text of a cluster file."""
    name, memory = row["gpu"].lower(), number(row, "gpu_memory_gb", 80)
    if "h100" not in name and "a100" not in name:
        raise ValueError(f"there is no preset for the GPU '{row['gpu']}'")
    device = "h100" if "h100" in name else "a100-40gb" if memory <= 40 else "a100-80gb"
    per_host = min(number(row, "gpus_per_host", 8), number(row, "gpus"))
    network = row["network"].lower()
    lines = [
        f'device = "{device}"',
        f"hosts = {-(-number(row, 'gpus') // per_host)}",
        f"devices_per_host = {per_host}",
        f'network = "{"roce" if re.search("roce|efa|ethernet|rdma", network) else "infiniband"}"',
    ]
    if row["network_gbps_per_gpu"]:
        lines.append(f'port = "{row["network_gbps_per_gpu"]} Gb/s"')
    top, gpu = _slower_h100(row) if device == "h100" else ([], [])
    switches = {
        "fused_kernels": has_own_kernels(row) or bool(number(row, "compile")),
        # Megatron first overlapped its data-parallel collectives when it sharded the optimizer.
        "overlap": not has_own_kernels(row) or number(row, "zero") > 0,
        "tensor_overlap": bool(number(row, "tp_overlap")),
        "recomputes_whole_layers": has_own_kernels(row),
    }
    software = [f"{key} = {str(on).lower()}" for key, on in switches.items()]
    if switches["fused_kernels"]:
        software.append(f'launch_cost = "{FRAMEWORK_LAUNCH_COST}"')
    return "\n".join([*lines, *top, "[gpu]", *gpu, "[software]", *software, ""])


def search_options(row: Row) -> dict[str, Any]:
    """The arguments of `shardtune.search`, but for `cluster` and `out`."""
    model, sizes = model_of(row)
    stores_scores = not row["attention"].startswith("flash")
    options = {
        "model": model,
        "devices": number(row, "gpus"),
        "dims": sizes,
        "train": True,
        "optimizer": "adamw",
        "dtype": "float32" if row["precision"] == "fp32" else "bfloat16",
        "recipes": [recipe_of(row)],
        "without_passes": ["fuse-attention"] * stores_scores,
        "predict_only": True,
        "trials": 1,
    }
    return options | ({"schedule": "gpipe"} if row["schedule"] in ("gpipe", "afab") else {})


def described(row: Mapping[str, Any]) -> Row:
    return {column: (row.get(column) or "").strip() for column in DESCRIBING.split()}


def predict(row: Row) -> tuple[float, float] | str:
    """Seconds for a step and GiB at the peak, or why there is no prediction."""
    logging.getLogger("shardtune").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        try:
            (cluster := Path(folder, "cluster.toml")).write_text(cluster_of(row))
            run = shardtune.search(**search_options(row), cluster=cluster, out=Path(folder, "run"))
        except (shardtune.Error, ValueError, KeyError, ZeroDivisionError) as error:
            return f"{type(error).__name__}: {error}"
        result = run.results.iloc[0]
        if result["status"] not in ("predicted", "over_memory"):
            return f"its status is {result['status']}"
        return result["predicted_ms"] / 1e3, result["predicted_peak_bytes"] / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="how many rows to predict at once")
    arguments = parser.parse_args()
    with arguments.runs.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with (
        arguments.predictions.open("w", newline="", buffering=1) as file,
        ProcessPoolExecutor(arguments.jobs) as pool,
    ):
        writer = csv.writer(file)
        writer.writerow(["id", "predicted_step_s", "predicted_peak_gib"])
        for row, found in zip(rows, pool.map(predict, map(described, rows)), strict=True):
            if isinstance(found, str):
                print(f"{row['id']}: {found}", file=sys.stderr)
            figures = ["", ""] if isinstance(found, str) else [f"{x:.6g}" for x in found]
            writer.writerow([row["id"], *figures])


if __name__ == "__main__":
    main()
