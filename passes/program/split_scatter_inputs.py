"""The second half of fuse-collectives: orders the buffer of a fused ReduceScatter by rank.

Member r receives the r-th chunk of the buffer. With whole tensors end to end, that would be the
wrong elements: the chunk must hold piece r of every tensor.
"""

from __future__ import annotations

from dataclasses import replace

from opgraph.build.rewrite import Rewriter
from opgraph.ir.box import whole_box
from opgraph.ir.graph import Graph, Node
from opgraph.ops.collectives import REDUCE_SCATTER
from opgraph.ops.packing import PACK, SPLIT_BY_RANK
from passes.program.flat_buffers import of_each_member, own_chunk
from strategy.layouts.layout import Mesh


def split_scatter_inputs(graph: Graph, mesh: Mesh) -> Graph:
    """It follows MindSpore's pass of this name in reading `fusion`, `rank_size` and `fused`."""
    marked = [n for n in graph.nodes if n.op is REDUCE_SCATTER and n.attrs.get("fusion", 0) > 0]
    waiting = [node for node in marked if not node.attrs.get("fused")]
    lone = {node for node in waiting if len(node.attrs.get("parts", ())) < 2}
    packs = {
        node: graph.producers[node.inputs[0].name]
        for node in waiting
        if node not in lone and "rank_size" in node.attrs
    }
    if not lone and not packs:
        return graph
    replaced = set(packs.values())
    b = Rewriter(graph)
    for node in graph.nodes:
        if node in packs:
            _reorder(b, packs[node], node, mesh)
        elif node in lone:
            b.keep(replace(node, attrs={**node.attrs, "fusion": 0}))
        elif node not in replaced:
            b.keep(node)
    return b.result()


def _reorder(b: Rewriter, pack: Node, node: Node, mesh: Mesh) -> None:
    attrs = dict(node.attrs)
    parts, axes = attrs.pop("parts"), attrs["axes"]
    with b.naming(f"{pack.name}/by_rank", pack.origin):
        split = [
            b.apply(SPLIT_BY_RANK, x, whole=have, pieces=of_each_member(want, mesh, axes))
            for x, (have, want) in zip(b.tensors(pack.inputs), parts, strict=True)
        ]
        flat = b.apply(PACK, *(piece for member in zip(*split, strict=True) for piece in member))
    chunk = own_chunk([want for _, want in parts], mesh, axes)
    attrs |= {"have": whole_box(flat.shape), "want": chunk, "fusion": 1, "fused": True}
    b.keep(replace(node, inputs=(flat.value,), attrs=attrs))
