"""Runs a kernel on bfloat16 arrays, although numpy computes in float32.

The kernel gets float32 copies of its operands, and its results are rounded. Whole copies would
take more memory than bfloat16 saves, so the work is cut into tiles by the operator's own factor
rule, just as it is cut among devices. Terms of a split sum are added in float32 and rounded once.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opgraph.ir.dtypes import BFLOAT16, FLOAT32, widened
from opgraph.ir.graph import Node, Value
from opgraph.ops.rule import UFUNCS, Rule

TILE_BYTES = 1 << 20
"""The float32 copies of one tile's operands and results take this much, if the rule allows."""
_SHORTEST_ROW = 256
"""Elements. Shorter runs are slow to copy, so a last axis is cut further only as a last resort."""
_LEAST_GAIN = 0.1
"""A factor is halved only if that shrinks the tile by this share."""

Ranges = dict[Hashable, tuple[int, int]]


def needs_widening(node: Node) -> bool:
    """Whether the node does arithmetic on bfloat16 values."""
    return not node.op.copies and any(v.dtype == BFLOAT16 for v in node.inputs + node.outputs)


class WidenedKernel:
    """A call of a node's kernel on these arrays, with `attrs` bound."""

    def __init__(
        self,
        node: Node,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        attrs: Mapping[str, Any],
    ) -> None:
        self._op, self._inputs, self._outputs, self._attrs = node.op, inputs, outputs, attrs
        self._arrays = [*inputs, *outputs]
        self._labels: list[list[Hashable]] = [[None] * array.ndim for array in self._arrays]
        """For each dimension of each array, the factor that may cut it."""
        self._sizes: dict[Hashable, int] = {}
        self._combine: np.ufunc = np.add
        if node.op.rule and self._bytes({}) > TILE_BYTES:
            values = (Value("", array.dtype, array.shape) for array in inputs)
            self._read_rule(node.op.rule(*values, **attrs))
        self._steps = self._tile_sizes()

    def __call__(self) -> None:
        kept = {label for labels in self._labels[len(self._inputs) :] for label in labels}
        outer = [label for label in self._steps if label in kept]
        reduced = [label for label in self._steps if label not in kept]
        for ranges in self._tiles(outer):
            self._fill(ranges, reduced)

    def _fill(self, ranges: Ranges, reduced: Sequence[Hashable]) -> None:
        """Compute one tile of the results, from a term for each part of the `reduced` factors."""
        terms = self._tiles(reduced)
        totals = self._run(ranges | next(terms))
        for term in terms:
            for total, part in zip(totals, self._run(ranges | term), strict=True):
                self._combine(total, part, out=total)
            del part  # before the next term is allocated
        for out, total in zip(self._parts(ranges)[len(self._inputs) :], totals, strict=True):
            out[...] = total

    def _run(self, ranges: Ranges) -> list[np.ndarray]:
        parts, count = self._parts(ranges), len(self._inputs)
        inputs = (x.astype(widened(x.dtype), copy=False) for x in parts[:count])
        out = [np.empty(y.shape, widened(y.dtype)) for y in parts[count:]]
        assert self._op.kernel
        self._op.kernel(*inputs, out=out[0] if len(out) == 1 else out, **self._attrs)
        return out

    def _read_rule(self, rule: Rule) -> None:
        """Find the factors that can be cut without telling the kernel through its attributes."""
        fixed = {None, *rule.whole, *rule.contiguous, *rule.sliding, *rule.sizes}
        sizes: dict[Hashable, int] = {}
        labels: list[list[Hashable]] = []
        for dims, array in zip((*rule.inputs, *rule.outputs), self._arrays, strict=True):
            labels.append([])
            for label, size in zip(dims, array.shape, strict=True):
                if isinstance(label, tuple):  # only the outermost factor's parts are ranges
                    fixed.update(label[1:])
                    label = label[0] if label else None
                else:
                    sizes[label] = size
                labels[-1].append(label)
        results = [set(each) for each in labels[len(self._inputs) :]]
        fixed |= set.union(*results) - set.intersection(*results)
        self._labels = [[None if x in fixed else x for x in each] for each in labels]
        self._sizes = {x: sizes[x] for each in self._labels for x in each if x is not None}
        self._combine = UFUNCS[rule.reduction]

    def _bytes(self, steps: Mapping[Hashable, int]) -> float:
        """What the copies of one tile take, if these factors are cut to these sizes."""
        return FLOAT32.itemsize * sum(
            array.size * prod(steps[x] / self._sizes[x] for x in labels if x in steps)
            for array, labels in zip(self._arrays, self._labels, strict=True)
        )

    def _tile_sizes(self) -> dict[Hashable, int]:
        """Halve whichever factor shrinks the tile most, until it is small enough."""
        steps = {label: size for label, size in self._sizes.items() if size > 1}
        last = {labels[-1] for labels in self._labels if labels}
        while (size := self._bytes(steps)) > TILE_BYTES:
            halved = {x: steps | {x: -(-step // 2)} for x, step in steps.items()}
            useful = [x for x in halved if self._bytes(halved[x]) < size * (1 - _LEAST_GAIN)]
            quick = [x for x in useful if x not in last or halved[x][x] >= _SHORTEST_ROW]
            if not useful:
                break
            steps = min((halved[x] for x in quick or useful), key=self._bytes)
        return {label: step for label, step in steps.items() if step < self._sizes[label]}

    def _tiles(self, labels: Sequence[Hashable]) -> Iterator[Ranges]:
        for starts in product(*(range(0, self._sizes[x], self._steps[x]) for x in labels)):
            yield {x: (at, at + self._steps[x]) for x, at in zip(labels, starts, strict=True)}

    def _parts(self, ranges: Ranges) -> list[np.ndarray]:
        def cut(label: Hashable, size: int) -> slice:
            if label not in ranges:
                return slice(None)
            return slice(*(end * (size // self._sizes[label]) for end in ranges[label]))

        pairs = zip(self._arrays, self._labels, strict=True)
        # The Ellipsis keeps the part of a scalar an array, to which a kernel can write.
        indices: list[Any] = [(*map(cut, labels, array.shape), ...) for array, labels in pairs]
        return [array[index] for array, index in zip(self._arrays, indices, strict=True)]
