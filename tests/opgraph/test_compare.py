"""The comparison that the check and these tests rely on can itself tell right from wrong."""

import numpy as np
import pytest

from opgraph.compare import ordinary_magnitude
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
