"""Decides which results in half precision a graph rounds.

A model whose weights or inputs are in half precision is read as float32, because the precision is
an option of the search. But where a model narrows a value of its own accord, as a simulation of
quantisation does, the rounding is part of what it computes.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from opgraph.frontends.torch.tensors import HALVES
from opgraph.ir.tensor import Tensor

_CASTS = (torch.ops.aten._to_copy, torch.ops.aten.to, torch.ops.aten.type_as)


def given_dtypes(graph: fx.Graph) -> set[torch.dtype | None]:
    """Those of a program's weights and inputs."""
    return {_dtype(node) for node in graph.find_nodes(op="placeholder")}


def rounded(node: fx.Node, result: Any, given: Collection[torch.dtype | None]) -> Any:
    """A node's converted result, rounded as in PyTorch if it has a half precision that is not
    among the `given` dtypes, or if it is narrowed only to be widened again."""
    dtype = _dtype(node)
    if dtype not in HALVES or not isinstance(result, Tensor):
        return result
    operands = node.all_input_nodes
    if getattr(node.target, "is_view", False) and _dtype(operands[0]) == dtype:
        return result
    readers = [user for user in node.users if user.users or user.op == "output"]  # no assertions
    if dtype not in given or (_converts(node) and all(map(_converts, readers))):
        return result.apply("RoundTo", to=str(dtype).removeprefix("torch."))
    return result


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _converts(node: fx.Node) -> bool:
    """Whether the node is a cast that changes the dtype."""
    is_cast = getattr(node.target, "overloadpacket", None) in _CASTS
    return is_cast and _dtype(node) != _dtype(node.all_input_nodes[0])
