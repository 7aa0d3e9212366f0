"""A seeded part of the comparison with PyTorch's database of operators. tests/slow has it all."""

import random

from tests.support.torch_database import DIFFERING, OPERATORS, REFUSED, compare


def test_a_sample_of_pytorchs_operators_agrees():
    names = random.Random(0).sample(sorted(OPERATORS.keys() - REFUSED - DIFFERING.keys()), 12)
    verdicts = compare(names, count=4)
    assert {name: v.notes for name, v in verdicts.items() if v.kind in ("differs", "refused")} == {}
    assert sum(verdict.samples for verdict in verdicts.values()) > 50
