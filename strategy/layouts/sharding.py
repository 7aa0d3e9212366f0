"""From split counts to the layouts of an operator's inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from math import prod

from opgraph.ir.graph import Node
from opgraph.ops.experts import EXPERT_GRADIENT, EXPERT_PRODUCTS
from strategy.layouts.factoring import Factoring, Operand, factored_shape
from strategy.layouts.layout import Axes, Layout, Mesh
from strategy.layouts.splits import Counts, InvalidStrategy, Policy, Strategy, enumerate_counts


@dataclass(frozen=True)
class Sharding:
    """One way to run a node: the layouts in which it reads and writes."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    takes_shape: bool = False

    @property
    def strategy_layouts(self) -> tuple[Layout, ...]:
        return (self.outputs[0], *self.inputs) if self.takes_shape else self.inputs

    @property
    def strategy(self) -> Strategy:
        return tuple(layout.splits for layout in self.strategy_layouts)

    @property
    def parts(self) -> int:
        """Into how many parts the work is cut."""
        axes = {a for layout in self.inputs + self.outputs for each in layout.axes for a in each}
        return self.outputs[0].count(list(axes))


def format_strategy(strategy: Strategy) -> str:
    return str(strategy).replace(" ", "")


def shard(factoring: Factoring, mesh: Mesh, axes: Sequence[Axes]) -> Sharding:
    """Split each factor over its `axes`. An output is pending on the factors that it lacks."""

    def layout(operand: Operand) -> Layout:
        parts = (part for dim in operand for part in dim)
        split = tuple(() if part.factor is None else axes[part.factor] for part in parts)
        return Layout(mesh, factored_shape(operand), split)

    def output(operand: Operand) -> Layout:
        whole = layout(operand)
        lacking = [axis for each in axes for axis in each if axis not in whole.used]
        return whole.with_pending([a for a in lacking if mesh[a] > 1], factoring.reduction)

    inputs, outputs = map(layout, factoring.inputs), map(output, factoring.outputs)
    return Sharding(tuple(inputs), tuple(outputs), factoring.takes_shape)


def on_own_matrix(factoring: Factoring, counts: Counts, devices: int) -> Sharding:
    """The sharding on the operator's own device matrix: an axis per factor, then the repeats."""
    repeats = devices // prod(counts)
    mesh = (*counts, repeats) if repeats > 1 or not counts else counts
    return shard(factoring, mesh, [(axis,) for axis in range(len(counts))])


def settle(output: Layout, splits: Sequence[int]) -> Layout:
    """The layout that an output strategy asks for. It may keep the output's splits, which takes
    an AllReduce, or multiply the first by the pending count, which takes a ReduceScatter."""
    summed = output.with_pending(())
    if tuple(splits) == summed.splits:
        return summed
    if output.axes:
        scattered = replace(summed, axes=(summed.axes[0] + output.pending, *summed.axes[1:]))
        rows = output.factors[0][0]
        if tuple(splits) == scattered.splits and not (isinstance(rows, int) and rows % splits[0]):
            return scattered
    message = (
        f"the output is split as {summed.splits}. Only the first count may change, to "
        f"{output.count(output.pending)} times as many parts that divide the dimension."
    )
    raise InvalidStrategy(message)


def candidates(
    factoring: Factoring,
    mesh: Mesh,
    may_be_pending: Sequence[bool],
    roles: Sequence[Collection[Axes]] | None = None,
    of_experts: Collection[Axes] | None = None,
) -> list[Sharding]:
    """Every strategy, in every order of the mesh's axes. The first one splits nothing.

    Where an input may arrive as a pending sum, there are also those that let it through. `roles`
    has, for each factor, the only axes that may split it, and `of_experts` has those for experts.
    """
    real = [axis for axis, size in enumerate(mesh) if size > 1]
    orders = [axes for length in range(len(real) + 1) for axes in permutations(real, length)]
    groups: list[dict[int, list[Axes]]] = [{} for _ in factoring.factors]
    """For each factor, the axes that may split it, by the number of parts that they make."""
    for group, allowed in zip(groups, roles or [orders] * len(groups), strict=True):
        for axes in filter(allowed.__contains__, orders):
            group.setdefault(prod(mesh[axis] for axis in axes), []).append(axes)

    def placements(counts: Counts, taken: Axes) -> Iterator[tuple[Axes, ...]]:
        if not counts:
            yield ()
            return
        for axes in groups[-len(counts)].get(counts[0], ()):
            if set(axes).isdisjoint(taken):
                yield from ((axes, *rest) for rest in placements(counts[1:], taken + axes))

    linear = [inputs for inputs in factoring.linear if any(may_be_pending[i] for i in inputs)]
    found = []
    for counts in sorted(enumerate_counts(factoring, prod(mesh), Policy(), groups), key=prod):
        for placed in placements(counts, ()):
            plain = shard(factoring, mesh, placed)
            free = [axis for axis in real if not any(axis in axes for axes in placed)]
            subsets = [s for n in range(len(free)) for s in combinations(free, n + 1)]
            found += [plain, *(_passing(plain, each, s) for each in linear for s in subsets)]
    if factoring.experts is None:
        return found
    return [each for plain in found for each in _by_expert(plain, factoring.experts, of_experts)]


def _by_expert(plain: Sharding, position: int, allowed: Collection[Axes] | None) -> list[Sharding]:
    """The sharding itself, and those in which some of the tokens' axes split the experts too."""
    layouts, inputs = plain.inputs + plain.outputs, len(plain.inputs)
    stack, of_tokens = layouts[position], sorted(plain.inputs[0].dim_axes[0])
    experts, found = stack.factored_shape[0], [plain]
    for axes in (s for n in range(len(of_tokens)) for s in combinations(of_tokens, n + 1)):
        fits = isinstance(experts, int) and experts > 1 and stack.count(axes) <= 2 * experts
        if fits and (allowed is None or axes in allowed):
            split = replace(stack, axes=(axes, *stack.axes[1:]))
            split = split.with_pending([axis for axis in stack.pending if axis not in axes])
            changed = (*layouts[:position], split, *layouts[position + 1 :])
            found.append(Sharding(changed[:inputs], changed[inputs:]))
    return found


def expert_axes(node: Node, sharding: Sharding) -> Axes:
    """The mesh axes among which a node sends rows to their experts, if it does."""
    if node.op not in EXPERT_PRODUCTS:
        return ()
    return (sharding.outputs[0] if node.op is EXPERT_GRADIENT else sharding.inputs[1]).axes[0]


def _passing(plain: Sharding, inputs: Sequence[int], axes: Axes) -> Sharding:
    return replace(
        plain,
        inputs=tuple(
            x.with_pending(axes) if i in inputs else x for i, x in enumerate(plain.inputs)
        ),
        outputs=tuple(y.with_pending(y.pending + axes) for y in plain.outputs),
    )
