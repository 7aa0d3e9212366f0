"""Sends independent AllReduce, AllGather and ReduceScatter nodes as one flat buffer.

Packing costs a copy, and a bucket keeps its members alive until the last is ready, so large tensors
gain nothing. Collectives of the forward pass share no bucket with later ones.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod

from opgraph.build.rewrite import Rewriter
from opgraph.ir.box import coordinate, coordinates, whole_box
from opgraph.ir.dims import symbols_in
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from opgraph.ops.packing import JOIN_RANKS, PACK, UNPACK
from opgraph.ops.record import nbytes
from passes.program.flat_buffers import of_each_member, own_chunk
from passes.program.regroup import Group, dependencies, independent_groups, regrouped
from passes.program.split_scatter_inputs import split_scatter_inputs
from strategy.layouts.layout import Mesh

_MOST_TERMS = 16
"""Working with a size takes time in the square of its terms."""


def fuse_collectives(graph: Graph, mesh: Mesh, bucket_bytes: int) -> Graph:
    """Replace each bucket of independent collectives, of at most `bucket_bytes`, by one."""
    return split_scatter_inputs(pack_buckets(graph, mesh, bucket_bytes), mesh)


def pack_buckets(graph: Graph, mesh: Mesh, bucket_bytes: int) -> Graph:
    """The first half of the pass, which lays each bucket's tensors end to end.

    That is the wrong order for a ReduceScatter, so the result must not leave the pass as it is.
    """
    if any(node.op is PACK for node in graph.nodes):
        return graph
    sizes = {**graph.sizes, **coordinates(mesh, 0)}
    carried = {
        node: max(nbytes(value.at(sizes)) for value in node.inputs + node.outputs)
        for node in graph.nodes
        if _may_fuse(node) and not _has_many_unlike_chunks(node, mesh)
    }
    keys = {node: _key(node) for node, size in carried.items() if size < bucket_bytes}
    needs = dependencies(graph)
    groups = independent_groups(needs, keys, carried.__getitem__, bucket_bytes)
    buckets = [group for group in groups if len(group) > 1]
    if not buckets:
        return graph
    b = Rewriter(graph)
    for unit in regrouped(graph, needs, buckets):
        if len(unit) > 1 and unit[0] in keys:
            with b.naming(f"{unit[0].name}/bucket", unit[0].origin):
                _fuse(b, unit, mesh)
        else:
            for node in unit:
                b.keep(node)
    return b.result()


def _fusion_id(node: Node) -> int:
    """As in MindSpore, only equal ids are fused, and 0 never is."""
    return node.attrs.get("fusion", 1)


def _may_fuse(node: Node) -> bool:
    plain = node.attrs.get("format", "default") == "default"
    return node.op in (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER) and plain and _fusion_id(node) > 0


def _has_many_unlike_chunks(node: Node, mesh: Mesh) -> bool:
    """A chunk's place in the buffer has a term for each change in size from a member to the next.
    There is at most one if a static size is split along a single axis."""
    axes, boxes = node.attrs["axes"], (node.attrs["have"], node.attrs["want"])
    if node.op is ALL_REDUCE or prod(mesh[axis] for axis in axes) <= _MOST_TERMS:
        return False
    symbols = {name for box in boxes for extent in box.extents for name in symbols_in(extent)}
    return not symbols <= {str(coordinate(axis)) for axis in axes if len(axes) == 1}


def _key(node: Node) -> Hashable:
    # What the backward pass gathers again must not be kept from the forward pass on.
    forward = node.origin.phase == Phase.FORWARD
    group, reduction = node.attrs["axes"], node.attrs.get("reduction")
    return (
        node.op,
        group,
        reduction,
        node.inputs[0].dtype,
        _fusion_id(node),
        forward,
        node.origin.when,
    )


def _fuse(b: Rewriter, bucket: Group, mesh: Mesh) -> None:
    first = bucket[0]
    axes = first.attrs["axes"]
    haves, wants = (tuple(node.attrs[side] for node in bucket) for side in ("have", "want"))
    flat = b.apply(PACK, *b.tensors(node.inputs[0] for node in bucket))
    attrs = {**first.attrs, "fusion": _fusion_id(first), "rank_size": prod(mesh[a] for a in axes)}
    attrs["have"] = attrs["want"] = whole = whole_box(flat.shape)
    if first.op is ALL_GATHER:
        chunk = own_chunk(haves, mesh, axes)
        attrs |= {"have": chunk, "want": whole_box(chunk.global_shape)}
        _reassemble(b, bucket, b.apply(first.op, flat, **attrs), mesh)
        return
    if first.op is REDUCE_SCATTER:
        chunk = replace(own_chunk(wants, mesh, axes), factors=whole.factors)
        attrs |= {"want": chunk, "parts": tuple(zip(haves, wants, strict=True))}
    reduced = b.apply(first.op, flat, **attrs).value
    outputs = tuple(node.outputs[0] for node in bucket)
    shapes = {"shapes": tuple(value.shape for value in outputs)}
    b.keep(Node(first.name, UNPACK, (reduced,), outputs, shapes, first.origin))


def _reassemble(b: Rewriter, bucket: Group, gathered: Tensor, mesh: Mesh) -> None:
    """Of n tensors, piece `r * n + i` of the gathered buffer is tensor i from member r."""
    boxes = [of_each_member(node.attrs["have"], mesh, node.attrs["axes"]) for node in bucket]
    shapes = tuple(box.extents for member in zip(*boxes, strict=True) for box in member)
    pieces = tuple(piece.value for piece in b.apply(UNPACK, gathered, shapes=shapes))
    for index, node in enumerate(bucket):
        attrs = {"whole": node.attrs["want"], "pieces": boxes[index]}
        b.keep(replace(node, op=JOIN_RANKS, inputs=pieces[index :: len(bucket)], attrs=attrs))
