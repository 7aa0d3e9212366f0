"""Device profiles: the dtypes and storage formats that kernels have, and what lacking one costs.

A collective on a tiled buffer sees only bytes. AllGather appends whole buffers in rank order, and
ReduceScatter cuts one into equal chunks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opgraph.errors import OptionError, StrategyError
from opgraph.ir.box import Box, position_in
from opgraph.ir.dims import Shape
from opgraph.ir.dtypes import BFLOAT16, is_float
from opgraph.ops import tile_formats
from opgraph.ops.collectives import COLLECTIVES
from opgraph.ops.tile_formats import DEFAULT, FRACTAL_NZ, Format, padded_to_4d, whole_tiles
from opgraph.ops.tiled import CONVERSION_EFFORT
from strategy.layouts.layout import Axes, Mesh
from strategy.layouts.redistribution import LOCAL, Step


class DeviceProfile(NamedTuple):
    dtypes: tuple[np.dtype, ...] | None
    """Those for which collectives have kernels; None means all."""
    tiled: bool
    """Whether products work on tiled buffers."""


PROFILES = {
    "cpu": DeviceProfile(None, tiled=False),
    "ascend": DeviceProfile(
        tuple(map(np.dtype, ("int8", "int32", "float16", "float32", "int16"))), tiled=True
    ),
}

TERM_EXCHANGES = {"AllReduce": "AllGather", "ReduceScatter": "AllToAllv"}
"""Bits cannot be reduced. Without a kernel, these bring each rank the terms to reduce itself."""

_FLAT = ("AllGather", "ReduceScatter")
_CONV_LETTERS = {"Conv": "xwx", "ConvInputGrad": "xwx", "ConvWeightGrad": "xxw"}
_CONV_FORMATS = {
    3: {
        "x": tile_formats.NC1HWC0,
        "w": tile_formats.NC1HWC0,
    },  # FRACTAL_Z would pad its N from 1 to 16
    4: {"x": tile_formats.NC1HWC0, "w": tile_formats.FRACTAL_Z},
    5: {"x": tile_formats.NDC1HWC0, "w": tile_formats.FRACTAL_Z_3D},
}


def profile_named(name: str) -> DeviceProfile:
    if name not in PROFILES:
        raise OptionError(f"there is no device profile '{name}'. Use {' or '.join(PROFILES)}.")
    return PROFILES[name]


def product_formats(op: str, rank: int, profile: str) -> tuple[Format, ...] | None:
    """The formats of an operator's inputs, then of its output; None if all are the default."""
    if not profile_named(profile).tiled:
        return None
    if op in _CONV_LETTERS and rank in _CONV_FORMATS:
        return tuple(_CONV_FORMATS[rank][letter] for letter in _CONV_LETTERS[op])
    return (FRACTAL_NZ,) * 3 if op == "MatMul" else None


class Transfer(NamedTuple):
    """A collective that needs a kernel."""

    op: str
    dtype: np.dtype
    stored: Format
    """The format in which its operand was made."""
    mesh: Mesh
    axes: Axes
    have: Box
    want: Box
    parallel_optimizer: bool = False

    @property
    def piece_and_whole(self) -> tuple[Box, Box]:
        return (self.have, self.want) if self.op == "AllGather" else (self.want, self.have)


class Kernel(NamedTuple):
    """The operand and the result have the same dtype and format."""

    op: str
    dtype: np.dtype
    format: Format


def mindspore_format(op: str, stored: Format, shape: Shape, parallel_optimizer: bool) -> Format:
    """The format that MindSpore gives a collective, from its operand's format and local shape."""
    if op in ("Send", "Receive", "AllToAllv") or (op == "Broadcast" and parallel_optimizer):
        return DEFAULT
    if op not in _FLAT:
        return stored
    if op == "AllGather" and len(shape) <= 4 and not all(map(whole_tiles, padded_to_4d(shape)[:2])):
        return DEFAULT
    if stored is FRACTAL_NZ and len(shape) <= 2:
        return DEFAULT
    of_weights = (tile_formats.FRACTAL_Z, tile_formats.FRACTAL_Z_C04, tile_formats.C1HWNCOC0)
    return DEFAULT if stored in of_weights else stored


def _in_rank_order(transfer: Transfer) -> bool:
    """Whether, at all sizes, the members' pieces are equal, consecutive ranges of axis 0."""
    piece, whole = transfer.piece_and_whole
    position = position_in(transfer.mesh, transfer.axes)
    members = math.prod(transfer.mesh[axis] for axis in transfer.axes)
    return (
        (piece.starts[1:], piece.extents[1:]) == (whole.starts[1:], whole.extents[1:])
        and piece.extents[0] * members == whole.extents[0]
        and piece.starts[0] == whole.starts[0] + position * piece.extents[0]
    )


