from dataclasses import asdict, dataclass, fields
from inspect import signature
from pathlib import Path

import pytest

import shardtune
from opgraph.training.step import Training
from shardtune.options.settings import Settings, read_settings
from shardtune.storage.runs import identity
from shardtune.storage.runs.identity import differences, with_defaults

DIMS = {"batch": 8, "width": 16, "hidden": 32, "layers": 2}
CLUSTER = """
hosts = 1
devices_per_host = 2
flops = "1 TFLOP/s"
memory = "1 GB"
memory_bandwidth = "1 TB/s"
[within_host]
latency = "5 us"
bandwidth = "50 GB/s"
"""
BOUNDED = {"cluster": "c.toml", "memory_limit": "1GiB", "for_": "jax", "without_passes": ["expand"]}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "mlp-a429b963"),
        ({"train": True, "optimizer": "adam"}, "mlp-87b790f5"),
        (BOUNDED, "mlp-e8996d10"),
    ],
)
def test_default_folders_keep_the_names_that_the_first_release_gave(
    options, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardtune.api.write_report", lambda *_: None)
    Path("c.toml").write_text(CLUSTER)
    run = shardtune.search("mlp", 2, dims=DIMS, trials=1, predict_only=True, **options)
    assert run.location == f"runs/{name}"


def test_the_keywords_of_search_have_the_defaults_of_the_settings():
    keywords = {name: each.default for name, each in signature(shardtune.search).parameters.items()}
    assert read_settings(keywords | {"devices": 2}) == Settings(2)
    trains = read_settings(keywords | {"devices": 2, "train": True})
    assert trains == Settings(2, training=Training())
    assert {each.name for each in fields(Settings)} - set(keywords) == {"target", "training"}


@dataclass(frozen=True)
class Inner:
    old: int
    new: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outer:
    inner: Inner | None
    new: int = 1


def test_new_fields_are_left_out_at_their_default_and_put_back_at_any_depth():
    stored = {"inner": {"old": 3}}
    assert identity._without_defaults(Outer(Inner(3))) == stored
    assert with_defaults(stored, Outer) == {"inner": {"old": 3, "new": []}, "new": 1}
    changed = Outer(Inner(3, ("a",)), 2)
    assert identity._without_defaults(changed) == {"inner": {"old": 3, "new": ["a"]}, "new": 2}


def test_a_run_that_lacks_an_option_differs_only_from_another_value():
    stored = {"devices": 2, "training": {"loss": "mse"}}
    same = asdict(Settings(2, training=Training("mse")))
    assert differences(stored, same) == []
    other = asdict(Settings(2, seed=1, training=Training("mse", lr=0.5)))
    assert differences(stored, other) == ["training.lr was 0.01, now 0.5", "seed was 0, now 1"]
