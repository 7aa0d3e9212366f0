import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opgraph.ir.box import chunk
from opgraph.ir.dims import (
    common_divisor,
    divide,
    evaluate,
    minimum,
    never_negative,
    substitute,
    symbol,
)

A, B = symbol("a"), symbol("b")
seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
sizes = st.fixed_dictionaries({"a": st.integers(1, 9), "b": st.integers(1, 9)})
dims = st.recursive(
    st.sampled_from([A, B, -3, 0, 1, 2, 6]),
    lambda inner: st.one_of(
        st.builds(lambda x, y: x + y, inner, inner),
        st.builds(lambda x, y: x * y, inner, inner),
        st.builds(lambda x, y: x // y, inner, st.sampled_from([2, 3, A])),
        st.builds(minimum, inner, inner),
    ),
    max_leaves=5,
)


def test_equal_polynomials_are_equal_and_plain_numbers_are_ints():
    assert (A + B) * (A - B) == A * A - B * B
    assert hash(A * B + 1) == hash(1 + B * A)
    assert type(A + np.int64(2) - A) is int
    assert str(2 * B * A - 3 + (A + 1) // 2) == "2*a*b + floordiv(a + 1, 2) - 3"


def test_a_fraction_of_a_size_is_refused():
    with pytest.raises(TypeError):
        A * 0.5


def test_division_is_exact_or_none():
    assert divide(6 * A * B + 3 * A, 2 * B + 1) == 3 * A
    assert [divide(A + 1, A), divide(3 * A, 2), divide(A, 0), divide(2, A)] == [None] * 4
    assert common_divisor(6 * A * B, 4 * A) == 2 * A


def test_unbound_sizes_stay_or_are_named():
    assert substitute(A * B + A // 2, {"a": 5}) == 5 * B + 2
    with pytest.raises(KeyError, match="b is not bound"):
        evaluate(A * B, {"a": 1})


def test_named_sizes_are_at_least_one():
    assert never_negative(A * B + A - 2)
    assert not never_negative(A - 2)


@seeded
@given(dims, dims, sizes)
def test_arithmetic_agrees_with_integers(x, y, at):
    p, q = evaluate(x, at), evaluate(y, at)
    results = [x + y, x - y, x * y, minimum(x, y)]
    assert [evaluate(each, at) for each in results] == [p + q, p - q, p * q, min(p, q)]
    assert not never_negative(x) or p >= 0
    if q:
        assert evaluate(x // y, at) == p // q
        assert divide(x * y, y) == x
        assert None not in (divide(x, common_divisor(x, y)), divide(y, common_divisor(x, y)))


@pytest.mark.parametrize("parts", [1, 2, 3, 6])
def test_symbolic_chunks_are_numpys(parts):
    start, extent = chunk(A, parts, B)
    for size in range(14):
        for index, want in enumerate(np.array_split(np.arange(size), parts)):
            first, count = (evaluate(dim, {"a": size, "b": index}) for dim in (start, extent))
            assert list(range(first, first + count)) == want.tolist()
