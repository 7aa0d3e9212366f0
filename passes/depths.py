"""Carries a plan from one depth of a folded model to another, such as the whole model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from opgraph.ir.graph import Graph, Node, Phase
from opgraph.structure.chunks import in_chunks, main_nodes
from opgraph.structure.folding import LayerGroup, Stack
from opgraph.training.recompute import Recomputation, recomputable_layers
from opgraph.training.step import Training
from passes.variants import StepVariants
from strategy.plan import Plan, Rewrites, Variant, recomputing
from strategy.space.cutting import layer_starts

_FEW_CUTS = 2
"""With no more cuts than this, the layers beside each stand alone. A folded layer then has
neighbours in its chunk, and the job shows what the collectives of one hide behind the next."""


class DeepModel:
    """The steps of a model at every depth to which it may be folded.

    The rewrites of its plans count in the layers of the whole model.
    """

    def __init__(self, stack: Stack, training: Training | None, dtype: str) -> None:
        self.stack, self._training, self._dtype = stack, training, dtype
        self._variants: dict[int, StepVariants] = {}
        self._marked = cache(stack.marked)

    def variants(self, depth: int) -> StepVariants:
        if depth not in self._variants:
            model = self.stack.folded(depth)
            self._variants[depth] = StepVariants(model, self._training, self._dtype)
        return self._variants[depth]

    def shallowest(self, variant: Variant) -> Graph:
        groups = tuple(self.stack.groups())
        return self._marked(self.variants(len(groups)).graph(variant), groups)

    def stage_layers(self, rewrites: Rewrites) -> list[list[int]]:
        """The numbers of each stage's layers."""
        chunks = list(pairwise((0, *rewrites.layer_cuts, len(self.stack))))
        return [
            [layer for low, high in chunks[stage :: rewrites.stages] for layer in range(low, high)]
            for stage in range(rewrites.stages)
        ]

    def folded(self, source: Plan, rewrites: Rewrites) -> Plan:
        """The plan with the shardings of `source`, and the fewest layers that show `rewrites`."""
        again = self._recomputed(rewrites)
        changes = [n for n in range(1, len(self.stack)) if (n in again) != (n - 1 in again)]
        cuts = rewrites.layer_cuts
        if len(cuts) <= _FEW_CUTS:
            cuts = tuple(cut + side for cut in cuts for side in (-1, 0, 1))
        elif _is_chain(source.graph):
            # Neighbouring chunks within one group become one. See `deal_chunks.py`.
            firsts = [group.first for group in self.stack.groups(changes)]
            around = zip((0, *cuts), cuts, (*cuts[1:], len(self.stack)), strict=False)
            cuts = tuple(cut for a, cut, b in around if any(a < first < b for first in firsts))
        return self._at_depth(source, rewrites, self.stack.groups([*cuts, *changes]))

    def unfolded(self, plan: Plan) -> Plan:
        return self._at_depth(plan, plan.rewrites, self.stack.groups(range(len(self.stack))))

    def counterparts(self, source: Graph, target: Graph) -> list[int]:
        """For each node of `target`, the position in `source` of the node that stands for it."""
        firsts = sorted({node.origin.layers[0] for node in source.nodes if node.origin.layers})
        of_layer = [a for a, b in pairwise([*firsts, len(self.stack)]) for _ in range(a, b)]
        positions = {key: at for at, key in enumerate(self._keys(source, lambda first: first))}
        return [positions[key] for key in self._keys(target, of_layer.__getitem__)]

    def _keys(self, graph: Graph, stand_in: Callable[[int], int]) -> Iterator[Hashable]:
        """Tells apart the nodes of a layer, in a way that does not depend on the graph's depth."""
        seen: Counter[Hashable] = Counter()
        for node in graph.nodes:
            origin, types = node.origin, tuple(value.type for value in node.inputs + node.outputs)
            work = self.stack.role(node), origin.phase, node.op, types
            seen[origin.layers, work] += 1
            layer = stand_in(origin.layers[0]) if origin.layers else None
            yield layer, work, seen[origin.layers, work]

    def _recomputed(self, rewrites: Rewrites) -> set[int]:
        pairs = zip(self.stage_layers(rewrites), rewrites.recomputed_layers, strict=False)
        return {layer for layers, count in pairs for layer in layers[:count]}

    def _at_depth(self, source: Plan, rewrites: Rewrites, groups: Sequence[LayerGroup]) -> Plan:
        graph = self.stack.marked(self.variants(len(groups)).graph(rewrites.variant), groups)
        starts = layer_starts(graph) if rewrites.layer_cuts else ()
        cuts = tuple(node.name for node in starts if node.origin.layers[0] in rewrites.layer_cuts)
        graph = in_chunks(graph, cuts)
        places = self.counterparts(source.graph, graph)
        shardings = {
            n.name: source.shardings[at] for n, at in zip(graph.nodes, places, strict=True)
        }
        held = {v.name: source.held[v.name] for v in graph.arguments if v.name in source.held}
        for node, at in zip(graph.nodes, places, strict=True):
            other = source.graph.nodes[at]
            for value, twin in zip(
                node.inputs + node.outputs, other.inputs + other.outputs, strict=True
            ):
                is_own = value in node.outputs or value.name not in graph.producers
                if is_own and twin.name in source.held:
                    held[value.name] = source.held[twin.name]
        chosen = self._recomputation(graph, rewrites)
        return recomputing(
            graph, chosen, source.mesh, shardings, held, replace(rewrites, cuts=cuts)
        )

    def _recomputation(self, graph: Graph, rewrites: Rewrites) -> Recomputation:
        if not (again := self._recomputed(rewrites)):
            return Recomputation()
        chosen = {node.name for node in graph.nodes if _is_among(node, again)}
        layers = recomputable_layers(graph, rewrites.recompute)
        return Recomputation.of_all([layer for layer in layers if layer.nodes <= chosen])


def _is_chain(graph: Graph) -> bool:
    """Whether the folded layers share no trained weight, and get what depends on both the data
    and a weight only from the layers beside them."""
    main = main_nodes(graph)
    for node in (node for node in main if node.origin.copies > 1):
        first, count = node.origin.layers
        for value in node.inputs:
            if (maker := graph.producers.get(value.name)) in main and maker:
                start, length = maker.origin.layers or (-1, 0)
                if start > first + count or start + length < first:
                    return False
    readers = ({node.origin.layers for node in graph.consumers[name]} for name in graph.gradients)
    return not any(len(each) > 1 and any(each) for each in readers)


def _is_among(node: Node, layers: set[int]) -> bool:
    is_forward = node.origin.phase == Phase.FORWARD
    return is_forward and bool(node.origin.layers) and node.origin.layers[0] in layers
