"""Plans that no solver chose, and programs that only move a tensor between two layouts."""

from dataclasses import replace

import numpy as np

from opgraph.ir.box import group_of
from opgraph.ops.collectives import COLLECTIVES
from passes.lower import lower
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan
from tests.support.samples import one_node


def picked_plan(space, pick):
    """The plan in which `pick(options)` chooses each sharding and each held layout."""
    held = {name: pick(end.port.layouts) for name, end in space.held.items()}
    return Plan(space.graph, space.mesh, tuple(map(pick, space.choices)), held)


def collectives(program):
    return [node for node in program.graph.nodes if node.op in COLLECTIVES]


def layout(mesh, shape, *axes, pending=(), reduction="sum"):
    """A tuple in `shape` is a dimension with several factors. `axes` has an entry per factor."""
    factors = tuple(dim if isinstance(dim, tuple) else (dim,) for dim in shape)
    return Layout(mesh, factors, axes, pending, reduction)


def replicas(each, rank):
    """The ranks that hold the same data as `rank`: MindSpore's mirror group."""
    return group_of(each.mesh, [a for a in range(len(each.mesh)) if a not in each.used], rank)


def terms_for(source, dtype="float32"):
    """One different term for each part of the pending reduction, stacked on a first axis."""
    shape = source.count(source.pending), *source.box.global_shape
    return np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)


def moving_program(source, target, terms):
    """Reduces input `x`, which is like `terms`, into `source`, and leaves `y0` in `target`."""

    def stacked(each, count, axes):
        return replace(each, factors=((count,), *each.factors), axes=(axes, *each.axes))

    graph = one_node(f"Reduce{source.reduction.title()}", {"x": terms}, axes=[0])
    placed = stacked(source.with_pending(()), len(terms), source.pending)
    sharding = Sharding((placed,), (stacked(source, 1, ()),))
    held = {"x": placed, graph.outputs["y0"].name: stacked(target, 1, ())}
    return lower(Plan(graph, source.mesh, (sharding,), held))


def move(group, source, target, terms):
    """Each rank's box and shard of the result."""
    group.load(moving_program(source, target, terms), {})
    return group.run({"x": terms}, {})[0][0]["y0"]


def assert_moves(group, source, target, dtype="float32"):
    terms = terms_for(source, dtype)
    whole = getattr(terms, source.reduction)(axis=0, keepdims=True).astype(dtype)
    for box, shard in move(group, source, target, terms):
        np.testing.assert_array_equal(shard, box.take(whole), strict=True)
