"""Takes the sort out of transformers' grouped experts, in a program that was exported elsewhere.

That code sorts all slots of the batch by expert, which would forbid splitting the batch. Between
the sort and its inverse it works on each row alone, so the rows may as well stay where they are.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from opgraph.frontends.torch.calls.markers import DISPATCH

aten = torch.ops.aten
_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_CASTS = ("to", "_to_copy")


def _is(node: Any, *names: str) -> bool:
    packet = getattr(getattr(node, "target", None), "overloadpacket", None)
    return packet is not None and packet.__name__ in names


def _sort_of(product: fx.Node) -> fx.Node | None:
    """The sort whose counts are the product's offsets."""
    stack = list((product.meta.get("nn_module_stack") or {}).values())
    if not stack or not str(stack[-1][1]).startswith("transformers."):
        return None
    node: Any = product.args[2] if len(product.args) > 2 else product.kwargs.get("offs")
    for name in ("cumsum", "histc"):
        if not _is(node, name):
            return None
        node = node.args[0]
    while _is(node, *_CASTS):
        node = node.args[0]
    return node.args[0] if node.target is operator.getitem and _is(node.args[0], "sort") else None


def _add(like: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    """A new node before `like`, in the same module."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, arguments)
    with like.meta["val"].fake_mode:
        value = target(*fx.node.map_arg(arguments, lambda each: each.meta["val"]))
    node.meta = {"val": value, "nn_module_stack": like.meta["nn_module_stack"]}
    return node


def _without_order(order: fx.Node) -> dict[fx.Node, tuple[Any, int]] | None:
    """For each node that sorts rows or puts them back: the rows that it takes, and how often it
    repeats each. None if anything else reads the order."""
    found: dict[fx.Node, tuple[Any, int]] = {}
    for user in order.users:
        if _is(user, "index_copy", "index_copy_"):
            found[user] = user.args[3], 1
        elif _is(user, "floor_divide", "index_put", "index_put_"):  # or the inverse order
            slots: Any = user.args[1] if _is(user, "floor_divide") else 1
            if not all(_is(each, "index") for each in user.users):
                return None
            found |= {each: (each.args[0], slots) for each in user.users}
        elif _is(user, "index"):
            found[user] = user.args[0], 1
        elif not _is(user, "empty_like", "sym_size"):
            return None
    return found


def unsort_experts(graph: fx.Graph) -> None:
    """What the change leaves unused stays in the program, and the importer passes over it."""
    sorts = {node: _sort_of(node) for node in graph.nodes if str(node.target) in _PRODUCTS}
    for sort in dict.fromkeys(filter(None, sorts.values())):
        results: dict[Any, fx.Node] = {user.args[1]: user for user in sort.users}
        moves = _without_order(results[1]) if 1 in results else None
        if not moves:
            continue
        ids: Any = sort.args[0]
        products = [product for product, own in sorts.items() if own is sort]
        column = _add(products[0], aten.unsqueeze.default, ids, 1)
        results[0].replace_all_uses_with(ids)
        results[1].replace_all_uses_with(ids, lambda user: _is(user, "sym_size"))
        for node, (rows, slots) in moves.items():
            if slots > 1:
                rows = _add(node, aten.unsqueeze.default, rows, 1)
                rows = _add(node, aten.expand.default, rows, [-1, slots, -1])
                rows = _add(node, aten.flatten.using_ints, rows, 0, 1)
            node.replace_all_uses_with(rows)
        for product in products:
            product.replace_all_uses_with(_add(product, DISPATCH, *product.args[:2], column, False))
