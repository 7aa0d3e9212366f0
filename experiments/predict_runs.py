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
import gc
import logging
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from math import ceil, gcd, lcm, prod
from pathlib import Path
from typing import Any

import shardtune
from strategy.cost.presets import B200_ATTENTION, SUSTAINED, preset

Row = Mapping[str, str]
DESCRIBING = (
    "layers width heads kv_heads ffn vocab tied activation sequence global_batch micro_batch "
    "micro_batches gpus gpu gpu_memory_gb gpus_per_host network network_gbps_per_gpu tp pp dp cp "
    "virtual_stages schedule zero sequence_parallel recompute attention precision compile "
    "tp_overlap nvlink_domain task lora_rank cuda_graphs ep experts top_k expert_ffn shared_ffn "
    "head_dim attention_kind routing dispatcher"
)
"""The only columns that a prediction sees."""

RECOMPUTE = {
    "": "none",
    "none": "none",
    "attention": "attention",
    "selective": "attention",
    "selective-op": "layers",  # on half of them: it saves every second product
    "full": "layers",
    "framework's own": "layers",
}
"""Any other entry lists Megatron's cheap modules, such as `layernorm moe_act`."""
USUAL_LORA_RANK = 16
USUAL_VOCABULARY = {"llama": 128_256, "gpt": 50_257}
H100_DATASHEET = {"TB/s": 3.35, "W": 700}
"""Of the usual H100, for rows that name a slower kind."""
POWER_EXPONENT = 0.64
"""Below the usual limit, an H100's arithmetic goes as this power of its watts."""
FIRST_FLASH = 0.6
"""The rate of the first FlashAttention kernels, relative to that of FlashAttention-2."""
FLASH2_ON_H100 = 0.61
"""The rate of FlashAttention-2 on an H100, relative to the preset's, which is that of cuDNN."""
FLASH2_ON_B200 = FLASH2_ON_H100 * 619e12 * SUSTAINED * 148 / 132 / B200_ATTENTION
"""It uses no newer instructions, so it gains only the B200's further multiprocessors."""
RARE_COLLECTIONS = 200_000
"""Planning makes many objects and few cycles, so garbage is collected seldom."""


def number(row: Row, column: str, default: float = 0) -> int:
    return round(float(row[column] or default))


def degree(row: Row, column: str) -> int:
    return max(1, number(row, column))


def has_own_kernels(row: Row) -> bool:
    """True for frameworks such as Megatron, and false for PyTorch, compiled or not."""
    return not row["compile"] and not is_fsdp(row)


def is_fsdp(row: Row) -> bool:
    """Frameworks that shard gradients or weights wrap a model of plain PyTorch modules."""
    return number(row, "zero") > 1


def stores_scores(row: Row) -> bool:
    return bool(row["attention"]) and not row["attention"].startswith("flash")


def devices_of(row: Row) -> int:
    return number(row, "gpus", prod(degree(row, name) for name in ("dp", "tp", "pp", "cp")))


