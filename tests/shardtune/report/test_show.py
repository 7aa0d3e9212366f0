"""`show`: plans in plain terms."""

import csv
import io
import re

import pytest

import shardtune
from shardtune.report.explain import fold
from shardtune.report.html.tensors import pictures
from shardtune.storage.runs.reader import RunFolder
from tests.support.cli import invoke, refusal
from tests.support.plans import CASES
from tests.support.runs import AWKWARD, MEGATRON, MLP, awkward_model, predicted

pytestmark = pytest.mark.usefixtures("no_devices")


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    return predicted("mlp", 4, tmp_path_factory.mktemp("run"), dims=MLP, pins=MEGATRON, trials=1)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return predicted("mlp", 2, tmp_path_factory.mktemp("run"), dims=MLP, train=True, trials=3)


def show(*arguments):
    return invoke("show", *arguments).stdout


def modules(text):
    """The lines under each module's heading."""
    found = re.findall(r"^(\S.*)  \(.* ms\)\n((?:    .*\n)+)", text, re.MULTILINE)
    return {label: [line.strip() for line in body.splitlines()] for label, body in found}


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_a_plan_is_told_by_module_with_layers_folded(megatron):
    text = show(megatron)
    down = "MatMul: batch split 2 ways, input features split 2 ways"
    assert modules(text) == {
        "layers.{0-2}.up": ["MatMul: batch split 2 ways, output features split 2 ways"],
        "layers.{0-1}.down": [down, "AllReduce of 256 B after MatMul"],
        "layers.2.down": [down, "ReduceScatter of 256 B after MatMul"],
    }
    assert "These figures are predicted" in text
    assert "step ms" not in text
    times = [float(ms) for ms in re.findall(r"  \((\S+) ms\)", text)]
    assert sum(times) == pytest.approx(shardtune.load(megatron).best.predicted_ms, rel=0.01)
    assert times[1] > times[0], "a collective's time stands where its line does"


def test_gradients_are_summed_in_the_backward_pass(training):
    lines = modules(show(training, "--trial", 1))["layers.{0-2}.up"]
    assert lines[0] == "MatMul: batch split 2 ways"
    assert lines[1:] == ["AllReduce of 2 KiB in the backward pass"]


def test_heads_and_modules_are_found_in_a_file_that_names_no_modules(tmp_path):
    pins = {"node_MatMul_129": "((1,2,1,1),(1,2,1,1))", "node_MatMul_195": "((1,2,1,1),(1,2,1,1))"}
    dims = {"batch": 2, "sequence": 6}
    run = predicted(CASES / "models" / "bert.onnx", 2, tmp_path, dims=dims, pins=pins, trials=1)
    attention = [
        lines for label, lines in modules(show(run)).items() if label.endswith("attention.self")
    ]
    assert {lines[0] for lines in attention} == {"MatMul: heads split 2 ways"}


@pytest.mark.parametrize(
    ("contents", "labels"),
    [
        ({"a.0.b": 1, "a.1.b": 1, "a.2.b": 2, "a.3.b": 1}, ["a.{0-1,3}.b", "a.2.b"]),
        ({f"s.{i}.l.{j}": 1 for i in range(2) for j in range(11)}, ["s.{0-1}.l.{0-10}"]),
        ({"norm1": 1, "norm2": 1, "0": 1, "1": 1}, ["norm1", "norm2", "{0-1}"]),
        ({"s.0.l.0": 1, "s.0.l.1": 1, "s.1.l.0": 1}, ["s.0.l.{0-1}", "s.1.l.0"]),
    ],
)
def test_only_equal_layers_are_folded(contents, labels):
    groups = fold(contents)
    assert [label for label, _ in groups] == labels
    assert sorted(name for _, names in groups for name in names) == sorted(contents)


def test_node_gives_strategies_and_tensor_maps(megatron):
    (line,) = show(megatron, "--node", "*.1.down.*").splitlines()[2:]
    cells = re.split(r"\s{3,}", line.strip())
    assert cells[:4] == ["layers.1.down.MatMul", "MatMul", "((2,2),(2,1))", "[2, 2]"]
    assert cells[4:] == ["[1,0] [0,-1]", "[1,-1]", "S(0) P(sum)"]


def test_tensor_gives_each_rank_its_slice(megatron):
    lines = show(megatron, "--tensor", "layers.0.up.weight", "--tensor", "*0.down.*:0").splitlines()
    assert lines[:5] == [
        "layers.0.up.weight: float32[16, 32], R S(1) on mesh [2, 2]",
        *(f"    rank {rank}: [0:16, {part}]" for rank, part in enumerate(["0:16", "16:32"] * 2)),
    ]
    assert lines[-1] == "    rank 3: [4:8, 0:16], a term of a sum"


