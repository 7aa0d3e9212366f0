"""The meshes that a search tries, and what each axis of a three-axis mesh may split.

With one or two axes, any axis may split any factor. With three, that would give a node hundreds of
choices. So in all but small graphs the axes have the roles that practitioners give them: the first
splits the batch (data parallelism), the second positions (context parallelism), and the third
features (tensor parallelism). The stages of a pipeline are a fourth axis, outside the mesh.
"""

from __future__ import annotations

from collections.abc import Collection

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph
from opgraph.ops.micro_batches import MICRO_BATCH
from strategy.layouts.batch import Place, batch_size, batched_inputs, factor_places, linked_places
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Axes, Mesh

_FREE_AXES_UP_TO = 100
"""Nodes. In a larger graph, the axes of a three-axis mesh have roles."""
_DATA, _CONTEXT, _TENSOR = range(3)

_OF_BATCH = ((), (_DATA,))
_OF_POSITIONS = ((), (_CONTEXT,), (_CONTEXT, _TENSOR))
"""The last is Megatron's sequence parallelism."""
_OF_FEATURES = ((), (_TENSOR,))
_OF_STATE = (*_OF_FEATURES, (_DATA, _CONTEXT), (_TENSOR, _DATA, _CONTEXT))
"""Weights, gradients and optimizer state may be sharded among the devices that repeat them."""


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


def axis_roles(factored: FactoredGraph, mesh: Mesh) -> list[tuple[Collection[Axes], ...] | None]:
    """For each node, the axes that may split each of its factors. None allows any."""
    graph = factored.graph
    if len(mesh) < 3 or len(graph.nodes) <= _FREE_AXES_UP_TO:
        return [None] * len(graph.nodes)
    rows = [*batched_inputs(graph), *(n.outputs[0] for n in graph.nodes if n.op is MICRO_BATCH)]
    batch = linked_places(factored, ((value.name, 0) for value in rows))
    matrices = (name for name, weight in graph.weights.items() if weight.value.rank in (2, 4))
    features = linked_places(
        factored,
        ((name, n) for name in matrices for n in range(sum(map(len, factored.shapes[name])))),
    )

    def role(places: list[Place]) -> Collection[Axes]:
        if places and places[0] in batch:
            return _OF_BATCH
        return _OF_FEATURES if not places or places[0] in features else _OF_POSITIONS

    roles: list[tuple[Collection[Axes], ...] | None] = []
    for index in range(len(graph.nodes)):
        each = tuple(map(role, factor_places(factored, index)))
        is_of_weights = all(option is _OF_FEATURES for option in each)
        roles.append((_OF_STATE,) * len(each) if is_of_weights else each)
    return roles
