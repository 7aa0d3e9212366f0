"""Every operator in PyTorch's own database, forward and gradient, on both kinds of device.

With `-s` it prints the counts that docs/reference/accuracy.md reports.
"""

from collections import Counter

from tests.support.torch_database import DIFFERING, OPERATORS, REFUSED, compare


def test_all_operators_agree_but_for_those_listed():
    names, verdicts = list(OPERATORS), {}
    for start in range(0, len(names), 4):
        verdicts |= compare(names[start : start + 4], count=4)
    print(Counter(v.kind for v in verdicts.values()), sum(v.samples for v in verdicts.values()))
    known = {"differs": DIFFERING, "refused": REFUSED}
    assert {n: v for n, v in verdicts.items() if v.kind in known and n not in known[v.kind]} == {}
