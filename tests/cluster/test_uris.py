"""Checkpoints at a URI, and the secrets in URIs. The S3 server is moto's, on loopback."""

import logging
import traceback

import numpy as np
import pytest

import shardtune
from opgraph.redaction import without_secrets
from shardtune.storage import locks
from shardtune.storage.location import locate
from tests.support.cli import invoke

pytestmark = pytest.mark.report

SECRET = "hunter2hunter2"
BATCH = {"x": np.ones((4, 4)), "labels": np.zeros((4, 4))}
OPTIONS = {"dims": {"batch": 4, "width": 4, "hidden": 4, "layers": 1}, "trials": 1, "train": True}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, on_threads, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardtune.report.html.page.render", lambda folder, *_: folder.location)
    caplog.set_level(logging.INFO, "shardtune")


def test_a_run_at_a_uri_keeps_its_training_there_and_no_password(s3, caplog, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)
    uri = s3("private").replace("s3://", f"s3://test:{SECRET}@")
    with shardtune.search("mlp", 2, out=uri, predict_only=True, **OPTIONS) as run:
        losses = run.train([BATCH] * 2)
        kept, shown = run.checkpoint, [repr(run), run.checkpoint, invoke("show", uri).stdout]

    def intrude(step):
        with pytest.raises(shardtune.RunError, match="another training is writing"):
            shardtune.load(uri).train([BATCH], checkpoint=kept)

    with shardtune.load(uri) as run:
        continued = run.train([BATCH] * 3, checkpoint=kept, callback=intrude)
    assert kept.startswith("s3://runs/private/trained/")
    assert list(continued[:2]) == list(losses) and continued[2] < losses[1]
    files = [locate(uri) / name for name in locate(uri).names() if name != "trained"]
    shown += [str(file.read_all()) for file in (*files, locate(kept) / "checkpoint.json")]
    assert SECRET not in "".join(shown) + caplog.text


def test_a_sharded_module_saves_to_a_uri(s3, tmp_path):
    import torch

    from tests.shardtune.pytorch.test_saving import shard

    sharded, fresh = shard(), shard()
    sharded.hidden.weight.data.add_(1)
    for step in (1, 2):
        sharded.save(s3("module"), extra={step: None})
    assert fresh.load(s3("module")) == {2: None}
    for each in (fresh, shard(weights=s3("module"))):
        torch.testing.assert_close(each.full_state_dict(), sharded.full_state_dict())
    assert len(locate(s3("module")).names()) == 2 and not list(tmp_path.iterdir())


def test_no_error_shows_a_secret(s3, caplog):
    run = shardtune.search("mlp", 2, out="run", predict_only=True, **OPTIONS)
    absent = s3("x").replace("runs", f"key:{SECRET}@absent")
    uris = [f"{s3('x')}&token={SECRET}", absent, f"nowhere://key:a b'/{SECRET}@x/y?sig={SECRET}"]
    calls = [
        shardtune.load,
        lambda uri: shardtune.search("mlp", 2, out=uri, predict_only=True, **OPTIONS),
        lambda uri: shardtune.search(uri, 2, predict_only=True),
        lambda uri: shardtune.search("mlp", 2, inputs=uri, predict_only=True),
        lambda uri: run.train([BATCH], checkpoint=uri),
        lambda uri: run.train([BATCH], save_model=uri),
        lambda uri: run.evaluate(BATCH, checkpoint=uri),
    ]
    for call in calls:
        for uri in uris:
            with pytest.raises(shardtune.Error) as raised:
                call(uri)
            error = raised.value
            assert SECRET not in "".join(traceback.format_exception(error))
            while error:
                assert SECRET not in f"{error} {error!r}"
                error = error.__cause__ or error.__context__
    for option in ((), ("--plugin",), ("--output",)):
        assert SECRET not in invoke("report", "run", *option, uris[0], status=2).output
    assert SECRET not in caplog.text


@pytest.mark.parametrize("address", ["ray://me:{}@127.0.0.1:1", "127.0.0.1:1?token={}"])
def test_an_address_with_a_secret_is_refused_unseen(address):
    from runtime.ray_backend.joining import join

    with pytest.raises(shardtune.Error, match="RAY_AUTH_TOKEN") as raised:
        join(address.format(SECRET), "--address")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:a/b+c@bucket/run", "s3://bucket/run"),
        ("s3://bucket/run@2?region=eu&token=a@b#x", "s3://bucket/run@2?region=eu"),
        ("s3:/key:word@bucket/run?sig=x", "s3:/bucket/run"),
        ("https://token@host/path", "https://host/path"),
        ("abfs://box@account/run?sv=1&sig=x", "abfs://box@account/run"),
        ("s3://b?endpoint_override=me:word@host:9000", "s3://b"),
    ],
)
def test_what_is_left_of_a_uri(uri, shown):
    assert without_secrets(f"cannot open '{uri}': no.") == f"cannot open '{shown}': no."
