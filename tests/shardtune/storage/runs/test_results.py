"""The results in pandas and in Optuna."""

import re
import runpy
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest

import shardtune
from shardtune.storage.runs.results import results_frame, to_csv
from tests.support.runs import MLP, awkward_model, predicted

pytestmark = pytest.mark.usefixtures("on_threads")

ROOT = Path(__file__).parents[4]
MANUAL = ROOT / "docs/reference/results.md"


def documented(heading):
    """The columns and dtypes in the table under a heading of docs/reference/results.md."""
    section = MANUAL.read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| (`.*?`) \| `(.*?)` \|", section, re.MULTILINE)
    return {name: dtype for names, dtype in rows for name in re.findall("`(.*?)`", names)}


def dtypes(frame):
    return {name: str(dtype) for name, dtype in frame.dtypes.items() if "param_" not in name}


@pytest.mark.parametrize(
    "options",
    [{"train": True}, {"predict_only": True}, {"memory_limit": 100}],
    ids=["measured", "predicted", "over-memory"],
)
def test_columns_are_those_of_the_manual_whatever_the_run(options, tmp_path):
    run = shardtune.search("mlp", 2, out=tmp_path, dims=MLP, trials=2, **options)
    assert dtypes(run.results) == documented("run.results")
    assert dtypes(pd.read_parquet(tmp_path / "results.parquet")) == documented("run.results")
    assert dtypes(run.operators) == documented("run.operators")
    assert dtypes(results_frame([], [])) == documented("run.results")


def test_parameters_keep_their_types_where_some_trials_lack_them(tmp_path):
    (row,) = shardtune.load(predicted("mlp", 2, tmp_path, trials=1)).results.to_dict("records")
    params = {"expand": True, "first": 2, "comm_weight": 1.0, "mesh": "2"}
    frame = results_frame([row, row], [{}, params]).filter(like="param_")
    assert list(map(str, frame.dtypes)) == ["boolean", "Int64", "float64", "string"]
    assert frame.iloc[0].isna().all()
    assert list(frame.iloc[1]) == list(params.values())


def test_several_runs_in_pandas_and_optuna(tmp_path, capsys, monkeypatch):
    paths = [tmp_path / "two", tmp_path / "three"]
    runs = [shardtune.search("mlp", n, out=paths[n - 2], dims=MLP, trials=n + 2) for n in (2, 3)]

    frame = shardtune.load_results(paths)
    assert list(frame["devices"]) == [2] * 4 + [3] * 5
    assert list(frame["run"].unique()) == list(map(str, paths))
    first = {"run": "string", "model": "string", "devices": "int64"}
    assert dtypes(frame) == first | documented("run.results")

    results, operators = runs[1].results, runs[1].operators
    predictions = operators.groupby("trial")[["predicted_ms", "predicted_comm_ms"]].sum()
    whole = results["stages"].eq(1).to_numpy()  # The stages of a pipeline work at the same time.
    np.testing.assert_allclose(
        predictions.sum(axis=1)[whole], results["predicted_ms"][whole], atol=1e-4
    )
    assert (operators.query("op == 'MatMul' and trial == 0")["measured_ms"] > 0).all()

    study = optuna.load_study(study_name="shardtune", storage=f"sqlite:///{paths[1]}/study.db")
    trials = study.trials_dataframe()
    assert list(trials["number"]) == list(results["trial"])
    once = ~results["retimed"]
    assert list(trials["value"][once]) == list(results["step_ms"][once])
    assert list(trials["params_mesh"].dropna()) == list(results["param_mesh"].dropna())

    monkeypatch.setattr("sys.argv", ["analysis.py", *map(str, paths)])
    runpy.run_path(str(ROOT / "examples" / "analysis.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(rf"three +3 +{runs[1].best.trial} ", printed)
    assert "MatMul" in printed


def test_no_cell_of_a_csv_is_a_formula_or_a_control_code():
    cells = ["=1+1", " +1", "-1", "@A1", "\t=1", "a=1", "\x1b[2J", None]
    frame = pd.DataFrame({"text": pd.array(cells, "string"), "number": -1})
    written = [line.removesuffix(",-1") for line in to_csv(frame).splitlines()[1:]]
    assert written == ["'=1+1", "' +1", "'-1", "'@A1", r"\t=1", "a=1", r"\x1b[2J", ""]


@pytest.mark.report
def test_a_path_with_accents_and_inputs_of_another_width(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 4))
    np.savez(tmp_path / "entrée 1.npz", x=x)
    out, inputs = tmp_path / "résultats 50% ?#", tmp_path / "entrée 1.npz"
    shardtune.search(awkward_model(tmp_path), 2, out=out, inputs=inputs, trials=2)
    with shardtune.load(out) as run:
        assert list(run.results["status"]) == ["ok", "ok"]
        wide, narrow = (run.execute({"x": each})["y"] for each in (x, x.astype("float32")))
    np.testing.assert_array_equal(wide, narrow, strict=True)
    assert {path.name for path in out.glob("[!.]*")} == set(documented_files()) - {"trained/"}


def documented_files():
    section = MANUAL.read_text().partition("# The run folder")[2]
    return re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)
