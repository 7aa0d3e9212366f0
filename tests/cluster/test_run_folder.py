"""A run is protected, in a folder and behind a URI. The S3 server is moto's, on loopback."""

import json
import subprocess
import sys

import onnx
import pandas as pd
import pytest
from pyarrow import fs

import shardtune
from shardtune.storage import locks
from shardtune.storage.location import Local, Remote, locate
from shardtune.trials.loop import Loop
from tests.cluster.support import SEARCH, SMALL

pytestmark = pytest.mark.report


@pytest.fixture(autouse=True)
def short_reports(monkeypatch):
    monkeypatch.setattr("shardtune.report.html.page.render", lambda *_: "<p>a report</p>")


@pytest.fixture(autouse=True)
def copies(tmp_path_factory, monkeypatch):
    """Where the local copies of runs at a URI go."""
    monkeypatch.setattr("tempfile.tempdir", str(folder := tmp_path_factory.mktemp("copies")))
    return folder


def search(out, **options):
    options = {"dims": SMALL, "trials": 3, "predict_only": True} | options
    return shardtune.search(options.pop("model", "mlp"), 2, out=out, **options)


@pytest.fixture(params=["folder", "s3", "file"])
def out(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")(tmp_path.name)
    return str(tmp_path / "run") if request.param == "folder" else (tmp_path / "run").as_uri()


def contents(out):
    system, root = fs.FileSystem.from_uri(out)
    files = [each for each in system.get_file_info(fs.FileSelector(root)) if each.is_file]
    return {
        f.base_name: system.open_input_stream(f.path).read()
        for f in files
        if f.base_name != ".lock"
    }


def put(out, name, data):
    system, root = fs.FileSystem.from_uri(out)
    system.create_dir(root)
    with system.open_output_stream(f"{root}/{name}") as file:
        file.write(data)


def after_each_trial(monkeypatch, action):
    record = Loop._record
    monkeypatch.setattr(Loop, "_record", lambda *arguments: (record(*arguments), action()))


def test_each_trial_is_stored_as_it_finishes_and_the_run_continues(out, monkeypatch):
    seen = []
    after_each_trial(monkeypatch, lambda: seen.append(len(shardtune.load(out).results)))
    first = search(out).results
    results = search(out, trials=5).results
    assert seen == [1, 2, 3, 4, 5]
    assert list(results["finished_at"][:3]) == list(first["finished_at"])
    system, root = fs.FileSystem.from_uri(out)
    assert len(pd.read_parquet(f"{root}/results.parquet", filesystem=system)) == 5
    assert {"run.json", "study.db", "best.plan.json", "report.html"} < set(contents(out))
    assert not [name for name in contents(out) if name.startswith(".")]


def test_a_second_writer_is_refused(out, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)

    def intrude():
        with pytest.raises(shardtune.RunError, match="another search is writing"):
            search(out)

    after_each_trial(monkeypatch, intrude)
    assert len(search(out, trials=1).results) == 1


def test_another_search_or_a_newer_format_is_refused_and_nothing_changes(out):
    search(out)
    before = contents(out)
    with pytest.raises(shardtune.RunError, match="sampler was tpe, now random"):
        search(out, sampler="random")
    assert contents(out) == before
    put(out, "run.json", json.dumps(json.loads(before["run.json"]) | {"format": 99}).encode())
    before = contents(out)
    for opening in (search, shardtune.load):
        with pytest.raises(shardtune.RunError, match=r"format 99.*Upgrade"):
            opening(out)
    assert contents(out) == before


def test_other_files_are_left_alone(out):
    put(out, "notes.txt", b"mine")
    with pytest.raises(shardtune.RunError, match="not empty"):
        search(out)
    with pytest.raises(shardtune.RunError, match="not a run folder"):
        shardtune.load(out)
    assert contents(out) == {"notes.txt": b"mine"}


def test_changed_weights_are_refused(tmp_path):
    model, weights = tmp_path / "model.onnx", tmp_path / "weights"
    source = onnx.load("tests/cases/traps/bias-once.onnx")
    onnx.save(source, model, save_as_external_data=True, location=weights.name, size_threshold=0)
    options = {"model": model, "dims": {}, "inputs": "tests/cases/traps/bias-once.inputs.npz"}
    search(tmp_path / "run", **options)
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(shardtune.RunError, match="the model or its weights changed"):
        search(tmp_path / "run", **options)


def test_a_dead_writers_lease_lapses(s3, monkeypatch):
    monkeypatch.setattr(locks, "_LAPSE_SECONDS", 0.5)
    put(s3("lapsed"), ".lease", b"gone")
    assert len(search(s3("lapsed")).results) == 3


def test_a_writer_that_lost_its_lease_uploads_no_more(s3, monkeypatch):
    def take_over():
        folder = locate(s3("taken"))
        [lease] = (name for name in folder.names() if name.startswith(".lease"))
        (folder / lease).remove()

    after_each_trial(monkeypatch, take_over)
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 600)
    with pytest.raises(shardtune.RunError, match="taken over"):
        search(s3("taken"))
    assert len(shardtune.load(s3("taken")).results) == 1


