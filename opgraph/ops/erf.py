"""The error function, which numpy lacks."""

import numpy as np

# erf(x) = tanh(x * P(x^2)) on [-4, 4], beyond which float32 rounds it to 1. P is a minimax fit,
# highest power first. The absolute error in float32 is below 2.5e-7.
_LIMIT = np.float32(4.0)
_POLYNOMIAL = np.array(
    [
        1.589504192e-07,
        -5.985555300e-06,
        8.971192431e-05,
        -6.257181519e-04,
        -1.843850278e-04,
        1.027654819e-01,
        1.128379705e00,
    ],
    np.float32,
)


def erf(x: np.ndarray, *, out: np.ndarray) -> None:
    if x.dtype != np.float32:
        # scipy is ten times slower, and slow to import, but right to the last float64 digit.
        from scipy import special

        special.erf(x, out=out)
        return
    x.clip(-_LIMIT, _LIMIT, out=out)
    square = out * out
    series = square * _POLYNOMIAL[0]
    for coefficient in _POLYNOMIAL[1:-1]:
        series += coefficient
        series *= square
    series += _POLYNOMIAL[-1]
    out *= series
    np.tanh(out, out=out)
