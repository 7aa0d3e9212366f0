"""Reduces bfloat16 terms in float32, so that the result is rounded once and not once per term."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.ir.dtypes import FLOAT32
from runtime.transport.link import Link


def reduce_widened(ufunc: np.ufunc, terms: Sequence[Link | np.ndarray], out: np.ndarray) -> None:
    """Fill one piece of a collective's result. A term is an array here, or a link's next message.

    The terms are taken in order, so ranks that are given the same order agree bit for bit.
    """
    total = np.empty(out.shape, FLOAT32)
    for position, source in enumerate(terms):
        term = source if isinstance(source, np.ndarray) else source.receive(out)
        if position:
            ufunc(total, term, out=total)
        else:
            total[...] = term
        if not isinstance(source, np.ndarray):
            source.release()
    out[...] = total
