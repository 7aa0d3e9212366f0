"""What `show` says first: the plan in a sentence, its rates, its stages and its memory."""

import json
import re

import pytest

import shardtune
from opgraph.training.step import Training
from passes.variants import StepVariants
from shardtune.common.quantities import parse_bytes
from shardtune.models.model_kinds import open_model
from shardtune.report.axes import purposes_of_axes
from shardtune.report.explain import modules_of
from shardtune.report.sentence import PlanWords
from shardtune.report.split_words import SplitWords
from strategy.cost.rates import items_per_step, model_flops
from strategy.plan import Rewrites
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.pins import parse_strategy, pinned_choices, resolve_pins
from strategy.space.space import Request
from tests.support.cli import invoke, refusal
from tests.support.plans import make_space, variant_plan
from tests.support.runs import MEGATRON, MLP, predicted

pytestmark = pytest.mark.usefixtures("no_devices")

GPT = {"batch": 4, "sequence": 8, "width": 16, "heads": 2, "layers": 1, "vocab": 32}
CLUSTER = """hosts = 1
devices_per_host = 2
flops = "2 GFLOP/s"
memory = "1 GiB"
memory_bandwidth = "10 GB/s"
[within_host]
latency = "1 us"
bandwidth = "10 GB/s"
"""


def static(name, sizes):
    source = open_model(name, sizes)
    return source.graph(source.sizes, {})


def words_of(plan, per_host=64):
    roles = purposes_of_axes(plan, modules_of(plan.graph), SplitWords(plan, {}))
    return PlanWords(plan, roles, per_host)


def pinned(model, mesh, pins):
    space = make_space(StepVariants(model, None).graph(Rewrites().variant), mesh)
    strategies = {pattern: parse_strategy(text) for pattern, text in pins.items()}
    return space.complete(Request(pinned_choices(space, resolve_pins(space.graph, strategies))))


def test_frozen_weights_do_not_hide_the_level_of_zero(tmp_path):
    options = {"dims": MLP | {"layers": 3}, "freeze": ["layers.[01].*"], "optimizer": "adam"}
    options |= {"recipes": ["zero=1"], "trials": 1, "predict_only": True, "out": tmp_path}
    run = shardtune.search("mlp", 2, train=True, **options)
    assert "Data parallel on 2 devices with ZeRO 1" in invoke("show", run.path).stdout


@pytest.mark.parametrize(
    ("level", "name", "deed"),
    [
        (0, "Data parallel on 2 devices", ""),
        (1, "Data parallel on 2 devices with ZeRO 1", "; shards the optimizer state"),
        (2, "Data parallel on 2 devices with ZeRO 2", "; shards the gradients"),
        (3, "FSDP on 2 devices", "; shards the weights"),
    ],
)
def test_the_level_of_zero_is_read_from_the_layouts(level, name, deed):
    rewrites = Rewrites(("shard-optimizer",) * bool(level), micro_batches=2)
    step = StepVariants(static("mlp", MLP), Training("mse", optimizer="adam")).graph(
        rewrites.variant
    )
    space = make_space(step, (2,))
    allowed = data_parallel(space) | {space.held[name].variable: [0] for name in step.gradients}
    accumulators = [n for n, node in enumerate(step.nodes) if node.op.name == "Accumulate"]
    allowed |= {
        n: [i for i, c in enumerate(space.choices[n]) if c.parts == 1] for n in accumulators
    }
    if level:
        allowed |= sharded_state(space, weights=level == 3, gradients=level == 2)
    words = words_of(space.complete(Request(allowed, rewrites)))
    assert words.sentence() == f"{name}, 2 micro-batches"
    assert words.axis_lines() == [f"Axis 0 (2 devices) splits the batch{deed}."]


def test_each_axis_is_placed_among_the_hosts():
    words = words_of(pinned(static("mlp", MLP), (2, 2), MEGATRON), per_host=2)
    assert words.sentence() == "Data parallel over 2 hosts, tensor parallel 2 within a host"


def test_axes_that_do_the_same_are_one_phrase():
    words = words_of(pinned(static("mlp", MLP), (2, 2), {"*MatMul": "((4,1),(1,1))"}), per_host=2)
    assert words.sentence() == "Data parallel 4 over 2 hosts"


def test_a_mixed_axis_names_the_modules_that_differ():
    pins = {"*MatMul": "((2,1),(1,1))", "layers.[01].up.MatMul": "((1,1),(1,2))"}
    words = words_of(pinned(static("mlp", MLP), (2,), pins))
    assert words.sentence() == "A mix of data parallel and tensor parallel on 2 devices"
    assert words.axis_lines() == [
        "Axis 0 (2 devices) splits the batch for 67% of the arithmetic; "
        "splits features for 33%, in layers.{0-1}.up."
    ]


def test_context_and_sequence_parallelism_are_told_apart():
    products, model = ("*.[qkv]", "*.out", "*.up", "*.down", "head"), static("gpt", GPT)
    by_position = {f"{name}.MatMul": "((1,2,1),(1,1))" for name in products}
    assert words_of(pinned(model, (2,), by_position)).sentence() == "Context parallel on 2 devices"
    pins = dict.fromkeys(by_position, "((1,1,1),(1,2))") | {"*LayerNorm": "((1,2,1),(1,),(1,))"}
    pins |= {f"*.{name}.Add": "((1,1,2),(2,))" for name in ("[qkv]", "out", "up", "down")}
    sentence = words_of(pinned(model, (2,), pins)).sentence()
    assert sentence == "Tensor parallel on 2 devices with sequence parallelism"


