"""Finds the axes along which a call into PyTorch may be split, by running it on parts.

An axis of the first result may be split if the operands can be cut so that the results of the
parts, put together, are those of the whole. Whatever is not shown in this way stays whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise, product
from math import prod
from typing import Any

import numpy as np
import torch

from opgraph.errors import ModelError
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import Dim, substitute
from opgraph.ir.graph import Type
from opgraph.ops.rule import broadcast_labels
from opgraph.ops.torch_kernel import call, gradient, operator_named
from opgraph.ops.user import is_users_call

_CUTS = (0, 1, 3, 6)
"""Where the parts begin. They differ in size, and one has a single row."""
_ROWS = 7
"""The size of the axis under test, unless its own size is larger, static and affordable."""
_ELEMENTS = 1 << 16
"""A call with more elements than this is tried with its long axes shortened."""
_CANDIDATES = 64
_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension", "axis")
_CHECK_THEIR_OPERANDS = {
    *("gather", "index", "index_put", "index_reduce", "masked_scatter", "searchsorted"),
    *("scatter", "scatter_add", "scatter_reduce", "max_unpool2d", "max_unpool3d"),
    *("addbmm", "bmm", "mm", "convolution", "conv_tbc", "_cdist_forward", "cdist"),
    *("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "ctc_loss", "_ctc_loss"),
    *("cholesky_solve", "linalg_solve", "linalg_solve_triangular", "triangular_solve"),
    *("_linalg_det", "_linalg_eigh", "_linalg_slogdet", "_linalg_solve_ex", "_linalg_svd"),
    *("_fft_c2c", "_fft_c2r", "_fft_r2c", "_logcumsumexp", "_log_softmax", "_softmax"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"),
}
"""Operators that `_is_safe_to_try` although they are internal, or take several tensors."""
_CPU = torch.device("cpu")

Axes = Sequence[int | None]
"""For each operand and then each result, the axis that is cut, or None."""


@lru_cache(maxsize=256)
def find_labels(
    attrs: tuple[tuple[str, Any], ...],
    inputs: tuple[Type, ...],
    results: tuple[Type, ...],
    sizes: tuple[tuple[str, int], ...],
) -> tuple[tuple[int | None, ...], ...]:
    """The `labels` of a TorchCall with these other attributes."""
    target, types = dict(attrs)["target"], inputs + results
    if torch.Tag.pointwise in operator_named(target).tags and not is_users_call(target) and inputs:
        return tuple(tuple(broadcast_labels(x.shape, results[0].shape)) for x in types)
    labels: list[list[int | None]] = [[None] * len(x.shape) for x in types]
    if _is_safe_to_try(target):
        experiment = _Experiment(dict(attrs), inputs, results, dict(sizes))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            experiment.check_repeatable()
            for label in range(len(results[0].shape)):
                candidates = experiment.candidates(label, labels)
                found = next(filter(experiment.holds, candidates), ())
                for own, axis in zip(labels, found, strict=False):
                    if axis is not None:
                        own[axis] = label
    return tuple(map(tuple, labels))


def _is_safe_to_try(target: str) -> bool:
    """Whether the operator raises an error for operands that do not fit.

    Some of ATen's kernels trust their indices and shapes, and made-up ones would corrupt the
    process's memory. A public operator of one tensor has no second one to disagree with it.
    """
    namespace, name, _ = target.split(".")
    if is_users_call(target):  # Only a kernel that is written in Python is tried.
        path = f"{namespace}/{target.partition('.')[2].removesuffix('.default')}"
        keys = ("CPU", "CompositeExplicitAutograd")
        return any(f"{path}/{key}" in torch.library._impls for key in keys)
    if name in _CHECK_THEIR_OPERANDS:
        return True
    tensors = [x for x in operator_named(target)._schema.arguments if "Tensor" in str(x.type)]
    is_public = not name.startswith("_") and "_backward" not in name
    takes_strides = "as_strided" in name  # These would be the whole's, and not the part's.
    return is_public and len(tensors) == 1 and not takes_strides


class _Experiment:
    def __init__(
        self,
        attrs: Mapping[str, Any],
        inputs: tuple[Type, ...],
        results: tuple[Type, ...],
        sizes: Mapping[str, int],
    ) -> None:
        samples = {name: max(size, 2) for name, size in sizes.items()}
        self._attrs, self._inputs, self._results = bind_attrs(attrs, samples), inputs, results
        shapes = [[substitute(size, samples) for size in x.shape] for x in inputs + results]
        self._shapes = [[n if isinstance(n, int) else _ROWS for n in shape] for shape in shapes]
        if sum(map(prod, self._shapes)) > _ELEMENTS:
            long = sorted({size for shape in self._shapes for size in shape if size > 2 * _ROWS})
            short = {size: min(size, _ROWS + 1 + rank) for rank, size in enumerate(long)}
            self._shapes = [[short.get(size, size) for size in shape] for shape in self._shapes]

    def candidates(self, axis: int, labels: Sequence[Sequence[int | None]]) -> list[Axes]:
        """The ways to cut along this axis of the first result. Those that cut least come first."""
        size: Dim = self._results[0].shape[axis]
        if size in (0, 1):
            return []
        options: list[list[int | None]] = [
            [a for a, n in enumerate(x.shape) if n == size and own[a] is None]
            for x, own in zip(self._inputs + self._results, labels, strict=True)
        ]
        count = len(self._inputs)
        options[count] = [axis]
        if count:
            options[0] = [a for a in options[0] if a not in self._named_axes()]
        ways = product(*([None, *each] for each in options[:count]), *options[count:])
        cutting = (way for way in ways if any(a is not None for a in way[:count]))
        return sorted(islice(cutting, _CANDIDATES), key=lambda way: -way.count(None))

    def _named_axes(self) -> set[int]:
        """The axes of the first operand along which the operator is told to work."""
        names = (each.name for each in operator_named(self._attrs["target"])._schema.arguments)
        given = dict(zip(names, self._attrs["args"], strict=False)) | dict(self._attrs["keywords"])
        values = (given.get(name) for name in _AXIS_ARGUMENTS)
        flat = (a for value in values for a in (value if isinstance(value, tuple) else (value,)))
        return {a % max(len(self._inputs[0].shape), 1) for a in flat if isinstance(a, int)}

    def check_repeatable(self) -> None:
        if not is_users_call(self._attrs["target"]):
            return
        for operands in self._draws([None] * len(self._inputs)):
            first, second = self._run(operands), self._run(operands)
            if first and second and not all(map(_same, first, second)):
                raise ModelError(
                    "it gives other results each time that it is called, so plans could not "
                    "agree. Pass its random numbers or its state to it as tensors."
                )

    def holds(self, axes: Axes) -> bool:
        """Whether the parts give the whole on all data that the operator takes, and on some data
        for which the results differ from row to row."""
        shown = False
        count = len(self._inputs)
        for operands in self._draws(axes[:count]):
            whole = self._run(operands)
            if whole is None:
                continue
            rows = next(x.shape[a] for x, a in zip(operands, axes, strict=False) if a is not None)
            if any(y.shape[a or 0] != rows for y, a in zip(whole, axes[count:], strict=True)):
                return False
            spans = list(pairwise((*_CUTS, rows)))
            parts = [self._run(_cut(operands, axes, span)) for span in spans]
            for span, part in zip(spans, parts, strict=True):
                if part is None or not all(map(_same, part, _cut(whole, axes[count:], span))):
                    return False
            if is_users_call(self._attrs["target"]) and not self._gradients_agree(
                operands, whole, axes, spans
            ):
                return False
            first_row = _cut(whole, axes[count:], (0, 1))[0]
            shown |= not _same(whole[0], first_row.expand_as(whole[0]))
        return shown

    def _gradients_agree(
        self,
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        axes: Axes,
        spans: Sequence[tuple[int, int]],
    ) -> bool:
        """A user's operator may have any gradient, such as one that is clipped by its norm."""
        count = len(operands)
        given = [index for index, y in enumerate(results) if y.is_floating_point()]
        floats = [index for index, x in enumerate(operands) if x.is_floating_point()]
        own_axes = [*axes[:count], *(axes[count + index] for index in given)]
        rng = np.random.default_rng(1)
        for scale, index in product((1e-3, 1e3), floats):
            drawn = (torch.from_numpy(rng.normal(0, scale, results[i].shape)) for i in given)
            tensors, attrs = [*operands, *drawn], {**self._attrs, "given": given, "operand": index}
            try:
                whole = gradient(tensors, attrs, _CPU)
            except Exception:  # It has no gradient, which is an error only if one is needed.
                continue
            parts = [gradient(_cut(tensors, own_axes, span), attrs, _CPU) for span in spans]
            axis = axes[index]
            joined = torch.stack(parts).sum(0) if axis is None else torch.cat(parts, axis)
            if not _same(joined, whole):
                return False
        return True

    def _run(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        try:
            return call([x.clone() for x in operands], self._attrs, _CPU)
        except Exception:  # The operator does not take these made-up values or these shapes.
            return None

    def _draws(self, axes: Axes) -> Iterator[list[torch.Tensor]]:
        """Operands of several kinds, since some operators take only positive numbers, small
        integers, or matrices that are positive definite."""
        shapes = [list(shape) for shape in self._shapes[: len(self._inputs)]]
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape[axis] = max(shape[axis], _ROWS)
        bound = min((size for shape in shapes for size in shape if size > 1), default=2)
        rng = np.random.default_rng(0)

        def draw(shape: list[int], dtype: np.dtype, kind: str) -> np.ndarray:
            if dtype.kind != "f":
                high = 2 if dtype.kind == "b" else bound
                return rng.integers(int(kind == "positive" and high > 2), high, shape)
            if kind == "definite" and len(shape) > 1 and shape[-1] == shape[-2]:
                root = rng.normal(size=shape)
                return root @ root.swapaxes(-1, -2) + np.eye(shape[-1])
            return rng.uniform(0.1, 0.9, shape) if kind == "positive" else rng.normal(0, 2, shape)

        for kind in ("normal", "positive", "definite"):
            yield [
                torch.from_numpy(np.array(draw(shape, x.dtype, kind), x.dtype))
                for shape, x in zip(shapes, self._inputs, strict=True)
            ]


def _cut(tensors: Sequence[torch.Tensor], axes: Axes, span: tuple[int, int]) -> list[torch.Tensor]:
    start, end = span
    return [
        x if axis is None else x.narrow(axis, start, end - start).contiguous()
        for x, axis in zip(tensors, axes, strict=False)
    ]


def _same(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape:
        return False
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    scale = want.nan_to_num(0, 0, 0).abs().median().item()
    return torch.allclose(got, want, rtol=1e-4, atol=1e-4 * scale, equal_nan=True)
