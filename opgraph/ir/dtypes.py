"""The floating-point types. numpy gives bfloat16 the kind `V`, so test for floats with `is_float`.

bfloat16 has float32's range and 8 significant bits. Here it is a format for storing and sending
values: numpy kernels always compute in float32.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype("float32")
LARGEST_BFLOAT16 = float(ml_dtypes.finfo(BFLOAT16).max)


def is_float(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return dtype.kind == "f" or dtype == BFLOAT16


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which values of `dtype` are computed, and their statistics are kept."""
    return FLOAT32 if dtype == BFLOAT16 else dtype


def saturated(x: np.ndarray) -> np.ndarray:
    """`x` with its finite values clipped to the range of bfloat16.

    Attention masks hold float32's lowest value, which would round to -inf. A row that is masked
    throughout would then give NaNs where it gave numbers.
    """
    if x.size == 0 or -LARGEST_BFLOAT16 <= x.min() <= x.max() <= LARGEST_BFLOAT16:
        return x
    return np.where(np.isinf(x), x, x.clip(-LARGEST_BFLOAT16, LARGEST_BFLOAT16))


def stored_as(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A weight's values in the type in which a graph holds them."""
    rounds = dtype == BFLOAT16 and values.dtype != BFLOAT16
    return np.asarray(saturated(values) if rounds else values, dtype)
