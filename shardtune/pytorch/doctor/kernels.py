"""Tests a GPU's fused attention kernels as shardtune calls them, against the CPU's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opgraph.build.builder import Builder
from opgraph.ir.graph import Graph
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import SEED, Target, emit
from runtime.torch_backend.forms.attention.gpu_kernels import chosen_kernel
from shardtune.models.oracle.comparison import HALF

_ROWS, _HEADS, _KEY_HEADS, _KEYS, _SIZE = 2, 4, 2, 64, 64
_CASES: dict[str, dict[str, Any]] = {
    "causal": {},
    "padded on the left": {"operands": ("padding",)},
    "window": {"window": 9},
    "later queries": {"offset": 24},
    "dropout": {"dropout": 0.1},
    "padded, with dropout": {"operands": ("padding",), "dropout": 0.1},
}


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def _case(**attrs: Any) -> tuple[Graph, dict[str, torch.Tensor]]:
    """Attention and its gradient, and their inputs."""
    queries, generator = _KEYS - attrs.get("offset", 0), torch.Generator().manual_seed(0)
    shapes = dict.fromkeys("gq", (_ROWS, _HEADS, queries, _SIZE))
    shapes |= dict.fromkeys("kv", (_ROWS, _KEY_HEADS, _KEYS, _SIZE))
    inputs = {n: torch.randn(shape, generator=generator).bfloat16() for n, shape in shapes.items()}
    if "operands" in attrs:
        inputs["padding"] = torch.arange(_KEYS) >= torch.tensor([[0], [5]])
    if "dropout" in attrs:
        inputs["row_seeds"] = torch.zeros(_ROWS, _HEADS, queries, 1, dtype=torch.int32)
        inputs["column_seeds"] = torch.zeros(_KEYS, dtype=torch.int32)
    b = Builder()
    g, *operands = (
        b.input(name, tuple(x.shape), str(x.dtype).removeprefix("torch."))
        for name, x in inputs.items()
    )
    attrs |= {"operands": list(inputs)[4:], "causal": True, "scale": _SIZE**-0.5}
    y, logsumexp = operands[0].apply("Attention", *operands[1:], **attrs)
    gradients = g.apply("AttentionGrad", y, logsumexp, *operands, **attrs)
    return b.finish(dict(zip(("y", "dq", "dk", "dv"), (y, *gradients), strict=True))), inputs


def _run(graph: Graph, inputs: dict[str, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    nodes = [replace(node, attrs={**node.attrs, "stream": (0,)}) for node in graph.nodes]
    target = Target(Place((1,), 0), device, {}, has_seed=True)
    module = emit(nodes, target, {}, [value.name for value in graph.outputs.values()]).module
    results, _ = module({name: x.to(device) for name, x in inputs.items()} | {SEED: 1})
    return [x.cpu().float() for x in results]


def attention_errors(device: torch.device) -> Iterator[tuple[str, str, float, float]]:
    """For each case: its name, its kernel, its largest relative error, and the tolerance."""
    for name, attrs in _CASES.items():
        graph, inputs = _case(**attrs)
        found, dropout = _run(graph, inputs, device), attrs.get("dropout", 0.0)
        if dropout:
            # The result is linear in the values. So if both passes drew one mask, then with the
            # result as its own gradient, the values' gradient times the values is its square.
            y, *_, of_values = _run(graph, inputs | {"g": found[0].bfloat16()}, device)
            pairs = [((of_values * inputs["v"]).sum((2, 3)), _by_key_head(y.square().sum((2, 3))))]
        else:
            pairs = list(zip(found, _run(graph, inputs, torch.device("cpu")), strict=True))
        errors = [relative_error(*pair) for pair in pairs]
        masked = "operands" in attrs or "window" in attrs
        kernel = chosen_kernel(device, torch.bfloat16, _SIZE, masked, dropout, False)
        yield name, kernel or "written out", float(torch.tensor(errors).max()), HALF.tolerance / 2


def _by_key_head(sums: torch.Tensor) -> torch.Tensor:
    return sums.unflatten(1, (_KEY_HEADS, -1)).sum(2)
