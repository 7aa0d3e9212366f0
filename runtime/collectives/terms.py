"""Reduces the terms of one piece of a collective's result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.ir.dtypes import BFLOAT16, FLOAT32
from runtime.transport.link import Link

Term = Link | np.ndarray
"""An array that is here, or a link's next message."""


def reduce_terms(ufunc: np.ufunc | None, terms: Sequence[Term], out: np.ndarray) -> None:
    """The terms are taken in order, so ranks that are given the same order agree bit for bit.

    bfloat16 terms are reduced in float32, so that the result is rounded once. A single term is
    copied, and needs no `ufunc`.
    """
    first, *others = terms
    if not (ufunc and others):
        if isinstance(first, np.ndarray):
            out[...] = first
        else:
            first.receive_into(out)
        return
    total = np.empty(out.shape, FLOAT32) if out.dtype == BFLOAT16 else out
    for term in others:
        a = first if isinstance(first, np.ndarray) else first.receive(out)
        b = term if isinstance(term, np.ndarray) else term.receive(out)
        ufunc(a, b, out=total, dtype=total.dtype)
        for read in (first, term):
            if not isinstance(read, np.ndarray):
                read.release()
        first = total
    if total is not out:
        out[...] = total
