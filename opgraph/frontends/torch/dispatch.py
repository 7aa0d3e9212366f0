"""Chooses how one call in an exported program is converted."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from opgraph.build.rewrite import as_tuple
from opgraph.errors import ModelError
from opgraph.frontends.torch.builder import TorchBuilder
from opgraph.frontends.torch.calls import markers, scalars
from opgraph.frontends.torch.calls.complex_numbers import Complex, complex_converter
from opgraph.frontends.torch.calls.fallback import call_pytorch
from opgraph.frontends.torch.calls.selections import Selections, data_dependent_size
from opgraph.frontends.torch.converters.call import AtenCall, in_schema_order
from opgraph.frontends.torch.draws import random_calls
from opgraph.frontends.torch.lookup import added_converter, converter
from opgraph.frontends.torch.sizes import ARITHMETIC, compute
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import broadcast
from opgraph.ops.user import blaming


class Dispatcher:
    """Tries a user's converter, then ours, and leaves to PyTorch what those do not take."""

    def __init__(self, builder: TorchBuilder) -> None:
        self.selections = Selections(builder)
        self.symbols: dict[Any, Dim] = {}
        """Our size for each of PyTorch's symbolic ones."""

    def note_sizes(self, traced: torch.Tensor, x: Tensor) -> None:
        for size, dim in zip(traced.shape, x.shape, strict=False):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.symbols.setdefault(size.node.expr, dim)

    def convert(self, call: AtenCall, args: Any, kwargs: Any) -> Any:
        try:
            result = self._converted(call, args, kwargs)
        except (KeyError, ModelError) as error:  # KeyError: a converter compared sizes
            operands = tree_leaves((args, kwargs))
            if self.selections.has_count([getattr(x, "shape", x) for x in operands]):
                raise data_dependent_size("a size", markers.line_of(call.node)) from error
            raise
        if result is NotImplemented:
            return call_pytorch(call, args, kwargs, self.symbols)
        return result

    def _converted(self, call: AtenCall, args: Any, kwargs: Any) -> Any:
        node = call.node
        target = markers.STANDS_FOR.get(node.target, node.target)
        if target in scalars.CONDITIONS or target in ARITHMETIC:
            is_float = isinstance(node.meta["val"], torch.SymFloat | float)
            on_tensors = any(isinstance(each, Tensor) for each in args)
            if target in scalars.CONDITIONS or (
                on_tensors and not is_float and scalars.reads_data(node)
            ):
                return scalars.compute_on_data(call, self.selections, *args)
            return compute(call, *args)
        if not isinstance(target, OpOverload):
            return NotImplemented
        name = target.overloadpacket.__name__ if target.namespace == "aten" else ""
        positional, named = in_schema_order(target, args, kwargs)
        convert = converter(target)
        if _involves_complex(node, args):
            convert = complex_converter(name, convert)
        elif added := added_converter(target):
            return _by_user(added, node, positional, named)
        elif name in ("index", "masked_select") and _has_asserted_count(node):
            return NotImplemented
        elif name in ("index", "index_put", "masked_select"):
            result = self._with_mask(call, name, *positional)
            if result is not NotImplemented:
                return result
        if name not in scalars.TAKE_NUMBERS_AS_TENSORS and _takes_item(node, args):
            return NotImplemented
        if convert is None:
            return NotImplemented
        try:
            result = convert(call, *positional, **named)
        except (IndexError, ModelError, TypeError):
            if not _can_call_instead(node):
                raise
            return NotImplemented
        return NotImplemented if _lacks_a_result(node, result) else result

    def _with_mask(self, call: AtenCall, name: str, x: Tensor, index: Any, *others: Any) -> Any:
        """`x[mask]`, and `x[mask] = values` if the values were selected too."""
        node = call.node
        if name == "masked_select":
            shape = broadcast(x.shape, index.shape)
            x, index = x.expand(shape), [index.expand(shape)]
        given = [(axis, each) for axis, each in enumerate(index) if each is not None]
        axis, mask = given[0]
        if len(given) > 1 or mask.dtype.kind == "i":
            return NotImplemented
        mask, line = mask.cast(bool), markers.line_of(node)
        if name == "index_put":
            values, accumulate = others
            if not self.selections.has_count(values.shape):
                return NotImplemented
            values = call.tensor(values)
            if accumulate:
                values += self.selections.select(x, mask, axis, line)
            return self.selections.put_back(x, mask, axis, values, line)
        selected = self.selections.select(x, mask, axis, line)
        self.note_sizes(node.meta["val"], selected)
        return selected


def result_of(node: fx.Node, results: Any, index: int) -> Any:
    """One of the results of a call that has several."""
    assert node.target is operator.getitem
    if index >= len(results) or results[index] is None:
        raise ModelError(f"result {index} of {node.all_input_nodes[0].target} is not supported.")
    return results[index]


def _can_call_instead(node: fx.Node) -> bool:
    """Export has checked the arguments, so a converter fails only on a case that it does not cover,
    such as an axis of a scalar. With dynamic sizes its error stays, since fixing them may help."""
    operands = tree_leaves([each.meta.get("val") for each in node.all_input_nodes])
    sizes = tree_leaves([list(x.shape) if isinstance(x, torch.Tensor) else x for x in operands])
    is_static = not any(isinstance(size, torch.SymInt) for size in sizes)
    return is_static and not random_calls(node.target, node.args, node.kwargs)


def _lacks_a_result(node: fx.Node, results: Any) -> bool:
    """Whether the model reads a result that the converter leaves out, such as a pool's indices."""
    read: list[Any] = [x.args[1] for x in node.users if x.target is operator.getitem and x.users]
    return isinstance(results, list) and any(i >= len(results) or results[i] is None for i in read)


def _has_asserted_count(node: fx.Node) -> bool:
    """Whether the model reads `x[mask]` at a size that it has asserted with `torch._check`."""
    indices = [each.meta["val"] for each in tree_leaves(node.args[1]) if each is not None]
    is_read = any(isinstance(user.meta.get("val"), torch.Tensor) for user in node.users)
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    return has_mask and is_read and not markers.depends_on_data(node.meta["val"])


def _involves_complex(node: fx.Node, args: Any) -> bool:
    results = tree_leaves(node.meta.get("val"))
    return any(isinstance(x, Complex) for x in tree_leaves(args)) or any(
        isinstance(y, torch.Tensor) and y.is_complex() for y in results
    )


def _takes_item(node: fx.Node, args: Any) -> bool:
    """Whether a number among the arguments comes from `item()`, and so is a tensor here."""
    pairs = zip(tree_leaves(list(node.args)), tree_leaves(list(args)), strict=False)
    return any(
        isinstance(value, Tensor) and not isinstance(traced.meta["val"], torch.Tensor)
        for traced, value in pairs
        if isinstance(traced, fx.Node) and not isinstance(traced.meta.get("val"), list | tuple)
    ) and scalars.reads_data(node)


def _by_user(convert: Any, node: fx.Node, positional: Any, named: Mapping[str, Any]) -> Any:
    with blaming("its converter"):
        result = convert(*positional, **named)
    if result is NotImplemented:
        return result
    results = as_tuple(result)
    if not all(isinstance(each, Tensor) for each in results):
        raise ModelError("its converter must return a tensor for each output.")
    return results[0] if isinstance(node.meta["val"], torch.Tensor) else results
