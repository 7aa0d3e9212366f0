"""Makes an operator's record from a user's numpy function and a rule in einsum notation."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from opgraph.errors import ModelError, OptionError, RunError
from opgraph.ir.dims import Dim, Expr, format_shape
from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Operator
from opgraph.ops.rule import Rule, broadcast_labels
from opgraph.ops.shapes import as_shape, broadcast, require

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_ANY = "..."


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Whatever a user's function raises is bad input, and not a bug of ours."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{what} raised {type(error).__name__}: {error}") from error


class _Notation:
    """The type rule and the factor rule that follow from, say, `...k,kn->...n`."""

    def __init__(self, text: str, whole: str) -> None:
        operands, arrow, self._result = text.replace(" ", "").partition("->")
        self._text, self._operands, self._whole = text, operands.split(","), frozenset(whole)
        for term in (*self._operands, self._result):
            letters = term.replace(_ANY, "")
            if not arrow or not _TERM.fullmatch(term) or len(set(letters)) < len(letters):
                raise OptionError(
                    f"'{text}' is not a rule. Write it like '...k,kn->...n', with one result "
                    "and no letter twice in an operand."
                )
        if absent := self._whole - set(filter(str.isalpha, text)):
            raise OptionError(f"'{min(absent)}' is to stay whole, but the rule '{text}' lacks it.")

    def _bind(self, inputs: Sequence[Value]) -> tuple[list[list[Any]], list[Any], dict[Any, Dim]]:
        """The labels of the operands and of the result, and their sizes. What `...` stands for
        is labelled with numbers."""
        count = len(self._operands)
        require(len(inputs) == count, f"the rule '{self._text}' takes {count} operands.")
        parts = []
        for term, value in zip(self._operands, inputs, strict=True):
            before, dots, after = term.partition(_ANY)
            spare = value.rank - len(before + after)
            require(spare == 0 or (dots and spare > 0), f"{value.type} does not fit '{term}'.")
            parts.append((before, value.shape[len(before) : len(before) + spare], after))
        common = broadcast(*(shape for _, shape, _ in parts))
        labels = [[*a, *broadcast_labels(shape, common), *b] for a, shape, b in parts]
        sizes: dict[Hashable, Dim] = dict(enumerate(common))
        for each, value in zip(labels, inputs, strict=True):
            for label, size in zip(each, value.shape, strict=True):
                if isinstance(label, str) and sizes.setdefault(label, size) != size:
                    raise ModelError(f"'{label}' is both {sizes[label]} and {size}.")
        before, dots, after = self._result.partition(_ANY)
        return labels, [*before, *range(len(common) if dots else 0), *after], sizes

    def infer(self, /, *inputs: Value, **attrs: Any) -> Type:
        _, result, sizes = self._bind(inputs)
        sizes = attrs | sizes
        for label in result:
            require(label in sizes, f"no operand has '{label}', so an attribute must give it.")
        return Type(inputs[0].dtype, as_shape(sizes[label] for label in result))

    def rule(self, /, *inputs: Value, **attrs: Any) -> Rule:
        operands, result, sizes = self._bind(inputs)
        shared = [label if label in sizes else None for label in result]
        return Rule(operands, [shared], whole=self._whole)


def _plain(value: Any) -> Any:
    """An attribute in the form in which it can be hashed and stored."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    require(
        value is None or isinstance(value, int | float | str | Expr),
        f"an attribute is a number, a string or a list of them, not {type(value).__name__}.",
    )
    return value


def _normalize(*inputs: Value, **attrs: Any) -> dict[str, Any]:
    require(attrs.keys().isdisjoint({"body", "out"}), "no attribute may be named 'body' or 'out'.")
    return {name: _plain(attrs[name]) for name in sorted(attrs)}


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _run(
    name: str, function: Callable[..., Any], /, *inputs: np.ndarray, out: np.ndarray, **attrs: Any
) -> None:
    with blaming(f"the kernel of {name}"):
        result = function(*map(_read_only, inputs), **attrs)
    if result is None or np.shape(result) != out.shape:
        given = "None" if result is None else f"shape {format_shape(np.shape(result))}"
        raise ModelError(
            f"the kernel of {name} gave {given}, but its rule says {format_shape(out.shape)}."
        )
    out[...] = result


def user_operator(
    name: str,
    kernel: Callable[..., Any],
    rule: str,
    whole: str,
    gradient: Callable[..., Any] | None,
) -> Operator:
    notation = _Notation(rule, whole)
    return Operator(
        name,
        notation.infer,
        notation.rule,
        partial(_run, name, kernel),
        normalize=_normalize,
        gradient=gradient and partial(_differentiate, name, gradient),
    )


def _differentiate(name: str, function: Callable[..., Any], /, *tensors: Any, **attrs: Any) -> Any:
    with blaming(f"the gradient of {name}"):
        found = function(*tensors, **attrs)
    found, count = tuple(found) if isinstance(found, tuple | list) else (found,), len(tensors) - 2
    require(
        len(found) == count,
        f"the gradient of {name} must give {count} results: a tensor or None for each operand.",
    )
    return found


def is_users_call(target: str) -> bool:
    """Whether a PyTorch operator of this name is from outside ATen."""
    return not target.startswith("aten.")


def missing_plugin(kind: str, name: str) -> RunError:
    return RunError(
        f"this plan uses the {kind} '{name}', which a plugin adds. Give its file with --plugin "
        "or, in Python, import it before the run is loaded."
    )


def stand_in(name: str) -> Operator:
    """Keeps an absent operator's place in a stored graph, which can then be read but not run."""

    def refuse(*inputs: Value, **attrs: Any) -> Type:
        raise missing_plugin("operator", name)

    return Operator(name, refuse)
