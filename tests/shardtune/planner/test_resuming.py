from dataclasses import replace

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import shardtune
from shardtune.planner.samplers import ResumingTPESampler
from shardtune.storage.runs.trials import Record
from shardtune.storage.runs.writer import RunWriter


def resumed(history, seed=0):
    study = optuna.create_study(sampler=ResumingTPESampler(history, seed, n_startup_trials=2))
    study.add_trials(record.as_trial() for record in history)
    return study


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("gone", CategoricalDistribution(["a", "gone"])),
        (7, IntDistribution(0, 9)),
        (0.0, FloatDistribution(0, 1)),
    ],
)
def test_an_earlier_value_may_be_invalid_today(value, stored):
    history = [Record("", 1.0, {}, 0, {"p": value}, {"p": stored})] * 3
    today = CategoricalDistribution(["a", "b"]), FloatDistribution(1, 2, log=True)
    assert resumed(history).ask({"p": today[0]}).params["p"] in ("a", "b")
    assert 1 <= resumed(history).ask({"p": today[1]}).params["p"] <= 2


def test_earlier_values_that_are_still_valid_steer_the_search():
    stored = {"p": CategoricalDistribution(range(8))}
    history = [Record("", abs(p - 5.0), {}, 0, {"p": p}, stored) for p in range(8)] * 5
    today = {"p": CategoricalDistribution(range(7, -1, -1))}
    assert [resumed(history, seed).ask(today).params["p"] for seed in range(4)] == [5] * 4


def test_a_search_continues_after_its_meshes_have_changed(tmp_path, monkeypatch):
    dims = {"batch": 8, "width": 16, "hidden": 32, "layers": 1}
    options = {"dims": dims, "out": tmp_path, "predict_only": True, "train": True}
    add, gone = RunWriter.add, {"mesh": CategoricalDistribution(["gone"])}

    def add_changed(writer, record, *rest):
        add(writer, replace(record, params={"mesh": "gone"}, distributions=gone), *rest)

    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "add", add_changed)
        shardtune.search("mlp", 4, trials=9, **options)
    assert len(shardtune.search("mlp", 4, trials=13, **options).results) == 13
