"""Turns what a model does to its scores into the operands and attributes of Attention."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, NamedTuple

from opgraph.ir.dims import Shape, never_negative
from opgraph.ir.graph import Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.attention_kernels import LARGEST_FILL
from passes.graph.attention.conditions import ALWAYS, Condition
from passes.graph.attention.masks import Masks
from passes.graph.attention.pattern import ScoreOp
from passes.graph.attention.views import reshaped


class NotFusable(Exception):
    """Attention has no operands and attributes that compute the same."""


class _Hiding(NamedTuple):
    """The scores outside `visible` have `fill` added, or are replaced by it."""

    visible: Condition
    fill: float
    replaces: bool
    written: Tensor | None
    """The same as a bias, built as the model builds it."""


class ScoreChanges:
    """The scale, biases and masks of one attention, all broadcasting to `shape`, of rank 4."""

    def __init__(self, masks: Masks, shape: Shape, steps: tuple[ScoreOp, ...]) -> None:
        self._masks, self._b, self._shape = masks, masks.b, shape
        self.scale = 1.0
        self.factors: list[Tensor] = []
        """Scales that are not constants. They are alike for all keys, so the queries take them."""
        self._terms: list[Tensor | _Hiding] = []
        for node, side in steps:
            source, other = node.outputs[0].shape, node.inputs[-1 if side == 0 else 0]
            if node.op.name == "Add":
                self._add(other, source)
            elif node.op.name == "Sub":
                self._add((-Tensor(self._b, other)).value, source)
            elif node.op.name == "Where":
                self._replace(node.inputs[0], side == 1, node.inputs[3 - side], source)
            elif node.op.name in ("Mul", "Div"):
                self._multiply(other, node.op.name == "Div", source)

    def _placed(self, x: Tensor, source: Shape) -> Tensor:
        return reshaped(x, source, self._shape)

    def _bias(self, value: Value, source: Shape) -> Tensor:
        return self._placed(self._masks.compact(value), source)

    def _condition(self, found: Condition, source: Shape) -> Condition:
        tests = [(self._placed(Tensor(self._b, t), source).value, is_) for t, is_ in found.tests]
        return Condition(found.lowest, found.highest, tuple(tests)).among(*self._shape[2:])

    def _add(self, value: Value, source: Shape) -> None:
        self._terms += self._split(value, source) or [self._bias(value, source)]

    def _split(self, value: Value, source: Shape) -> list[Tensor | _Hiding] | None:
        """The terms of a sum, if there is a mask among them."""
        if found := self._masks.understand(value):
            fill = float(min(found.inside, found.outside))
            if (visible := found.where(0)) and (visible == ALWAYS or fill <= LARGEST_FILL):
                visible = self._condition(visible, source)
                return [_Hiding(visible, fill, False, self._bias(value, source))]
        if add := self._b.producer(value, "Add"):
            parts = [self._split(each, source) for each in add.inputs]
            if any(parts):
                pairs = zip(parts, add.inputs, strict=True)
                return [term for part, x in pairs for term in part or [self._bias(x, source)]]
        return None

    def _replace(self, test: Value, keeps: bool, instead: Value, source: Shape) -> None:
        fill = self._masks.number(instead)
        if fill is None or fill > LARGEST_FILL:
            raise NotFusable
        visible = self._condition(self._masks.where(test, keeps), source)
        self._terms.append(_Hiding(visible, fill, True, None))

    def _multiply(self, value: Value, divides: bool, source: Shape) -> None:
        number = self._masks.number(value)
        if number is None or number <= 0:
            factor = self._bias(value, source)
            if self._terms or factor.shape[-1] != 1:
                raise NotFusable
            self.factors.append(factor.apply("Reciprocal") if divides else factor)
            return
        times = 1 / number if divides else number
        self.scale *= times
        for index, term in enumerate(self._terms):
            if isinstance(term, Tensor):
                self._terms[index] = term * times
            elif term.fill * times > LARGEST_FILL and term.visible != ALWAYS:
                raise NotFusable
            else:
                written = term.written and term.written * times
                self._terms[index] = term._replace(fill=term.fill * times, written=written)

    def masking(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The extra operands by name, and the attributes."""
        hiding, before, after = self._merged()
        operands = self._tests(hiding.visible)
        if biases := before + after:
            operands = {"bias": reduce(Tensor.__add__, biases), **operands}
        lowest, highest = hiding.visible.lowest, hiding.visible.highest
        attrs: dict[str, Any] = {}
        if highest is not None:
            window = 0 if lowest is None else highest - lowest + 1
            attrs = {"causal": True, "offset": highest, "window": window}
        elif lowest is not None:
            attrs = {"offset": lowest, "window": 1}
        if hiding.fill > -math.inf and (operands or not self._all_see_a_key(hiding.visible)):
            if hiding.replaces and before and after:
                raise NotFusable
            replacing = "replace-product" if after else "replace"
            attrs |= {"fill": hiding.fill, "masking": replacing if hiding.replaces else "add"}
        return operands, attrs

    def may_hide_a_row(self) -> bool:
        """Whether all of a query's scores may be minus infinity."""
        hiding, before, after = self._merged()
        if hiding.fill > -math.inf:
            return False
        visible = hiding.visible
        return bool(before or after or visible.tests) or not self._all_see_a_key(visible)

    def _merged(self) -> tuple[_Hiding, list[Tensor], list[Tensor]]:
        """One mask, and the biases that come before it and after it.

        Masks merge if a score that several hide ends up like one that a single mask hides. Where
        finite fills add up it does not, and all masks but one remain biases.
        """
        terms = [t for t in self._terms if isinstance(t, Tensor) or t.visible != ALWAYS]
        hidings = [term for term in terms if isinstance(term, _Hiding)]
        main = max(
            hidings,
            key=lambda each: (each.replaces, each.visible.has_band),
            default=_Hiding(ALWAYS, -math.inf, False, None),
        )
        before, after, visible = list[Tensor](), list[Tensor](), main.visible
        biases = before
        for term in terms:
            if term is main:
                biases = after
            elif isinstance(term, Tensor):
                biases.append(term)
            elif self._merges(main, term, after) and (both := visible.both(term.visible)):
                visible = both
            elif term.written:
                biases.append(term.written)
            else:
                raise NotFusable
        return main._replace(visible=visible), before, after

    def _merges(self, main: _Hiding, other: _Hiding, between: list[Tensor]) -> bool:
        biased = any(isinstance(term, Tensor) for term in self._terms) or between
        replacing = main.replaces and other.replaces and not biased
        return main.fill == other.fill and (main.fill == -math.inf or replacing)

    def _tests(self, visible: Condition) -> dict[str, Tensor]:
        found: dict[str, list[Tensor]] = {"padding": [], "mask": []}
        batch, _, _, keys = self._shape
        for value, wanted in visible.tests:
            x = Tensor(self._b, value) if wanted else Tensor(self._b, value).apply("Not")
            if x.shape[1:] == (1, 1, keys):
                found["padding"].append(x.reshape((x.shape[0], keys)).expand((batch, keys)))
            else:
                found["mask"].append(x)
        return {
            name: reduce(lambda x, y: x.apply("And", y), tests)
            for name, tests in found.items()
            if tests
        }

    def _all_see_a_key(self, band: Condition) -> bool:
        """Then the fill makes no difference, and the attention is the plain kind."""
        queries, keys = self._shape[2:]
        first = band.highest is None or never_negative(band.highest)
        return first and (band.lowest is None or never_negative(keys - queries - band.lowest))
