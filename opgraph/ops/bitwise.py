"""Elementwise operators on the bits of integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph.ir.graph import Value
from opgraph.ops.elementwise import INTEGERS, elementwise
from opgraph.ops.record import Operator, Sample
from opgraph.ops.shapes import common_dtype, require


def _integers(*inputs: Value) -> np.dtype:
    require(inputs[0].dtype.kind in "iu", "it needs integers.")
    return common_dtype(inputs)


def _bitwise(name: str, kernel: Any, sample: Sample = INTEGERS) -> Operator:
    return elementwise(name, kernel, [sample], dtype=_integers)


BITWISE_AND = _bitwise("BitwiseAnd", np.bitwise_and)
BITWISE_OR = _bitwise("BitwiseOr", np.bitwise_or)
BITWISE_XOR = _bitwise("BitwiseXor", np.bitwise_xor)
BITWISE_NOT = _bitwise("BitwiseNot", np.invert, Sample(INTEGERS.inputs[0]))
SHIFT_LEFT = _bitwise("ShiftLeft", np.left_shift)
SHIFT_RIGHT = _bitwise("ShiftRight", np.right_shift)
