"""The least that each part of a model costs one device under a recipe, without compiling it.

A *part* is a layer, or what comes before or after the layers. The figures come from the table's
rows for one device. They assume that work splits perfectly, that only the collectives which the
recipe cannot do without are run, and that these overlap wherever they may.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Node, Phase, Section, Value
from opgraph.ops.attention import ATTENTION
from opgraph.ops.collectives import awaited
from opgraph.ops.experts import COMBINE, DISPATCH
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.record import nbytes
from opgraph.training.recompute import recomputed_name
from shardtune.planner.table import Table
from strategy.cost.collectives import collective_seconds, widest_group
from strategy.cost.gpu_job import TENSOR_OVERLAP
from strategy.cost.memory import COLUMN, Use
from strategy.layouts.batch import factor_places
from strategy.layouts.layout import Axes
from strategy.recipe import Recipe
from strategy.space.cutting import Blocks
from strategy.space.factor_kinds import FactorKind, expert_places, factor_kinds

SECONDS, LAUNCHING, KEPT, RISE = range(4)
"""The figures of one micro-batch: the device's seconds, the host's seconds, the bytes that are kept
for the backward pass, and the most bytes on top of those while the part runs."""
_POSITION, _INNER, _FIXED = 1, 2, 4
"""Bits that say by which kinds of factor, besides the batch, a node or a value can be split.
`_FIXED` is for a cost that no split reduces."""
_BITS = {FactorKind.POSITION: _POSITION, FactorKind.INNER: _INNER}
_CONTEXT, _TENSOR, REPLICAS = (1,), (2,), (0, 1)
"""Axes of `Recipe.degrees`."""
_EXPERT, _EXPERT_REPLICAS = (1,), (0, 2)
"""Axes of `Recipe.axis_sizes`."""


class OfWeights(NamedTuple):
    """Seconds, and then bytes."""

    accumulating: np.ndarray
    repeated: np.ndarray
    """The collectives of each micro-batch."""
    reducing: np.ndarray
    """Those that reduce gradients once a step."""
    gathering: np.ndarray
    """Those that gather weights before the first of several micro-batches."""
    updating: np.ndarray
    state: np.ndarray
    sums: np.ndarray
    """Of the gradients over micro-batches."""


class Shapes(NamedTuple):
    """The fields of a recipe that decide the shapes of its activations."""

    tp: int
    sp: bool
    cp: int
    ep: int
    rows: int

    @property
    def tokens(self) -> float:
        """What a device has to do, in whole rows."""
        return self.rows / (self.cp * self.tp)

    @classmethod
    def of(cls, recipe: Recipe) -> Shapes:
        return cls(recipe.tp, recipe.sp, recipe.cp, recipe.ep, recipe.micro_batch or 1)


def _parts(blocks: Blocks) -> list[int]:
    """The part of each of the graph's blocks."""
    starts = sorted({blocks.sequence[at] for at in blocks.layers})
    numbers = range(max(blocks.sequence) + 1)
    return [bisect_right(starts, n) if n < blocks.head else len(starts) + 1 for n in numbers]


