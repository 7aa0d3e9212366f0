"""The least time and memory that a recipe can take, without solving or compiling it.

The bounds come from the table's row for one device. They assume that work splits perfectly, that
only the collectives which the recipe cannot do without are run, and that these overlap wherever
they may. A bound only decides when a recipe is priced, and is never stored or shown.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Node, Phase, Section, Value
from opgraph.ops.attention import ATTENTION
from opgraph.ops.experts import COMBINE, DISPATCH
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.record import nbytes
from opgraph.structure.chunks import main_nodes
from shardtune.planner.rows import Call, Kind
from shardtune.planner.table import Table
from strategy.cost.collectives import collective_seconds, widest_group
from strategy.cost.gpu_job import TENSOR_OVERLAP
from strategy.cost.memory import COLUMN, Use
from strategy.layouts.batch import factor_places
from strategy.layouts.layout import Axes
from strategy.plan import Rewrites
from strategy.recipe import Recipe
from strategy.space.cutting import Blocks, even_shares
from strategy.space.factor_kinds import FactorKind, expert_places, factor_kinds

_FRONT, _LAYERS, _HEAD = range(3)
"""Every figure is kept for these parts of the model, since no pipeline can spread the ends."""
_POSITION, _INNER = 1, 2
"""Bits that say by which kinds of factor, besides the batch, a node or a value can be split."""
_BITS = {FactorKind.POSITION: _POSITION, FactorKind.INNER: _INNER}
_CONTEXT, _TENSOR, _REPLICAS = (1,), (2,), (0, 1)
"""Axes of `Recipe.degrees`."""
_EXPERT, _EXPERT_REPLICAS = (1,), (0, 2)
"""Axes of `Recipe.axis_sizes`."""
_BACKWARD_SHARE = 3 / 4
"""The most of a micro-batch's time that its backward pass takes, with a forward one recomputed."""


class Bound(NamedTuple):
    seconds: float
    balanced_seconds: float
    """If the pipeline may be cut anywhere."""
    peak: float
    recomputed_peak: float
    """A stage that recomputes all layers still holds their inputs, and the activations of one
    layer or of the head."""


class _OfWeights(NamedTuple):
    """Seconds, and then bytes, for each part of the model."""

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


