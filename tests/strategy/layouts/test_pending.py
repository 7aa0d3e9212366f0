"""A sum stays pending only where that is right for all data, not just for the sample."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import shardtune
from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts import factoring
from strategy.space.space import Request
from tests.support.plans import CASES, assert_close, make_space, run_plan

MODEL = CASES / "reports" / "pending-sum-over-zero"

UNSAFE = {
    "over-an-input": (lambda y, t: y / t, 0),
    "over-zero": (lambda y, t: y / 0.0, 0),
    "over-a-tiny-constant": (lambda y, t: y / 1e-38, 0),
    "over-a-mask": (lambda y, t: y / t.apply("Greater", 0).cast("float32"), 0),
    "times-an-input": (lambda y, t: y * t, np.inf),
    "times-an-input-that-overflows": (lambda y, t: t * y, 1e38),
    "times-infinity": (lambda y, t: y * np.inf, 0),
    "times-a-huge-constant": (lambda y, t: y * -1e38, 0),
}
SAFE = {
    "over-a-constant": (lambda y, t: y / 8.0, 0),
    "times-a-constant": (lambda y, t: -0.125 * y, 0),
    "times-a-mask": (lambda y, t: y * (t.apply("Greater", 0).cast("float32") * 1.25), np.inf),
    "times-a-gate": (lambda y, t: y * t.apply("Tanh").reshape((1, 1)), np.inf),
}


def most_pending(scale, t):
    """Checks the plan that keeps `scale`'s operand pending if it can, and tells whether it can."""
    b = Builder()
    graph = b.finish({"y": scale(b.input("x", (2, 1)).sum([0]), b.input("t", ()))})
    space = make_space(graph, (2,))

    def pending(sharding):
        return any(layout.pending for layout in sharding.inputs + sharding.outputs)

    allowed = {
        variable: [number for number, each in enumerate(choices) if pending(each)] or [0]
        for variable, choices in enumerate(space.choices)
    }
    plan = space.complete(Request(allowed))
    inputs = {"x": np.float32([[9], [-8]]), "t": np.float32(t)}
    assert_close(run_plan(plan, inputs)[0], evaluate(graph, inputs).outputs)
    return pending(plan.shardings[-1])


@pytest.mark.parametrize(("scale", "t"), UNSAFE.values(), ids=UNSAFE)
def test_a_sum_is_reduced_before_an_unbounded_factor(scale, t):
    assert not most_pending(scale, t)


@pytest.mark.parametrize(("scale", "t"), SAFE.values(), ids=SAFE)
def test_a_sum_passes_a_bounded_factor(scale, t):
    assert most_pending(scale, t)


@pytest.mark.parametrize("stored_by_an_earlier_version", [False, True])
def test_every_plan_is_right_at_temperature_zero(
    stored_by_an_earlier_version, tmp_path, on_threads, monkeypatch
):
    options = {"pins": {"MatMul*": "((1,2),(2,1))"}, "sampler": "random", "predict_only": True}
    with monkeypatch.context() as patch:
        if stored_by_an_earlier_version:
            patch.setattr(factoring, "may_pass", lambda *_: True)
        shardtune.search(f"{MODEL}.onnx", 2, out=tmp_path, trials=8, **options)
    if stored_by_an_earlier_version:
        with closing(sqlite3.connect(tmp_path / "study.db")) as db:
            db.execute("PRAGMA user_version = 2")
            query = "SELECT plan FROM shardtune_trials"
            with RunFolder(tmp_path).history.database.reading() as migrated:
                assert migrated.execute(query).fetchall() != db.execute(query).fetchall()
    inputs, want = (dict(np.load(f"{MODEL}.other.{kind}.npz")) for kind in ("inputs", "expected"))
    with shardtune.load(tmp_path) as run:
        for trial in run.results["trial"]:
            assert_close(run.execute(inputs, trial), want)
    divisions = run.operators.query("node == 'Div.d'")
    assert len(divisions) == 8 and not divisions["input_layouts"].str.contains("P").any()