def test_against_gives_the_differences_and_their_cost(training):
    text = show(training, "--trial", 1, "--against", 0)
    assert re.search(r"^mesh +2 +1 *$", text, re.MULTILINE)
    assert re.search(r"^AllReduce +7 *$", text, re.MULTILINE)
    lines = modules(text)["layers.{0-2}.up"]
    assert (lines[0], lines[-1]) == (
        "trial 1: MatMul: batch split 2 ways",
        "trial 0: MatMul: not split",
    )
    for mine, other, gap in re.findall(r"\((\S+) ms against (\S+) ms: (\S+) ms\)", text):
        assert float(gap) == pytest.approx(float(mine) - float(other), abs=float(mine) / 50)
    same = show(training, "--trial", 1, "--against", 1)
    assert "times:\n    none\n" in same
    assert same.endswith(": +0 ms)\n")


def test_ir_gives_the_program_after_each_pass(megatron):
    planned, lowered, *_ = re.split(r"^== after .* ==$", show(megatron, "--ir"), flags=re.M)[1:]
    assert (planned.count(" = AllReduce("), lowered.count(" = AllReduce(")) == (0, 2)


def test_csv_has_trials_or_operators(training):
    assert [row["trial"] for row in rows(show(training, "--csv"))] == ["0", "1", "2"]
    (row,) = rows(show(training, "--csv", "--trial", 1))
    assert (row["origin"], row["step_ms"], row["all_reduce"]) == ("data_parallel", "", "7")
    (row,) = rows(show(training, "--csv", "--trial", 1, "--node", "layers.0.up.MatMul"))
    assert (row["strategy"], row["module"]) == ("((2,1),(1,1))", "layers.0.up")


def test_names_stay_text(tmp_path, monkeypatch):
    run = predicted(awkward_model(tmp_path), 2, tmp_path / "run", trials=2)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "200")
    assert list(modules(show(run))) == AWKWARD
    for name in AWKWARD:
        assert name in show(run, "--node", name)
        assert show(run, "--tensor", f"{name}.weight").startswith(f"{name}.weight: ")
        assert name in show(run, "--ir")
    nodes = [row["node"] for row in rows(show(run, "--csv", "--node", "*"))]
    assert nodes == ["<script>alert(1)</script>", "[red]", "'=1+1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--trial", 1], "no trial 1"),
        (["--against", 9], "no trial 9"),
        (["--node", "nothing"], "'layers.0.up.MatMul'"),
        (["--tensor", "nothing"], "matches nothing"),
        (["--ir", "--csv"], "only one of"),
    ],
)
def test_bad_options(megatron, arguments, cause):
    assert cause in refusal("show", megatron, *arguments)


def test_sizes_under_bfloat16_are_those_that_travel(tmp_path):
    run = predicted("mlp", 2, tmp_path, dims=MLP, train=True, dtype="bfloat16", trials=2)
    lines = modules(show(run, "--trial", 1))
    assert "AllReduce of 1 KiB in the backward pass" in lines["layers.{0-2}.up"]  # 16 x 32 x 2 B
    assert lines["loss"][0] == "SquaredError: batch split 2 ways"


DEEP = {"batch": 8, "sequence": 256, "width": 1024, "hidden": 2048, "layers": 8, "vocab": 32768}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    recipes = ["pp=2,zero=3", "pp=2,zero=3,recompute=layers"]
    options = {"cluster": "h100:1x4", "train": True, "recipes": recipes, "trials": 2}
    return predicted("llama", 4, tmp_path_factory.mktemp("deep"), dims=DEEP, **options)


def test_against_blames_recomputation_for_its_own_time(deep):
    text = show(deep, "--trial", 1, "--against", 0)
    assert re.search(r"trial 1 takes .* more than trial 0: it loses \S+ ms in recomputation", text)
    assert "times:\n    none\n" in text


def test_show_names_the_cluster(deep):
    text = show(deep)
    assert text.startswith("FSDP 2 ways, 2 pipeline stages")
    assert "On 1 host of 4 H100 GPUs with 79 GiB, 374 GB/s within a host, in float32." in text


def test_large_temporaries_are_explained_by_their_tensors(tmp_path):
    dims = {"width": 16, "hidden": 16, "layers": 1}
    text = show(predicted("llama", 1, tmp_path, dims=dims, trials=1))
    assert "largest temporaries: lm_head.MatMul:0 (float32[8, 64, 2048], 4 MiB)" in text


def test_a_pipelines_tensors_are_drawn_on_their_stages_ranks(deep):
    ranks = {
        each.name: sorted(rank for tile in each.tiles for rank in tile[-1])
        for each in pictures(RunFolder(deep).priced_plan(0))
    }
    assert (ranks["model.embed_tokens.weight"], ranks["lm_head.weight"]) == ([0, 1], [2, 3])
    assert ranks["model.layers.{0-3}.mlp.up_proj.weight"] == [0, 1]
    assert ranks["model.layers.{4-7}.mlp.up_proj.weight"] == [2, 3]


def test_a_pin_may_name_a_fused_attention(tmp_path):
    by_heads = "((1,2,1,1),(1,2,1,1),(1,2,1,1))"
    options = {"pins": {"*self_attn.Attention": by_heads}, "dims": {"layers": 1}, "trials": 1}
    operators = shardtune.load(predicted("llama", 2, tmp_path, **options)).operators
    assert list(operators.query("op == 'Attention'")["strategy"]) == [by_heads]