class LeastCosts:
    def __init__(self, table: Table, policies: Sequence[str], devices: int, rows: int) -> None:
        """The table is that of the whole batch on one device. `policies` begins with `none`."""
        self._table, self.policies, self._devices, self._rows = table, policies, devices, rows
        self._graph, self.cost, blocks = table.space.graph, table.space.cost, table.blocks
        parts = _parts(blocks)
        self.layers = [parts[blocks.sequence[at]] for at in blocks.layers]
        """The part that stands for each layer of the model."""
        self.counts = np.bincount([0, *self.layers, len(set(self.layers)) + 1])
        self._one_hot = np.eye(len(self.counts))
        self._of_node = {name: self._one_hot[parts[n]] for name, n in blocks.of_nodes.items()}
        self._find_kinds()
        self._figures = np.array([self._read(table, each, self._bits, 1) for each in policies])
        self._find_weights(parts)
        self._summed = list(self._sums())
        starts = (table.row("none").blocks[blocks.sequence[at]] for at in blocks.layers[1:])
        self._crossing = min((sum(each.crossing[Section.FORWARD]) for each in starts), default=0)
        self._missed: dict[tuple[Shapes, int], np.ndarray] = {}
        self.of_rows, self.of_weights = cache(self._of_rows), cache(self._of_weights)
        self._modelled, self._collective = cache(self._model), cache(self._price)
        self._accumulating = cache(self._accumulate)

    def _find_kinds(self) -> None:
        factored, self._bits = self._table.space.factored, dict[str, int]()
        for index, kinds in enumerate(factor_kinds(factored)):
            self._bits[self._graph.nodes[index].name] = sum({_BITS.get(kind, 0) for kind in kinds})
            for kind, places in zip(kinds, factor_places(factored, index), strict=True):
                for name, _ in places:
                    self._bits[name] = self._bits.get(name, 0) | _BITS.get(kind, 0)
        self._bits |= {recomputed_name(name): bits for name, bits in self._bits.items()}

    def _read(
        self, table: Table, policy: str, bits: Mapping[str, int], contention: float
    ) -> np.ndarray:
        """A row's figures, by part and by bits. What has no bits counts as split in every way."""
        row, part, both = table.row(policy), _parts(table.blocks), _POSITION | _INNER
        figures, nodes = np.zeros((4, len(self.counts), 5)), row.candidate.program.graph.nodes
        hardware, background = self.cost.hardware, awaited(nodes)
        least = np.array([hardware.kernel_overhead, hardware.software.launch_cost])
        for index, node in enumerate(nodes):
            if node in row.on_activations and row.places.sections[index].is_repeated:
                exposed = contention if node.outputs[0].name in background else 1
                seconds = np.array([exposed * row.seconds[index], row.launching[index]])
                own, fixed = figures[:KEPT, part[row.places.blocks[index]]], seconds.clip(0, least)
                own[:, bits.get(node.origin.planned, both)] += seconds - fixed
                own[:, _FIXED] += fixed
        places = row.memory_places
        changes = np.zeros((len(places.blocks) + 2, 5))
        for block, column, *_, value in row.memory.allocations:
            is_activation = column in (COLUMN[Use.ACTIVATIONS], COLUMN[Use.TEMPORARIES])
            if is_activation and block.first >= 0 and places.sections[block.first].is_repeated:
                changes[[block.first, block.last + 1], bits.get(value, both)] += (
                    block.nbytes,
                    -block.nbytes,
                )
                if block.first < places.turn <= block.last:
                    owner = part[places.blocks[block.first]]
                    figures[KEPT, owner, bits.get(value, both)] += block.nbytes
        levels, running = changes.cumsum(axis=0)[:-2], np.take(part, places.running)
        for number, kept in enumerate(figures[KEPT].cumsum(axis=0)):
            # Where the layers end, the last of them may take more than the head.
            is_own = running >= number - 1 if number == len(self.counts) - 1 else running == number
            fullest = (levels.sum(axis=1) * is_own).argmax()
            figures[RISE, number] = levels[fullest] - kept
        return figures

    def _find_weights(self, parts: Sequence[int]) -> None:
        graph, row, count = self._graph, self._table.row("none"), len(self.counts)
        experts = {name for name, _ in expert_places(self._table.space.factored)}
        self._tensors: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(count))
        """How many weights of each kind the parts have."""
        self._state = np.zeros((2, count, 4))
        """Bytes, by whether they belong to experts, and by the level of ZeRO that shards them."""
        for name, weight in graph.weights.items():
            readers, stored = graph.consumers[name], graph.at_rest(name)
            part = min((self._of_node[node.name].argmax() for node in readers), default=0)
            state, size = (
                self._state[int(name in experts), part],
                evaluate(stored.size, graph.sizes),
            )
            if graph.is_optimizer_state(name):
                state[1] += size * stored.dtype.itemsize
                continue
            reads = len({node.origin.phase for node in readers} - {Phase.UPDATE})
            width = min(stored.dtype.itemsize, weight.value.dtype.itemsize)
            self._tensors[size, width, name in graph.gradients, reads, name in experts][part] += 1
            state[2] += 4 * size if name in graph.gradients else 0
            if reads > 1 or name not in graph.masters:  # Else its rounded copy is soon freed.
                state[3] += size * stored.dtype.itemsize
        nodes = row.candidate.program.graph.nodes
        updates = [node.origin.phase == Phase.UPDATE for node in nodes]
        seconds = np.multiply(row.seconds, updates)
        self._updating = np.bincount(np.take(parts, row.places.blocks), seconds, count)

    def _sums(self) -> Iterator[tuple[Node, Value]]:
        """The activations that tensor parallelism must reduce. Sums that meet are reduced once."""
        pending: set[Value] = set()
        for node in self._graph.nodes:
            read, result = pending.intersection(node.inputs), node.outputs[0]
            passes = node.op.view or node.op.name in ("Add", "Mul", "Cast")
            if read and not passes:
                pending -= read
                yield from ((node, value) for value in read)
            contracts = node.op.product and self._bits[node.name] & _INNER
            if (contracts and self._bits.get(result.name) == _POSITION) or (read and passes):
                pending.add(result)

    def _price(self, degrees: tuple[int, ...], axes: Axes, op: str, size: float) -> float:
        """`size` is that of the whole tensor. Smaller ones than a bucket may share its latency."""
        members, bucket = prod(degrees[axis] for axis in axes), self._table.rewrites.bucket_bytes
        if members == 1:
            return 0.0
        if axes[0] == 0 and size < bucket:
            return size / bucket * self._collective(degrees, axes, op, bucket)
        hardware = self.cost.hardware
        group = widest_group(degrees, axes, self._devices, hardware.devices_per_domain)
        have, want = (
            size / members if op == each else size for each in ("AllGather", "ReduceScatter")
        )
        return collective_seconds(hardware, op, group, have, want, 0)

    def contention(self, degrees: tuple[int, ...], axes: Axes) -> float:
        """The share of a collective's time that it costs even in the background."""
        hardware = self.cost.hardware
        if not (hardware.overlaps and "overlap" in self._table.rewrites.passes):
            return 1.0
        group = widest_group(degrees, axes, self._devices, hardware.devices_per_domain)
        return min(1.0, hardware.contention(group.hosts > 1))

    def _shares(self, shapes: Shapes) -> np.ndarray:
        """The share of the whole batch's figures that a device has, for each value of the bits."""
        tp, sp, cp, _, rows = shapes
        splits = np.array([1, cp * (tp if sp else 1), tp, cp * tp])
        return np.append(rows / self._rows / splits, 1)

    def hop(self, recipe: Recipe) -> float:
        """The seconds in which a micro-batch goes from a stage to the next."""
        link, share = self.cost.stage_link(recipe.mesh, 0, 1), self._shares(Shapes.of(recipe))
        return link.latency + self._crossing * share[_POSITION] / link.bandwidth

    def _traffic(self, shapes: Shapes) -> Iterator[tuple[Node, float]]:
        """The seconds of the collectives on activations, each with a node of its part."""
        (tp, _, cp, ep, _), degrees = shapes, (1, shapes.cp, shapes.tp)
        rows = shapes.rows / self._rows

        def size(value: Value) -> float:
            return rows * nbytes(value.at(self._graph.sizes))

        hiding = 1 - TENSOR_OVERLAP if self.cost.hardware.software.tensor_overlap else 1
        for node, value in self._summed if tp > 1 else ():
            whole, half = (
                self._collective(degrees, _TENSOR, op, size(value) / cp)
                for op in ("AllReduce", "AllGather")
            )
            exposed = 1 if node.origin.phase == Phase.FORWARD else self.contention(degrees, _TENSOR)
            yield node, exposed * min(whole, 2 * hiding * half)
        times = 6 if self._graph.gradients else 2  # Keys and values: gathered twice, reduced once.
        for node in self._graph.nodes if cp * ep > 1 else ():
            if node.op is ATTENTION:
                each = self._collective(degrees, _CONTEXT, "AllGather", size(node.inputs[1]) / tp)
                yield node, times * each * self.contention(degrees, _CONTEXT)
            elif node.op in (DISPATCH, COMBINE) and ep > 1:
                tokens = node.outputs[0] if node.op is COMBINE else node.inputs[0]
                slots, width = (evaluate(x.shape[1], {}) for x in (node.inputs[2], tokens))
                sent, mesh = size(tokens) * slots * self.cost.imbalance / cp, (1, ep, cp, tp)
                each = self.cost.trip(mesh, _EXPERT, (3,), sent, slots, width)
                hides = self._table.rewrites.overlaps_experts and node.origin.phase != Phase.FORWARD
                yield node, each * (self.contention(mesh, _EXPERT) if hides else 1)

    def _model(self, shapes: Shapes) -> np.ndarray:
        figures = self._figures @ self._shares(shapes)
        figures[1:, :KEPT] -= figures[0, :KEPT]
        for node, seconds in self._traffic(shapes):
            figures[0, SECONDS] += seconds * self._of_node[node.name]
        return figures

    def learn(self, recipe: Recipe, table: Table, policy: str) -> None:
        """A row that was compiled shows by how much the model is too low for its shapes."""
        shapes, number = Shapes.of(recipe), self.policies.index(policy)
        if (shapes, number) not in self._missed:
            contention = min(self.contention(recipe.degrees, axes) for axes in (_CONTEXT, _TENSOR))
            actual = self._read(table, policy, {}, contention).sum(axis=-1)
            if number:
                actual[:KEPT] -= self._read(table, "none", {}, contention)[:KEPT].sum(axis=-1)
            self._missed[shapes, number] = actual - self._modelled(shapes)[number]
            self.of_rows.cache_clear()

    def _of_rows(self, shapes: Shapes) -> np.ndarray:
        """The figures of a micro-batch, by policy and part. A policy has the seconds that it adds.

        What the model missed for other shapes carries over if they have the same expert
        parallelism, and split each row no more. With fewer tokens, a miss shrinks at most in
        proportion. With more, kernels may gain on the model, but launches and bytes cannot.
        """
        modelled = self._modelled(shapes)
        missed = np.zeros_like(modelled)
        for (known, number), each in self._missed.items():
            is_alike = known.ep == shapes.ep and (known.sp == shapes.sp or known.tp == 1)
            if is_alike and known.tp <= shapes.tp and known.cp <= shapes.cp:
                share = shapes.tokens / known.tokens
                carried = each * (share if share <= 1 else np.c_[[0, 1, 1, 1]])
                is_more = (carried - missed[number]) @ self.counts > 0
                missed[number, is_more] = carried[is_more]
        return modelled + missed

    def _of_weights(
        self, degrees: tuple[int, ...], ep: int, zero: int, accumulates: bool
    ) -> np.ndarray:
        """The fields of `OfWeights`, by part."""
        (dp, cp, tp), software = degrees, self.cost.hardware.software
        splits = np.array([dp * cp * tp if zero >= level else tp for level in range(4)])
        shards = np.array([splits, np.maximum(splits, ep * tp)])
        state = (self._state / shards[:, None]).sum(axis=0).T
        times = (*np.zeros((4, len(self.counts))), self._updating / shards[1, 1])
        found = OfWeights._make([*times, state[1] + state[3], state[2]])
        for (size, width, is_trained, reads, is_expert), counts in self._tensors.items():
            group = ((dp // ep, ep, cp, tp), _EXPERT_REPLICAS) if is_expert else (degrees, REPLICAS)
            local = size / (ep * tp if is_expert else tp)
            gathering = counts * self._collective(*group, "AllGather", local * width)
            if zero == 3:
                found.repeated[:] += reads * gathering
            elif zero and is_trained:
                (found.gathering if accumulates else found.repeated)[:] += gathering
            if is_trained:
                wide = 4 if accumulates and zero < 2 else width
                wide = min(wide, 2) if software.narrow_gradients else wide
                op = "ReduceScatter" if zero else "AllReduce"
                reducing = counts * self._collective(*group, op, local * wide)
                (found.repeated if zero >= 2 else found.reducing)[:] += reducing
            if is_trained and accumulates:
                own = -(-size // int(shards[int(is_expert), 2]))
                found.accumulating[:] += counts * self._accumulating(own, width)
        return np.array(found)

    def _accumulate(self, size: int, width: int) -> float:
        """With fused kernels, a product adds to the sum as it writes its result."""
        hardware = self.cost.hardware
        if hardware.software.fused_kernels:
            return 4 * size / hardware.memory_bandwidth
        term, total = (Value("", np.dtype(f"f{n}"), (size,)) for n in (width, 4))
        return self.cost.kernel(Node("", ACCUMULATE, (term,), (total,), {"dtype": "float32"}), {})
