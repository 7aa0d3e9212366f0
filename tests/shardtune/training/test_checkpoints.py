"""Training continues from its checkpoint as if nothing had happened, on threads."""

import errno
import json
import os
import signal
import threading

import numpy as np
import pytest
import safetensors.numpy

import shardtune
from opgraph.ir.sources import LocalFile
from runtime.group import DeviceGroup, DeviceLost
from shardtune.storage.checkpoints.format import read_manifest
from shardtune.storage.location import Local, locate
from shardtune.storage.runs.reader import RunFolder
from shardtune.training import clipping, recent_steps
from tests.support.cli import invoke, refusal
from tests.support.threads import ThreadPool

pytestmark = pytest.mark.usefixtures("on_threads")

RNG = np.random.default_rng(0)
BATCHES = [{n: RNG.standard_normal((6, 5), np.float32) for n in ("x", "labels")} for _ in range(6)]
OPTIONS = {"lr": lambda step: 0.01 * (step + 1), "clip_norm": 0.5}


def model(hidden=9):
    b = shardtune.Builder()
    x = b.input("x", (6, 5))
    for layer in range(2):
        with b.scope(f"layers.{layer}"):
            x = b.dropout((x @ b.weight(f"up{layer}", (5, hidden))).apply("Tanh"), 0.2)
            x = x @ b.weight(f"down{layer}", (hidden, 5))
    return b.finish({"y": x})


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    def make(devices=2, hidden=9, **options):
        options = {"optimizer": "adamw", "trials": 1, "sampler": "random", **options}
        out = tmp_path_factory.mktemp("run")
        return shardtune.search(
            model(hidden),
            devices,
            out=out,
            train=True,
            loss="mse",
            predict_only=True,
            **options,
        )

    return make


@pytest.fixture(scope="module")
def folder(search):
    return search(trials=2, with_passes=["shard-optimizer"]).path


@pytest.fixture
def run(folder):
    with shardtune.load(folder, model=model()) as opened:
        yield opened


@pytest.fixture
def train(folder, tmp_path):
    """As a new process would, with the data-parallel plan, in the test's checkpoint."""

    def call(batches=BATCHES, **options):
        with shardtune.load(folder, model=model()) as run:
            return run.train(batches, 1, **{**OPTIONS, "checkpoint": tmp_path / "ck", **options})

    return call


def saved_steps(tmp_path):
    return len(read_manifest(locate(tmp_path / "ck")).contents.history.losses)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_call_continues_exactly(train, tmp_path):
    unbroken, seen = train(checkpoint=None), []
    train(BATCHES[:2])
    np.testing.assert_array_equal(train(callback=seen.append), unbroken)
    assert [(each.step, each.loss, each.lr) for each in seen] == [
        (step, unbroken[step], OPTIONS["lr"](step)) for step in range(2, 6)
    ]
    np.testing.assert_array_equal(train(callback=pytest.fail), unbroken)
    files = sorted((tmp_path / "ck").glob("parts-*/*.safetensors"))
    assert len(files) == 2
    assert {"up0", "optimizer/up0/exp_avg"} <= {
        n for f in files for n in safetensors.numpy.load_file(f)
    }


@pytest.mark.parametrize(
    ("devices", "options", "tolerance"),
    [
        (3, {"trials": 4}, 1e-5),
        (4, {"stages": 2, "micro_batches": 2}, 1e-5),
        (2, {"dtype": "bfloat16", "trials": 3}, 2e-2),
    ],
)
def test_it_continues_under_another_plan(devices, options, tolerance, train, search, tmp_path):
    unbroken = train(checkpoint=None)
    train(BATCHES[:2])
    with search(devices, **options) as other:
        other.train(BATCHES[:4], len(other.results) - 1, checkpoint=tmp_path / "ck", **OPTIONS)
    np.testing.assert_allclose(train(), unbroken, rtol=tolerance)