class LowerBounds:
    def __init__(self, table: Table, rewrites: Rewrites, devices: int, rows: int) -> None:
        """The table is that of the whole batch on one device, with a recipe's `rewrites`."""
        self._table, self._rewrites, self._devices, self._rows = table, rewrites, devices, rows
        self._graph, self._cost, blocks = table.space.graph, table.space.cost, table.blocks
        self._layers, self._counts = len(blocks.layers), np.bincount(blocks.sequence)
        self._part = _parts(blocks)
        self._routers = [node for node in self._graph.nodes if node.op in (DISPATCH, COMBINE)]
        self._find_kinds()
        self._add_work()
        self._add_memory()
        self._state_totals = self._state.sum(axis=0).tolist()
        self._expert_totals = self._of_experts.sum(axis=0).tolist()
        self._summed = list(self._sums())
        self._attention = [node for node in self._graph.nodes if node.op is ATTENTION]
        self._accumulating = cache(self._accumulating_anew)
        self._missed: dict[tuple[int, bool], dict[Recipe, np.ndarray]] = defaultdict(dict)
        self._filling = cache(self._filling_anew)
        self._of_rows, self._of_weights = cache(self._of_rows_anew), cache(self._of_weights_anew)
        self._policy, self._collective = cache(self._policy_anew), cache(self._collective_anew)

    def _find_kinds(self) -> None:
        factored, self._bits = self._table.space.factored, dict[str, int]()
        self._contracting: set[Node] = set()
        for index, (node, kinds) in enumerate(
            zip(self._graph.nodes, factor_kinds(factored), strict=True)
        ):
            self._bits[node.name] = sum({_BITS.get(kind, 0) for kind in kinds})
            for kind, places in zip(kinds, factor_places(factored, index), strict=True):
                for name, _ in places:
                    self._bits[name] = self._bits.get(name, 0) | _BITS.get(kind, 0)
            if node.op.product and FactorKind.INNER in kinds:
                self._contracting.add(node)

    def _add(self, totals: np.ndarray, block: int, name: str, amount: float) -> None:
        """Whatever is not known to stay whole counts as split in every way."""
        bits = self._bits.get(name, _POSITION | _INNER)
        totals[self._part[block], bits] += self._counts[block] * amount

    def _add_work(self) -> None:
        row, overhead = self._table.row("none"), self._cost.hardware.kernel_overhead
        main = {node.name for node in main_nodes(self._graph)}
        self._work, self._fixed, self._update = np.zeros((3, 4)), np.zeros(3), np.zeros(3)
        self._seconds: dict[str, float] = defaultdict(float)
        nodes = row.candidate.program.graph.nodes
        for node, block, seconds in zip(nodes, row.places.blocks, row.seconds, strict=True):
            part, count, name = self._part[block], self._counts[block], node.origin.planned
            if node.origin.phase == Phase.UPDATE:
                self._update[part] += count * seconds
            elif name in main:
                self._seconds[name] += max(0, seconds - overhead)
                self._add(self._work, block, name, max(0, seconds - overhead))
                self._fixed[part] += count * min(seconds, overhead)
        self._launching, each = np.zeros(3), np.zeros(len(row.blocks))
        for costs in row.blocks:
            calls = [Call(*costs.calls[s].table.T) for s in (Section.FORWARD, Section.BACKWARD)]
            launching = sum(part.launch[part.is_main > 0].sum() for part in calls)
            self._launching[self._part[costs.number]] += self._counts[costs.number] * launching
            each[costs.number] = sum(part.seconds.sum() for part in calls)
        blocks = self._table.blocks
        total, ends = (
            np.cumsum([0, *each[blocks.sequence]]),
            [*blocks.layers, -1 - self._part.count(_HEAD)],
        )
        layers = np.diff(total[ends])
        self._lightest = layers.min() / layers.sum() if layers.sum() else 0.0
        """The share of the layers' work that the lightest one has."""
        starts = (row.blocks[blocks.sequence[at]] for at in blocks.layers[1:])
        self._crossing = min((sum(each.crossing[Section.FORWARD]) for each in starts), default=0)
        """The fewest bytes that go from a layer to the next."""

    def _add_memory(self) -> None:
        """Activations count as they are when the backward pass begins."""
        row, graph, of_nodes = self._table.row("none"), self._graph, self._table.blocks.of_nodes
        places, self._kept = row.memory_places, np.zeros((3, 4))
        for each in row.memory.allocations:
            is_activation = each.column in (COLUMN[Use.ACTIVATIONS], COLUMN[Use.TEMPORARIES])
            if is_activation and 0 <= each.block.first <= places.turn <= each.block.last:
                self._add(
                    self._kept, places.blocks[each.block.first], each.value, each.block.nbytes
                )
        self._state = np.zeros((3, 4))
        """Bytes, by the level of ZeRO that shards them."""
        self._of_experts = np.zeros((3, 4))
        """Those of them that belong to experts."""
        experts = {name for name, _ in expert_places(self._table.space.factored)}
        self._tensors: Counter[tuple[int, int, int, bool, int, bool]] = Counter()
        """Weights by their part, elements, bytes for each, being trained, passes that read, and
        belonging to experts."""
        for name, weight in graph.weights.items():
            block = min((of_nodes[node.name] for node in graph.consumers[name]), default=0)
            part, count, stored = self._part[block], self._counts[block], graph.at_rest(name)
            state = np.zeros(4)
            state[1 if graph.is_optimizer_state(name) else 3] = self._bytes(stored)
            if not graph.is_optimizer_state(name):
                size, is_trained = evaluate(stored.size, graph.sizes), name in graph.gradients
                phases = {node.origin.phase for node in graph.consumers[name]} - {Phase.UPDATE}
                width = min(stored.dtype.itemsize, weight.value.dtype.itemsize)
                self._tensors[part, size, width, is_trained, len(phases), name in experts] += count
                state[2] = 4 * size if is_trained else 0
            self._state[part] += count * state
            if name in experts:
                self._of_experts[part] += count * state

    def _bytes(self, value: Value) -> int:
        return nbytes(value.at(self._graph.sizes))

    def _sums(self) -> Iterator[tuple[Node, Value]]:
        """The activations that tensor parallelism must reduce. Sums that meet are reduced once."""
        pending: set[Value] = set()
        for node in self._graph.nodes:
            read, result = pending.intersection(node.inputs), node.outputs[0]
            passes = node.op.view or node.op.name in ("Add", "Mul", "Cast")
            if read and not passes:
                pending -= read
                yield from ((node, value) for value in read)
            is_summed = node in self._contracting and self._bits.get(result.name) == _POSITION
            if is_summed or (read and passes):
                pending.add(result)

    def _collective_anew(self, degrees: tuple[int, ...], axes: Axes, op: str, size: float) -> float:
        """`size` is that of the whole tensor. Smaller ones than a bucket may share its latency."""
        members, bucket = prod(degrees[axis] for axis in axes), self._rewrites.bucket_bytes
        if members == 1:
            return 0.0
        if axes[0] == 0 and size < bucket:
            return size / bucket * self._collective(degrees, axes, op, bucket)
        hardware = self._cost.hardware
        group = widest_group(degrees, axes, self._devices, hardware.devices_per_domain)
        have, want = (
            size / members if op == each else size for each in ("AllGather", "ReduceScatter")
        )
        return collective_seconds(hardware, op, group, have, want, 0)

    def _contention(self, degrees: tuple[int, ...], axes: Axes) -> float:
        """The share of a collective's time that it costs even in the background."""
        hardware = self._cost.hardware
        if not (hardware.overlaps and "overlap" in self._rewrites.passes):
            return 1.0
        group = widest_group(degrees, axes, self._devices, hardware.devices_per_domain)
        return min(1.0, hardware.contention(group.hosts > 1))

    def _shares(self, recipe: Recipe) -> np.ndarray:
        """The share of a micro-batch that a device has, for each combination of the bits."""
        (_, cp, tp), rows = recipe.degrees, (recipe.micro_batch or 1) / self._rows
        return rows / np.array([1, cp * (tp if recipe.sp else 1), tp, cp * tp])

    def _of_rows_anew(self, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
        """The seconds of one micro-batch and the bytes that it keeps, for each part."""
        degrees, shares, of_nodes = (
            recipe.degrees,
            self._shares(recipe),
            self._table.blocks.of_nodes,
        )
        seconds = self._work @ shares + self._fixed
        traffic: list[tuple[Node, float]] = []
        if recipe.tp > 1:
            hiding = 1 - TENSOR_OVERLAP if self._cost.hardware.software.tensor_overlap else 1
            for node, value in self._summed:
                size = self._bytes(value) * shares[0] / recipe.cp
                whole, half = (
                    self._collective(degrees, _TENSOR, op, size)
                    for op in ("AllReduce", "AllGather")
                )
                is_forward = node.origin.phase == Phase.FORWARD
                exposed = 1 if is_forward else self._contention(degrees, _TENSOR)
                traffic.append((node, exposed * min(whole, 2 * hiding * half)))
        times = 6 if self._graph.gradients else 2  # Keys and values: gathered twice, reduced once.
        for node in self._attention if recipe.cp > 1 else ():
            size = self._bytes(node.inputs[1]) * shares[_INNER]
            each = self._collective(degrees, _CONTEXT, "AllGather", size)
            traffic.append((node, times * each * self._contention(degrees, _CONTEXT)))
        for node in self._routers if recipe.ep > 1 else ():
            tokens = node.outputs[0] if node.op is COMBINE else node.inputs[0]
            slots = evaluate(node.inputs[2].shape[1], {}) * self._cost.imbalance
            size = self._bytes(tokens) * slots * shares[0] / recipe.cp
            traffic.append((node, self._cost.all_to_all(recipe.axis_sizes, _EXPERT, size)))
        for node, each in traffic:
            seconds[self._part[of_nodes[node.name]]] += self._counts[of_nodes[node.name]] * each
        return seconds, self._kept @ shares

    def _of_weights_anew(
        self, degrees: tuple[int, ...], ep: int, zero: int, accumulates: bool
    ) -> _OfWeights:
        (dp, cp, tp), software = degrees, self._cost.hardware.software
        shards = np.array([dp * cp * tp if zero >= level else tp for level in range(4)])
        updating = self._update / max(shards[1], ep * tp)
        found = _OfWeights._make([*np.zeros((4, 3)), updating, *np.zeros((2, 3))])
        expert_shards = np.maximum(shards, ep * tp)
        for (part, size, width, is_trained, reads, is_expert), count in self._tensors.items():
            group = (degrees, _REPLICAS)
            if is_expert:
                group, size = ((dp // ep, ep, cp, tp), _EXPERT_REPLICAS), size // ep

            def seconds(
                op: str, itemsize: int, size: int = size, count: int = count, group: tuple = group
            ) -> float:
                return count * self._collective(*group, op, size * itemsize / tp)

            if zero == 3:
                found.repeated[part] += reads * seconds("AllGather", width)
            if not is_trained:
                continue
            if zero in (1, 2):
                gathering = found.gathering if accumulates else found.repeated
                gathering[part] += seconds("AllGather", width)
            wide = 4 if accumulates and zero < 2 else width
            wide = min(wide, 2) if software.narrow_gradients else wide
            reducing = seconds("ReduceScatter" if zero else "AllReduce", wide)
            (found.repeated if zero >= 2 else found.reducing)[part] += reducing
            if accumulates:
                parts = expert_shards[2] // ep if is_expert else shards[2]
                found.accumulating[part] += count * self._accumulating(
                    -(-size // int(parts)), width
                )
        state = (self._state - self._of_experts) / shards + self._of_experts / expert_shards
        return found._replace(state=state[:, 1] + state[:, 3], sums=state[:, 2])

    def _accumulating_anew(self, size: int, width: int) -> float:
        """With fused kernels, a product adds to the sum as it writes its result."""
        hardware = self._cost.hardware
        if hardware.software.fused_kernels:
            return 4 * size / hardware.memory_bandwidth
        term, total = (Value("", np.dtype(f"f{n}"), (size,)) for n in (width, 4))
        return self._cost.kernel(Node("", ACCUMULATE, (term,), (total,), {"dtype": "float32"}), {})

    def _policy_anew(self, policy: str) -> tuple[np.ndarray, np.ndarray]:
        """The seconds that a policy adds in all layers, and the most bytes that it spares."""
        space, of_nodes = self._table.space, self._table.blocks.of_nodes
        again = space.recomputed(space.recomputing_all(Rewrites(recompute=policy)))
        seconds, spared = np.zeros((2, 3, 4))
        for name in again.nodes:
            self._add(seconds, of_nodes[name], name, self._seconds[name])
        for name in again.values:
            if any(node.origin.phase == Phase.BACKWARD for node in self._graph.consumers[name]):
                value, maker = self._graph.values[name], self._graph.producers[name]
                self._add(spared, of_nodes[maker.name], name, self._bytes(value))
        return seconds.sum(axis=0), spared.sum(axis=0)

    def learn(self, recipe: Recipe, table: Table) -> None:
        """A priced recipe shows what work on activations takes in all that have its shapes."""
        seconds, counts = np.zeros(3), np.bincount(table.blocks.sequence)
        contention = min(self._contention(recipe.degrees, axes) for axes in (_CONTEXT, _TENSOR))
        for block, part in zip(table.row("none").blocks, _parts(table.blocks), strict=True):
            for section in (Section.FORWARD, Section.BACKWARD):
                calls = Call(*block.calls[section].table.T)
                own = (
                    calls.is_main
                    * calls.seconds
                    * np.where(calls.kind == Kind.START, contention, 1)
                )
                seconds[part] += counts[block.number] * own.sum()
        shapes = _shapes(recipe)
        self._missed[recipe.tp, recipe.sp][shapes] = seconds - self._of_rows(shapes)[0]

    def _stage(self, recipe: Recipe) -> tuple[float, float]:
        """The least share of the layers that an end of a pipeline has, and how many micro-batches
        the first stage keeps."""
        share = self._layers // recipe.pp / self._layers if self._layers else 1 / recipe.pp
        return share, min(recipe.pp, self._count(recipe))

    def _hop(self, recipe: Recipe) -> float:
        """The seconds in which a micro-batch goes from a stage to the next."""
        link = self._cost.stage_link(recipe.mesh, 0, 1)
        return link.latency + self._crossing * self._shares(recipe)[_POSITION] / link.bandwidth

    def _count(self, recipe: Recipe) -> int:
        return self._rows // (recipe.degrees[0] * (recipe.micro_batch or 1))

    def recomputing(self, recipe: Recipe, policy: str, excess: float, even: bool) -> float:
        """The least that a policy adds to a step if it has to spare `excess` bytes."""
        if excess <= 0:
            return 0.0
        shares, (_, in_flight) = self._shares(recipe), self._stage(recipe)
        seconds, spared = (each @ shares for each in self._policy(policy))
        most = -(-self._layers // recipe.pp) / self._layers if self._layers else 1
        # Interleaving keeps up to twice as many micro-batches, and other cuts more layers. What
        # does not fit without interleaving does not fit with it.
        if recipe.pp > 1 and (recipe.virtual > 1 or not even or self._rewrites.schedule == "gpipe"):
            in_flight = min(self._count(recipe), 2 * in_flight)
        if excess > spared * in_flight * most:
            return inf
        return self._count(recipe) * seconds * excess / (spared * in_flight)

    def _activations(self, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
        """`_of_rows`, raised by as much as it was too low for priced recipes. That carries over to
        one with the same tensor parallelism, which splits the positions more and has no more."""
        seconds, kept = self._of_rows(_shapes(recipe))
        tokens = (recipe.micro_batch or 1) / recipe.cp
        missed = [
            each * (tokens * known.cp / (known.micro_batch or 1))
            for known, each in self._missed[recipe.tp, recipe.sp].items()
            if known.cp <= recipe.cp and tokens * known.cp <= (known.micro_batch or 1)
            if known.ep == recipe.ep or known.ep > recipe.ep > 1
        ]
        return seconds + max(missed, key=sum, default=0), kept

    def _filling_anew(self, stages: int) -> tuple[float, float]:
        """The fewest layers that come before a pipeline's last stage: with a recipe's cuts, and
        with chunks that are all alike."""
        most = self._layers // stages
        if not most:
            return 0, 0
        even = (
            even_shares(self._layers, stages * each)[: stages - 1] for each in range(1, most + 1)
        )
        return min(map(sum, even)), (stages - 1) * self._layers / (stages * most)

    def of(self, recipe: Recipe) -> Bound:
        """For any `virtual`, and without recomputation."""
        count, pp, (share, in_flight) = self._count(recipe), recipe.pp, self._stage(recipe)
        work, kept = self._activations(recipe)
        weights = self._of_weights(recipe.degrees, recipe.ep, recipe.zero, count > 1)
        work = work + weights.accumulating
        contention = self._contention(recipe.degrees, _REPLICAS)
        figures = np.array([work, self._launching, *weights[1:5]])
        hop, layer = self._hop(recipe) if pp > 1 else 0.0, self._lightest * work[_LAYERS]

        def step(parts: list[float], before: float) -> float:
            """If a stage has these shares of the parts, and so many layers come before it."""
            own, launching, repeated, *_ = (figures @ parts).tolist()
            reducing, gathering, updating = (
                share * figures[3:, _LAYERS] if pp > 1 else figures[3:].sum(1)
            ).tolist()
            own = max(own, launching - repeated)
            each = own + contention * repeated + (1 - contention) * max(0, repeated - own)
            bubble = before * layer + (pp - 1) * hop * (2 if self._graph.gradients else 1)
            if pp == 1:  # The last backward pass hides reductions, but only on a first stage.
                reducing -= (1 - contention) * min(reducing, _BACKWARD_SHARE * own)
            else:
                reducing = max(0, reducing - _BACKWARD_SHARE * bubble / (pp - 1))
            return max(gathering + count * each + bubble + reducing + updating, work.sum())

        # The sums over micro-batches exist from the first backward pass on.
        held = [weights.state + in_flight * kept]
        if count > 1:
            held.append(weights.state + weights.sums + min(in_flight, count - 1) * kept)
        first = [1, 1, 1] if pp == 1 else [1, share, 0] if self._layers else [0, 0, 0]
        (even, balanced), average = self._filling(pp), [1 / pp] * 3
        last = [0, share * self._layers * self._lightest, 1] if pp > 1 and self._layers else average
        seconds = max(step(average, even), step(last, even))
        peak, state = float((np.array(held) @ first).max()), weights.state + weights.sums
        least = 0.0
        if self._layers and self._graph.gradients and count > 1:
            inputs = self._crossing * self._shares(recipe)[_POSITION] * share * self._layers
            front = state @ first + in_flight * inputs + kept[_LAYERS] / self._layers
            back = state @ (first if pp == 1 else [0, share, 1]) + inputs + kept[_HEAD]
            least = float(max(front, back))
        return Bound(seconds, step(average, balanced), peak, least)

    def resident(self, recipe: Recipe) -> float:
        """The bytes of weights and optimizer state on the average device."""
        (dp, cp, tp), held = recipe.degrees, 0.0
        for level in (1, 3):
            total = self._state_totals[level]
            spared = self._expert_totals[level] * (1 - 1 / recipe.ep)
            held += total / (dp * cp) if recipe.zero >= level else total - spared
        return held / (tp * recipe.pp)

    def with_stages(self, stages: int) -> float:
        """The least seconds of any pipeline, with perfect balance and with no communication."""
        work, fixed = self._work.sum() / self._devices, self._fixed.sum() / stages
        counts = np.arange(1, self._rows + 1)
        return float(((work + counts * fixed) * (1 + (stages - 1) / counts)).min())


def _parts(blocks: Blocks) -> list[int]:
    """For each of the graph's blocks, the part of the model that it is in."""
    first = blocks.sequence[blocks.layers[0]] if blocks.layers else 0
    numbers = range(max(blocks.sequence) + 1)
    return [_FRONT if n < first else _LAYERS if n < blocks.head else _HEAD for n in numbers]


def _shapes(recipe: Recipe) -> Recipe:
    """The recipe without what only concerns its weights and its stages."""
    return replace(
        recipe, dp=recipe.ep, pp=1, zero=0, virtual=1, recompute="none", recompute_layers=None
    )
