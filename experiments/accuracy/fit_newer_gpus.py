"""Fits the rates of the GPUs that came after the H100, and of their links.

    python experiments/accuracy/fit_newer_gpus.py newer-kernels.csv

The file's attention kernels are an inference engine's, so a preset takes a GPU's rates relative to
those of the H100 in the same file. The shapes of the kernels' curves stay those of `fit_gpu.py`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import pandas as pd
from fit_gpu import collective_of, fit, with_gpu

from strategy.cost import gpu_kernels as kernels
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.cost.presets import preset


def fit_kernels(name: str, table: pd.DataFrame, hardware: Hardware) -> None:
    gpu = hardware.gpu
    assert gpu

    def product(figures: Sequence[float], row: Any) -> float:
        m, k, n = int(row.m), int(row.k), int(row.n)
        work = kernels.Product(1, m, k, n, 2 * (m * k + k * n + m * n))
        return kernels.product_seconds(replace(hardware, flops=figures[0]), gpu, work)

    def attention(figures: Sequence[float], row: Any) -> float:
        heads, seen = int(row.batch * row.heads), (row.sequence + 1) / 2
        elements = row.batch * row.sequence * row.head_size
        flops, traffic = 4 * elements * row.heads * seen, 4 * elements * (row.heads + row.kv_heads)
        blocks = heads * ceil(row.sequence / 128)
        work = kernels.Attention(flops, traffic, int(row.head_size), seen, blocks, 2, False)
        fitted = with_gpu(hardware, attention_flops=figures[0])
        assert fitted.gpu
        return kernels.attention_seconds(fitted, fitted.gpu, work)

    for kernel, predict in (("matmul", product), ("attention", attention)):
        rows = list(table[table.kernel == kernel].itertuples())
        fit(f"{kernel} on the {name}", rows, {"flops": hardware.flops}, predict)


def fit_link(name: str, table: pd.DataFrame, hardware: Hardware) -> None:
    def predict(x: Sequence[float], row: Any) -> float:
        link = LinkSpeed(x[0], x[1], half_rate_bytes=x[2])
        return collective_of(replace(hardware, within_host=link), row)

    # Among more than two GPUs, the L40S's times are those of one slow server, and not of the card.
    rows = table[table.gpus <= (2 if name == "L40S" else 8)]
    rows = rows.assign(collective=rows.kernel, hosts=1, gpus=rows.gpus.astype(int))
    start = {"latency": 1e-6, "bandwidth": 100e9, "half_rate_bytes": 4e6}
    if len(rows):
        fit(f"the link of the {name}", list(rows.itertuples()), start, predict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels")
    table = pd.read_csv(parser.parse_args().kernels).query("dtype != 'fp8'")
    for name, rows in table.assign(seconds=table.us * 1e-6).groupby("gpu"):
        hardware = preset(str(name).lower())
        fit_kernels(str(name), rows, hardware)
        fit_link(str(name), rows, hardware)


if __name__ == "__main__":
    main()
