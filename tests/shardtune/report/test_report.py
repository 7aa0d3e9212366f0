"""report.html and trace.json."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import shardtune
from shardtune.report.html import charts
from shardtune.report.html.tensors import pictures
from shardtune.storage.runs.reader import RunFolder
from tests.support.cli import invoke, refusal
from tests.support.runs import AWKWARD, MEGATRON, MLP, awkward_model, predicted

pytestmark = [pytest.mark.report, pytest.mark.usefixtures("on_threads")]


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.source = (run / "report.html").read_text(encoding="utf-8")
        self.headings = re.findall("<h2>(.*?)</h2>", self.source)
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_a_search_leaves_a_whole_report_that_needs_no_network(tmp_path):
    shardtune.search("mlp", 2, out=tmp_path, dims=MLP, trials=3)
    page = Page(tmp_path)
    assert page.headings == [
        *("Timeline", "Memory over time", "The best plan and the baselines", "Best so far"),
        *("Time against memory", "Predicted against measured", "Sharded tensors", "The plan"),
        *("What each pass did", "Trials"),
    ]
    assert page.tags.count("svg") == 6
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    links += re.findall(r"url\((.*?)\)", page.source)
    assert [link for link in links if not link.startswith(("#", "data:"))] == []
    assert "script" not in page.tags


def test_the_trace_has_every_device_with_its_compute_and_communication(tmp_path):
    shardtune.search("mlp", 4, out=tmp_path, dims=MLP, pins=MEGATRON, trials=1)
    events = pd.DataFrame(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert list(events.query("ph == 'M'")["args"]) == [{"name": f"rank {r}"} for r in range(4)]
    profile = RunFolder(tmp_path).history.note("timeline:0")["ms"]
    for rank, milliseconds in enumerate(profile):
        spans = events.query(f"ph == 'X' and tid == {rank}")
        sent = spans.query("cat == 'communication'")["name"]
        assert list(sent) == ["AllReduce", "AllReduce", "ReduceScatter"]
        assert spans["args"].iloc[0] == {"node": "layers.0.up.MatMul"}
        ends = list(spans["ts"] + spans["dur"])
        assert list(spans["ts"]) == pytest.approx([0, *ends[:-1]], abs=0.02)
        assert ends[-1] == pytest.approx(sum(milliseconds) * 1000, abs=0.02)


def test_names_stay_text(tmp_path):
    run = shardtune.search(awkward_model(tmp_path), 2, out=tmp_path / "run", trials=1).path
    page = Page(run)
    assert not {"script", "b"} & set(page.tags)
    assert "<b>modèle à part on 2 devices" in page.text
    for name in AWKWARD:
        assert f"{name}.weight" in page.text
        assert f"\n{name}\nMatMul: not split" in page.text
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["node"] for event in events if event["ph"] == "X"] == AWKWARD


def test_a_predicted_run_shows_no_measurement_and_can_be_written_elsewhere(tmp_path):
    run = predicted("mlp", 4, tmp_path / "run", dims=MLP, pins=MEGATRON, trials=1)
    invoke("report", run, "--output", tmp_path / "copy")
    page = Page(tmp_path / "copy")
    assert page.source == Page(run).source
    assert "no plan was run" in page.text
    assert "measured" not in page.text
    assert not (run / "trace.json").exists()
    assert "is a file" in refusal("report", run, "--output", run / "run.json")

    drawn = {each.name: each.tiles for each in pictures(RunFolder(run).plan(0))}
    assert drawn == {
        "x": [(0, 0.5, 0, 1, [0, 1]), (0.5, 0.5, 0, 1, [2, 3])],
        "layers.{0-2}.up.weight": [(0, 1, 0, 0.5, [0, 2]), (0, 1, 0.5, 0.5, [1, 3])],
        "layers.{0-2}.down.weight": [(0, 0.5, 0, 1, [0, 2]), (0.5, 0.5, 0, 1, [1, 3])],
    }


def test_a_run_without_a_best_plan_still_has_a_report(tmp_path):
    page = Page(predicted("mlp", 2, tmp_path, dims=MLP, trials=2, memory_limit=100))
    assert page.headings == ["Trials"]
    assert page.text.count("is above the limit") == 2


def test_a_pipeline_has_its_stages_and_its_schedule(tmp_path):
    options = {"dims": MLP, "train": True, "stages": 2, "micro_batches": 3, "schedule": "1f1b"}
    shardtune.search("mlp", 2, out=tmp_path, trials=1, **options)
    page = Page(tmp_path)
    assert page.headings[:3] == ["Stages", "Timeline", "Memory over time"]
    assert "2 pipeline stages (1F1B), 3 micro-batches." in page.text
    assert page.text.count("fuse-kernels") == 1
    events = pd.DataFrame(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    actions = events.query("pid == 1 and ph == 'X' and name.str.contains('ward')")
    first, last = (actions.query(f"tid == {stage}").set_index("name") for stage in (0, 1))
    assert " ".join(name[0] + name[-1] for name in first.index) == "f0 f1 b0 f2 b1 b2"
    assert " ".join(name[0] + name[-1] for name in last.index) == "f0 b0 f1 b1 f2 b2"
    assert first["ts"]["forward 0"] < last["ts"]["forward 0"] < first["ts"]["backward 0"]


def test_memory_over_time_reaches_the_predicted_peak(tmp_path):
    options = {"dims": MLP, "train": True, "stages": 2, "micro_batches": 4, "trials": 1}
    run = RunFolder(predicted("mlp", 2, tmp_path, **options))
    curve = run.history.operators(0)["outline"]["memory"]
    totals = np.sum(curve["bytes"], axis=0)
    assert totals.max() == run.results["predicted_peak_bytes"][0] > totals[0]
    assert "activations" in charts.memory(curve, None)


def test_the_pareto_front_has_no_plan_that_another_beats():
    board = pd.DataFrame({"ms": [5.0, 3, 4, 3, 1, 6], "bytes": [1, 2, 2, 3, 9, 1]})
    assert list(charts.pareto_front(board, "ms", "bytes").index) == [0, 1, 4]


def test_a_long_timeline_stays_small():
    ops = ["MatMul", "Relu", "AllReduce"] * 700
    communicates = [op == "AllReduce" for op in ops]
    profile = {"names": ops, "ops": ops, "communicates": communicates, "ms": [[0.1] * 2100] * 4}
    assert len(charts.timeline(profile)) < 100_000
