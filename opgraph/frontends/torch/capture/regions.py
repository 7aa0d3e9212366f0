"""Marks the nodes that run without gradients, and dissolves the regions that export makes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

_SET_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_GRADIENTS_OFF = "gradients_off"


def has_gradients_off(node: fx.Node) -> bool:
    return node.meta.get(_GRADIENTS_OFF, False)


def mark_grad_modes(graph: fx.Graph) -> None:
    """In a graph that is being traced, replace the switches of the grad mode by marks on the nodes.

    Export would make regions of them, and it loses a `no_grad` that lies within an `autocast`.
    """
    is_off = False
    for node in list(graph.nodes):
        if node.target is torch._C._set_grad_enabled:
            is_off = not node.args[0]
            graph.erase_node(node)
        elif is_off:
            node.meta[_GRADIENTS_OFF] = True


def dissolve_regions(module: fx.GraphModule, in_autocast: bool = False) -> list[fx.GraphModule]:
    """Put the nodes of each region in its place, marked for `has_gradients_off`.

    A region that switches autocast on stays. The result is the module and those regions.
    """
    graph, remaining = module.graph, [module]
    for node in list(graph.nodes):
        if node.target not in (_SET_GRAD, _AUTOCAST):
            continue
        settings = 1 if node.target is _SET_GRAD else 4
        source: Any = node.args[settings]
        inner = module.get_submodule(source.target)
        assert isinstance(inner, fx.GraphModule)
        stays = node.target is _AUTOCAST and bool(in_autocast or node.args[2])
        within = dissolve_regions(inner, in_autocast or stays)
        remaining += within if stays else within[1:]
        if stays:
            continue
        placeholders = inner.graph.find_nodes(op="placeholder")
        copies: dict[fx.Node, Any] = dict(zip(placeholders, node.args[settings + 1 :], strict=True))
        for each in inner.graph.nodes:
            if each.op == "get_attr":
                name = f"{source.target}_{each.target}"
                setattr(module, name, getattr(inner, each.target))
                each.target = name
            if node.target is _SET_GRAD and each.op == "call_function":
                each.meta.setdefault(_GRADIENTS_OFF, not node.args[0])
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(inner.graph, copies)
        for user in list(node.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(source)
        delattr(module, source.target)
    return remaining
