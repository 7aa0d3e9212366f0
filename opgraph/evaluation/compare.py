"""Measures how far a computed array is from the expected one.

Rounding errors scale with the values that were added up, not with each result, so an element's
error is taken relative to the array's largest value. Outliers such as a mask's -3.4e38 are left out
of that scale, or they would hide every other error. Each outlier is its own scale.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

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
        errors = _absolute_errors(got, want)
        np.divide(errors, scale, out=errors, where=scale > 0)
    return float(errors.max(initial=0))


class Band(NamedTuple):
    """Some elements of an array whose magnitudes are all below 100, or within a factor of 2.

    No gap between ordinary values and outliers can fall inside a band. So the bands of an array's
    parts are enough to find the whole array's scale and its error, without joining the parts.
    """

    least: float
    most: float
    absolute: float
    """The largest error."""
    relative: float
    """The largest error over its own element's magnitude, if the elements may be outliers."""


def bands_of(got: np.ndarray, want: np.ndarray, sizes: np.ndarray | None = None) -> list[Band]:
    """The errors in a part of an array. They count relative to `sizes`, or else to `want`."""
    if is_exact(want.dtype):
        return [Band(0, 0, np.inf, float((got != want).any()))]
    sizes = want if sizes is None else sizes
    with np.errstate(all="ignore"):
        largest, error = _largest_magnitude(sizes), _largest_magnitude(np.subtract(got, want))
        if largest < _GAP and error < np.inf:
            return [Band(largest, largest, error, np.inf)]
        magnitudes, errors = _finite_magnitudes(sizes).ravel(), _absolute_errors(got, want).ravel()
        exponents = np.where(magnitudes < _GAP, 0, np.frexp(magnitudes)[1])
        bands = []
        for exponent in np.flatnonzero(np.bincount(exponents)):
            chosen = exponents == exponent
            size, off = magnitudes[chosen], errors[chosen]
            relative = (off / size).max() if exponent else np.inf
            bands.append(Band(*map(float, (size.min(), size.max(), off.max(), relative))))
    return bands


def magnitude_in(bands: Iterable[Band]) -> float:
    """The `ordinary_magnitude` of the array that these bands make up."""
    return ordinary_magnitude([size for band in bands for size in (band.least, band.most)])


def error_in(bands: list[Band], floor: float = 0.0) -> float:
    """The `relative_error` of that array, against its `error_scale`.

    If `floor` lies within a band of outliers, the result may be larger, by less than a factor of 2.
    """
    scale = max(magnitude_in(bands), floor) or 1.0
    return max((min(band.absolute / scale, band.relative) for band in bands), default=0.0)


def _largest_magnitude(array: np.ndarray) -> float:
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def _absolute_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """In float64, with infinity for a NaN or an infinity that is not the same in both arrays."""
    errors = np.subtract(got, want, dtype=float, out=np.empty(want.shape))
    np.abs(errors, out=errors)
    if not np.isnan(errors.max(initial=0)):
        return errors
    alike = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(alike, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _finite_magnitudes(array: ArrayLike) -> np.ndarray:
    """The absolute values, with 0 for each that is not finite."""
    values = np.asarray(array)
    sizes = np.asarray(np.abs(values if values.dtype.char in "fd" else values.astype(float)))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)
