"""A recipe as constraints on a space, so that it is solved, priced and run like any plan.

The data axis splits the batch, and the context axis the positions. The tensor axis splits a
layer's inner features, which makes one product column-parallel and the next row-parallel. The
solver settles what is left: where sums are reduced, and how masks and tables are made.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ops.attention import ATTENTION
from opgraph.ops.experts import DISPATCH, EXPERT_PRODUCTS
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.structure.layers import layer_paths
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.sharding import Sharding
from strategy.recipe import Recipe
from strategy.space.factor_kinds import FactorKind, Limit, expert_places, factor_kinds
from strategy.space.meshes import AxisRoles
from strategy.space.space import Space


def _roles(recipe: Recipe) -> AxisRoles:
    """A degree of 1 has no axis in the recipe's mesh."""
    numbers = iter(range(4))
    outer, expert, context, tensor = ((next(numbers),) if n > 1 else () for n in recipe.axis_sizes)
    return AxisRoles(outer + expert, context, tensor, expert)


def _parts(choice: Sharding) -> tuple[int, bool]:
    """Among equals, state is cut into plain ranges, as other frameworks cut it."""
    return choice.parts, not choice.outputs[0].is_strided


def _spread(choice: Sharding) -> int:
    """The devices that hold different data. Terms of a sum may be added before it is reduced."""
    used = frozenset().union(*(layout.used for layout in choice.inputs + choice.outputs))
    return choice.outputs[0].count(list(used))


def _spread_by_expert(choice: Sharding) -> int:
    """Of an expert product's choices, the one in which the experts are split comes first."""
    stack = next(x for x in choice.inputs + choice.outputs if len(x.factors) == 3)
    return 2 * _spread(choice) + bool(stack.axes[0])


def _is_state(node: Node) -> bool:
    return node.op is ACCUMULATE or node.origin.phase == Phase.UPDATE


def recipe_limits(factored: FactoredGraph, recipe: Recipe) -> list[Limit]:
    graph, roles = factored.graph, _roles(recipe)
    of_data = _depending_on_data(graph)

    def over_replicas(choice: Sharding) -> int:
        layout = choice.outputs[0]
        return layout.count([axis for axis in sum(layout.axes, ()) if axis in roles.replicas])

    def of_activations(node: Node, kinds: Sequence[FactorKind]) -> Limit:
        is_sequential = recipe.sp and FactorKind.INNER not in kinds
        options = {
            FactorKind.BATCH: [roles.data],
            FactorKind.POSITION: [roles.context, *[roles.context + roles.tensor] * is_sequential],
            FactorKind.WIDTH: [],
            FactorKind.FUSED: [],
            FactorKind.INNER: [roles.tensor],
            FactorKind.EXPERT: [roles.expert],
        }
        axes = tuple(((), *options[kind]) for kind in kinds)
        if node.op in EXPERT_PRODUCTS:
            return Limit(axes, _spread_by_expert, expert_axes=(roles.expert,))
        if node not in of_data or not any(value.is_float for value in node.outputs):
            return Limit(axes)
        # The view of a gradient may take it as its neighbours have it on the tensor axis.
        is_free = node.op.view and node.origin.phase == Phase.BACKWARD
        return Limit(axes, over_replicas if is_free else _spread)

    def of_weights(node: Node, kinds: Sequence[FactorKind]) -> Limit:
        replicas = roles.expert_replicas if FactorKind.EXPERT in kinds else roles.replicas
        spread = replicas if recipe.zero >= (2 if node.op is ACCUMULATE else 1) else ()
        own = {FactorKind.INNER: roles.tensor, FactorKind.EXPERT: roles.expert}
        axes = tuple(((), spread, own.get(kind, ()), own.get(kind, ()) + spread) for kind in kinds)
        return Limit(axes, _parts if _is_state(node) else None, expert_axes=())

    def limit(node: Node, kinds: Sequence[FactorKind]) -> Limit:
        has_rows = not {FactorKind.BATCH, FactorKind.POSITION}.isdisjoint(kinds)
        found = (of_activations if has_rows and not _is_state(node) else of_weights)(node, kinds)
        return found._replace(frozen_axes=roles.replicas)

    return list(map(limit, graph.nodes, factor_kinds(factored)))


