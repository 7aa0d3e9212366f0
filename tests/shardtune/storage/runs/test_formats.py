"""Older, interrupted and damaged databases, and a change of Optuna's schema."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import optuna
import pandas as pd
import pytest
from optuna.distributions import CategoricalDistribution

import shardtune
from shardtune.storage.runs import migrations, results
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.trials import RETIMING
from shardtune.storage.runs.writer import writing
from tests.support.cli import invoke, refusal

FORMAT_1 = Path(__file__).parents[3] / "fixtures/format-1"
DIMS = {"batch": 8, "width": 16, "hidden": 32}

pytestmark = [pytest.mark.report, pytest.mark.usefixtures("on_threads")]


@pytest.fixture(autouse=True)
def short_reports(monkeypatch):
    monkeypatch.setattr("shardtune.report.html.page.render", lambda *_: "<p>a report</p>")


@pytest.fixture
def old(tmp_path):
    """A run of format 1, with the note that says that its retiming is done."""
    folder = shutil.copytree(FORMAT_1 / "training", tmp_path / "run")
    note = json.dumps({"trials": 4, "winner": 0})
    sql(folder, f"INSERT INTO study_user_attributes VALUES (NULL, 1, 'contest', '{note}')")
    return folder


@pytest.fixture(params=[1, migrations.FORMAT])
def run(request, old):
    """The same run in the first format and in today's."""
    if request.param > 1:
        search(old)
    return old


def search(out, trials=4):
    options = {"dims": DIMS, "train": True, "optimizer": "adam"}
    return shardtune.search("mlp", 2, out=out, trials=trials, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "study.db")) as db, db:
        return db.execute(statement).fetchall()


def study(folder):
    return optuna.load_study(study_name="shardtune", storage=f"sqlite:///{folder}/study.db")


def test_the_migration_keeps_all_that_optuna_reads_from_format_1(old):
    sql(old, "UPDATE trial_values SET value = NULL, value_type = 'INF_POS' WHERE trial_id = 2")
    sql(old, "DELETE FROM trial_values WHERE trial_id = 1")
    sql(old, "UPDATE trials SET state = 'FAIL' WHERE trial_id = 1")
    trials, notes = study(old).trials, study(old).user_attrs
    notes[RETIMING] = notes.pop("contest")
    search(old)
    history = RunFolder(old).history
    for trial, record in zip(trials, history.records(), strict=True):
        attrs = trial.user_attrs
        assert (record.key, record.row, record.value) == (attrs["key"], attrs["row"], trial.value)
        assert repr(sorted(record.params.items())) == repr(sorted(trial.params.items()))
        assert record.distributions == trial.distributions
        assert history.operators(trial.number) == attrs["operators"]
        assert list(history.plan(trial.number).mesh) == attrs["plan"]["mesh"]
    assert {name: history.note(name) for name in notes} == notes
    for name in ("run.json", "best.plan.json"):
        assert json.loads((old / name).read_text())["format"] == migrations.FORMAT


def test_optuna_sees_every_trial_and_no_graph_plan_or_timeline(old):
    found = search(old, trials=5).results
    assert [trial.user_attrs["row"]["origin"] for trial in study(old).trials] == [*found["origin"]]
    assert not study(old).user_attrs
    assert {key for trial in study(old).trials for key in trial.user_attrs} == {
        "key",
        "row",
        "excess_bytes",
    }


def test_reading_an_older_run_changes_nothing(old, tmp_path):
    before, stored = contents(old), pd.read_parquet(old / "results.parquet")
    stored = stored.drop(columns=stored.filter(like="param_").columns)
    pd.testing.assert_frame_equal(shardtune.load(old).results[stored.columns], stored)
    assert set(shardtune.load(old).operators["trial"]) == set(stored["trial"])
    invoke("show", old)
    invoke("export", old, "--to", "jax", "--output", tmp_path / "plan.json")
    invoke("report", old, "--output", tmp_path / "report")
    assert (tmp_path / "report/trace.json").exists()
    assert contents(old) == before


KILLED_IN_MIGRATION = """
import os, runpy, sqlite3, sys
upgrade = runpy.run_path(sys.argv[1])["upgrade"]
db = sqlite3.connect(sys.argv[2])
db.execute("PRAGMA cache_size = 1")  # so that changes reach the file before the commit
db.execute("BEGIN IMMEDIATE")
upgrade(db)
os._exit(9)
"""