def test_a_failed_upload_is_made_up_for(s3, monkeypatch, caplog):
    write, faults = Remote.replace, [OSError("slow down")]

    def flaky(file, data):
        if file.name == "best.plan.json" and faults:
            raise faults.pop()
        write(file, data)

    monkeypatch.setattr(Remote, "replace", flaky)
    search(s3("flaky"), trials=1)
    assert "slow down" in caplog.text and "best.plan.json" in contents(s3("flaky"))


@pytest.fixture
def outage(monkeypatch):
    """After the first trial, uploads fail for as long as this list holds an error."""
    write, errors = Local.replace, []

    def failing(file, data):
        if errors:
            raise errors[0]
        write(file, data)

    monkeypatch.setattr(Local, "replace", failing)
    after_each_trial(monkeypatch, lambda: errors.append(OSError("the token has expired")))
    return errors


def test_a_run_that_cannot_be_uploaded_is_kept(tmp_path, outage, copies):
    with pytest.raises(shardtune.RunError, match="the token has expired") as raised:
        search((tmp_path / "run").as_uri())
    [kept] = copies.iterdir()
    assert f"kept in '{kept}'" in str(raised.value)
    assert len(shardtune.load(kept).results) == 3


@pytest.mark.parametrize("recovers", [True, False])
def test_an_interrupted_search_uploads_or_keeps_its_trials(
    recovers, tmp_path, outage, copies, monkeypatch, caplog
):
    def interrupt():
        if len(outage) == 2:
            if recovers:
                outage.clear()
            raise KeyboardInterrupt

    after_each_trial(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        search((tmp_path / "run").as_uri())
    [record] = [tmp_path / "run"] if recovers else copies.iterdir()
    assert len(shardtune.load(record).results) == 2
    assert (f"kept in '{record}'" in caplog.text) != recovers


def test_a_bad_uri_is_reported_without_its_password(s3):
    for uri in (s3("run").replace("runs", "key:hunter2@absent"), "nowhere://key:hunter2@x/run"):
        with pytest.raises(shardtune.RunError, match="Check the URI") as raised:
            search(uri)
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("relative", [None, "runs/mlp"])
def test_a_job_needs_a_lasting_folder(monkeypatch, tmp_path, relative):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(shardtune.OptionError, match="inside a Ray job"):
        search(relative)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_reported_and_the_run_continues_once_there_is_room(tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=190k none {tmp_path}"
    if sys.platform != "linux" or subprocess.run([*mounted, mount]).returncode:
        pytest.skip("cannot mount a small file system")
    command = " ".join(
        [*SEARCH, f"--devices=4 --predict-only --sampler=random --trials=15 --out={tmp_path}"]
    )
    script = f"{mount}; {command}; echo exit $? >&2; mount -o remount,size=9m {tmp_path}; {command}"
    done = subprocess.run([*mounted, script], capture_output=True, text=True)
    first, second = done.stderr.split("exit 1\n")
    assert "is full. The finished trials are kept" in first and "Traceback" not in first
    assert done.returncode == 0 and "trial 0 " not in second and "15 trials" in done.stdout
