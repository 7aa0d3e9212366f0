"""Chooses the cases of a long parametrization that `make test` runs.

Under `@pytest.mark.sample(2, "llama")`, it runs each case whose id holds "llama" and two others.
The rest are marked as slow, so `make test-all` runs them.
"""

from hashlib import sha256

import pytest

_SEED = 0


def _place(item):
    """A case keeps its place in the order when others are added, and in every process."""
    return sha256(f"{_SEED} {item.name}".encode()).digest()


def mark_unsampled_as_slow(items):
    sweeps = {}
    for item in items:
        if item.get_closest_marker("sample"):
            sweeps.setdefault((item.path, item.originalname), []).append(item)
    for cases in sweeps.values():
        count, *wanted = cases[0].get_closest_marker("sample").args
        others = [case for case in cases if not any(each in case.callspec.id for each in wanted)]
        for case in sorted(others, key=_place)[count:]:
            case.add_marker(pytest.mark.slow)
