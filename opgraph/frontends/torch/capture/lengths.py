"""Corrects what export assumes of dynamic sizes: that none is 1, that equal ones stay equal, and
that one which `len` has read is a constant."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram

from opgraph.errors import ModelError
from opgraph.frontends.torch.arguments import SEQUENCE, TARGET_SEQUENCE
from opgraph.frontends.torch.sizes import as_dim, conditions, guard_for
from opgraph.frontends.torch.state import defining_files
from opgraph.ir.dims import Dim, Expr, symbol
from opgraph.ir.graph import Guard, Value

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_SHORTCUTS_ONLY = ("torch", "opgraph", "transformers")
"""These packages test for a size of 1 only to save work or to raise an error."""


class Comparisons:
    """The comparisons that a model's Python makes with dynamic sizes.

    Export answers `x.shape[0] > 1` from its assumption that no dynamic size is 1, and records no
    condition for it.
    """

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, str]] = []
        """The difference of the two sides, how it compared with 0, and where."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        methods = {f"__{name}__": self._noting(name, f"__{name}__") for name in _RELATIONS}
        with patch.multiple(torch.SymInt, **methods, __bool__=self._noting("ne", "__bool__")):
            yield

    def _noting(self, name: str, method: str) -> Any:
        original = getattr(torch.SymInt, method)

        def compare(size: torch.SymInt, *others: Any) -> Any:
            frame, sides = sys._getframe(1), (size, *(others or (0,)))
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _SHORTCUTS_ONLY:
                hints = [x.node.hint if isinstance(x, torch.SymInt) else x for x in sides]
                if all(isinstance(hint, int) for hint in hints):
                    a, b = (x.node.expr if isinstance(x, torch.SymInt) else x for x in sides)
                    relation = _RELATIONS[name]
                    held = relation if getattr(operator, name)(*hints) else _OPPOSITES[relation]
                    self._made.append((a - b, held, frame.f_code.co_qualname))
            return original(size, *others)

        return compare

    def guards(self, program: ExportedProgram, symbols: Mapping[Any, Dim]) -> Iterator[Guard]:
        known = {size.node._expr: size.node.expr for _, _, size in _symbolic_axes(program)}
        for difference, relation, function in self._made:
            difference = difference.xreplace(known)
            if difference.free_symbols <= symbols.keys():
                reason = f"{function} compares that size, and was traced on that assumption"
                yield from guard_for(as_dim(difference, symbols), relation, reason)


def _length(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


@contextmanager
def symbolic_len(module: torch.nn.Module) -> Iterator[None]:
    """Python's `len` must give a plain integer. Within the block, the files that define the
    module's classes have one that gives a tensor's symbolic size."""
    with ExitStack() as undo:
        for own in map(vars, defining_files(module)):
            if own["__name__"].partition(".")[0] != "torch" and "len" not in own:
                own["len"] = _length
                undo.callback(own.pop, "len")
        yield


def _symbolic_axes(program: ExportedProgram) -> Iterator[tuple[int, int, torch.SymInt]]:
    """The number of the input, the axis and the size, wherever an input's size is symbolic."""
    for number, node in enumerate(_input_nodes(program)):
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt):
                yield number, axis, size


def _input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [nodes[str(name)] for name in program.graph_signature.user_inputs]


def size_symbols(program: ExportedProgram, inputs: tuple[Value, ...]) -> dict[Any, Dim]:
    """Our size for each of PyTorch's symbols."""
    symbols: dict[Any, Dim] = {}
    for node, value in zip(_input_nodes(program), inputs, strict=True):
        for dim, size in zip(value.shape, node.meta["val"].shape, strict=True):
            if not isinstance(dim, Expr):
                continue
            if not (isinstance(size, torch.SymInt) and size.node.expr.is_Symbol):
                raise ModelError(
                    f"the model only takes input '{value.name}' with {dim} = {size}. "
                    f"Drop --dynamic {dim}, or keep the model from making a plain number of it."
                )
            symbols.setdefault(size.node.expr, dim)
    return symbols


def untied(program: ExportedProgram, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    """The inputs, with `target_sequence` for the lengths that only happened to be `sequence`.

    Export gives each axis a symbol of its own, and notes the conditions that the model puts on
    them. Two lengths belong together if a condition on both fails when one of them changes.
    """
    sequence, target = symbol(SEQUENCE), symbol(TARGET_SEQUENCE)
    nodes = _input_nodes(program)
    axes = {
        (number, axis): size.node.expr
        for number, axis, size in _symbolic_axes(program)
        if inputs[number].shape[axis] == sequence and nodes[number].users
    }
    if len(set(axes.values())) < 2 or any(target in value.shape for value in inputs):
        return inputs
    samples = {size.node.expr: size.node.hint for _, _, size in _symbolic_axes(program)}
    lengths, assumed = set(axes.values()), conditions(program)
    together = {next(iter(axes.values()))}

    def fails_apart(condition: Any) -> bool:
        moved = condition.free_symbols & lengths - together
        return any(
            condition.xreplace(samples | {x: samples[x] + step for x in moved}) != sympy.true
            for step in (-1, 1)
        )

    for _ in lengths:
        for condition in assumed:
            named = condition.free_symbols & lengths
            if named & together and named - together and fails_apart(condition):
                together |= named

    def dim(number: int, axis: int) -> Dim:
        is_apart = (number, axis) in axes and axes[number, axis] not in together
        return target if is_apart else inputs[number].shape[axis]

    return tuple(
        replace(value, shape=tuple(dim(number, axis) for axis in range(value.rank)))
        for number, value in enumerate(inputs)
    )
