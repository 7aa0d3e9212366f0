"""The same command continues its run, whichever release made it and whatever the defaults are."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import shardtune
from opgraph.training.step import Training
from shardtune.options import listing
from shardtune.options.settings import Settings
from shardtune.storage.runs.identity import defaults
from shardtune.storage.runs.unstated import UNSTATED
from strategy.cost.presets import preset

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
KEYS = """model inputs devices dims dynamic sampler seed training memory_limit pins target
with_passes without_passes device_profile transport cluster predict_only dtype loss loss_output
optimizer lr freeze hosts devices_per_host flops memory memory_bandwidth cache_bandwidth
packing_bandwidth kernel_overhead within_host between_hosts devices_per_core latency bandwidth"""
OF_FORMAT_1 = set(KEYS.split())


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.toml").write_text(CLUSTER)


def search(devices=2, trials=1, dims=DIMS, **options):
    return shardtune.search("mlp", devices, dims=dims, trials=trials, predict_only=True, **options)


def stored(run):
    return json.loads(Path(run.location, "run.json").read_text())


def as_format_1_wrote(identity):
    return {
        name: as_format_1_wrote(value) if isinstance(value, dict) and name != "dims" else value
        for name, value in identity.items()
        if name in OF_FORMAT_1
    }


@pytest.fixture
def change_default(monkeypatch):
    def change(name, value):
        def read_options(kind, given):
            return listing.read_options(kind, {name: value} | dict(given))

        monkeypatch.setattr("shardtune.options.settings.read_options", read_options)
        for module in ("identity", "continuing"):
            target = f"shardtune.storage.runs.{module}.defaults"
            monkeypatch.setattr(target, lambda: defaults() | {name: value})

    return change


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "mlp-a429b963"),
        ({"train": True, "optimizer": "adam"}, "mlp-87b790f5"),
        (BOUNDED, "mlp-e8996d10"),
    ],
)
def test_a_default_folder_of_the_first_release_is_continued(options, name, change_default):
    run = search(out=f"runs/{name}", **options)
    description = stored(run)
    whole = description["identity"]
    del description["defaults"]
    description["identity"] = as_format_1_wrote(whole)
    Path(run.location, "run.json").write_text(json.dumps(description))
    change_default("micro_batches", 2)
    again = search(trials=2, **options)
    assert again.location == run.location and len(again.results) == 2
    if whole["training"]:  # That release took the last axis where a search now asks.
        whole["training"]["class_axis"] = -1
    assert stored(again)["identity"] == whole


def test_a_default_may_change(change_default):
    first, chosen = search(), search(seed=3)
    change_default("seed", 7)
    assert search().location == search(seed=0).location == first.location
    assert search(seed=3).location == chosen.location
    assert stored(search(out=first.location))["identity"]["seed"] == 0
    assert stored(search(dims=DIMS | {"batch": 4}))["identity"]["seed"] == 7


def test_an_option_that_is_left_out_does_not_find_the_default_folder_of_another_command():
    others = [search(seed=3), search(train=True), search(cluster="c.toml")]
    assert search().location not in [run.location for run in others]


def test_in_a_named_folder_options_that_are_left_out_are_those_of_the_run(caplog):
    options = {"train": True, "optimizer": "adam", "pins": {"*up.MatMul": "((1,1),(1,2))"}}
    before = stored(search(out="run", **BOUNDED, **options))["identity"]
    again = search(None, trials=2, out="run", train=True)
    assert stored(again)["identity"] == before and len(again.results) == 2
    assert "--memory-limit, --optimizer, --pin" in caplog.text
    with pytest.raises(shardtune.RunError, match=r"training\.lr was 0\.01, now 0\.5"):
        search(out="run", train=True, lr=0.5)
    with pytest.raises(shardtune.RunError, match="holds another search"):
        search(out="run")


def test_every_setting_has_a_value_for_runs_that_do_not_state_it():
    def missing(value, place):
        for field in fields(value):
            if field.name not in OF_FORMAT_1 and field.name not in UNSTATED.get(place, {}):
                yield *place, field.name
            if is_dataclass(getattr(value, field.name)):
                yield from missing(getattr(value, field.name), (*place, field.name))

    required = "multiprocessors float32_flops unaligned_flops attention_flops indexed_bandwidth"
    found = missing(Settings(2, Training(), preset("h100")), ())
    assert list(found) == [("cluster", "gpu", name) for name in required.split()]
