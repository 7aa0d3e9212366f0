"""A pass's own entry says when the search tries it."""

from opgraph.build.builder import Builder
from passes.compile import OPTIONAL, pass_switches
from passes.manager import Pass, Situation
from strategy.cost.hardware import Hardware


def test_the_user_overrules_a_small_gain_but_not_a_pass_that_cannot_apply(monkeypatch):
    for name, fields in {
        "plain": {},
        "small-gain": {"may_gain": lambda situation: situation.has("Conv")},
        "needs-training": {"applies": lambda situation: situation.is_training},
    }.items():
        monkeypatch.setitem(OPTIONAL, name, Pass(name, lambda g: g, optional=True, **fields))
    b = Builder()
    situation = Situation(b.finish({"y": -b.input("x", (2,))}), False, "numpy", Hardware())
    names = ["plain", "small-gain", "needs-training"]

    def switches(always=(), never=()):
        return list(map(pass_switches(situation, always, never).get, names))

    assert switches() == [None, False, False]
    assert switches(always=names) == [True, True, False]
    assert switches(never=names) == [False, False, False]
