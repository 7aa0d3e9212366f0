"""Reverse-mode differentiation. The backward pass is made of ordinary nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from opgraph.build.rewrite import Replacement, Rewriter, as_tuple, rewrite, without_dead_code
from opgraph.errors import ModelError
from opgraph.ir.graph import Graph, Node, Phase, Value, floats_from
from opgraph.ir.tensor import Tensor
from opgraph.ops.own_gradient import OWN_GRADIENT, own_gradient_inputs
from opgraph.ops.torch_call import TORCH_CALL
from opgraph.ops.user import is_users_call


def is_linear_in_cotangent(graph: Graph) -> bool:
    """Whether scaling a model's loss scales every gradient alike.

    That need not be so where the model has a backward of its own, which may clip, for one.
    """
    return not any(map(has_own_gradient, graph.nodes))


def has_own_gradient(node: Node) -> bool:
    """Whether the user wrote the node's gradient."""
    return node.op is OWN_GRADIENT or (
        node.op is TORCH_CALL and is_users_call(node.attrs["target"])
    )


def gradients(
    b: Rewriter, nodes: Sequence[Node], loss: Tensor, wrt: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Add the backward pass of `nodes` to `b`, and yield the gradient of each value in `wrt`.

    A gradient is yielded as soon as it is complete. The backward pass does not read that value
    again, so the caller can add its update at once, which frees the gradient's memory early. Values
    on which the loss does not depend are left out.
    """
    active = floats_from(nodes, wrt)
    first_reader: dict[str, str] = {}
    for node in nodes:
        for value in node.inputs:
            if value.name in wrt:
                first_reader.setdefault(value.name, node.name)
    found = {loss.value.name: b.constant(1, loss.dtype)} if loss.value.name in active else {}
    for node in reversed(nodes):
        of_outputs = [found.pop(value.name, None) for value in node.outputs]
        if any(of_outputs):
            origin = replace(node.origin, phase=Phase.BACKWARD, forward=node.name)
            with b.naming(f"{node.name}.grad", origin):
                for value, part in zip(node.inputs, _step_back(b, node, of_outputs), strict=False):
                    if part and value.name in active:
                        part = _sum_to(part, Tensor(b, value))
                        found[value.name] = (
                            found[value.name] + part if value.name in found else part
                        )
        for value in node.inputs:
            if first_reader.get(value.name) == node.name and value.name in found:
                yield value.name, found.pop(value.name)


def _step_back(b: Rewriter, node: Node, g: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if node.op is OWN_GRADIENT:
        return _own_gradients(b, node, g)
    if node.op.gradient is None:
        raise ModelError(
            f"{node.op.name} '{node.name}' has no gradient rule, but lies between a trained weight "
            "and the loss. Freeze the weights before it with --freeze."
        )
    y, inputs = b.tensors(node.outputs), b.tensors(node.inputs)
    if len(y) == 1:
        return as_tuple(node.op.gradient(g[0], y[0], *inputs, **node.attrs))
    g[0] = g[0] or b.constant(0, y[0].dtype).expand(y[0].shape)
    return as_tuple(node.op.gradient(g, y, *inputs, **node.attrs))


def _own_gradients(b: Rewriter, node: Node, g: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Copy the model's own formula, with the true cotangents in place of their stand-ins."""
    inputs = own_gradient_inputs(node.inputs, node.attrs["results"])
    copies = {
        value.name: cotangent or b.constant(0, value.dtype).expand(value.shape)
        for value, cotangent in zip(inputs.cotangents, g, strict=True)
    }

    def copy_of(value: Value) -> Tensor:
        return copies.get(value.name) or Tensor(b, value)

    for part in b.graph.nodes:
        if part.name == node.name:
            break
        if part.op is not OWN_GRADIENT and any(value.name in copies for value in part.inputs):
            results = as_tuple(b.apply(part.op, *map(copy_of, part.inputs), **part.attrs))
            copies.update(zip((value.name for value in part.outputs), results, strict=True))
    without = len(node.inputs) - 2 * len(inputs.operands)
    return (*[None] * without, *map(copy_of, inputs.gradients))


def without_own_gradients(graph: Graph) -> Graph:
    """Drop the model's own formulas for gradients, which only autodiff reads."""

    def passed_on(b: Rewriter, node: Node) -> Replacement:
        return b.tensors(node.inputs[: len(node.outputs)]) if node.op is OWN_GRADIENT else None

    if all(node.op is not OWN_GRADIENT for node in graph.nodes):
        return graph
    return without_dead_code(rewrite(graph, passed_on))


def _sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting."""
    lead = gradient.rank - like.rank
    target = (1,) * lead + like.shape
    axes = [axis for axis, size in enumerate(gradient.shape) if size != target[axis]]
    return (gradient.sum(axes) if axes else gradient).reshape(like.shape).cast(like.dtype)
