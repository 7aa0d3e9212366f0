"""Searches from end to end, on threads."""

import json
import time
from dataclasses import replace

import numpy as np
import optuna
import pandas as pd
import pytest

import shardtune
from passes.compile import compile_plan
from runtime.collectives import flat as collectives
from runtime.execution import executor
from runtime.execution.device import Device
from shardtune.storage.runs.reader import RunFolder
from shardtune.trials import loop
from strategy.cost.hardware import Hardware
from tests.support.cli import invoke, refusal
from tests.support.plans import CASES, MODELS, TRAPS, arrays, assert_close

pytestmark = pytest.mark.usefixtures("on_threads")

SMALL = {"batch": 6, "width": 10, "hidden": 14, "layers": 1}
ALL_PASSES = ["expand", "concat-matmul", "fuse-collectives", "shard-optimizer"]


def search_mlp(out, devices=2, **options):
    return shardtune.search("mlp", devices, out=out, **{"dims": SMALL, "trials": 6, **options})


def one_matmul(rows=4, inner=6, columns=8):
    b = shardtune.Builder()
    return b.finish({"y": b.input("x", (rows, inner)) @ b.weight("w", (inner, columns))})


@pytest.mark.sample(1, "llama")
@pytest.mark.parametrize(
    ("model", "devices"),
    [(model, 2 + number % 3) for number, model in enumerate(MODELS + TRAPS)],
    ids=lambda value: getattr(value, "stem", value),
)
def test_random_plans_match_onnxruntime(model, devices, tmp_path):
    inputs = arrays(model, "inputs")
    with shardtune.search(
        model, devices, out=tmp_path, inputs=inputs, sampler="random", trials=6
    ) as run:
        assert set(run.results["status"]) == {"ok"}
        for trial in run.results["trial"]:
            assert_close(run.execute(inputs, trial), arrays(model, "expected"))


@pytest.mark.report
def test_a_run_has_its_baselines_files_and_best_plan(tmp_path):
    run = search_mlp(tmp_path, dims={**SMALL, "width": 256, "hidden": 2048}, trials=8)
    results = run.results

    assert list(results["trial"]) == list(range(8))
    assert list(results["origin"][:4]) == ["single", "data_parallel", "solver", "sampled"]
    assert (results[["step_ms", "peak_bytes", "predicted_ms"]] > 0).all(axis=None)
    assert list(results["trial"][results["standing"] == "best"]) == [run.best.trial]
    assert RunFolder(tmp_path).history.note("retiming")
    assert "param_mesh" in results
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "results.parquet"), results)
    assert json.loads((tmp_path / "best.plan.json").read_text())["trial"] == run.best.trial
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db")
    assert len(study.trials) == 8


def test_measured_bytes_are_those_that_the_plan_must_move(tmp_path):
    run = shardtune.search(one_matmul(), 2, out=tmp_path, pins={"MatMul": "((1,2),(2,1))"})
    by_collective = run.results.set_index("reduce_scatter")["comm_bytes"]
    assert by_collective[1] == 4 * 8 * 4 // 2


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_small_space_is_used_up(sampler, tmp_path):
    run = shardtune.search(one_matmul(), 2, out=tmp_path, sampler=sampler, trials=50)
    strategies = run.operators["strategy"].tolist()
    whole, split = "((1,1),(1,1))", ["((2,1),(1,1))", "((1,2),(2,1))", "((1,1),(1,2))"]
    assert sorted(strategies) == sorted([whole, whole, *split])


def test_the_same_search_continues_and_repeats_no_plan(tmp_path):
    first = search_mlp(tmp_path, trials=4).results
    second = search_mlp(tmp_path, trials=9)
    assert second.results["finished_at"][:4].equals(first["finished_at"])
    plans = second.operators.groupby("trial")[["input_layouts", "output_layouts"]].sum()
    assert len(plans) == 9
    assert (
        not plans.join(second.results[["mesh", "passes", "stages", "schedule", "micro_batches"]])
        .duplicated()
        .any()
    )


def test_a_finished_search_starts_no_devices(tmp_path, request):
    before = search_mlp(tmp_path).results
    request.getfixturevalue("no_devices")
    assert search_mlp(tmp_path).results.equals(before)


