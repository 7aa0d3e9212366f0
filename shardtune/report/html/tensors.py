"""Pictures of how the inputs and the largest weights are cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from opgraph.ir.box import coordinates
from opgraph.ir.dims import concrete, evaluate
from opgraph.ir.graph import Node, Phase
from shardtune.models.parameters import parameter_of
from shardtune.report.explain import fold, modules_of
from shardtune.report.stages import stages_of_modules
from strategy.layouts.layout import Layout
from strategy.plan import Plan

_MOST_TENSORS, _MOST_TILES = 12, 256


class Picture(NamedTuple):
    name: str
    caption: str
    tiles: list[tuple[float, float, float, float, list[int]]]
    """Top, height, left and width as shares of the tensor, and the ranks that hold the tile."""


def _runs(sizes: tuple[int, ...], starts: tuple[int, ...], extents: tuple[int, ...]) -> list:
    """The ranges of a dimension that a box of its factors covers, as shares of it."""
    held = np.zeros(sizes, np.int8)
    held[tuple(slice(at, at + extent) for at, extent in zip(starts, extents, strict=True))] = 1
    edges = np.flatnonzero(np.diff(held.ravel(), prepend=0, append=0)) / max(held.size, 1)
    return [(float(start), float(end - start)) for start, end in edges.reshape(-1, 2)]


def _picture(name: str, layout: Layout, sizes: dict[str, int], stages: Sequence[int]) -> Picture:
    """Of the dimensions, two are drawn: those that are split, before the others."""
    caption = f"{list(concrete(layout.box.global_shape, sizes))}, {layout}"
    if prod(layout.mesh) > _MOST_TILES:
        return Picture(name, f"{caption}; too many devices to draw", [])
    shown = sorted(sorted(range(len(layout.factors)), key=lambda d: layout.splits[d] == 1)[:2])
    holders: dict[tuple[float, float, float, float], list[int]] = {}
    for rank in range(prod(layout.mesh)):
        box = layout.box.at({**sizes, **coordinates(layout.mesh, rank)})
        sides = [[(0.0, 1.0)]] * (2 - len(shown))
        for dim in shown:
            first = sum(map(len, box.factors[:dim]))
            part = slice(first, first + len(box.factors[dim]))
            shapes = box.factors[dim], box.starts[part], box.extents[part]
            sides.append(_runs(*(concrete(shape, {}) for shape in shapes)))
        for tile in ((*rows, *columns) for rows in sides[0] for columns in sides[1]):
            holders.setdefault(tile, []).extend(n * prod(layout.mesh) + rank for n in stages)
    tiles = [(*tile, sorted(ranks)) for tile, ranks in holders.items()]
    if len(tiles) > _MOST_TILES:
        return Picture(name, f"{caption}; too finely cut to draw", [])
    drawn = f"; dimensions {shown[0]} and {shown[1]}" if len(layout.factors) > 2 else ""
    return Picture(name, caption + drawn, tiles)


def _readers(plan: Plan, name: str) -> Iterator[Node]:
    """The forward nodes that read an input or a weight, past those that only convert or cut it."""
    for node in plan.graph.consumers[name]:
        if node.origin.phase == Phase.FORWARD:
            yield node
            if len(node.inputs) == 1:
                yield from _readers(plan, node.outputs[0].name)


def pictures(plan: Plan) -> list[Picture]:
    """A weight of a shortened graph stands for those of all layers that repeat its own."""
    graph, modules, count = plan.graph, modules_of(plan.graph), plan.rewrites.stages
    stages_of = stages_of_modules(plan, modules) if count > 1 else {}

    def stages(name: str, layer: str = "") -> tuple[int, ...]:
        if plan.repeats:
            units = [layer] if layer else [modules[node.name] for node in _readers(plan, name)]
            found = {stage for unit in units for stage in stages_of.get(unit, ())}
        else:
            found = {
                node.origin.chunk % count for node in _readers(plan, name) if len(node.inputs) > 1
            }
        return tuple(sorted(found)) or (0,)

    weights = [name for name in graph.weights if not graph.is_optimizer_state(name)]
    weights.sort(key=lambda name: -evaluate(graph.values[name].size, {}))
    placed = {value.name: (plan.held[value.name], stages(value.name)) for value in graph.inputs[:2]}
    for name in weights:
        parameter = parameter_of(graph, name)
        for each in plan.repeats.modules(parameter.name if parameter else name):
            placed[each] = plan.held[name], stages(name, plan.repeats.layer_of(each))
    groups = fold(placed)
    # Of a weight that every stage has, the first and the last stage show the pattern.
    ends = [(label, names) for label, names in groups if {0, count - 1} & {*placed[names[0]][1]}]
    return [
        _picture(label, placed[names[0]][0], dict(graph.sizes), placed[names[0]][1])
        for label, names in (groups if len(groups) <= _MOST_TENSORS else ends)[:_MOST_TENSORS]
    ]
