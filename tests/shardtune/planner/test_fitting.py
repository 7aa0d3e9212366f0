from dataclasses import replace

import numpy as np
import pytest

import shardtune
from opgraph.build.rewrite import with_sizes
from opgraph.frontends.builtin import gpt
from opgraph.ir.graph import Phase
from opgraph.training.step import Training
from passes.variants import StepVariants
from shardtune.planner.bounds import Bounds
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Predictor
from strategy.cost.hardware import Hardware
from strategy.cost.memory import Use
from strategy.cost.model import CostModel
from strategy.space.baselines import sharded_state
from strategy.space.pins import parse_strategy
from strategy.space.space import Request
from tests.support.cli import refusal
from tests.support.layouts import collectives

PASSES = {"fuse-attention": True, "shard-optimizer": None}


def make_planner(devices, batch=1, sequence=512, width=64, layers=4, optimizer="sgd", **bounds):
    model = gpt(batch, sequence, width, 4, layers, 64)
    model = with_sizes(model, {"batch": batch, "sequence": sequence})
    variants = StepVariants(model, Training("causal-lm", optimizer=optimizer))
    cost = CostModel(Hardware(devices_per_host=devices))
    return Planner(variants, Bounds(devices, PASSES, **bounds), cost, 0)


def solved(planner, allowed=lambda space: {}):
    mesh, rewrites = planner.meshes[0], planner.rewrites("shard-optimizer")
    rewrites = replace(rewrites, micro_batches=planner.micro_batches(rewrites, mesh))
    space = planner.space_for(rewrites, mesh)
    return planner.solve(space, Request(allowed(space), rewrites))


def test_as_many_layers_are_recomputed_as_the_limit_needs_and_no_more():
    plain = solved(make_planner(1)).peak_bytes
    counts = []
    for share in (1, 0.85, 0.65, 0.48):
        limit = int(plain * share)
        found = solved(make_planner(1, memory_limit=limit, recompute="layers"))
        assert found.peak_bytes <= limit
        counts += found.plan.rewrites.recomputed_layers
    assert counts == [1, 1, 2, 3]


def test_a_lower_limit_never_gives_a_higher_peak():
    plain = solved(make_planner(2, batch=4, sequence=256, layers=2)).peak_bytes
    limits = [int(plain * share) for share in (1.1, 0.45, 0.2)]
    found = [solved(make_planner(2, 4, 256, layers=2, memory_limit=limit)) for limit in limits]
    peaks = [each.peak_bytes for each in found]
    assert peaks == sorted(peaks, reverse=True)
    fits = [peak <= limit for peak, limit in zip(peaks, limits, strict=True)]
    assert fits == [True, True, False]
    assert found[0].job.micro_batches == 1 < found[-1].job.micro_batches


def test_sharded_gradients_lie_between_sharded_state_and_sharded_weights():
    pins = {"*.up.MatMul": parse_strategy("((4,1,1),(1,1))")}
    planner = make_planner(4, 8, 512, 64, 2, "adam", micro_batches=2, pins=pins)
    first, second, third = (
        solved(planner, lambda space, w=weights, g=gradients: sharded_state(space, w, g))
        for weights, gradients in ((False, False), (False, True), (True, True))
    )
    at_rest = [
        each.footprints[0].curve[:, list(Use).index(Use.GRADIENTS)].max()
        for each in (first, second)
    ]
    assert at_rest[1] < 0.5 * at_rest[0]
    assert first.peak_bytes > second.peak_bytes > third.peak_bytes


def test_the_solver_finds_sequence_parallelism():
    """Between tensor-parallel products, a memory limit makes it split the saved norms' inputs."""
    columns, rows = parse_strategy("((1,1,1),(1,4))"), parse_strategy("((1,1,4),(4,1))")
    pins = dict.fromkeys(("*.[qkv].MatMul", "*.up.MatMul"), columns)
    pins |= dict.fromkeys(("*.out.MatMul", "*.down.MatMul"), rows)
    planner = make_planner(
        4, sequence=1024, width=128, pins=pins, recompute="none", memory_limit=12 << 20
    )
    found = solved(planner)
    assert found.peak_bytes <= 12 << 20
    pairs = zip(found.plan.graph.nodes, found.plan.shardings, strict=True)
    norms = [each for node, each in pairs if node.op.name == "LayerNorm"]
    assert all(each.inputs[0].splits == (1, 4, 1) for each in norms)
    forward = {n.op.name for n in collectives(found.program) if n.origin.phase == Phase.FORWARD}
    assert {"AllGather", "ReduceScatter"} <= forward


def test_a_plan_that_cannot_be_compiled_is_worse_than_one_over_the_limit(monkeypatch):
    over = solved(make_planner(1, layers=1))
    predictor = Predictor(CostModel(Hardware()), memory_limit=1)
    monkeypatch.setattr("shardtune.planner.predict.compile_plan", lambda *_: 1 / 0)
    assert predictor.rating(predictor.assess(over.plan)) > predictor.rating(over)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["mlp", "--micro-batches", 65], "is 65, but the batch has only 64 rows"),
        (["mlp", "--recompute", "cheap"], "--recompute is for training"),
        (["mlp", "--stages", 3], "does not divide 8 devices"),
        (["mlp", "--stages", 8], "--stages is 8, but the model can be cut into at most 6"),
        (["mlp", "--stages", 4, "--schedule", "interleaved"], "schedule needs 8 parts"),
        (["mlp", "--stages", 2, "--for", "jax"], "cannot express stages"),
    ],
)
def test_bad_requests_are_refused_before_devices_start(no_devices, tmp_path, options, message):
    assert message in refusal("search", *options, "--devices", 8, "--out", tmp_path)


def test_a_search_runs_and_checks_all_choices_together(on_threads, tmp_path):
    dims = {"batch": 5, "sequence": 8, "width": 16, "vocab": 32}
    choices = {"stages": 2, "schedule": "interleaved", "micro_batches": 3, "recompute": "layers"}
    run = shardtune.search(
        "gpt", 4, out=tmp_path, dims=dims, train=True, dtype="bfloat16", trials=1, **choices
    )
    row = run.results.iloc[0]
    assert row["status"] == "ok"
    assert row[list(choices)].to_dict() == choices
    assert row["idle_ms"] > 0 < row["predicted_idle_ms"]
    batch = {name: np.arange(40).reshape(5, 8) % 32 for name in ("input_ids", "labels")}
    with shardtune.load(tmp_path) as stored:
        losses = stored.train([batch] * 3)
    assert losses[2] < losses[1] < losses[0]