def test_devices_that_do_not_share_the_folder_are_served_by_the_driver(train, monkeypatch):
    unbroken, stamp, write = train(checkpoint=None), LocalFile.stamp, Local.write

    def on_driver():
        return threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(LocalFile, "stamp", lambda file: stamp(file) if on_driver() else None)
    monkeypatch.setattr(Local, "write", lambda *x: write(*x) if on_driver() else pytest.fail())
    train(BATCHES[:3])
    np.testing.assert_array_equal(train(), unbroken)


@pytest.mark.parametrize("lost_in", [{1}, {4, 5}, {8}])
def test_a_lost_device_costs_no_step(lost_in, folder, monkeypatch):
    def with_evaluations(**options):
        found = []
        with shardtune.load(folder, model=model()) as run:
            options |= {**OPTIONS, "callback": lambda _: found.append(run.evaluate(BATCHES[0]))}
            return run.train(BATCHES, 1, **options), found

    unbroken, calls, step = with_evaluations(), iter(range(1, 99)), DeviceGroup.run

    def unreliable(*arguments):
        results = step(*arguments)
        if next(calls) in lost_in:
            raise DeviceLost("device 1 was lost")
        return results

    monkeypatch.setattr(DeviceGroup, "run", unreliable)
    np.testing.assert_array_equal(with_evaluations(checkpoint_every=3), unbroken)


@pytest.mark.parametrize(
    ("limits", "options", "restart"),
    [
        ({"_STEPS_BETWEEN_COPIES": 2}, {}, 4),
        ({"_BATCH_BYTES": 600}, {"dtype": "bfloat16"}, 4),
        ({"_STEPS_BETWEEN_COPIES": 2}, {"stages": 2, "micro_batches": 2}, 4),
        ({"_MOST_BYTES": 0, "_BATCH_BYTES": 300}, {}, 3),
    ],
)
def test_a_lost_device_goes_back_to_the_latest_state(
    limits, options, restart, search, monkeypatch, caplog
):
    """That is a copy on the driver or, if the state is too large for one, the checkpoint."""
    path, calls, step = search(**options).path, iter(range(1, 99)), DeviceGroup.run

    def losses():
        with shardtune.load(path, model=model()) as run:
            return run.train([*BATCHES, *BATCHES[:2]], checkpoint_every=3, **OPTIONS)

    def unreliable(*arguments):
        results = step(*arguments)
        if next(calls) == 6:
            raise DeviceLost("device 1 was lost")
        return results

    unbroken = losses()
    for name, value in {"_COPYING_SHARE": np.inf, **limits}.items():
        monkeypatch.setattr(recent_steps, name, value)
    monkeypatch.setattr(DeviceGroup, "run", unreliable)
    np.testing.assert_array_equal(losses(), unbroken)
    assert f"again from step {restart}." in caplog.text


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_within_a_step_saves_that_step(number, raised, train, tmp_path, monkeypatch):
    unbroken, calls, step = train(checkpoint=None), iter(range(1, 99)), DeviceGroup.run

    def interrupted(*arguments):
        if next(calls) == 3:
            signal.raise_signal(number)
        return step(*arguments)

    monkeypatch.setattr(DeviceGroup, "run", interrupted)
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    with pytest.raises(raised):
        train()
    assert signal.signal(number, before) is usual
    assert saved_steps(tmp_path) == 3
    np.testing.assert_array_equal(train(), unbroken)


def test_a_bad_batch_loses_nothing_and_divergence_is_not_saved(train, tmp_path):
    with pytest.raises(shardtune.InputError):
        train([*BATCHES[:2], {"x": np.ones(3)}])
    assert saved_steps(tmp_path) == 2
    before = contents(tmp_path)
    with pytest.raises(shardtune.DivergedError):
        train(lr=1e38, weight_decay=1e30, checkpoint_every=1)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_previous_checkpoint(train, tmp_path, monkeypatch):
    train(BATCHES[:2])
    before, write = contents(tmp_path), Local.write

    def filling(file, chunks):
        write(file, chunks)
        if "rank-00001" in str(file):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Local, "write", filling)
    with pytest.raises(shardtune.RunError, match="No space left"):
        train()
    assert contents(tmp_path) == before


