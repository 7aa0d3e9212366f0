"""Fits the GPU presets' kernel and link figures, and reports how well the presets match them.

    python experiments/accuracy/fit_gpu.py FOLDER

FOLDER holds h100-kernels.csv, collectives.csv and collective-limits.csv. Every second kernel and
every second collective is left out of the fit, and the errors are reported on those. The figures
that this prints stand in strategy/cost/presets.py, in strategy/cost/gpu_kernels.py, and as
`gpu_passes` in the operators' records.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from opgraph.build.builder import Builder
from opgraph.build.rewrite import without_dead_code
from opgraph.ir.graph import Node
from opgraph.ops import lookup
from strategy.cost import gpu_kernels as kernels
from strategy.cost.collectives import Group, collective_seconds
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.cost.presets import preset

TIMER = 1.25e-6
"""What the kernel times include of the timer itself."""
COLLECTIVES = {
    "all_gather": "AllGather",
    "all_reduce": "AllReduce",
    "all_to_all": "AllToAllv",
    "reduce_scatter": "ReduceScatter",
}
Predict = Callable[[Sequence[float], Any], float]


def fit(title: str, rows: list[Any], start: dict[str, float], predict: Predict) -> list[float]:
    """Fit positive figures by the logarithm of the error. A row's `seconds` is its true time."""

    def errors(figures: Sequence[float], chosen: list[Any]) -> np.ndarray:
        return np.log([predict(figures, row) / row.seconds for row in chosen])

    order = np.random.default_rng(0).permutation(len(rows))
    fitted, held_out = ([rows[index] for index in order[half::2]] for half in (0, 1))
    # The calls that last long are those that make up a step.
    weights = np.array([min(1.0, row.seconds / 200e-6) for row in fitted])
    found = least_squares(
        lambda logs: weights * errors(np.exp(logs), fitted),
        np.log(list(start.values())),
        loss="soft_l1",
        f_scale=0.05,
    )
    figures = np.exp(found.x).tolist()
    missed = np.abs(np.expm1(errors(figures, held_out)))
    long = [row.seconds > 100e-6 for row in held_out]
    print(
        f"{title}: median error {np.median(missed):.1%} on {len(held_out)} held out, "
        f"{np.median(missed[long]) if any(long) else np.nan:.1%} on those over 100 us"
    )
    print("   ", ", ".join(f"{name}={x:.3g}" for name, x in zip(start, figures, strict=True)))
    return figures