def _depending_on_data(graph: Graph) -> set[Node]:
    of_data = graph.depending_on(value.name for value in graph.inputs)
    return {node for node in graph.nodes if any(value.name in of_data for value in node.inputs)}


def recipe_holding(space: Space, recipe: Recipe) -> dict[int, list[int]]:
    """How state and saved activations may be held, in a space with `recipe_limits`.

    An activation stays split even if a reader gathers it, which is sequence parallelism's saving.
    """
    graph, roles, allowed = space.graph, _roles(recipe), {}
    of_experts = {name for name, _ in expert_places(space.factored)}
    forward = (node for node in _depending_on_data(graph) if node.origin.phase == Phase.FORWARD)
    activations = {value.name for node in forward for value in node.outputs if value.is_float}
    for name, (variable, port) in space.held.items():
        if name in activations or name in graph.weights:
            level = 0 if name in activations else 1 if graph.is_optimizer_state(name) else 3
            replicas = roles.expert_replicas if name in of_experts else roles.replicas
            parts = [
                prod(layout.splits)
                if recipe.zero >= level or layout.used.isdisjoint(replicas)
                else 0
                for layout in port.layouts
            ]
            most = [n for n, count in enumerate(parts) if count == max(parts)]
            plain = [n for n in most if not port.layouts[n].is_strided]
            allowed[variable] = plain if plain and name in graph.weights else most
    return allowed


def head_counts(factored: FactoredGraph) -> set[int]:
    """The heads of the keys in each attention, which are what tensor parallelism deals out."""
    graph, counts = factored.graph, set()
    of_data = _depending_on_data(graph)
    for node, factoring, kinds in zip(
        graph.nodes, factored.factorings, factor_kinds(factored), strict=True
    ):
        if node.op is ATTENTION:
            counts.add(node.inputs[1].shape[1])
        elif "Softmax" in (node.op.name, node.origin.composite) and node in of_data:
            sizes = [
                f.size
                for f, k in zip(factoring.factors, kinds, strict=True)
                if k is FactorKind.INNER
            ]
            counts.update(sizes[:1] if node.outputs[0].rank > 3 else ())
    return {count for count in counts if isinstance(count, int)}


def expert_counts(graph: Graph) -> set[int]:
    """The experts of each layer, which are what expert parallelism deals out."""
    return {evaluate(n.inputs[1].shape[0], graph.sizes) for n in graph.nodes if n.op is DISPATCH}


def position_counts(factored: FactoredGraph) -> set[int]:
    """The outermost positions of each product, which are what context parallelism deals out."""
    counts = set()
    for node, factoring, kinds in zip(
        factored.graph.nodes, factored.factorings, factor_kinds(factored), strict=True
    ):
        if node.op.product and not node.op.is_attention and node.origin.phase == Phase.FORWARD:
            pairs = zip(factoring.factors, kinds, strict=True)
            counts.add(prod(f.size for f, kind in pairs if kind is FactorKind.POSITION))
    return {evaluate(count, factored.graph.sizes) for count in counts}


def inner_sizes(factored: FactoredGraph) -> set[int]:
    """Of each product with a weight in a layer, the size that tensor parallelism splits."""
    graph, found = factored.graph, set()
    paths, of_data = layer_paths({n.origin.scope for n in graph.nodes}), _depending_on_data(graph)
    for node, factoring, kinds in zip(
        graph.nodes, factored.factorings, factor_kinds(factored), strict=True
    ):
        if (
            node.op.product
            and node.origin.phase == Phase.FORWARD
            and paths[node.origin.scope].layer
        ):
            pairs = zip(factoring.factors, kinds, strict=True)
            sizes = [factor.size for factor, kind in pairs if kind is FactorKind.INNER]
            if sizes and graph.producers.get(node.inputs[1].name) not in of_data:
                found.add(evaluate(prod(sizes), graph.sizes))
    return found
