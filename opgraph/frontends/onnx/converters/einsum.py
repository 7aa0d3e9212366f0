"""The converter for Einsum: the operands are multiplied from left to right, each by one MatMul."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.dims import Dim, product
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.views import without_axes

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    def without(self, axes: Sequence[int]) -> _Term:
        """Summed over these axes."""
        if not axes:
            return self
        labels = [label for axis, label in enumerate(self.labels) if axis not in axes]
        return _Term(without_axes(self.tensor.sum(axes), tuple(axes)), labels)

    def keeping(self, labels: Collection[str]) -> _Term:
        return self.without([axis for axis, each in enumerate(self.labels) if each not in labels])


def _labels(text: str, hidden: int) -> list[str]:
    """The `hidden` axes of an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = text.partition("...")
    return [*before, *(f".{n}" for n in range(hidden if dots else 0, 0, -1)), *after]


def _diagonal(term: _Term) -> _Term:
    """One axis for each label, by masking what is off the diagonal and summing."""
    for axis, label in enumerate(term.labels):
        if (first := term.labels.index(label)) != axis:
            x = term.tensor
            require(x.shape[first] == x.shape[axis], f"the axes labelled '{label}' differ in size.")
            positions = x.builder.apply("Range", shape=(x.shape[axis],))
            one, other = (positions.reshape((-1, *[1] * (x.rank - 1 - a))) for a in (first, axis))
            masked = one.apply("Equal", other).apply("Where", x, 0)
            return _diagonal(_Term(masked, term.labels).without([axis]))
    return term


def _multiply(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    # A summed label that one side broadcasts is summed afterwards.
    inner = [x for x in shared if x not in needed and a.sizes([x]) == b.sizes([x])]
    batch = [label for label in shared if label not in inner]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))

    def matrices(term: _Term, down: list[str], across: list[str]) -> Tensor:
        shape = *term.sizes(batch), product(term.sizes(down)), product(term.sizes(across))
        return term.arranged(batch + down + across).reshape(shape)

    y = matrices(a, rows, inner) @ matrices(b, inner, columns)
    shape = *y.shape[:-2], *a.sizes(rows), *b.sizes(columns)
    return _Term(y.reshape(shape), batch + rows + columns).keeping(needed)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    misfit = f"the equation '{equation}' does not fit its operands."
    require(len(texts) == len(operands) and all(map(_TERM.fullmatch, [*texts, right])), misfit)
    pairs = list(zip(texts, operands, strict=True))
    hidden = [x.rank - len(text.replace("...", "")) for text, x in pairs]
    terms = [_Term(x, _labels(text, n)) for (text, x), n in zip(pairs, hidden, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    output = _labels(right, max(hidden))
    require(all(len(term.labels) == term.tensor.rank for term in terms), misfit)
    require(len(counts.keys() & output) == len(output), misfit)
    return terms, output


def _einsum(call: OnnxNode) -> Tensor:
    terms, output = _parse(call.attr("equation", ""), call.operands)
    result, *waiting = map(_diagonal, terms)
    while waiting:
        term = waiting.pop(0)
        needed = set(output).union(*(later.labels for later in waiting))
        left, right = (
            result.keeping({*needed, *term.labels}),
            term.keeping({*needed, *result.labels}),
        )
        result = _multiply(left, right, needed)
    return result.keeping(output).arranged(output)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"Einsum": _einsum}
