"""What the simulated GPUs of this process have seen."""

import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

_ROOT = Path(__file__).parents[3]
_PRODUCT = tuple(str(_ROOT / name) for name in ("opgraph", "runtime", "shardtune"))


def _place():
    """The innermost line of the product, if it made the call."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith(_PRODUCT):
            return f"{Path(frame.f_code.co_filename).relative_to(_ROOT)}:{line}"
    return "the caller"


@dataclass
class Record:
    faults: Counter = field(default_factory=Counter)
    """Rules that were broken, where a GPU would give a wrong result or end the process."""
    waits: Counter = field(default_factory=Counter)
    """The lines at which the host waited for a GPU."""
    kernels: Counter = field(default_factory=Counter)
    splits: int = 0
    """Calls of `ncclCommSplit`, which blocks until all ranks have made it."""
    is_behind: bool = False
    """While this is set, the GPU has not reached any event."""

    def require(self, holds, rule):
        if not holds:
            self.faults[f"{rule} at {_place()}"] += 1

    def wait(self):
        self.waits[_place()] += 1


RECORD = Record()
