"""Traces `if condition: raise ...` and `assert condition` where the condition is a tensor.

Export refuses every branch on a tensor. But a branch that only raises is a check of the batch, so
tracing takes the other way, and the graph asserts that each batch does too.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Sequence
from types import FrameType

import torch

from opgraph.frontends.torch.calls.markers import note_line
from opgraph.frontends.torch.capture.refusals import INTERNAL

_BEFORE_JUMP = ("TO_BOOL", "EXTENDED_ARG")


def answer_without_raising(condition: torch.Tensor) -> bool | None:
    """The truth value with which the model's running branch goes on, if the other one raises."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(INTERNAL):
        frame = frame.f_back
    if frame is None:
        return None
    code = list(dis.get_instructions(frame.f_code))
    rest = [x for x in code if x.offset >= frame.f_lasti and x.opname not in _BEFORE_JUMP]
    jump = rest[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    jumps_if = jump.opname.endswith("_TRUE")
    if _only_raises(rest[1:]):
        answer = jumps_if
    elif _only_raises([x for x in code if x.offset >= jump.argval]):
        answer = not jumps_if
    else:
        return None
    holds = condition.bool() if answer else ~condition.bool()
    torch._assert_async(holds.reshape(()), "the model raises an error")
    note_line()
    return answer


def _only_raises(code: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions come to a `raise` before any branch or return."""
    for instruction in code:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith(("RETURN", "YIELD")):
            return False
    return False
