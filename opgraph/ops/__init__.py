"""The operators. One `Operator` record defines each, in the file of its family.

Start with `record.py` and `rule.py`, then `elementwise.py`.
"""

import copyreg
import difflib
from typing import Any

from opgraph.errors import ModelError
from opgraph.families import families
from opgraph.ops.record import Operator

OPERATORS: dict[str, Operator] = {
    op.name: op
    for family in families(__name__, without=["torch_kernel"])  # That one imports torch.
    for op in vars(family).values()
    if isinstance(op, Operator)
}

ADDED_OPERATORS: dict[str, Operator] = {}
"""Users' own, whose names have a dot. A device cannot look them up, so they are sent whole."""


def lookup(name: str) -> Operator:
    known = ADDED_OPERATORS if "." in name else OPERATORS
    if name not in known:
        close = difflib.get_close_matches(name, OPERATORS | ADDED_OPERATORS)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ModelError(f"there is no operator '{name}'.{hint}")
    return known[name]


def _reduce(op: Operator) -> Any:
    """A built-in operator is sent to a device by its name."""
    return (lookup, (op.name,)) if OPERATORS.get(op.name) is op else op.__reduce_ex__(2)


copyreg.pickle(Operator, _reduce)
