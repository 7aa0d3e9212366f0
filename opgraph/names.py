"""Finding and listing the names of nodes and weights."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The names that a glob matches. A name always matches itself, brackets and all."""
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def some_of(names: Sequence[str], most: int = 8) -> str:
    listed = ", ".join(f"'{name}'" for name in names[:most])
    return listed + (f" and {len(names) - most} more" if len(names) > most else "")