@pytest.mark.parametrize("profile", ["cpu", "ascend"])
def test_a_broken_collective_is_a_mismatch_and_never_the_best(profile, tmp_path, monkeypatch):
    monkeypatch.setattr(collectives, "UFUNCS", {"sum": np.maximum})
    options = [f"--dim={name}={size}" for name, size in SMALL.items()]
    options += ["--devices=2", "--sampler=random", "--trials=8", f"--device-profile={profile}"]
    result = invoke("search", "mlp", *options, "--out", tmp_path)

    run = shardtune.load(tmp_path)
    results = run.results
    reduces = results["all_reduce"] + results["reduce_scatter"] > 0
    assert reduces.any()
    assert list(results["status"] == "mismatch") == list(reduces)
    assert results["status"][run.best.trial] == "ok"
    assert "MISMATCH" in result.stderr
    assert "MISMATCH" in result.stdout
    with pytest.raises(shardtune.RunError, match="gives wrong results"):
        run.execute({}, trial=int(reduces.idxmax()))


def test_a_difference_that_float64_removes_is_no_mismatch(tmp_path):
    b = shardtune.Builder()
    graph = b.finish({"y": b.input("x", (4,)).sum()})
    inputs = {"x": np.float32([1e8, 1, -1e8, 3])}  # 3 in order, 0 in halves, truly 4
    results = shardtune.search(graph, 2, out=tmp_path, inputs=inputs).results
    split = results[results["origin"] == "data_parallel"].iloc[0]
    assert split["max_error"] > 0.5
    assert (split["status"], split["float64_error"]) == ("ok", 0)


@pytest.mark.report
def test_a_trial_that_raises_fails_and_the_search_goes_on(tmp_path, monkeypatch):
    def schedule(node, *arguments):
        if node.op.name == "AllGather":
            raise ZeroDivisionError("on purpose")
        return collectives.schedule(node, *arguments)

    monkeypatch.setattr(executor, "schedule", schedule)
    results = search_mlp(tmp_path, sampler="random", trials=12).results
    failed = results["status"] == "failed"
    assert len(results) == 12
    assert list(failed) == list(results["all_gather"] > 0)
    assert failed[:-1].any()
    assert results["error"][failed].str.contains("on purpose").all()
    assert results["step_ms"][failed].isna().all()


def test_a_plan_that_cannot_be_compiled_fails_and_the_search_goes_on(tmp_path, monkeypatch):
    def compile_unless_split(plan, backend):
        if plan.mesh == (2,) and plan.shardings[0].parts == 2:
            raise ZeroDivisionError("on purpose")
        return compile_plan(plan, backend)

    monkeypatch.setattr("shardtune.planner.predict.compile_plan", compile_unless_split)
    results = search_mlp(tmp_path, sampler="random", trials=12).results
    failed = results[results["status"] == "failed"]
    assert len(results) == 12
    assert 1 in failed.index
    assert failed["error"].str.contains("on purpose").all()
    assert failed["predicted_ms"].isna().all()


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_optimizer_state_that_is_not_kept_is_a_mismatch(optimizer, tmp_path, monkeypatch):
    record = Device.record

    def forgetful(device, *arguments):
        record(device, *arguments)
        for name, array in device._weights.items():
            array *= "/" not in name

    monkeypatch.setattr(Device, "record", forgetful)
    results = search_mlp(tmp_path, train=True, optimizer=optimizer, trials=2).results
    assert set(results["status"]) == {"mismatch"}
    assert results["error"].str.contains("the update of '.*/").all()


def test_a_forced_shard_optimizer_holds_in_random_plans(tmp_path):
    options = {"optimizer": "adam", "with_passes": ["shard-optimizer"], "sampler": "random"}
    results = search_mlp(tmp_path, train=True, trials=10, **options).results
    assert (results["optimizer_bytes"][1:] < 0.6 * results["optimizer_bytes"][0]).all()


