"""Rewrites a program so that its gradients stay PyTorch's when its writes in place are removed.

Autograd does not see a write under `no_grad`, or one through `x.data` or `x.detach()`. Later reads
of `x` get the new values, and their gradient flows to whatever made the old ones. Export forgets
that, so each such write is spelled out:

    old = x.clone()
    x.clamp_(0, 1)
    x.copy_(overwritten(old, x))
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from opgraph.frontends.torch.capture.regions import has_gradients_off

aten = torch.ops.aten

_WITH_STATISTICS = (aten.batch_norm, aten.native_batch_norm, aten.instance_norm)
"""They write their running statistics, although their schemas do not say so."""
_CONVERSIONS = (aten.to, aten.type_as, aten.contiguous, aten.flatten)
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


@torch.library.custom_op("opgraph::overwritten", mutates_args=())
def overwritten(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The values of `new`, whose gradient goes to `old`."""
    return new.clone()


overwritten.register_fake(lambda old, new: torch.empty_like(old))
overwritten.register_autograd(lambda context, gradient: (gradient, None))


def spell_out_gradients(graph: fx.Graph, fixed: Collection[fx.Node]) -> None:
    """Say with `detach` and `overwritten` what the grad modes and the unseen writes meant.

    `fixed` are the placeholders that have no gradient, such as buffers.
    """
    for node in list(graph.nodes):
        if _is_no_op(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
    _detach_where_gradients_return(graph)
    if any(_written(node) for node in graph.nodes):
        _copy_instead_of_aliasing(graph)
        _pass_gradients_through_writes(graph, fixed)


def writes(target: Any) -> bool:
    """Whether an operator's schema says that it changes an operand."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def may_have_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def written_placeholders(graph: fx.Graph) -> list[fx.Node]:
    roots = (_aliases(target)[-1] for node in graph.nodes for target in _written(node))
    return [root for root in dict.fromkeys(roots) if root.op == "placeholder"]


def work_on_copy(placeholder: fx.Node) -> fx.Node:
    """Let the whole program read and write a copy of this argument, and return the copy."""
    first = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    copy = add_before(first, aten.clone.default, placeholder)
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def add_before(place: fx.Node, target: Any, *operands: fx.Node) -> fx.Node:
    """A new node whose result has the type of its first operand."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, operands)
    node.meta = {"val": operands[0].meta["val"]}
    if "nn_module_stack" in place.meta:
        node.meta["nn_module_stack"] = place.meta["nn_module_stack"]
    return node


def _detach_where_gradients_return(graph: fx.Graph) -> None:
    """Detach what was made without gradients, from its first use with gradients on."""
    detached: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        is_off = has_gradients_off(node)
        for operand in node.all_input_nodes:
            is_new = has_gradients_off(operand) and _is_float(operand) and operand not in detached
            if is_new and not is_off:
                detached[operand] = add_before(node, aten.detach.default, operand)
            if operand in detached:
                node.replace_input_with(operand, detached[operand])
        written = _source(node) if is_off and _written(node) else None
        if written:
            node.replace_all_uses_with(written)  # It is the same tensor, with the same gradient.


def _copy_instead_of_aliasing(graph: fx.Graph) -> None:
    """If `x` is never used again, `x.detach()` is a tensor of its own, which may get a gradient."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    chains = [_aliases(target) for node in graph.nodes for target in _written(node)]
    for detach in dict.fromkeys(node for chain in chains for node in chain if _is_detach(node)):
        root = _aliases(detach)[-1]
        if root.op != "placeholder" and all(order[x] <= order[detach] for x in _uses(root, detach)):
            copy = add_before(detach.next, aten.clone.default, detach)
            order[copy] = order[detach]
            detach.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _pass_gradients_through_writes(graph: fx.Graph, fixed: Collection[fx.Node]) -> None:
    seen_writes: set[fx.Node] = set()
    """The tensors that autograd saw being written, and that may have a gradient since."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in order:
        targets, following = _written(node), node.next
        for target in targets:
            chain = _aliases(target)
            detaches = [each for each in chain if _is_detach(each)]
            root = chain[-1]
            if _packet(node) in _WITH_STATISTICS:
                # They get no gradient, which matters only if the same step normalises with them.
                readers = (x for x in _uses(root, node) if x.op != "output" and not _written(x))
                if any(order.get(x, -1) > order[node] for x in readers):
                    detached = add_before(following, aten.detach.default, target)
                    add_before(following, aten.copy_.default, target, detached)
                continue
            if not detaches and not has_gradients_off(node):
                seen_writes.add(root)
                continue
            if has_gradients_off(root):
                continue
            if root in seen_writes or root not in fixed:
                tensor = detaches[-1].all_input_nodes[0] if detaches else target
                if _is_float(tensor):
                    old = add_before(node, aten.clone.default, tensor)
                    new = add_before(following, torch.ops.opgraph.overwritten.default, old, tensor)
                    add_before(following, aten.copy_.default, tensor, new)
                continue
            for operand in node.all_input_nodes:
                if operand not in targets and _is_float(operand) and not _is_detach(operand):
                    node.replace_input_with(operand, add_before(node, aten.detach.default, operand))


def _arguments(node: fx.Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of an operator's schema, with its value."""
    schema = node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
    for index, argument in enumerate(schema):
        default = node.kwargs.get(argument.name, argument.default_value)
        yield argument, node.args[index] if index < len(node.args) else default


def _written(node: fx.Node) -> list[fx.Node]:
    """The operands whose values the node changes."""
    op: Any = node.target
    if _packet(node) in _WITH_STATISTICS:
        named = {argument.name: value for argument, value in _arguments(node)}
        is_training = named.get("training") or named.get("use_input_stats")
        found = [named["running_mean"], named["running_var"]] if is_training else []
    elif writes(op):
        changed = (
            x for each, x in _arguments(node) if each.alias_info and each.alias_info.is_write
        )
        found = [] if torch.Tag.inplace_view in op.tags else list(changed)
    else:
        return []
    return [each for each in torch.utils._pytree.tree_leaves(found) if each is not None]


def _source(node: fx.Node) -> fx.Node | None:
    """The operand whose memory the result may share."""
    if node.target is operator.getitem:
        parts = node.all_input_nodes[0]
        return parts if _source(parts) else None
    if not isinstance(node.target, OpOverload) or _packet(node) in (aten.to, aten.contiguous):
        return None  # Those that return their operand have been bypassed.
    returns = node.target._schema.returns
    if len(returns) != 1 or not returns[0].alias_info:
        return None
    return next((x for each, x in _arguments(node) if each.alias_info), None)


def _aliases(node: fx.Node) -> list[fx.Node]:
    """The node, the one of which it is a view, and so on to the one that owns the memory."""
    source = _source(node)
    chain = [node]
    while source:
        chain.append(source)
        source = _source(source)
    return chain


def _uses(root: fx.Node, apart_from: fx.Node) -> list[fx.Node]:
    """The nodes that use the memory of `root` other than through the view `apart_from`."""
    views = [root]
    uses: list[fx.Node] = []
    for view in views:
        uses += view.users
        views += [x for x in view.users if x is not apart_from and _source(x) is view]
    return uses


def _is_no_op(node: fx.Node) -> bool:
    """Whether PyTorch returned the operand itself, as `x.float()` may. The program then goes on
    with this node in place of the operand, even after the node's `no_grad` region has ended."""
    packet = _packet(node)
    if packet not in (*_CONVERSIONS, *_DROPOUTS):
        return False
    named = {argument.name: value for argument, value in _arguments(node)}
    if packet in _DROPOUTS:
        return not named["train"] or named["p"] == 0
    before, after = (each.meta["val"] for each in (node.all_input_nodes[0], node))
    is_same = before.dtype == after.dtype and str(before.stride()) == str(after.stride())
    return is_same and not named.get("copy")


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_detach(node: fx.Node) -> bool:
    return node.target is aten.detach.default


def _is_float(node: fx.Node) -> bool:
    return may_have_gradient(node.meta.get("val"))