def safe_format(transfer: Transfer) -> Format:
    """MindSpore's choice, unless raw bytes in that format could land in the wrong place."""
    op, shape = transfer.op, transfer.have.shape
    chosen = mindspore_format(op, transfer.stored, shape, transfer.parallel_optimizer)
    if chosen is DEFAULT or op not in _FLAT:
        return chosen
    exact = _in_rank_order(transfer) and chosen.stacks(transfer.piece_and_whole[0].shape)
    return chosen if exact else DEFAULT


def candidates(transfer: Transfer, profile: str) -> list[Kernel]:
    """The kernels that a profile offers. There are none for an operator that is no collective."""
    dtypes, tiled = profile_named(profile)
    if all(transfer.op != op.name for op in COLLECTIVES):
        return []
    if transfer.op == "Receive" and dtypes and transfer.dtype not in dtypes:
        raise StrategyError(
            f"Receive cannot be declared as {transfer.dtype} under the {profile} profile. "
            f"It takes {', '.join(map(str, dtypes))}."
        )
    if dtypes is None or transfer.op == "Receive":
        dtypes = (transfer.dtype,)
    chosen = safe_format(transfer) if tiled else DEFAULT
    return [Kernel(transfer.op, dtype, chosen) for dtype in dtypes]


def _carrier(dtype: np.dtype, profile: str) -> np.dtype | None:
    """The dtype itself if it has kernels, else the widest integer that its bits divide into.

    bfloat16's bits travel as float16, so that widening all floats gives a valid program again.
    """
    dtypes = profile_named(profile).dtypes
    if dtypes is None or dtype in dtypes:
        return dtype
    if dtype == BFLOAT16 and np.dtype("float16") in dtypes:
        return np.dtype("float16")
    words = [each for each in dtypes if each.kind == "i" and dtype.itemsize % each.itemsize == 0]
    return None if dtype.hasobject else max(words, key=lambda word: word.itemsize)


def select(transfer: Transfer, profile: str) -> Kernel:
    """The kernel that runs a collective. If its dtype is another, it carries the operand's bits."""
    carrier = _carrier(transfer.dtype, profile)
    if carrier is None:
        raise StrategyError(
            f"{transfer.op} cannot carry {transfer.dtype} values under the {profile} profile: "
            "they are not plain numbers. Keep that tensor whole, or use the cpu profile."
        )
    offered = candidates(transfer._replace(dtype=carrier), profile)
    kernel = next(kernel for kernel in offered if kernel.dtype == carrier)
    if carrier == transfer.dtype:
        return kernel
    return kernel._replace(op=TERM_EXCHANGES.get(kernel.op, kernel.op))


@lru_cache(maxsize=1 << 14)
def _keeps_tiles(step: Step) -> bool:
    op, axes, source, target = step
    if op not in _FLAT:
        return mindspore_format(op, FRACTAL_NZ, (), False) is FRACTAL_NZ
    if len(source.factors) <= 2 or source.axes[1:] != target.axes[1:]:
        return False  # known without boxes, which are slow to make
    transfer = Transfer(
        op, np.dtype("float32"), FRACTAL_NZ, source.mesh, axes, source.box, target.box
    )
    return safe_format(transfer) is FRACTAL_NZ


def conversion_bytes(step: Step, dtype: np.dtype, profile: str, sizes: Mapping[str, int]) -> float:
    """The bytes that rank 0 streams for a step on top of the collective; inf if it cannot run.

    A step does not know its neighbours, so floating-point matrices are taken to pass from one
    product to another.
    """
    dtypes, tiled = profile_named(profile)
    if (dtypes is None and not tiled) or step.op in LOCAL:
        return 0.0
    native = dtypes is None or dtype in dtypes
    if not native and _carrier(dtype, profile) is None:
        return math.inf
    copies_of_source = copies_of_target = 0.0
    if tiled and is_float(dtype) and len(step.source.factors) >= 2 and not _keeps_tiles(step):
        copies_of_source = copies_of_target = 2 * CONVERSION_EFFORT  # read and written
    if not native and step.op in TERM_EXCHANGES:  # every member's term is stored, then read
        copies_of_target += 2 * step.source.count(step.axes)
    if not copies_of_target:
        return 0.0
    have, want = (math.prod(each.largest_shape(sizes)) for each in (step.source, step.target))
    return (copies_of_source * have + copies_of_target * want) * dtype.itemsize