def test_a_run_continues_on_hosts_of_another_shape(tmp_path, monkeypatch):
    two_hosts = Hardware(hosts=2, devices_per_host=3)
    search_mlp(tmp_path, 6, trials=4)
    monkeypatch.setattr("shardtune.api.calibrate_cached", lambda *arguments: two_hosts)
    assert list(search_mlp(tmp_path, 6, trials=7).results["status"]) == ["ok"] * 7


def test_the_timeout_ends_a_search_with_trials_to_spare(tmp_path):
    start = time.monotonic()
    run = search_mlp(tmp_path, 4, dims={**SMALL, "layers": 6}, trials=100_000, timeout=3)
    assert len(run.results) >= 1
    assert time.monotonic() - start < 60


@pytest.mark.sample(0, "gpt2")
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_a_dynamic_plan_runs_at_other_sizes(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, rng = CASES / "models" / f"{name}.onnx", np.random.default_rng(0)
    sample = arrays(model, "inputs")
    options = {"dynamic": ["batch", "sequence"], "sampler": "random", "trials": 6}
    with shardtune.search(model, 4, out=tmp_path, inputs=sample, **options) as run:
        splits = run.operators[run.operators["op"] == "MatMul"]["input_layouts"]
        assert splits.str.startswith("S(0)").any()
        assert splits.str.startswith("S(1)").any()
        for shape in [(3, 7), (1, 20)]:
            inputs = {key: np.ones(shape, np.int64) for key in sample}
            inputs["input_ids"] = rng.integers(0, 100, shape)
            session = onnxruntime.InferenceSession(model)
            names = [output.name for output in session.get_outputs()]
            expected = dict(zip(names, session.run(names, inputs), strict=True))
            for trial in run.results["trial"]:
                assert_close(run.execute(inputs, trial), expected)


def test_sizes_that_a_plan_cannot_take_are_refused(tmp_path):
    model = CASES / "models" / "bert.onnx"
    sample = arrays(model, "inputs")
    run = shardtune.search(model, 2, out=tmp_path, inputs=sample, dynamic=["sequence"], trials=2)
    with pytest.raises(shardtune.InputError, match="--dynamic"):
        run.execute({key: value[:3] for key, value in sample.items()})
    with pytest.raises(shardtune.InputError, match="sequence = 72"):
        run.execute({key: np.tile(value, 6) for key, value in sample.items()})
    with pytest.raises(shardtune.InputError, match="index 500 is out of range"):
        run.execute({**sample, "input_ids": sample["input_ids"] * 0 + 500}, trial=1)
    with run:
        assert_close(run.execute(sample, trial=1), arrays(model, "expected"))


@pytest.mark.sample(0, "cpu")
@pytest.mark.parametrize("profile", ["cpu", "ascend"])
def test_forced_passes_act_on_every_plan_and_show_in_the_results(profile, tmp_path):
    dims = {"batch": 4, "sequence": 6, "width": 16, "heads": 2, "layers": 1, "vocab": 19}
    options = {"train": True, "with_passes": ALL_PASSES, "device_profile": profile, "trials": 5}
    results = shardtune.search(
        "gpt", 2, out=tmp_path, dims=dims, sampler="random", **options
    ).results
    assert set(results["status"]) == {"ok"}
    assert results["passes"][1] == ",".join(ALL_PASSES)
    text = invoke("show", tmp_path, "--trial", 1, "--ir").stdout
    for name in ("lower", "concat-matmul", "fuse-collectives", "fuse-kernels"):
        assert f"after {name}" in text


def test_passes_that_are_ruled_out_never_run(tmp_path):
    results = search_mlp(tmp_path, train=True, without_passes=ALL_PASSES, sampler="random").results
    assert set(results["passes"]) == {""}


def test_pins_hold_in_every_trial_while_the_rest_is_searched(tmp_path):
    run = search_mlp(tmp_path, 4, pins={"*.up.MatMul": "((2,1),(1,2))"})
    strategies = run.operators.groupby("node")["strategy"].unique()
    assert list(strategies["layers.0.up.MatMul"]) == ["((2,1),(1,2))"]
    assert len(strategies["layers.0.down.MatMul"]) > 1


def test_a_plan_over_the_memory_limit_is_never_run(tmp_path):
    options = {"dims": {"batch": 8, "width": 256, "hidden": 1024, "layers": 2}, "train": True}
    run = search_mlp(tmp_path, 4, optimizer="adam", memory_limit="6 MiB", trials=3, **options)
    results = run.results
    assert list(results["status"][:3]) == ["over_memory", "over_memory", "ok"]
    assert results["step_ms"][:2].isna().all()
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db")
    assert study.trials[0].state == optuna.trial.TrialState.COMPLETE  # so that TPE learns from it
    assert results["peak_bytes"][run.best.trial] <= 6 << 20


@pytest.mark.report
def test_if_nothing_fits_the_least_is_named(tmp_path):
    message = refusal(
        "search", "mlp", "--devices", 2, "--memory-limit", "1MiB", "--trials", 4, "--out", tmp_path
    )
    least = shardtune.load(tmp_path).results["predicted_peak_bytes"].min()
    assert "no plan fits" in message
    assert str(least) in message
    assert 8 << 20 < least < 10 << 20  # half of 16 MiB of weights, and a little


def test_a_function_builds_a_model_and_its_run_executes(tmp_path):
    source = tmp_path / "my model.py"
    source.write_text(
        "import numpy as np, shardtune\n"
        "def build(width):\n"
        "    b = shardtune.Builder()\n"
        "    x = b.input('x', ('batch', width))\n"
        "    return b.finish({'file': x @ b.weight('w', 2 * np.eye(width, dtype='f'))})\n"
    )
    x, out = np.arange(15.0).reshape(3, 5), tmp_path / "run é?#%41"
    np.savez(tmp_path / "x.npz", x=x)
    invoke(
        "search",
        f"{source}:build",
        "--devices",
        3,
        "--dim",
        "width=5",
        "--dim",
        "batch=3",
        "--out",
        out,
    )
    invoke(
        "run", out, "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz", "--trial", 1
    )
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["file"], 2 * x)