def cut_a_shard(folder):
    shard = next(folder.glob("parts-*/rank-00001.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])


def zero_a_tail(folder):
    shard = next(folder.glob("parts-*/rank-00001.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-40] + bytes(40))


def make_newer(folder):
    manifest = json.loads((folder / "checkpoint.json").read_text())
    (folder / "checkpoint.json").write_text(json.dumps(manifest | {"version": 99}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_a_shard, "rank-00001.*cut short"),
        (lambda folder: next(folder.glob("parts-*/rank-00000*")).unlink(), "it is missing"),
        (zero_a_tail, "does not match its checksum"),
        (make_newer, "version 99"),
        (lambda folder: (folder / "checkpoint.json").write_text("{"), "is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_left(damage, cause, train, tmp_path):
    train(BATCHES[:1])
    damage(tmp_path / "ck")
    before = contents(tmp_path)
    with pytest.raises(shardtune.RunError, match=cause):
        train()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": 8}, "another model"),
        ({"optimizer": "adam"}, "state of adamw, not adam"),
        ({"freeze": ["up0"]}, "trains other weights"),
    ],
)
def test_a_checkpoint_of_another_training_is_refused(options, cause, train, search, tmp_path):
    train(BATCHES[:1])
    with pytest.raises(shardtune.RunError, match=cause):
        search(**options).train(BATCHES, checkpoint=tmp_path / "ck")


def test_clipping_stays_within_the_memory_limit(run, monkeypatch):
    needs = [clipping._needed(run._folder, trial) for trial in range(2)]
    smaller, larger = np.argsort(needs).tolist()
    monkeypatch.setattr(RunFolder, "memory_limit", needs[smaller])
    assert clipping.trial_with_room(run._folder, larger, may_change=True) == smaller
    with pytest.raises(shardtune.OptionError, match="with --clip-norm the plan needs"):
        run.train(BATCHES, larger, clip_norm=1)


def test_clipping_is_refused_by_devices_without_room(train, monkeypatch):
    monkeypatch.setattr(ThreadPool, "room", 100)
    with pytest.raises(shardtune.OptionError, match="with --clip-norm the plan needs"):
        train()


@pytest.mark.parametrize("status", ["failed", "over_memory", "mismatch"])
def test_a_plan_that_did_not_pass_is_not_run(status, run):
    run._folder.results.loc[1, ["status", "error"]] = status, "the cause"
    with pytest.raises(shardtune.RunError, match=r"trial 1 .*: the cause"):
        run.train(BATCHES, 1)


def test_each_call_goes_on_from_the_last(train, run, tmp_path):
    """Whether the plan, the place of the checkpoint or the devices change."""
    unbroken = train(BATCHES[:2] * 5, checkpoint=None)
    losses = [*run.train(BATCHES[:2], 1, **OPTIONS), *run.train(BATCHES[:2], 0, **OPTIONS)]
    for _ in range(2):
        losses += [*run.train(BATCHES[:2], 0, checkpoint=tmp_path / "ck", **OPTIONS)]
    run.close()
    losses += [*run.train(BATCHES[:2], 1, **OPTIONS)]
    np.testing.assert_allclose(losses, unbroken, rtol=1e-5)
    assert saved_steps(tmp_path) == 8


def test_a_loop_over_epochs_is_resumed_by_a_new_process(train, folder, tmp_path):
    def epochs(count):
        with shardtune.load(folder, model=model()) as run:
            options = {**OPTIONS, "checkpoint": tmp_path / "ck"}
            return [x for _ in range(count) for x in run.train(BATCHES[:2], 1, **options)]

    epochs(2)
    np.testing.assert_array_equal(epochs(3), train(BATCHES[:2] * 3, checkpoint=None))


def test_other_batches_than_the_checkpoints_are_never_passed_over(train, tmp_path, caplog):
    unbroken = train(checkpoint=None)
    train(BATCHES[:3])
    with pytest.raises(shardtune.InputError, match="but the next is not"):
        train([*BATCHES[:2], *BATCHES[3:]])
    np.testing.assert_array_equal(train(BATCHES[3:5]), unbroken[3:5])
    assert "none is passed over" in caplog.text
    np.testing.assert_array_equal(train(BATCHES[3:]), unbroken[3:])


@pytest.mark.parametrize("last", ["interrupt", "nan"])
def test_training_is_kept_in_the_run_by_default(last, train, run, caplog):
    def batches():
        yield from BATCHES[:2]
        if last == "interrupt":
            raise KeyboardInterrupt
        yield BATCHES[2] | {"x": np.full((6, 5), np.nan, "f")}

    with pytest.raises((KeyboardInterrupt, shardtune.InputError)):
        run.train(batches(), 1, **OPTIONS)
    assert run.checkpoint.startswith(str(run.path)) and f"'{run.checkpoint}' holds 2" in caplog.text
    np.testing.assert_array_equal(train(checkpoint=run.checkpoint), train(checkpoint=None))


def test_a_checkpoint_must_outlive_its_ray_job(train, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(shardtune.OptionError, match="Give --checkpoint a URI"):
        train(checkpoint="relative")


def test_two_trainings_do_not_share_a_folder(train):
    with pytest.raises(shardtune.RunError, match="another training is writing"):
        train(callback=lambda _: train())


def test_evaluate_sees_the_current_weights_and_execute_the_models(run, tmp_path):
    batch = BATCHES[0]
    untrained, first = run.evaluate(batch), run.execute(batch)["losses"]
    assert untrained != first  # only `execute` has dropout
    run.train([batch] * 4, 1, checkpoint=tmp_path / "ck", **OPTIONS)
    trained = run.evaluate(batch)
    assert trained < 0.9 * untrained
    assert run.execute(batch)["losses"] == first
    assert run.evaluate(batch) == trained
    run.close()
    assert run.evaluate(batch) == pytest.approx(trained, rel=1e-5)
    assert run.evaluate(batch, checkpoint=tmp_path / "ck") == pytest.approx(trained, rel=1e-5)


def test_the_same_command_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dims = {"batch": 6, "width": 5, "hidden": 8, "layers": 1}
    shardtune.search("mlp", 2, out="run", dims=dims, train=True, trials=1, predict_only=True)
    np.savez("x.npz", **BATCHES[0])
    command = "run", "run", "--inputs", "x.npz", "--lr", 0.1, "--clip-norm", 1, "--outputs"
    said = invoke(*command, "unbroken.npz", "--steps", 5).stdout
    [kept] = (tmp_path / "run/trained").iterdir()
    assert f"checkpoint: {kept}" in said
    invoke(*command, "y.npz", "--steps", 3, "--checkpoint", "ck")
    shown = invoke(*command, "y.npz", "--steps", 5, "--checkpoint", "ck").stderr
    assert shown.startswith("step 4/5: loss")
    np.testing.assert_array_equal(np.load("y.npz")["losses"], np.load("unbroken.npz")["losses"])
    assert "taken 5 steps already" in refusal(*command, "y.npz", "--steps", 2, "--checkpoint", "ck")
    assert "cannot write the checkpoint" in refusal(*command, "y.npz", "--checkpoint", "x.npz")
    assert "--weight-decay must be" in refusal(*command, "y.npz", "--weight-decay", "nan")


def test_training_goes_on_after_its_checkpoint_is_moved_away(search, tmp_path):
    with search() as run, shardtune.load(run.location, model=model()) as other:
        unbroken = other.train(BATCHES)
        losses = list(run.train(BATCHES[:3], checkpoint=tmp_path / "last"))
        (tmp_path / "last").rename(tmp_path / "epoch-1")
        losses += list(run.train(BATCHES[3:], checkpoint=tmp_path / "last"))
    np.testing.assert_array_equal(losses, unbroken)
    assert read_manifest(locate(tmp_path / "last")).contents.history.losses == losses


def test_arguments_of_the_wrong_kind_are_refused(search, tmp_path):
    (tmp_path / "checkpoint.json").write_text("[" * 100_000)
    with search() as run:
        for checkpoint in (True, "", "a\0", tmp_path):
            with pytest.raises(shardtune.Error, match=r"path|damaged"):
                run.train(BATCHES, checkpoint=checkpoint)
        with pytest.raises(shardtune.InputError, match="iterable of batches"):
            run.train(None)
