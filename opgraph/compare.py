"""Measures how far a computed array is from the expected one.

Rounding errors scale with the values that were added up, not with each result, so an element's
error is taken relative to the array's largest value. Outliers such as a mask's -3.4e38 are left out
of that scale, or they would hide every other error. Each outlier is its own scale.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

_GAP = 100.0
"""An outlier is at least this large, and this many times as large as every ordinary value."""
_LEAST_BESIDE_OUTLIERS = 1e-3
"""Beside outliers, values below this may be mere rounding noise, so no scale is smaller."""


def ordinary_magnitude(array: ArrayLike) -> float:
    """The largest finite magnitude that is not an outlier: 7 for [2, -7, -1e4, -3.4e38]."""
    sizes = _finite_magnitudes(array)
    if (largest := float(sizes.max(initial=0))) < _GAP:
        return largest
    found = max(float(sizes.max(where=sizes < _GAP, initial=sizes.min())), _LEAST_BESIDE_OUTLIERS)
    while (larger := float(sizes.max(where=sizes / _GAP <= found, initial=0))) > found:
        found = larger
    return found


def error_scale(array: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """For each element, the magnitude against which its error is measured; at least `floor`."""
    sizes = _finite_magnitudes(array)
    scale = np.float64(max(ordinary_magnitude(sizes), floor))
    if sizes.max(initial=0) <= scale:
        return np.broadcast_to(scale, array.shape)  # this takes no memory
    return np.asarray(np.maximum(sizes, scale))


def is_exact(dtype: np.dtype) -> bool:
    """Whether the type has no rounding errors to allow for."""
    return dtype.kind in "biu"


def relative_error(got: np.ndarray, want: np.ndarray, scale: np.ndarray) -> float:
    """The largest difference, each over its element's `scale`, or absolute where that is 0.

    Integers and booleans that differ at all give 1. A NaN or an infinity that is not the same in
    both arrays gives infinity.
    """
    if is_exact(want.dtype):
        return float((got != want).any())
    with np.errstate(all="ignore"):
        errors = np.subtract(got, want, dtype=float, out=np.empty(want.shape))
        np.abs(errors, out=errors)
        np.divide(errors, scale, out=errors, where=scale > 0)
        if np.isnan(worst := errors.max(initial=0)):
            alike = (got == want) | (np.isnan(got) & np.isnan(want))
            worst = np.where(alike, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)).max()
    return float(worst)


def _finite_magnitudes(array: ArrayLike) -> np.ndarray:
    """The absolute values, with 0 for each that is not finite."""
    values = np.asarray(array)
    sizes = np.asarray(np.abs(values if values.dtype.char in "fd" else values.astype(float)))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)
