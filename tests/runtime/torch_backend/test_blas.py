"""Products through numpy, on any processor, against PyTorch's in float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from runtime.torch_backend.forms import blas

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "part of a wider matrix": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "one row, broadcast": lambda x: x[:1].expand(x.shape),
}


@pytest.fixture(autouse=True)
def through_numpy(monkeypatch):
    monkeypatch.setattr(blas, "_has_faster_blas", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(blas, "_LEAST_WORK", 1)
    monkeypatch.setattr(blas, "_BAND", 100)


def matrices(rows, columns):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 7), (7, columns), (rows, columns)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(37, 11), (11, 37)])
def test_products_are_right_in_every_layout(layout, shape):
    a, b, total = matrices(*shape)
    a, b = LAYOUTS[layout](a), LAYOUTS[layout](b)
    product = (a.double() @ b.double()).float()
    want = product, product, total + product
    with FlopCounterMode(display=False) as counter:
        into = blas.multiply_into(torch.empty(shape), a, b)
        got = blas.multiply(a, b), into, blas.add_product(total, a, b)
    torch.testing.assert_close(got, want)
    suits_blas = layout not in ("every other column", "one row, broadcast")
    assert (counter.get_total_flops() == 0) == suits_blas


@pytest.mark.filterwarnings("error")
def test_an_overflow_is_as_quiet_as_pytorchs():
    a = torch.full((4, 4), 1e30, requires_grad=True)
    assert blas.multiply(a, a).isinf().all()


def test_other_dtypes_stay_with_pytorch():
    a, b, total = matrices(5, 9)
    a, b = a.bfloat16(), b.bfloat16()
    want = total + a @ b
    assert torch.equal(blas.multiply(a, b), a @ b)
    assert torch.equal(blas.add_product(total, a, b), want)
