"""What a step's checks have seen, which stays on the device until somebody asks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from opgraph.errors import InputError
from runtime.torch_backend.forms.site import IndexCheck
from runtime.torch_backend.tensors import to_device


class Checked(NamedTuple):
    checks: Sequence[IndexCheck] = ()
    ranges: Sequence[torch.Tensor] = ()
    """The least and the greatest value that each check saw."""

    def plus(self, other: Checked) -> Checked:
        return Checked([*self.checks, *other.checks], [*self.ranges, *other.ranges])

    def fault(self) -> InputError | None:
        """The first check that failed. On a GPU, the host waits for the step."""
        seen = torch.stack([*self.ranges]).tolist() if self.ranges else []
        for check, (least, greatest) in zip(self.checks, seen, strict=True):
            if least < check.low or greatest >= check.high:
                wrong = least if least < check.low else greatest
                return InputError(check.message.format(wrong, high=check.high))
        return None

    def failed(self, device: torch.device) -> torch.Tensor:
        """Whether any check failed, as a tensor on the device. The host does not wait."""
        if not self.checks:
            return torch.zeros((), dtype=torch.bool, device=device)
        allowed = [(check.low, check.high - 1) for check in self.checks]
        low, high = to_device(torch.tensor(allowed, device="cpu"), device).split(1, 1)
        seen = torch.stack([*self.ranges])
        return ((seen < low) | (seen > high)).any()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """For comparing results. With TF32, a GPU's products keep only 10 bits of a fraction.

    PyTorch has older and newer switches, and refuses to read the older ones if they disagree with
    the newer. So both are set, unless the user has already made them disagree.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    libraries = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    with ExitStack() as undo:
        for each in libraries:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for each in libraries:
            each.fp32_precision = "ieee"
        yield