def nodes_of(row: Any) -> list[Node]:
    """The nodes with which a job does the work of one row of the kernel table."""
    b, kernel, numbers = Builder(), row.kernel, count()
    backward = kernel.endswith("_backward")

    def given(*shape: float, dtype: str = row.dtype) -> Any:
        return b.input(f"x{next(numbers)}", tuple(map(int, shape)), dtype)

    if kernel == "matmul":
        batch = () if np.isnan(row.batch) else (row.batch,)
        flips = {"transpose_a": row.transposed == "a", "transpose_b": row.transposed == "b"}
        left = given(*batch, *(row.m, row.k)[:: -1 if flips["transpose_a"] else 1])
        right = given(*batch, *(row.k, row.n)[:: -1 if flips["transpose_b"] else 1])
        results = [left.apply("MatMul", right, **flips)]
    elif kernel.startswith("attention"):
        heads = row.heads, row.kv_heads, row.kv_heads
        q, k, v = (given(row.batch, n, row.sequence, row.head_size) for n in heads)
        saved = [q, q, given(*q.shape[:3], dtype="float32")] * backward
        first, *others = *saved, q, k, v
        op = "AttentionGrad" if backward else "Attention"
        results = first.apply(op, *others, causal=bool(row.causal))
    elif kernel.startswith("conv2d"):
        x = given(row.batch, row.k, row.image, row.image)
        w = given(row.n, row.k, row.window, row.window)
        y = x.apply("Conv", w, strides=(int(row.stride),) * 2, pads=(int(row.window) // 2,) * 4)
        attrs = b.finish({"y": y}).nodes[-1].attrs
        results = [y]
        if backward:
            g = given(*y.shape)
            results = [
                g.apply("ConvInputGrad", w, shape=x.shape, **attrs),
                g.apply("ConvWeightGrad", x, shape=w.shape, **attrs),
            ]
    elif kernel == "adamw_fused":
        state, rate = given(row.n), given()
        results = state.apply("AdamWeightDecay", state, state, *[rate] * 5, state)
    elif kernel.startswith("embedding"):
        table, tokens, g = given(row.k, row.n), given(row.m, dtype="int64"), given(row.m, row.n)
        y = table.apply("Gather", tokens)
        lookup = b.finish({"y": y}).nodes[-1]
        results = [lookup.op.gradient(g, y, table, tokens, **lookup.attrs)[0] if backward else y]
    else:
        x, vector = given(row.m, row.n), given(row.n)
        column, labels = given(row.m, 1, dtype="float32"), given(row.m, 1, dtype="int64")
        classes, top = given(row.n, dtype="int64"), given(row.m, 1)

        def summed(of_x: Any, of_scale: Any) -> list[Any]:
            return [of_x, of_scale.sum([0])]

        results = {
            "add": lambda: [x + x],
            "add_row": lambda: [x + vector],
            "cast_to_float32": lambda: [x.cast("float32")],
            "sum_columns": lambda: [x.sum([0])],
            "gelu": lambda: [x.apply("Gelu")],
            "gelu_backward": lambda: [x.apply("GeluGrad", x)],
            "softmax": lambda: [x.apply("Softmax")],
            "softmax_backward": lambda: [x.apply("SoftmaxGrad", x)],
            "rms_norm": lambda: x.apply("RMSNorm", vector),
            "rms_norm_backward": lambda: summed(*x.apply("RMSNormGrad", x, vector, column)),
            "layer_norm": lambda: x.apply("LayerNorm", vector, vector),
            "layer_norm_backward": lambda: [
                *summed(*x.apply("LayerNormGrad", x, vector, column, column)),
                x.sum([0]),
            ],
            "cross_entropy_in_float32": lambda: x.apply(
                "CrossEntropySums", x.max([1]), classes, labels, size=int(row.n)
            ),
            "cross_entropy_in_float32_backward": lambda: [
                x.apply("LogitsGrad", top, column, column, classes, labels)
            ],
        }[kernel]()
    graph = without_dead_code(b.finish({f"y{i}": each for i, each in enumerate(results)}))
    return [node for node in graph.nodes if not node.op.view]


def with_gpu(hardware: Hardware, **figures: float) -> Hardware:
    assert hardware.gpu
    return replace(hardware, gpu=replace(hardware.gpu, **figures))


def seconds_of(hardware: Hardware, row: Any) -> float:
    assert hardware.gpu
    return sum(kernels.kernel_seconds(hardware, hardware.gpu, node) for node in row.nodes)


def read_kernels(folder: Path) -> pd.DataFrame:
    table = pd.read_csv(folder / "h100-kernels.csv")
    table = table[~table.kernel.isin(["empty", "transpose_copy"])]
    return table.assign(
        seconds=table.us * 1e-6 - TIMER, nodes=[nodes_of(row) for row in table.itertuples()]
    )


def fit_streaming(table: pd.DataFrame, hardware: Hardware) -> Hardware:
    def rows(*names: str) -> list[Any]:
        return list(table[table.kernel.isin(names)].itertuples())

    def plain(figures: Sequence[float]) -> Hardware:
        changed = with_gpu(hardware, indexed_bandwidth=figures[2])
        return replace(changed, memory_bandwidth=figures[0], kernel_overhead=figures[1])

    hardware = plain(
        fit(
            "elementwise",
            rows("add", "gelu", "gelu_backward", "add_row", "cast_to_float32"),
            {"memory_bandwidth": 3e12, "kernel_overhead": 3e-6, "indexed_bandwidth": 1.5e12},
            lambda figures, row: seconds_of(plain(figures), row),
        )
    )
    for kernel, op in {
        "sum_columns": "ReduceSum",
        "softmax": "Softmax",
        "softmax_backward": "SoftmaxGrad",
        "rms_norm": "RMSNorm",
        "rms_norm_backward": "RMSNormGrad",
        "layer_norm": "LayerNorm",
        "layer_norm_backward": "LayerNormGrad",
        "cross_entropy_in_float32": "CrossEntropySums",
        "cross_entropy_in_float32_backward": "LogitsGrad",
        "embedding_backward": "ScatterAdd",
        "adamw_fused": "AdamWeightDecay",
    }.items():

        def predict(figures: Sequence[float], row: Any, op: str = op) -> float:
            object.__setattr__(lookup(op), "gpu_passes", figures[0])
            return seconds_of(hardware, row)

        (passes,) = fit(kernel, rows(kernel), {op: 1.5}, predict)
        object.__setattr__(lookup(op), "gpu_passes", passes)
    return hardware


def fit_products(table: pd.DataFrame, hardware: Hardware) -> Hardware:
    def changed(figures: Sequence[float]) -> Hardware:
        rates = with_gpu(hardware, float32_flops=figures[1], unaligned_flops=figures[2])
        return replace(rates, flops=figures[0])

    def predict(figures: Sequence[float], row: Any) -> float:
        fitted, shape = changed(figures), kernels.ProductShape(*figures[3:])
        assert fitted.gpu
        return kernels.product_seconds(fitted, fitted.gpu, row.product, shape)

    products = table[table.kernel == "matmul"]
    rows = products.assign(product=[kernels.as_product(each[0]) for each in products.nodes])
    rates = {"flops": 800e12, "float32_flops": 50e12, "unaligned_flops": 120e12}
    start = rates | kernels.PRODUCT._asdict()
    return changed(fit("products", list(rows.itertuples()), start, predict))


def fit_attention(table: pd.DataFrame, hardware: Hardware) -> None:
    def predict(figures: Sequence[float], row: Any) -> float:
        fitted = with_gpu(hardware, attention_flops=figures[int("flash2" in row.kernel)])
        assert fitted.gpu
        shape = kernels.AttentionShape(*figures[2:])
        return kernels.attention_seconds(fitted, fitted.gpu, row.work, shape)

    table = table[table.kernel.str.startswith("attention")]
    rows = list(table.assign(work=[kernels.as_attention(n[0]) for n in table.nodes]).itertuples())
    start = {"attention_flops": 600e12, "flash2_flops": 350e12} | kernels.ATTENTION._asdict()
    fit("attention", rows, start, predict)


def report_convolutions(table: pd.DataFrame, hardware: Hardware) -> None:
    rows = list(table[table.kernel.str.startswith("conv2d")].itertuples())
    ratios = np.array([seconds_of(hardware, row) / row.seconds for row in rows])
    print(
        f"convolutions, priced as products: median error {np.median(np.abs(ratios - 1)):.1%} on "
        f"{len(rows)}, median ratio {np.median(ratios):.2f}"
    )


def collective_of(hardware: Hardware, row: Any) -> float:
    op, share = COLLECTIVES[row.collective], row.bytes / row.gpus
    have, want = (share if op == each else row.bytes for each in ("AllGather", "ReduceScatter"))
    return collective_seconds(hardware, op, Group(row.gpus, row.hosts), have, want, share)


def fit_links(folder: Path) -> None:
    table = pd.read_csv(folder / "collectives.csv")
    table = table[table.collective.isin(COLLECTIVES)].assign(seconds=table.time_us * 1e-6)
    start = {"latency": 1e-6, "bandwidth": 300e9, "half_rate_bytes": 4e6}
    for gpu, name in (("H100", "h100"), ("A100", "a100-80gb")):
        hardware = preset(name)
        fit(
            f"NVLink of the {gpu}",
            list(table[(table.gpu == gpu) & (table.hosts == 1)].itertuples()),
            start,
            lambda x, row, on=hardware: collective_of(
                replace(on, within_host=LinkSpeed(x[0], x[1], half_rate_bytes=x[2])), row
            ),
        )

    def over_infiniband(figures: Sequence[float], row: Any) -> float:
        hardware = preset("h100" if row.gpu == "H100" else "a100-80gb")
        port = (50e9 if row.gpu == "H100" else 25e9) * figures[1]
        link = LinkSpeed(figures[0], port, half_rate_bytes=figures[2])
        return collective_of(replace(hardware, between_hosts=link), row)

    start = {"latency": 10e-6, "share_of_port": 0.9, "half_rate_bytes": 1e5}
    fit("InfiniBand", list(table[table.link == "InfiniBand"].itertuples()), start, over_infiniband)
    limits = pd.read_csv(folder / "collective-limits.csv")
    rings = limits[(limits.collective == "all_gather") & (limits.hosts >= 8)]
    slope = np.polyfit(*rings[rings.gpus_per_host == 8][["hosts", "least_time_us"]].T.values, 1)[0]
    narrow = rings[rings.gpus_per_host < 8]  # with 8, NVLink is the limit
    share = (narrow.peak_busbw_gb_s / narrow.gpus_per_host / 50).median()
    latency = slope * 1e-6 - 7 * preset("h100").within_host.latency
    print(f"RoCE, from its limits:\n    latency={latency:.3g}, share_of_port at most {share:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    table = read_kernels(folder)
    hardware = fit_products(table, fit_streaming(table, preset("h100")))
    fit_attention(table, hardware)
    report_convolutions(table, hardware)
    fit_links(folder)


if __name__ == "__main__":
    main()
