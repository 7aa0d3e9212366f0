import pytest

from strategy.cost.corrections import Corrections, NodeCost

SHARED, FIRST, SECOND = (NodeCost("MatMul", call, 1.0) for call in range(3))


def learn(corrections, seconds):
    corrections.learn(list(seconds), list(seconds.values()), sum(seconds.values()))


def test_a_timed_call_costs_what_it_took_and_corrects_its_kind():
    corrections = Corrections()
    learn(corrections, {SHARED: 2.0, FIRST: 4.0})
    assert [corrections.corrected(*term) for term in (SHARED, FIRST, SECOND)] == [2, 4, 3]
    assert corrections.corrected("Softmax", 3, 1.0) == 1


def test_a_slow_moment_is_not_blamed_on_the_calls_that_were_new():
    corrections = Corrections()
    learn(corrections, {SHARED: 2.0, FIRST: 4.0})
    learn(corrections, {SHARED: 3.0, SECOND: 4.5})
    assert corrections.corrected(*SECOND) == pytest.approx(3)
    assert corrections.overall == pytest.approx(1.25)
