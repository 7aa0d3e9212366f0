"""Removes dead code and common subexpressions, and simplifies what exporters leave behind."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from opgraph.build.rewrite import Replacement, Rewriter, rewrite, without_dead_code
from opgraph.ir.dims import Dim, Shape, product
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import widens
from opgraph.training.autodiff import has_own_gradient


def clean_up(graph: Graph) -> Graph:
    while True:
        cleaner = without_dead_code(merge_duplicates(rewrite(graph, _simplify)))
        if cleaner is graph:
            return graph
        graph = cleaner


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def merge(b: Rewriter, node: Node) -> Replacement:
        if has_own_gradient(node):  # two clipped gradients do not add up to their clipped sum
            return None
        key = node.op, node.inputs, repr(node.attrs), node.origin.basic  # as text: 0.0 == -0.0
        # Each phase widens for itself, or the float32 copy would be saved for the backward pass.
        first = seen.setdefault((key, node.origin.phase if widens(node) else None), node)
        return None if first is node else b.tensors(first.outputs)

    return rewrite(graph, merge)


def _merged_axes(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """The axes of `fine` that make up each of `coarse`, if a Reshape only merges axes."""
    groups: list[list[int]] = []
    axis = 0
    for size in coarse:
        groups.append([])
        while axis < len(fine) and product(fine[a] for a in groups[-1]) != size:
            groups[-1].append(axis)
            axis += 1
        if product(fine[a] for a in groups[-1]) != size:
            return None
    return groups if axis == len(fine) else None


def _reshape(b: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    shape: list[Dim] = node.attrs["shape"]
    if shape == x.shape:
        return x
    if inner := b.producer(x.value, "Reshape"):
        return Tensor(b, inner.inputs[0]).reshape(shape)
    # Merge, transpose, reshape: transpose first, so that the two Reshapes meet.
    middle = b.producer(x.value, "Transpose")
    first = middle and b.producer(middle.inputs[0], "Reshape")
    groups = _merged_axes(first.inputs[0].shape, first.attrs["shape"]) if first else None
    if middle and first and groups:
        perm = [axis for group in middle.attrs["perm"] for axis in groups[group]]
        return Tensor(b, first.inputs[0]).transpose(perm).reshape(shape)
    return _bias_after_reshape(b, node, x)


def _transpose(b: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    perm = node.attrs["perm"]
    if perm == tuple(range(x.rank)):
        return x
    if inner := b.producer(x.value, "Transpose"):
        return Tensor(b, inner.inputs[0]).transpose([inner.attrs["perm"][axis] for axis in perm])
    return None


def _matmul(b: Rewriter, node: Node, *operands: Tensor) -> Tensor | None:
    """A product reads a transposed matrix by itself."""
    for side, flag in enumerate(("transpose_a", "transpose_b")):
        inner, rank = b.producer(operands[side].value, "Transpose"), operands[side].rank
        if inner and inner.attrs["perm"] == (*range(rank - 2), rank - 1, rank - 2):
            inputs = [*operands[:side], Tensor(b, inner.inputs[0]), *operands[side + 1 :]]
            return b.apply("MatMul", *inputs, **{**node.attrs, flag: not node.attrs[flag]})
    return None


def _power(b: Rewriter, node: Node, x: Tensor, exponent: Tensor) -> Tensor | None:
    """`np.power` is fifty times slower than the products."""
    match b.scalar(exponent.value):
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            square = x * x
            return square * square
    return None


def _multiply(b: Rewriter, node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    return left if b.scalar(right.value) == 1 else right if b.scalar(left.value) == 1 else None


def _where(b: Rewriter, node: Node, test: Tensor, fallback: Tensor, x: Tensor) -> Tensor | None:
    """Zeroing the NaNs of fully masked attention rows takes one pass instead of two."""
    is_nan = b.producer(test.value, "IsNaN")
    zeroes = is_nan and is_nan.inputs == (x.value,) and b.scalar(fallback.value) == 0
    return x.apply("PositivePart") if zeroes and b.producer(x.value, "Softmax") else None


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "MatMul": _matmul,
    "Mul": _multiply,
    "Pow": _power,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Where": _where,
}


def _skip_broadcast(b: Rewriter, node: Node) -> Tensor | None:
    """Gradients of reductions are expanded in full, but elementwise kernels broadcast anyway."""
    if node.origin.phase != Phase.BACKWARD or not node.is_elementwise:
        return None
    for side, value in enumerate(node.inputs):
        if inner := b.producer(value, "Expand", "FillV2"):
            inputs = b.tensors([*node.inputs[:side], inner.inputs[0], *node.inputs[side + 1 :]])
            return b.apply(node.op, *inputs, **node.attrs).expand(node.outputs[0].shape)
    return None


def _before_view(b: Rewriter, node: Node) -> Tensor | None:
    """Scale a tensor before it is reshaped or transposed, while it is dense and can be fused."""
    if node.op.name not in ("Mul", "Div") or node.inputs[1].rank:
        return None
    view = b.producer(node.inputs[0], "Reshape", "Transpose")
    if view is None or len(b.graph.consumers.get(node.inputs[0].name, ())) != 1:
        return None
    scaled = b.apply(node.op, *b.tensors([view.inputs[0], node.inputs[1]]))
    # The view now runs after the scaling, so it cannot stay in an earlier phase.
    origin = view.origin if view.origin.phase == node.origin.phase else node.origin
    with b.naming(view.name, origin):
        return b.apply(view.op, scaled, **view.attrs)


def _bias_after_reshape(b: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    """Unflatten a product's rows before its bias, which can then fuse with what follows."""
    add, shape = b.producer(x.value, "Add"), node.attrs["shape"]
    if add is None or len(b.graph.consumers.get(x.value.name, ())) != 1 or len(shape) <= x.rank:
        return None
    product, bias = b.tensors(add.inputs)
    if (
        bias.shape != shape[-1:]
        or bias.shape != x.shape[-1:]
        or not b.producer(product.value, "MatMul")
    ):
        return None
    rows = product.reshape(shape)
    with b.naming(f"{add.name}.bias", add.origin):
        return rows + bias


def _drop_bias_gradient(b: Rewriter, node: Node) -> Replacement:
    """Attention's gradient need not be summed for a bias that is not trained, such as a mask."""
    if node.op.name != "AttentionGrad" or not node.attrs["bias_gradient"]:
        return None
    unused = node.outputs[-1]
    if b.graph.consumers[unused.name] or unused in b.graph.results:
        return None
    kept = b.apply(node.op, *b.tensors(node.inputs), **{**node.attrs, "bias_gradient": False})
    return [*kept, b.constant(0, unused.dtype).expand(unused.shape)]


def _simplify(b: Rewriter, node: Node) -> Replacement:
    rule = _RULES.get(node.op.name)
    simpler = rule and rule(b, node, *b.tensors(node.inputs))
    return (
        simpler or _skip_broadcast(b, node) or _before_view(b, node) or _drop_bias_gradient(b, node)
    )
