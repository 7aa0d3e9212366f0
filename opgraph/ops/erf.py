"""The error function, which numpy lacks."""

import numpy as np

from opgraph.ops.buffers import temporaries

# erf(x) = tanh(x * (A + B u + C / (u + D + E / (u + F)))) with u = x^2: a minimax rational fit,
# as a continued fraction because that takes the fewest passes. Its error in float32 is below 3e-7.
_A, _B, _C, _D, _E, _F = (
    np.array(value, np.float32)
    for value in (1.673461178, 0.051301991, -1.885795865, -11.79592772, 345.6171346, 22.65511569)
)


def erf(x: np.ndarray, *, out: np.ndarray) -> None:
    if x.dtype != np.float32:
        # scipy is ten times slower, and slow to import, but right to the last float64 digit.
        from scipy import special

        special.erf(x, out=out)
        return
    square, ratio = temporaries(x, 2)
    np.multiply(x, x, out=square)
    np.add(square, _F, out=ratio)
    np.divide(_E, ratio, out=ratio)
    ratio += square
    ratio += _D
    np.divide(_C, ratio, out=ratio)
    square *= _B
    square += ratio
    square += _A
    square *= x
    np.tanh(square, out=out)
