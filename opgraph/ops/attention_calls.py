"""Which calls of a GPU's fused kernels make up one Attention node.

PyTorch's forms make these calls, and the cost model prices them. The kernels know only a causal
flag for a square of scores, and a mask that is added. So causal queries that stand later among the
keys, as under context parallelism, take two calls: one for the keys before them, which they all
see, and one for the square on the diagonal. No mask of all queries and keys is then needed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from opgraph.ops.attention_blocks import Band

HEAD_ALIGNMENT = 8
"""Elements. The kernels need a head's size and a mask's rows to be multiples of this."""
_WIDEST_HEAD = 256
_ABSORBING_FILL = -1e30
"""Adding a score to a number below this leaves the number as it is."""


class Call(NamedTuple):
    """A run of queries, and the run of keys that one kernel scores for them."""

    rows: slice
    keys: slice
    causal: bool
    """The scores are a square whose upper triangle is hidden."""
    by_position: bool
    """Positions hide scores in some other way, which only a mask can express."""


def is_masked(attrs: Mapping[str, Any]) -> bool:
    return "padding" in attrs["operands"] or "mask" in attrs["operands"]


def averages_blind_rows(attrs: Mapping[str, Any]) -> bool:
    """Whether a row that sees no key gives all keys the same weight, and not none."""
    return attrs["fill"] > -math.inf and (attrs["masking"] != "add" or absorbs_scores(attrs))


def absorbs_scores(attrs: Mapping[str, Any]) -> bool:
    """Whether a hidden score is lost in the sum with its fill, though it still gets a gradient."""
    return attrs["masking"] == "add" and -math.inf < attrs["fill"] <= _ABSORBING_FILL


def has_gpu_kernel(attrs: Mapping[str, Any], itemsize: int, size: int, value_size: int) -> bool:
    """If not, the scores are written out. Values that are narrower than the keys are padded for the
    kernel. `passes/lower.py` says what `resharded` means."""
    if "bias" in attrs["operands"] or attrs.get("resharded") or attrs["dropout"] == 1:
        return False
    if is_masked(attrs) and attrs["fill"] > -math.inf and not averages_blind_rows(attrs):
        return False
    return itemsize <= 4 and value_size <= size <= _WIDEST_HEAD and not size % HEAD_ALIGNMENT


def kernel_calls(attrs: Mapping[str, Any], band: Band, queries: int, keys: int) -> list[list[Call]]:
    """For each run of queries, the calls whose results are merged."""
    rows, columns, length = slice(0, queries), slice(0, keys), queries // band.stripes
    if not band.causal and not band.window:
        return [[Call(rows, columns, False, False)]]
    starts = [band.offset + stripe * band.stride for stripe in range(band.stripes)]
    needs_all_keys = is_masked(attrs) and averages_blind_rows(attrs)
    if band.window or needs_all_keys or band.offset < 0 or starts[-1] + length > keys:
        return [[Call(rows, columns, False, True)]]
    runs = []
    for stripe, start in enumerate(starts):
        own = slice(stripe * length, (stripe + 1) * length)
        before = [Call(own, slice(0, start), False, False)] if start > 0 else []
        runs.append([*before, Call(own, slice(start, start + length), True, False)])
    return runs
