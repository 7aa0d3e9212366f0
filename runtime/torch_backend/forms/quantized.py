"""Forms of the operators on quantised values."""

from __future__ import annotations

import torch

from runtime.torch_backend.forms.site import Form, Operand, Site


def _integer_matmul(
    site: Site, a: Operand, b: Operand, a_zero: Operand, b_zero: Operand
) -> Operand:
    """In float64, which is exact here. Not every device multiplies matrices of integers."""
    return torch.matmul(a.double() - a_zero, b.double() - b_zero).to(site.dtype)


def _unpack_bits(site: Site, x: Operand, bits: int, signed: bool) -> Operand:
    raised = (x << (8 - bits * (field + 1)) for field in range(8 // bits))
    return torch.stack([each.to(site.dtype) >> (8 - bits) for each in raised], -1)


FORMS: dict[str, Form] = {"IntegerMatMul": _integer_matmul, "UnpackBits": _unpack_bits}
