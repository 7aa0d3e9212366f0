"""Replaces an RMS normalisation that is written out with the RMSNorm operator.

Most language models spell it as `scale * (x * rsqrt(mean(x * x) + epsilon))`. On a GPU that is
seven kernels and more for the gradient, where PyTorch has one for each. The pass runs before
autodiff.
"""

from __future__ import annotations

from collections.abc import Collection

from opgraph.build.rewrite import Replacement, Rewriter, rewrite, without_dead_code
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.tensor import Tensor


def fuse_norms(model: Graph, pinned: Collection[str] = ()) -> Graph:
    """`pinned` names the nodes that must stay. If fusing would change one, nothing is fused."""
    graph = rewrite(model, _fuse)
    if graph is model:
        return model
    graph = without_dead_code(graph)
    changed = {(n.name, n.op) for n in model.nodes} - {(n.name, n.op) for n in graph.nodes}
    names = {name for name, _ in changed}
    return model if any(name.partition(".grad")[0] in names for name in pinned) else graph


def _fuse(b: Rewriter, node: Node) -> Replacement:
    for scale, normal in _either_way(node if node.op.name == "Mul" else None):
        for x, inverse in _either_way(b.producer(normal, "Mul")):
            is_per_feature = scale.rank and scale.shape == x.shape[-scale.rank :]
            epsilon = _epsilon(b, inverse, x, scale.rank) if is_per_feature else None
            if epsilon is not None and x.type == node.outputs[0].type:
                settings = {"axis": -scale.rank, "epsilon": epsilon}
                return Tensor(b, x).apply("RMSNorm", Tensor(b, scale), **settings)[0]
    return None


def _either_way(node: Node | None) -> list[tuple[Value, ...]]:
    return [node.inputs, node.inputs[::-1]] if node else []


def _epsilon(b: Rewriter, inverse: Value, x: Value, axes: int) -> float | None:
    """If `inverse` is one over the root of the mean of `x * x` along its last `axes` plus a
    constant, that constant."""
    reciprocal = b.producer(inverse, "Reciprocal")
    root = reciprocal and b.producer(reciprocal.inputs[0], "Sqrt")
    for mean_square, epsilon in _either_way(root and b.producer(root.inputs[0], "Add")):
        mean = b.producer(mean_square, "ReduceMean")
        square = mean and b.producer(mean.inputs[0], "Mul")
        is_of_x = square and square.inputs == (x, x)
        if mean and is_of_x and mean.attrs["axes"] == tuple(range(x.rank - axes, x.rank)):
            return b.scalar(epsilon)
    return None
