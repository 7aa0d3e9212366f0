"""Computes once, ahead of any step, the small tensors that depend on sizes alone."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any

import torch

from opgraph.build.rewrite import as_tuple
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.box import Box
from opgraph.ir.dims import Expr, substitute
from opgraph.ir.graph import Node
from opgraph.ir.job import MICRO
from runtime.torch_backend.emit import Target
from runtime.torch_backend.forms import FORMS

_LARGEST = 1 << 19
"""Elements. A larger tensor is made anew in each step, so that it does not stay in memory."""


def _mentions_micro(item: Any) -> bool:
    if isinstance(item, Expr):
        return substitute(item, {MICRO: 0}) != item
    if isinstance(item, Box):
        return _mentions_micro((item.factors, item.starts, item.extents))
    return isinstance(item, tuple) and any(map(_mentions_micro, item))


def varies_by_micro_batch(node: Node) -> bool:
    """Whether the node's shapes or attributes depend on the number of the micro-batch."""
    shapes = tuple(value.shape for value in node.inputs + node.outputs)
    return _mentions_micro((shapes, tuple(node.attrs.values())))


def fold_constants(nodes: Iterable[Node], target: Target) -> dict[str, torch.Tensor]:
    """The outputs of the nodes that need not run in a step, by name."""
    constants: dict[str, torch.Tensor] = {}
    for node in nodes:
        if node.op.name not in FORMS or any(v.name not in constants for v in node.inputs):
            continue
        if varies_by_micro_batch(node):
            continue
        site = target.site(node)
        if not all(0 < prod(shape) <= _LARGEST for shape in site.shapes):
            continue
        operands = [constants[value.name] for value in node.inputs]
        results = FORMS[node.op.name](site, *operands, **bind_attrs(node.attrs, target.sizes))
        if results is not NotImplemented and not site.checks:
            names = (value.name for value in node.outputs)
            constants.update(zip(names, as_tuple(results), strict=True))
    return constants
