import torch

from opgraph.ir.box import Box
from runtime.torch_backend.tensors import take


def test_an_empty_box_is_taken_wherever_its_other_ranges_lie():
    """A rank with no row of a small batch still asks for its halo."""
    factors = (2,), (8,)
    held, wanted = Box(factors, (2, 6), (0, 2)), Box(factors, (2, 4), (0, 4))
    assert take(torch.empty(0, 2), wanted, held).shape == (0, 4)