@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"micro_batches": 3, "recompute": "layers"},
        {"stages": 2, "micro_batches": 2},
    ],
)
def test_model_flops_follow_the_usual_formula_whatever_the_plan(choices):
    plan = variant_plan(static("gpt", GPT), Training("causal-lm"), (1,), 0, **choices)
    batch, sequence, width, _, layers, vocab = GPT.values()
    in_products = 12 * layers * width**2 + width * vocab
    per_token = 6 * in_products + 12 * layers * width * sequence
    assert model_flops(plan) == pytest.approx(per_token * batch * sequence)
    assert items_per_step(plan.graph, GPT) == (batch * sequence, "tokens")


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "cluster.toml").write_text(CLUSTER)
    options = {"stages": 2, "micro_batches": 4, "recompute": "layers", "schedule": "1f1b"}
    options |= {"dims": MLP | {"layers": 4}, "train": True, "cluster": folder / "cluster.toml"}
    return predicted("mlp", 2, folder / "run", trials=1, **options)


def test_show_starts_with_the_plan_and_its_predicted_rates(pipeline):
    text, row = invoke("show", pipeline).stdout, shardtune.load(pipeline).results.iloc[0]
    assert re.match(r"2 pipeline stages \(1F1B\), 4 micro-batches, \d of 4 layers recomputed", text)
    assert "measured" not in text
    speed = re.search(r"Speed \(predicted\): .* (\S+) samples a second per device, MFU (.*)%", text)
    seconds = row["predicted_ms"] / 1e3
    assert float(speed[1].replace(",", "")) == pytest.approx(8 / seconds / 2, rel=1e-3)
    flops = 2 * 8 * 16 * 32 * (3 * 8 - 1)  # The input needs no gradient.
    assert float(speed[2]) == pytest.approx(100 * flops / seconds / 2 / 2e9, abs=0.06)
    shares = dict(re.findall(r"([a-z ]+) (\d+)%", re.search(r"Time \(predicted\):.*", text)[0]))
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=3)
    idle = 100 * row["predicted_idle_ms"] / row["predicted_ms"]
    assert int(shares[" pipeline bubbles"]) == pytest.approx(idle, abs=0.5)
    peak, *parts = re.findall(r"[\d.]+ K?i?B", re.search(r"Memory \(predicted\):.*", text)[0])
    assert sum(map(parse_bytes, parts)) == pytest.approx(parse_bytes(peak), rel=0.01)


def test_each_stage_has_its_modules_ranks_and_program(pipeline):
    rows = re.findall(
        r"^([01]) +([01]) .*  (\S*layers\S*.*?) *$", invoke("show", pipeline).stdout, re.M
    )
    first, last = (row[2] for row in rows if row[0] == row[1])
    assert first.startswith("layers.{0-1}")
    assert last.endswith(("3, loss", "3}, loss"))
    held = invoke("show", pipeline, "--tensor", "layers.[03].up.weight").stdout
    assert re.findall(r"rank (\d)", held) == ["0", "1"]
    ir = invoke("show", pipeline, "--ir").stdout
    assert re.findall(r"== after lower, on stage (\d) ==", ir) == ["0", "1"]
    assert "\nsection backward of chunk 1\n" in ir


def test_a_pipeline_is_not_exported(pipeline, tmp_path):
    message = refusal("export", pipeline, "--to", "jax", "--output", tmp_path / "plan.json")
    assert "a pipeline of 2 stages" in message
    assert not (tmp_path / "plan.json").exists()


def test_micro_batches_are_shown_and_exported_with_plain_sizes(tmp_path):
    options = {"dims": MLP, "train": True, "micro_batches": 3, "dtype": "bfloat16", "trials": 2}
    run = predicted("mlp", 2, tmp_path / "run", **options)
    text = invoke("show", run, "--trial", 1).stdout
    assert "MatMul: batch split 2 ways" in text
    assert "AllReduce of 2 KiB in the backward pass, once a step" in text  # 16 x 32 x 4 B
    assert "in each micro-batch" not in text
    output = tmp_path / "plan.json"
    said = invoke("export", run, "--trial", 1, "--to", "jax", "--output", output).stdout
    assert "micro-batches" in said
    assert json.loads(output.read_text())["micro_batches"] == 3
    assert "@micro" not in output.read_text() + invoke("show", run, "--tensor", "*").stdout


@pytest.mark.parametrize(
    ("options", "advice", "not_advised"),
    [
        ({"dims": MLP | {"width": 512, "hidden": 512}}, "alone are over", "--micro-batches"),
        (
            {"dims": MLP | {"batch": 4096}, "micro_batches": 2},
            "Raise --micro-batches",
            "alone are over",
        ),
    ],
)
def test_when_nothing_fits_the_advice_follows_the_breakdown(tmp_path, options, advice, not_advised):
    run = predicted("mlp", 1, tmp_path, train=True, trials=1, memory_limit="200KiB", **options)
    message = invoke("show", run, status=2).stderr
    assert re.search(r"At its predicted peak: weights .*, activations ", message)
    assert advice in message
    assert not_advised not in message
