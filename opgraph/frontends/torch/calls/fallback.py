"""Leaves one call of an operator to PyTorch, as a TorchCall node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from opgraph.build.rewrite import as_tuple
from opgraph.errors import ModelError
from opgraph.frontends.torch.calls import markers
from opgraph.frontends.torch.calls.complex_numbers import Complex
from opgraph.frontends.torch.calls.selections import data_dependent_size
from opgraph.frontends.torch.calls.splitting import find_labels
from opgraph.frontends.torch.converters.call import AtenCall
from opgraph.frontends.torch.draws import random_calls
from opgraph.frontends.torch.sizes import as_dim
from opgraph.frontends.torch.tensors import compute_dtype
from opgraph.ir.dims import Dim, Expr
from opgraph.ir.graph import Type
from opgraph.ir.tensor import Tensor
from opgraph.ops.torch_call import TORCH_CALL
from opgraph.ops.torch_kernel import operator_named


def call_pytorch(call: AtenCall, args: Any, kwargs: Any, symbols: Mapping[Any, Dim]) -> Any:
    """The call's results. `symbols` has our size for each of PyTorch's symbolic ones."""
    node = call.node
    op = markers.STANDS_FOR.get(node.target, node.target)
    _check_callable(op, node)
    types = [
        Type(compute_dtype(y.dtype), tuple(_size(node, size, symbols) for size in y.shape))
        for y in tree_leaves(node.meta.get("val"))
        if isinstance(y, torch.Tensor)
        for _ in range(2 if y.is_complex() else 1)
    ]
    operands: list[Tensor] = []
    attrs = {
        "target": str(op),
        "args": tuple(_encoded(*pair, operands) for pair in zip(args, node.args, strict=True)),
        "keywords": tuple((k, _encoded(v, node.kwargs[k], operands)) for k, v in kwargs.items()),
    }
    inputs = tuple(x.value.type for x in operands)
    sizes = tuple(call.builder.sizes.items())
    labels = find_labels(tuple(attrs.items()), inputs, tuple(types), sizes)
    floats = [y.dtype for y in types if y.dtype.kind == "f"] or [np.dtype("float32")]
    results = tuple(
        (
            _dtype_entry(y.dtype, inputs),
            tuple(
                size if label is None else None for size, label in zip(y.shape, own, strict=True)
            ),
        )
        for y, own in zip(types, labels[len(inputs) :], strict=True)
    )
    made = call.builder.apply(
        TORCH_CALL, *operands, **attrs, results=results, labels=labels, dtype=max(floats).name
    )
    parts = iter(y.cast(wanted.dtype) for y, wanted in zip(as_tuple(made), types, strict=True))

    def rebuilt(y: Any) -> Any:
        if isinstance(y, torch.Tensor):
            return Complex(next(parts), next(parts)) if y.is_complex() else next(parts)
        return None if y is None else [rebuilt(each) for each in y]

    return rebuilt(node.meta["val"])


def _size(node: fx.Node, size: int | torch.SymInt, symbols: Mapping[Any, Dim]) -> Dim:
    if isinstance(size, int):
        return size
    if markers.depends_on_data(size) and not size.node.expr.free_symbols <= symbols.keys():
        raise data_dependent_size("the size of its result", markers.line_of(node))
    return as_dim(size.node.expr, symbols)


def _check_callable(op: Any, node: fx.Node) -> None:
    if not isinstance(op, OpOverload):
        raise ModelError(
            "it is not an operator on tensors alone. Write the model without it: torch.where can "
            "replace torch.cond, and a custom operator can return what it now writes to an operand."
        )
    if random_calls(op, node.args, node.kwargs):
        raise ModelError(
            "it draws from PyTorch's generator, so each plan would see other numbers. Build it "
            "from torch.rand, torch.randn or torch.randint, which are the same under every plan."
        )
    operator_named(str(op))
    tensors = [x for n in node.all_input_nodes if isinstance(x := n.meta["val"], torch.Tensor)]
    if "as_strided" in str(op) and not all(_is_dense(x) for x in tensors):
        raise ModelError(
            "it reads the memory of a tensor that is a view, and a plan keeps no strides. "
            "Call .clone(memory_format=torch.contiguous_format) on that tensor first."
        )
    if any(x.layout != torch.strided for x in tensors):
        raise ModelError("it reads a sparse tensor. Use a dense one.")


def _is_dense(x: torch.Tensor) -> bool:
    return bool(x.is_contiguous() and x.storage_offset() == 0)


def _dtype_entry(dtype: np.dtype, inputs: tuple[Type, ...]) -> int | str | None:
    """A float follows an operand, so that the node holds in a graph of another precision."""
    if dtype.kind != "f":
        return dtype.name
    return next((index for index, x in enumerate(inputs) if x.dtype == dtype), None)


def _encoded(value: Any, traced: Any, operands: list[Tensor]) -> Any:
    """An argument in the notation of `torch_kernel.py`. Its tensors are added to `operands`."""
    if isinstance(value, Complex):
        operands += [value.real, value.imag]
        return "complex", len(operands) - 2, len(operands) - 1
    if isinstance(value, Tensor):
        operands.append(value)
        is_tensor = isinstance(traced.meta["val"], torch.Tensor)
        return "tensor" if is_tensor else "item", len(operands) - 1
    if isinstance(value, list | tuple):
        return "list", *(_encoded(*pair, operands) for pair in zip(value, traced, strict=True))
    if isinstance(value, complex):
        return "number", value.real, value.imag
    if isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.") if value.is_complex else compute_dtype(value).name
        return "dtype", name
    if isinstance(value, torch.device):
        return ("device",)
    if value is torch.strided or isinstance(value, torch.memory_format):
        return None
    if value is None or isinstance(value, int | float | str | Expr):
        return value
    raise ModelError(f"it takes {value}, which a plan cannot store. Write the model without it.")