def test_a_moved_model_is_found_with_model_and_another_is_refused(tmp_path):
    case = CASES / "traps" / "bias-once.onnx"
    path = tmp_path / "a.onnx"
    path.write_bytes(case.read_bytes())
    shardtune.search(path, 2, out=tmp_path / "run", trials=2)
    moved = path.rename(tmp_path / "b.onnx")
    command = (
        "run",
        tmp_path / "run",
        "--inputs",
        case.with_suffix(".inputs.npz"),
        "--outputs",
        tmp_path / "y.npz",
    )
    assert "--model" in refusal(*command)
    assert "is not the model" in refusal(*command, "--model", CASES / "traps" / "mean-uneven.onnx")
    invoke(*command, "--model", moved)
    assert_close(dict(np.load(tmp_path / "y.npz")), arrays(case, "expected"))


def test_a_run_of_an_input_without_a_declared_rank_executes(on_threads, tmp_path):
    model = CASES / "reports" / "input-of-unknown-rank.onnx"
    shardtune.search(model, 2, out=tmp_path, inputs=arrays(model, "inputs"), trials=2)
    with shardtune.load(tmp_path) as run:
        assert_close(run.execute(arrays(model, "inputs")), arrays(model, "expected"))


def test_plans_leave_more_room_once_a_measured_peak_was_over(on_threads, tmp_path, monkeypatch):
    """Here every plan takes 15% more than predicted, so one that fills the limit is over it."""
    real = loop.measure

    def heavier(group, candidate, *arguments):
        result, peak = real(group, candidate, *arguments), int(1.15 * candidate.peak_bytes)
        profiles = [each._replace(peak_bytes=peak) for each in result.measured.profiles]
        return replace(result, measured=replace(result.measured, profiles=profiles))

    monkeypatch.setattr(loop, "measure", heavier)
    dims = {"batch": 512, "width": 32, "hidden": 256, "layers": 12}
    options = {"train": True, "micro_batches": 1, "stages": 1, "memory_limit": "4MiB"}
    results = shardtune.search("mlp", 2, out=tmp_path, dims=dims, trials=7, **options).results
    statuses = list(results.dropna(subset="peak_bytes")["status"])
    assert statuses[0] == "over_memory" and "ok" in statuses