def batch_of(row: Row) -> tuple[int, int, int]:
    """The data-parallel degree, the rows of a micro-batch, and the micro-batches of a step."""
    data = max(1, devices_of(row) // prod(degree(row, name) for name in ("tp", "pp", "cp")))
    own = number(row, "global_batch") / data
    if not own:
        return data, degree(row, "micro_batch"), degree(row, "micro_batches")
    # Where neither is stated, frameworks run one row at a time in a pipeline, and else all at once.
    count = number(row, "micro_batches", own if degree(row, "pp") > 1 else 1)
    rows = number(row, "micro_batch") or ceil(own / max(count, 1))
    return data, rows, ceil(own / rows)


def model_of(row: Row) -> tuple[str, dict[str, int]]:
    """The nearest built-in model. It takes a shared expert for more chosen ones, a dense layer
    among experts for one of theirs, and a window of attention for the whole sequence."""
    model, tensor = "llama" if row["activation"].endswith("glu") else "gpt", degree(row, "tp")
    vocabulary = number(row, "vocab", USUAL_VOCABULARY[model])
    if has_own_kernels(row):  # They pad it, so that each device's part is aligned.
        vocabulary += -vocabulary % (64 * tensor)
    sizes = {name: number(row, name) for name in ("layers", "width", "heads", "sequence", "tied")}
    sizes |= {"batch": prod(batch_of(row)), "vocab": vocabulary}
    sizes["hidden"] = number(row, "ffn", sizes["width"] * (8 / 3 if model == "llama" else 4))
    if model == "llama":  # A device with less than one key head has a copy of it.
        sizes["kv_heads"] = lcm(number(row, "kv_heads", sizes["heads"]), tensor)
    if model == "llama" and row["head_dim"]:
        sizes["head_size"] = number(row, "head_dim")
    if row["attention_kind"].startswith("mla"):
        # Its queries and keys come from narrow products, and its values are narrower than its keys.
        sizes |= {"head_size": min(number(row, "head_dim", 128), 128), "kv_heads": tensor}
    if not number(row, "experts"):
        return model, sizes
    hidden = number(row, "expert_ffn")
    top_k = number(row, "top_k") + round(number(row, "shared_ffn") / hidden)
    del sizes["hidden"]
    experts = {"experts": number(row, "experts"), "top_k": top_k, "expert_hidden": hidden}
    return "moe", sizes | experts


def recipe_of(row: Row) -> str:
    (data, rows, _), stages = batch_of(row), degree(row, "pp")
    layers = ceil(number(row, "layers") / stages)
    virtual = number(row, "virtual_stages", 2 if row["schedule"] == "interleaved" else 1)
    parts: dict[str, object] = {name: degree(row, name) for name in ("tp", "pp", "cp")}
    parts |= {
        "dp": data,
        "ep": gcd(degree(row, "ep"), data),
        "zero": number(row, "zero"),
        "sp": "on" if number(row, "sequence_parallel") and parts["tp"] != 1 else "off",
        "micro_batch": rows,
        # Some frameworks count the embedding and the head as layers, and so have more chunks.
        "virtual": max(1, min(virtual, number(row, "layers") // stages)) if stages > 1 else 1,
        "recompute": RECOMPUTE.get(row["recompute"], "cheap"),
    }
    if row["recompute"] == "selective-op":
        parts["recompute_layers"] = ceil(layers / 2)
    return ",".join(f"{name}={value}" for name, value in parts.items())


def device_of(row: Row) -> str:
    """The A800 and the H800 have the same chips, and slower NVLinks."""
    name = re.sub(r"[\s-]", "", row["gpu"])
    for newer in ("gb200", "b200", "h200", "l40s", "l4", "a10g", "rtx4090", "rtx5090"):
        if re.search(rf"{newer}(?!\d)", name):
            return newer
    if not (chip := re.search(r"([ah])[18]00", row["gpu"])):
        raise ValueError(f"there is no preset for the GPU '{row['gpu']}'")
    is_small = number(row, "gpu_memory_gb", 40 if re.search(r"40 ?g", row["gpu"]) else 80) <= 42
    return "h100" if chip[1] == "h" else "a100-40gb" if is_small else "a100-80gb"


def attention_share(row: Row) -> float:
    """The rate of the row's attention kernel, relative to the preset's.

    Without a version, it is the one of the runs that were fitted: the first FlashAttention on an
    A100, and on an H100 FlashAttention-2 under FSDP and otherwise cuDNN's.
    """
    if "b200" in device_of(row) and is_fsdp(row):
        return FLASH2_ON_B200
    if not device_of(row).startswith(("a100", "h100", "h200")):
        return 1.0
    is_h100 = device_of(row).startswith("h")
    stated = re.match(r"flash\D{0,12}([123])", row["attention"])
    version = int(stated[1]) if stated else 1 if not is_h100 else 2 if is_fsdp(row) else 3
    return (FLASH2_ON_H100 if is_h100 and version < 3 else 1) * (FIRST_FLASH if version == 1 else 1)


def _figures(row: Row) -> list[str]:
    """The lines of a cluster file in which the row's GPU and its kernels differ from the preset."""
    usual, share = preset(device_of(row)), dict.fromkeys(H100_DATASHEET, 1.0)
    assert usual.gpu
    for unit, figure in H100_DATASHEET.items() if usual.gpu.name == "h100" else ():
        if stated := re.search(rf"([\d.]+) ?{unit.lower()}\b", row["gpu"]):
            share[unit] = float(stated[1]) / figure
    clock = min(1, share["W"]) ** POWER_EXPONENT
    attention = usual.gpu.attention_flops * clock * attention_share(row)
    lines = [
        f'flops = "{usual.flops * clock:.6g} FLOP/s"',
        f'memory_bandwidth = "{usual.memory_bandwidth * share["TB/s"]:.6g} B/s"',
        "[gpu]",
        f'attention_flops = "{attention:.6g} FLOP/s"',
    ]
    if "800" in row["gpu"]:  # 400 GB/s in both directions together
        nominal = 900 if usual.gpu.name == "h100" else 600
        rate = usual.within_host.bandwidth * 400 / nominal
        lines += ["[within_host]", f'bandwidth = "{rate:.6g} B/s"']
    return lines


def cluster_of(row: Row) -> str:
    """The text of a cluster file."""
    per_host = min(number(row, "gpus_per_host", 8), devices_of(row))
    is_ethernet = re.search("roce|efa|ethernet|rdma", row["network"])
    lines = [
        f'device = "{device_of(row)}"',
        f"hosts = {ceil(devices_of(row) / per_host)}",
        f"devices_per_host = {per_host}",
        f'network = "{"roce" if is_ethernet else "infiniband"}"',
    ]
    if number(row, "nvlink_domain") > number(row, "gpus_per_host", 8):
        lines.append(f"nvlink_domain = {number(row, 'nvlink_domain')}")
    if row["network_gbps_per_gpu"]:
        lines.append(f'port = "{row["network_gbps_per_gpu"]} Gb/s"')
    # Where it is not stated, a Megatron that shards its optimizer is recent enough to overlap.
    is_recent_megatron = has_own_kernels(row) and number(row, "zero") > 0
    switches = {
        "fused_kernels": has_own_kernels(row) or bool(number(row, "compile")),
        # Megatron first overlapped its data-parallel collectives when it sharded the optimizer.
        "overlap": not has_own_kernels(row) or number(row, "zero") > 0,
        "tensor_overlap": bool(number(row, "tp_overlap", is_recent_megatron)),
        "recomputes_whole_layers": has_own_kernels(row),
        "keeps_gathered_activations": not has_own_kernels(row),
        "plain_modules": not has_own_kernels(row) and not number(row, "compile"),
        "static_buffers": not is_fsdp(row),
        "sends_tokens_once": row["dispatcher"] in ("deepep", "hybridep"),
        # Loss scaling keeps gradients in float16, and FSDP reduces them in the weights' type.
        "narrow_gradients": row["precision"] == "fp16" or is_fsdp(row),
    }
    software = [f"{key} = {str(on).lower()}" for key, on in switches.items()]
    if number(row, "cuda_graphs"):  # The host launches a whole graph at once.
        software.append('launch_cost = "0 us"')
    return "\n".join([*lines, *_figures(row), "[software]", *software, ""])


def search_options(row: Row) -> dict[str, Any]:
    """The arguments of `shardtune.search`, but for `cluster` and `out`."""
    if row["precision"].startswith(("fp8", "fp4", "mxfp", "nvfp")):
        raise ValueError(f"the precision {row['precision']} is not modelled")
    model, sizes = model_of(row)
    options = {
        "model": model,
        "devices": devices_of(row),
        "dims": sizes,
        "train": True,
        "optimizer": "adamw",
        "dtype": "float32" if row["precision"] == "fp32" else "bfloat16",
        "recipes": [recipe_of(row)],
        "without_passes": ["fuse-attention"] * stores_scores(row),
        "lora": number(row, "lora_rank", USUAL_LORA_RANK) if row["task"] == "lora" else None,
        # Benchmarks force the routing to be even, unless they say otherwise.
        "imbalance": 1 if model == "moe" and "learn" not in row["routing"] else None,
        "predict_only": True,
        "trials": 1,
    }
    is_gpipe = row["schedule"] in ("gpipe", "afab") and degree(row, "virtual_stages") == 1
    return options | ({"schedule": "gpipe"} if is_gpipe else {})


def described(row: Mapping[str, Any]) -> Row:
    return {column: (row.get(column) or "").strip().lower() for column in DESCRIBING.split()}


def predict(row: Row) -> tuple[float, float] | str:
    """Seconds for a step and GiB at the peak, or why there is no prediction."""
    logging.getLogger("shardtune").setLevel(logging.ERROR)
    gc.set_threshold(RARE_COLLECTIONS)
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
    cores = min(8, os.cpu_count() or 1)
    parser.add_argument("--jobs", type=int, default=cores, help="how many rows to predict at once")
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
