"""A call of one of PyTorch's operators, for those that our own operators do not express.

The node's attributes are plain data, and nothing here imports torch until a kernel runs:

- `target` names the operator, such as `aten.masked_scatter.default`.
- `args` and `keywords` are its arguments, in the notation of `torch_kernel.py`.
- `results` has a dtype and a shape for each output. The dtype is a name, or the position of an
  operand whose dtype it shares, or None for the attribute `dtype`.
- `labels` is the factor rule: a number or None for each dimension of each operand and result. A
  result's dimension that has a label takes its size from the operands, so it is None in `results`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Operator, Precision, Sample, streaming
from opgraph.ops.rule import Labels, Rule
from opgraph.ops.shapes import require
from opgraph.ops.user import is_users_call


def _types(
    *inputs: Value, results: Sequence[Any], labels: Sequence[Labels], dtype: str, **attrs: Any
) -> list[Type]:
    require(len(labels) == len(inputs) + len(results), "it has labels for other operands.")
    sizes = {
        label: size
        for value, own in zip(inputs, labels, strict=False)
        for label, size in zip(own, value.shape, strict=True)
    }
    return [
        Type(
            inputs[like].dtype if isinstance(like, int) else np.dtype(like or dtype),
            tuple(
                n if label is None else sizes[label] for n, label in zip(shape, own, strict=True)
            ),
        )
        for (like, shape), own in zip(results, labels[len(inputs) :], strict=True)
    ]


def _rule(*inputs: Value, labels: Sequence[Labels], **attrs: Any) -> Rule:
    return Rule(labels[: len(inputs)], labels[len(inputs) :])


def _kernel(*inputs: np.ndarray, out: Any, **attrs: Any) -> None:
    try:
        from opgraph.ops.torch_kernel import run_on_arrays
    except ModuleNotFoundError as error:
        raise ModelError(
            f"this plan calls PyTorch's {attrs['target']}, so its devices need PyTorch: "
            "pip install 'shardtune[torch]'."
        ) from error
    run_on_arrays(inputs, [out] if isinstance(out, np.ndarray) else out, attrs)


def _gradient(g: Any, y: Any, *inputs: Tensor, **attrs: Any) -> list[Tensor | None]:
    """Each operand has a node of its own, so that those which nothing needs are dropped."""
    cotangents = [g] if isinstance(g, Tensor) else g
    given = tuple(i for i, each in enumerate(cotangents) if each and each.value.is_float)
    operands = (*inputs, *(cotangents[i] for i in given))
    return [
        x.builder.apply(TORCH_CALL_GRAD, *operands, **attrs, given=given, operand=index)
        if x.value.is_float
        else None
        for index, x in enumerate(inputs)
    ]


def _gradient_rule(
    *inputs: Value, labels: Sequence[Labels], given: Sequence[int], operand: int, **attrs: Any
) -> Rule:
    """It is never marked linear: the gradient of a user's operator may be any function."""
    count = len(inputs) - len(given)
    return Rule([*labels[:count], *(labels[count + index] for index in given)], [labels[operand]])


def users_targets(nodes: Iterable[Node]) -> set[str]:
    """The operators from outside ATen that these nodes call."""
    calls = (node for node in nodes if node.op in (TORCH_CALL, TORCH_CALL_GRAD))
    return {node.attrs["target"] for node in calls if is_users_call(node.attrs["target"])}


_SAMPLE: dict[str, Any] = {
    "target": "aten.logaddexp.default",
    "args": (("tensor", 0), ("tensor", 1)),
    "keywords": (),
    "results": ((0, (None, None)),),
    "labels": ((0, 1), (1,), (0, 1)),
    "dtype": "float32",
}

TORCH_CALL = Operator(
    "TorchCall",
    _types,
    _rule,
    _kernel,
    gradient=_gradient,
    work=streaming(4),
    precision=Precision.HIGH,
    samples=[Sample((5, 7), (7,), **_SAMPLE)],
)
TORCH_CALL_GRAD = Operator(
    # The gradient of one `operand`, from the operands and the cotangents of the results `given`.
    # It makes the call again, under PyTorch's autograd.
    "TorchCallGrad",
    lambda *inputs, operand, **attrs: inputs[operand].type,
    _gradient_rule,
    _kernel,
    work=streaming(8),
    precision=Precision.HIGH,
    samples=[Sample((5, 7), (7,), (5, 7), **_SAMPLE, given=(0,), operand=i) for i in (0, 1)],
)
