"""Runs the nodes of `torch_call.py`. This is the one file among the operators that needs torch.

An argument is a number, a string, None, or a tuple that begins with its kind:

    ("tensor", 2)        the node's operand 2
    ("complex", 2, 3)    the complex tensor with these operands as its real and imaginary parts
    ("item", 2)          the one number in operand 2
    ("number", 0.5, 1)   a complex number
    ("list", a, b)       a list of arguments
    ("dtype", "int64")   a dtype
    ("device",)          the device on which the node runs

A complex result counts as two: its real and its imaginary part.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from opgraph.errors import InputError, ModelError
from opgraph.ir.dims import format_shape
from opgraph.ops.user import is_users_call

_TENSOR_TYPES = ("Tensor", "Optional[Tensor]", "List[Tensor]")


@cache
def operator_named(target: str) -> OpOverload:
    """The operator, if it does nothing but compute tensors from its arguments.

    The name may come from a stored run, which anyone could have written. So it is only looked up
    among the operators that are registered already, and nothing is imported for it.
    """
    namespace, _, rest = target.partition(".")
    name, _, overload = rest.partition(".")
    full_name = f"{namespace}::{name}" + ("" if overload == "default" else f".{overload}")
    if full_name not in torch._C._dispatch_get_all_op_names():
        raise ModelError(
            f"PyTorch has no operator {target} in this process. Define a custom operator with "
            "torch.library.custom_op, or in a module that every host can import, before the run."
        )
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    if cause := _why_unsafe(op):
        raise ModelError(
            f"{target} cannot be called from a plan, because {cause}. "
            f'Add it with shardtune.add_converter("{target}", convert), '
            "as docs/reference/plugins.md shows."
        )
    return op


def _why_unsafe(op: OpOverload) -> str:
    schema = op._schema
    if schema.is_mutable:
        return "it writes to an operand"
    if not schema.returns or any(str(each.type) not in _TENSOR_TYPES for each in schema.returns):
        return "its results are not all tensors"
    # ATen's strings choose a mode, but for that of from_file. Nothing is known of the others'.
    texts = [each.name for each in schema.arguments if "str" in str(each.type)]
    if texts and (is_users_call(str(op)) or "file" in schema.name):
        return f"its argument '{texts[0]}' is text, which could name a file"
    return ""


def _decoded(item: Any, tensors: Sequence[torch.Tensor], device: torch.device) -> Any:
    match item:
        case ("tensor", index):
            return tensors[index]
        case ("complex", real, imaginary):
            return torch.complex(tensors[real], tensors[imaginary])
        case ("item", index):
            return tensors[index].item()
        case ("number", real, imaginary):
            return complex(real, imaginary)
        case ("list", *items):
            return [_decoded(each, tensors, device) for each in items]
        case ("dtype", name) if isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        case ("device",):
            return device
        case tuple():
            raise ModelError(f"{item} is not an argument of a call into PyTorch.")
    return item


def call(
    tensors: Sequence[torch.Tensor], attrs: Mapping[str, Any], device: torch.device
) -> list[torch.Tensor]:
    """The results of a TorchCall, which may be views of its operands."""
    op = operator_named(attrs["target"])
    args = [_decoded(each, tensors, device) for each in attrs["args"]]
    keywords = {name: _decoded(each, tensors, device) for name, each in attrs["keywords"]}
    results = (y for y in tree_leaves(op(*args, **keywords)) if y is not None)
    return [part for y in results for part in ((y.real, y.imag) if y.is_complex() else (y,))]


def gradient(
    tensors: Sequence[torch.Tensor], attrs: Mapping[str, Any], device: torch.device
) -> torch.Tensor:
    count = len(tensors) - len(attrs["given"])
    with torch.inference_mode(False), torch.enable_grad():
        tensors = [x.clone() if x.is_inference() else x.detach() for x in tensors]
        wanted = tensors[attrs["operand"]].requires_grad_()
        results = call(tensors[:count], attrs, device)
        pairs = [
            (results[index], g.to(results[index].dtype))
            for index, g in zip(attrs["given"], tensors[count:], strict=True)
            if results[index].requires_grad
        ]
        if not pairs:
            return torch.zeros_like(wanted)
        outputs, cotangents = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)[0]


def run(
    tensors: Sequence[torch.Tensor],
    shapes: Sequence[tuple[int, ...]],
    attrs: Mapping[str, Any],
    device: torch.device,
) -> list[torch.Tensor]:
    """The results of a TorchCall or a TorchCallGrad, which must have these shapes."""
    has_no_rows = any(
        size == 0 and label is not None
        for x, labels in zip(tensors, attrs["labels"], strict=False)
        for size, label in zip(x.shape, labels, strict=False)
    )
    if has_no_rows:  # A device's share may be empty, which many operators refuse.
        return [torch.zeros(shape, device=device) for shape in shapes]
    operator_named(attrs["target"])
    tensors = [x.contiguous() for x in tensors]
    try:
        if "operand" in attrs:
            results = [gradient(tensors, attrs, device)]
        else:
            results = call(tensors, attrs, device)
    except Exception as error:  # a user's operator may raise anything
        what = f"the gradient of {attrs['target']}" if "operand" in attrs else attrs["target"]
        raise InputError(f"{what} failed: {str(error).strip().partition(chr(10))[0]}") from error
    found = [tuple(y.shape) for y in results]
    if found != list(shapes):
        got, expected = (", ".join(map(format_shape, each)) for each in (found, shapes))
        raise InputError(
            f"{attrs['target']} gave the shape {got}, but the model was captured with {expected}."
        )
    return results


def run_on_arrays(
    inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], attrs: Mapping[str, Any]
) -> None:
    tensors = [torch.from_numpy(np.array(x, order="C")) for x in inputs]
    results = run(tensors, [out.shape for out in outputs], attrs, torch.device("cpu"))
    for out, result in zip(outputs, results, strict=True):
        out[...] = result.numpy(force=True)
