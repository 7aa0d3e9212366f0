"""The comparison that the check and these tests rely on can itself tell right from wrong."""

import numpy as np
import pytest

from opgraph.evaluation.compare import (
    bands_of,
    error_in,
    error_scale,
    ordinary_magnitude,
    relative_error,
)
from tests.support.plans import assert_close

WRONG = {
    "integers": ([50000, 21], [50000, 17], "int64"),
    "integers-beyond-float64": ([2**60 + 1], [2**60], "int64"),
    "unsigned": ([200, 1], [200, 2], "uint8"),
    "booleans": ([True, False], [True, True], "bool"),
    "beside-a-mask": ([-3.4e38, 1.01], [-3.4e38, 1], "float32"),
    "beside-mostly-masks": ([-1e4] * 9 + [1.01], [-1e4] * 9 + [1], "float32"),
    "beside-two-masks": ([-1e30, -1e9, 1.01], [-1e30, -1e9, 1], "float32"),
    "zero-beside-a-mask": ([-1e9, 0.01], [-1e9, 0], "float32"),
    "the-mask-itself": ([-1e9, 1], [-2e9, 1], "float32"),
    "nan": ([np.nan, 1], [np.inf, 1], "float32"),
    "sign-of-infinity": ([-np.inf], [np.inf], "float32"),
    "beside-nan": ([np.nan, 1.01], [np.nan, 1], "float32"),
}
RIGHT = {
    "noise-where-terms-cancel": ([3, 1e-6], [3, -1e-7]),
    "large-values": ([4e6, 9e4, 2e3, 51], [4e6, 9e4, 2e3, 50]),
    "rounded-mask": ([-1.000001e9, 1], [-1e9, 1]),
    "same-non-finite": ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1]),
    "empty": ([], []),
    "scalar": (1e9, 1.000001e9),
}


@pytest.mark.parametrize(("got", "want", "dtype"), WRONG.values(), ids=WRONG)
def test_a_wrong_result_is_noticed(got, want, dtype):
    with pytest.raises(AssertionError):
        assert_close({"y": np.array(got, dtype)}, {"y": np.array(want, dtype)})


@pytest.mark.parametrize(("got", "want"), RIGHT.values(), ids=RIGHT)
def test_rounding_is_allowed(got, want):
    assert_close({"y": np.array(got, "float32")}, {"y": np.array(want, "float32")})


def test_the_scale_is_the_largest_value_below_the_first_gap():
    assert ordinary_magnitude([2, -7, -1e4, -3.4e38, np.inf]) == 7
    assert ordinary_magnitude([2, 90, 5e3, 1e5, 1e9]) == 1e5


def error_by_parts(got, want, parts, floor=0.0):
    pairs = zip(*(np.array_split(each.ravel(), parts) for each in (got, want)), strict=True)
    return error_in([band for pair in pairs for band in bands_of(*pair)], floor)


@pytest.mark.parametrize("case", [*WRONG.values(), *((*each, "f") for each in RIGHT.values())])
def test_the_parts_of_an_array_give_the_error_of_the_whole(case):
    got, want = (np.array(each, case[2]) for each in case[:2])
    whole = relative_error(got, want, error_scale(want))
    for parts in (1, 2, 10):
        assert error_by_parts(got, want, parts) == pytest.approx(whole, rel=1e-6)


def test_parts_never_hide_an_error_at_any_magnitudes():
    rng = np.random.default_rng(0)
    for _ in range(300):
        want = rng.standard_normal(12) * 10.0 ** rng.choice(rng.integers(-6, 12, 3), 12)
        got = want + rng.standard_normal(12) * 10.0 ** rng.integers(-8, 4, 12)
        floor = rng.choice([0, 10.0 ** rng.uniform(-3, 9)])
        whole = relative_error(got, want, error_scale(want, floor))
        assert whole <= error_by_parts(got, want, 4, floor) <= whole * (2 if floor else 1)
