"""Reverse-mode differentiation. The backward pass is made of ordinary nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from opgraph.build.rewrite import Rewriter, as_tuple
from opgraph.errors import ModelError
from opgraph.ir.graph import Node, Phase
from opgraph.ir.tensor import Tensor


def gradients(
    b: Rewriter, nodes: Sequence[Node], loss: Tensor, wrt: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Add the backward pass of `nodes` to `b`, and yield the gradient of each value in `wrt`.

    A gradient is yielded as soon as it is complete. The backward pass does not read that value
    again, so the caller can add its update at once, which frees the gradient's memory early. Values
    on which the loss does not depend are left out.
    """
    active = set(wrt)
    first_reader: dict[str, str] = {}
    for node in nodes:
        if any(value.name in active for value in node.inputs):
            active.update(value.name for value in node.outputs if value.is_float)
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


def _sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting."""
    lead = gradient.rank - like.rank
    target = (1,) * lead + like.shape
    axes = [axis for axis, size in enumerate(gradient.shape) if size != target[axis]]
    return (gradient.sum(axes) if axes else gradient).reshape(like.shape).cast(like.dtype)
