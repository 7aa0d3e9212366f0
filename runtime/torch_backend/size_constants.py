"""Finds the small tensors that depend on sizes alone, so that no step has to compute them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from math import prod
from typing import Any

import torch

from opgraph.build.rewrite import as_tuple
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.box import Box
from opgraph.ir.dims import Expr, concrete, symbols_in
from opgraph.ir.graph import Node
from runtime.torch_backend.emit import Target
from runtime.torch_backend.forms import FORMS

_LARGEST = 1 << 19
"""Elements. A larger tensor is made anew in each step, so that it does not stay in memory."""


def _symbols(item: Any) -> Iterator[str]:
    if isinstance(item, Expr):
        yield from symbols_in(item)
    elif isinstance(item, Box):
        yield from _symbols((item.factors, item.starts, item.extents))
    elif isinstance(item, tuple):
        for each in item:
            yield from _symbols(each)


def _can_fold(node: Node, known: Collection[str], sizes: Mapping[str, int]) -> bool:
    """Whether the node makes small tensors from `known` values and these sizes alone."""
    if node.op.name not in FORMS or any(value.name not in known for value in node.inputs):
        return False
    shapes = tuple(value.shape for value in node.outputs)
    if any(name not in sizes for name in _symbols((shapes, tuple(node.attrs.values())))):
        return False
    return all(0 < prod(concrete(shape, sizes)) <= _LARGEST for shape in shapes)


def fold_constants(nodes: Iterable[Node], target: Target) -> dict[str, torch.Tensor]:
    """The values that are the same at all dynamic sizes, by name."""
    constants: dict[str, torch.Tensor] = {}
    for node in nodes:
        if not _can_fold(node, constants, target.sizes):
            continue
        site = target.site(node, [concrete(value.shape, target.sizes) for value in node.outputs])
        operands = [constants[value.name] for value in node.inputs]
        results = FORMS[node.op.name](site, *operands, **bind_attrs(node.attrs, target.sizes))
        if results is not NotImplemented and not site.checks:
            names = (value.name for value in node.outputs)
            constants.update(zip(names, as_tuple(results), strict=True))
    return constants


def nodes_of_sizes(
    nodes: Iterable[Node], constants: Collection[str], sample: Mapping[str, int]
) -> list[Node]:
    """The further nodes that need to run only once for each shape of batch, such as those of a
    rotary table. `sample` has the rank's coordinates and the usual dynamic sizes."""
    found, known = [], set(constants)
    for node in nodes:
        if _can_fold(node, known, sample) and node.outputs[0].name not in constants:
            found.append(node)
            known.update(value.name for value in node.outputs)
    return found
