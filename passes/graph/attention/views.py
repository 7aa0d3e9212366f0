"""Rebuilds an operand without the broadcasts, repeats and scales that lie on the way to it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from operator import mul

from opgraph.build.rewrite import Rewriter
from opgraph.ir.dims import Dim, Shape, divide, product
from opgraph.ir.graph import Node
from opgraph.ir.tensor import Tensor

VIEWS = ("Expand", "FillV2", "Reshape", "Slice", "Transpose")


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _groups(shape: Shape, other: Shape) -> Iterator[Dim]:
    """A label for each axis, equal for the axes that a Reshape to or from `other` mixes."""
    cuts = set(accumulate(other, mul, initial=1))
    label: Dim = 1
    for outer, _ in zip(accumulate(shape, mul, initial=1), shape, strict=False):
        label = outer if outer in cuts else label
        yield label


def reshaped(x: Tensor, source: Shape, target: Shape) -> Tensor:
    """Reshape what `x` is when broadcast to `source`, but broadcast no more than that takes."""
    before, after = list(_groups(source, target)), _groups(target, source)
    sizes = padded(x.shape, len(source))
    varying = {label for label, size in zip(before, sizes, strict=True) if size != 1}
    wide = [size if label in varying else 1 for label, size in zip(before, source, strict=True)]
    shape = [size if label in varying else 1 for label, size in zip(after, target, strict=True)]
    return x.reshape(sizes).expand(wide).reshape(shape)


def viewed(node: Node, x: Tensor) -> Tensor:
    """Apply one of the `VIEWS` to a tensor that only broadcasts to its operand."""
    source = node.inputs[0].shape
    if node.op.broadcasts:
        return x
    if node.op.name == "Reshape":
        return reshaped(x, source, node.outputs[0].shape)
    x = x.reshape(padded(x.shape, len(source)))
    if node.op.name == "Slice" and x.shape[node.attrs["axis"]] == 1:
        return x
    return x.builder.apply(node.op, x, **node.attrs)


def unscaled(b: Rewriter, x: Tensor) -> tuple[Tensor, float]:
    """A tensor and a number whose product is `x`."""
    node = b.producer(x.value, "Mul", "Div", "Reshape", "Transpose", "Expand")
    if node is None:
        return x, 1.0
    inputs = b.tensors(node.inputs)
    if node.op.view:
        inner, scale = unscaled(b, inputs[0])
        return (x, 1.0) if scale == 1 else (b.apply(node.op, inner, **node.attrs), scale)
    for side in (0, 1) if node.op.name == "Mul" else (0,):
        number = b.scalar(node.inputs[1 - side], any_rank=True)
        if isinstance(number, float | int) and number and inputs[side].shape == x.shape:
            inner, scale = unscaled(b, inputs[side])
            return inner, scale * number if node.op.name == "Mul" else scale / number
    return x, 1.0


def _locate(shape: Shape, outer: Dim, size: Dim) -> tuple[int, Dim] | None:
    """The axis that holds a factor `size` which follows factors of product `outer`, and the
    product of those within that axis."""
    for axis, before in enumerate(accumulate(shape[:-1], mul, initial=1)):
        within = divide(outer, before)
        if within is not None and divide(shape[axis], within * size) is not None:
            return axis, within
    return None


def _without(shape: Shape, axis: int, size: Dim) -> Shape:
    """The shape without a factor of one axis, and without the axis if nothing is left of it."""
    rest = () if shape[axis] == size else (shape[axis] // size,)
    return (*shape[:axis], *rest, *shape[axis + 1 :])


def distinct_heads(b: Rewriter, x: Tensor) -> Tensor:
    """If `x`, of rank 4, repeats each head several times in a row, a tensor with each one once.

    The factor that an Expand adds is followed through the views after it, and left out of each.
    """
    views, value = list[Node](), x.value
    while node := b.producer(value, "Reshape", "Transpose"):
        views.insert(0, node)
        value = node.inputs[0]
    if not (expand := b.producer(value, "Expand")):
        return x
    shape, single = value.shape, Tensor(b, expand.inputs[0])
    added = [a for a, size in enumerate(padded(single.shape, len(shape))) if size != shape[a]]
    if len(added) != 1:
        return x
    axis, outer, repeats = added[0], product(shape[: added[0]]), shape[added[0]]
    single = single.reshape(_without(shape, axis, repeats))
    within: Dim = 1
    for node in views:
        target = node.outputs[0].shape
        if node.op.name == "Transpose":
            perm = node.attrs["perm"]
            gone = shape[axis] == repeats
            single = single.transpose([a - (a > axis) for a in perm if a != axis] if gone else perm)
            axis = perm.index(axis)
            outer = product(target[:axis]) * within
        elif place := _locate(target, outer, repeats):
            axis, within = place
            single = single.reshape(_without(target, axis, repeats))
        else:
            return x
        shape = target
    if axis != 1 or within * repeats != shape[1]:
        return x
    return distinct_heads(b, single.reshape((shape[0], within, *shape[2:])))
