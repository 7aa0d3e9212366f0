"""The meshes that a search tries, and what each axis of a three-axis mesh may split.

With one or two axes, any axis may split any factor. With three, that would give a node hundreds of
choices. So in all but small graphs the axes have the roles that practitioners give them: the first
splits the batch (data parallelism), the second positions (context parallelism), and the third
features (tensor parallelism). The stages of a pipeline are a fourth axis, outside the mesh.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph
from strategy.layouts.batch import batch_size, batched_inputs
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Axes, Mesh
from strategy.space.factor_kinds import FactorKind, Limit, expert_places, factor_kinds

_FREE_AXES_UP_TO = 100
"""Nodes. In a larger graph, the axes of a three-axis mesh have roles."""


class AxisRoles(NamedTuple):
    """The mesh axes that each kind of parallelism has."""

    data: Axes
    context: Axes
    tensor: Axes
    expert: Axes = ()
    """Some of the data axes."""

    @property
    def replicas(self) -> Axes:
        """The axes along which devices would hold the same weights, if they did not shard them."""
        return self.data + self.context

    @property
    def expert_replicas(self) -> Axes:
        """The same for the weights of experts."""
        return tuple(axis for axis in self.replicas if axis not in self.expert)

    def options(self, kind: FactorKind, kinds: Sequence[FactorKind]) -> list[Axes]:
        """For one of a node's factors. Weights, gradients and optimizer state may be sharded among
        the devices that repeat them."""
        if {FactorKind.BATCH, FactorKind.POSITION}.isdisjoint(kinds):
            spread = self.expert_replicas if FactorKind.EXPERT in kinds else self.replicas
            own = self.expert if kind is FactorKind.EXPERT else self.tensor
            return [(), own, spread, own + spread]
        if kind is FactorKind.POSITION:  # The last is sequence parallelism.
            return [(), self.context, self.context + self.tensor]
        return [(), self.data if kind is FactorKind.BATCH else self.tensor]


_USUAL_ROLES = AxisRoles((0,), (1,), (2,))
_ROLES_WITH_EXPERTS = {
    3: [_USUAL_ROLES._replace(expert=(0,)), AxisRoles((0, 1), (), (2,), (1,))],
    4: [AxisRoles((0, 1), (2,), (3,), (1,))],
}
"""By the number of axes. The experts may have a data axis of their own."""


def meshes(graph: Graph, devices: int, devices_per_host: int) -> list[Mesh]:
    """The meshes to search, the most promising first. Within a host their order is no matter."""
    divisors = [count for count in range(2, devices) if devices % count == 0]
    found: list[Mesh] = [(count, devices // count) for count in divisors]
    if devices_per_host < devices:
        found.sort(key=lambda mesh: abs(mesh[1] - devices_per_host))
        found.append((devices,))
    else:
        found = [(devices,), *(mesh for mesh in found if mesh[0] <= mesh[1])]
    if len(graph.nodes) <= _FREE_AXES_UP_TO:
        return [*found, *[(2, 2, 2)] * (devices == 8)]
    rows = evaluate(batch_size(graph), graph.sizes)
    three = _with_context(devices, devices_per_host, rows) if _has_positions(graph) else []
    # With fewer rows than hosts, two axes would have to split features between hosts.
    return [*three, *found] if rows * devices_per_host < devices else [*found, *three]


def _has_positions(graph: Graph) -> bool:
    """Whether the inputs are sequences or images, and not plain feature vectors."""
    return any(value.rank > (2 if value.is_float else 1) for value in batched_inputs(graph))


def _with_context(devices: int, devices_per_host: int, rows: int) -> list[Mesh]:
    """For the widest and the narrowest tensor axis within a host, the mesh with the least context
    parallelism that leaves a row for each place on the data axis."""
    found: dict[int, Mesh] = {}
    for tensor in range(min(devices_per_host, devices), 1, -1):
        for data in range(2, min(rows, devices // (2 * tensor)) + 1):
            if devices % (tensor * data) == 0:
                found[tensor] = data, devices // (tensor * data), tensor
    options = list(found.values())
    return list(dict.fromkeys(options[:1] + options[-1:]))


def axis_roles(factored: FactoredGraph, mesh: Mesh) -> list[Limit]:
    """For each node, the axes that may split each of its factors."""
    count = len(factored.graph.nodes)
    if len(mesh) < 3 or count <= _FREE_AXES_UP_TO:
        return [Limit()] * count

    readings = _ROLES_WITH_EXPERTS[len(mesh)] if expert_places(factored) else [_USUAL_ROLES]

    def limit(kinds: Sequence[FactorKind]) -> Limit:
        axes = (frozenset(a for each in readings for a in each.options(k, kinds)) for k in kinds)
        return Limit(tuple(axes), expert_axes=tuple(each.expert for each in readings))

    return list(map(cache(limit), factor_kinds(factored)))