def test_a_kill_in_the_middle_of_the_migration_loses_nothing(old):
    expected, whole = shardtune.load(old).results, (old / "study.db").read_bytes()
    description = json.loads((old / "run.json").read_text()) | {"format": migrations.FORMAT}
    (old / "run.json").write_text(json.dumps(description))
    command = [sys.executable, "-c", KILLED_IN_MIGRATION, migrations.__file__, old / "study.db"]
    assert subprocess.run(command).returncode == 9
    before = contents(old)
    assert "study.db-journal" in before and before["study.db"] != whole
    pd.testing.assert_frame_equal(shardtune.load(old).results, expected)
    assert contents(old) == before
    pd.testing.assert_frame_equal(search(old).results, expected)
    assert "study.db-journal" not in contents(old)


def test_a_later_format_runs_every_step_in_order(run, monkeypatch):
    def rename(db):
        db.execute("UPDATE shardtune_notes SET name = 'later' WHERE name = 'retiming'")

    monkeypatch.setattr(migrations, "_STEPS", (*migrations._STEPS, rename))
    for module in ("migrations", "database"):
        monkeypatch.setattr(f"shardtune.storage.runs.{module}.FORMAT", len(migrations._STEPS) + 1)
    assert RunFolder(run).history.note("later")["trials"] == 4


def test_a_run_outlives_optunas_schema(run, caplog):
    sql(run, "UPDATE alembic_version SET version_num = 'v3.0.0.d'")
    with pytest.raises(RuntimeError, match="schema"):
        study(run)
    assert len(search(run, trials=5).results) == 5
    assert "Optuna's tools will not see" in caplog.text
    sql(run, "UPDATE alembic_version SET version_num = 'v3.2.0.a'")
    search(run, trials=5)
    assert len(study(run).trials) == 5


def test_a_run_is_read_without_optunas_tables(old):
    expected = search(old).results
    for (name,) in sql(old, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        if not name.startswith("shardtune_"):
            sql(old, f"DROP TABLE {name}")
    pd.testing.assert_frame_equal(shardtune.load(old).results, expected)
    search(old)
    assert len(study(old).trials) == 4


def test_parameters_may_change_their_choices_and_types(old):
    with writing(old, RunFolder(old).description) as writer:
        writer.begin()
        last = writer.records[-1]
        params = {"mesh": "gone", "expand": "always"}
        choices = {name: CategoricalDistribution([value]) for name, value in params.items()}
        changed = replace(last, row=last.row | {"trial": 4}, params=params, distributions=choices)
        writer.add(changed, writer.history.plan(3), writer.history.operators(3))
    assert study(old).trials[4].params == {"mesh (2)": "gone", "expand (2)": "always"}
    assert list(pd.read_parquet(old / "results.parquet")["param_expand"][4:]) == ["always"]


def test_older_rows_get_the_default_of_a_new_column(old, monkeypatch):
    monkeypatch.setitem(results.COLUMNS, "copies", results.Column("int64", 1))
    assert list(shardtune.load(old).results["copies"]) == [1] * 4


def another_programs_database(data):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE mine (x)")
        return db.serialize()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) * 98 // 100],
        lambda data: data[:-1],
        lambda data: data[:-4096],
        lambda data: b"",
        lambda data: b"not a database" * 99,
        lambda data: data[:8192] + bytes(len(data) - 8192),
        lambda data: data.replace(b'"finished_at"', b'\xff"inished_at"'),
        another_programs_database,
    ],
)
def test_a_damaged_database_is_refused_and_not_written_to(run, damage):
    (run / "study.db").write_bytes(damage((run / "study.db").read_bytes()))
    before = contents(run)
    assert "is damaged" in refusal("show", run)
    with pytest.raises(shardtune.RunError, match=r"study\.db in .* is damaged"):
        search(run, trials=5)
    assert contents(run) == before


def test_a_refused_search_does_not_migrate(old):
    before = contents(old)
    with pytest.raises(shardtune.RunError, match="another search"):
        shardtune.search("mlp", 2, out=old, dims=DIMS)
    assert contents(old) == before


def test_a_folders_name_is_never_part_of_a_url(tmp_path):
    out = tmp_path / "{SCHEMA_VERSION} {} ?mode=ro #%41"
    assert len(shardtune.search("mlp", 2, out=out, dims=DIMS, trials=1, predict_only=True).results)
    assert list(tmp_path.iterdir()) == [out]
    assert sql(out, "SELECT count(*) FROM trials") == [(1,)]
