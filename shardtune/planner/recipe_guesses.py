"""A quick guess at a recipe's time and memory, from totals of the unsharded step.

There are thousands of recipes for a large cluster, and pricing one takes about a second. Guesses
only decide which are priced first. They are never stored or shown.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from math import ceil, prod
from typing import NamedTuple

from opgraph.ir.graph import Node, Phase
from opgraph.ops.attention import ATTENTION
from opgraph.ops.record import nbytes
from strategy.cost.collectives import collective_seconds, widest_group
from strategy.layouts.layout import Axes
from strategy.plan import Rewrites
from strategy.recipe import Recipe
from strategy.space.cutting import layer_starts
from strategy.space.space import Space
from strategy.space.usage import lifetimes, outlives_layer

_DATA, _CONTEXT, _TENSOR = range(3)
_BACKWARD_SHARE = 2 / 3


class Guess(NamedTuple):
    """For a recipe that recomputes nothing. Bytes are those of the fullest device."""

    seconds: float
    peak: float
    share_of_work: float
    """The part of the layers' unsharded work that adds to the step's time."""
    share_of_saved: float
    """The part of the layers' saved activations that the device holds."""


class Saving(NamedTuple):
    """What a policy for recomputation costs and spares in all layers of the unsharded step."""

    seconds: float
    nbytes: int


class Guesser:
    """`space` is that of the whole step on one device, with these `rewrites`."""

    def __init__(self, space: Space, rewrites: Rewrites, devices: int, rows: int) -> None:
        graph = self._graph = space.graph
        self._space, self._rewrites, self._devices, self._rows = space, rewrites, devices, rows
        self._hardware = space.cost.hardware
        starts = layer_starts(graph)
        self._layers = sum(node.origin.copies for node in starts)
        self._is_training = bool(graph.gradients)
        self._update = self._seconds(lambda node: node.origin.phase == Phase.UPDATE)
        self._work = self._seconds(lambda node: node.origin.phase != Phase.UPDATE)
        self._kernels = sum(node.origin.copies for node in graph.nodes if not node.op.view)
        state = list(filter(graph.is_optimizer_state, graph.weights))
        self._state = self._bytes(state)
        self._weights = self._bytes(graph.weights) - self._state
        self._gradients = self._bytes(value.name for value in graph.gradients.values())
        lives = {name: at for name, at in lifetimes(graph).items() if name in graph.producers}
        self._saved = self._bytes(n for n, at in lives.items() if outlives_layer(graph, n, at))
        sizes = {name: nbytes(graph.values[name].at(graph.sizes)) for name in lives}
        of_rows = (n for n in lives if graph.producers[n].origin.phase == Phase.FORWARD)
        self._largest = max(map(sizes.__getitem__, of_rows), default=0)
        self._passed_on = max(nbytes(value.at(graph.sizes)) for value in starts[-1].inputs[:1])
        keys = (node.inputs[1] for node in graph.nodes if node.op is ATTENTION)
        self._keys = max((2 * nbytes(v.at(graph.sizes)) for v in keys), default=self._passed_on)
        self._collective = cache(self._collective_seconds)

    def _seconds(self, counts: Callable[[Node], bool]) -> float:
        pairs = zip(self._graph.nodes, self._space.node_costs, strict=True)
        return sum(node.origin.copies * costs[0] for node, costs in pairs if counts(node))

    def _bytes(self, names: Iterable[str]) -> int:
        graph = self._graph
        return sum(nbytes(graph.at_rest(n).at(graph.sizes)) * graph.copies(n) for n in names)

    def saving(self, rewrites: Rewrites) -> Saving:
        again = self._space.recomputed(self._space.recomputing_all(rewrites))
        spared = again.values & lifetimes(self._graph).keys()
        return Saving(self._seconds(lambda node: node.name in again.nodes), self._bytes(spared))

    def _collective_seconds(self, mesh: tuple[int, ...], axes: Axes, size: float) -> float:
        """Of a gather of `size` bytes. A scatter takes as long, and an AllReduce twice as long."""
        if (members := prod(mesh[axis] for axis in axes)) == 1:
            return 0.0
        group = widest_group(mesh, axes, self._devices, self._hardware.devices_per_host)
        return collective_seconds(self._hardware, "AllGather", group, size / members, size, 0)

    def guess(self, recipe: Recipe) -> Guess:
        """The recipe must have its `dp` and its `micro_batch`."""
        (dp, cp, tp), pp, virtual = recipe.degrees, recipe.pp, recipe.virtual
        count = self._rows // (dp * (recipe.micro_batch or 1))
        layers = ceil(self._layers / (pp * virtual)) * virtual
        share, passes = layers / self._layers, 1 + self._is_training
        overhead = count * self._kernels * share * self._hardware.kernel_overhead
        compute = self._work * share / (dp * cp * tp) + overhead
        passed_on, keys = self._passed_on / (dp * cp * count), self._keys / (dp * tp * count)
        in_layer = 4 * passes * self._collective(recipe.degrees, (_TENSOR,), passed_on)
        in_layer += (2 * passes - 1) * self._collective(recipe.degrees, (_CONTEXT,), keys)
        link = self._hardware.between_hosts if self._hardware.hosts > 1 else None
        link = link or self._hardware.within_host
        hop = link.latency + passed_on / (tp if recipe.sp else 1) / link.bandwidth
        stretch = 1 + (pp - 1) / (count * virtual)
        seconds = (compute + count * layers * in_layer) * stretch + passes * (pp - 1) * hop
        seconds += self._exposed(recipe, share / tp, count, compute)

        def sharded(size: float, level: int) -> float:
            return size * share / tp / (dp * cp if recipe.zero >= level else 1)

        in_flight = min(count, pp + (pp - 1) / virtual * (virtual > 1))
        if self._rewrites.schedule == "gpipe" and pp > 1:
            in_flight = count
        of_micro_batch = 1 / (dp * cp * tp * count)
        held = share * in_flight * of_micro_batch
        peak = sharded(self._state, 1) + sharded(self._gradients, 2) + sharded(self._weights, 3)
        peak += self._saved * held + passes * self._largest * of_micro_batch
        work = stretch * share / (dp * cp * tp)
        return Guess(seconds + sharded(self._update, 1), peak, work, held)

    def _exposed(self, recipe: Recipe, share: float, count: int, compute: float) -> float:
        """The time that data parallelism adds, for a device with this `share` of the weights."""
        gather, scatter = (
            self._collective(recipe.degrees, (_DATA, _CONTEXT), size * share)
            for size in (self._weights, self._gradients)
        )
        hiding = compute if recipe.zero >= 2 else _BACKWARD_SHARE * compute / count
        if recipe.zero == 3:
            hidden, after = count * ((1 + self._is_training) * gather + scatter), 0.0
        elif recipe.zero:
            hidden, after = scatter * (count if recipe.zero == 2 else 1), gather
        else:
            hidden, after = 2 * scatter, 0.0
        gain = 1 - self._hardware.contention(self._hardware.hosts > 1)
        return hidden + after - gain * min(hidden, hiding) * ("overlap" in self._rewrites.passes)
