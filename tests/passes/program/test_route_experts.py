"""Experts on numpy devices. The oracle is a loop over tokens, differentiated by PyTorch."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import shardtune
from opgraph.build.builder import Builder
from opgraph.errors import Error
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.imbalance import measured_imbalance
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import llama
from opgraph.ops.routing import EXPERT_EXCHANGES
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from runtime.group import assemble
from strategy.cost.hardware import Hardware, Software
from strategy.cost.model import CostModel
from strategy.cost.presets import preset
from strategy.layouts.factoring import FactoredGraph
from strategy.plan import Rewrites, Variant
from strategy.recipe import Recipe
from strategy.space.recipes import recipe_holding, recipe_limits
from strategy.space.space import Request, Space
from tests.support.cli import invoke
from tests.support.plans import assert_close, run_plan, variant_plan
from tests.support.torch_pool import loaded

EXPERTS, TOKENS = 5, 9
MOE = replace(llama(6, 4, 8, 2, 2, 4, 1, 20, experts=5, top_k=2), sizes={"batch": 6, "sequence": 4})


def layer(width=4):
    """Its ids are an input. The scale is read by all rows, so its gradient mixes them."""
    b = Builder()
    x, ids = b.input("x", ("batch", width)), b.input("ids", ("batch", 3), "int64")
    x = x @ b.weight("first", (width, width))
    hidden = x.apply("Dispatch", b.weight("up", (EXPERTS, width, 6)), ids)
    hidden = (hidden * b.weight("scale", (6,))).apply("Tanh")
    y = hidden.apply("Combine", b.weight("down", (EXPERTS, 6, width)), ids)
    return replace(b.finish({"loss": (y * y).sum().reshape(())}), sizes={"batch": TOKENS})


def gradients_by_loop(model, inputs):
    w = {name: torch.tensor(x.load(), requires_grad=True) for name, x in model.weights.items()}
    for x, ids in zip(torch.tensor(inputs["x"]) @ w["first"], inputs["ids"], strict=True):
        y = sum((x @ w["up"][e] * w["scale"]).tanh() @ w["down"][e] for e in ids)
        (y * y).sum().backward(retain_graph=True)
    return {name: x.grad.numpy() for name, x in w.items()}


def recipe_plan(model, training, text, *passes, **rewrites):
    recipe, factored = (
        Recipe.parse(text),
        FactoredGraph.of(StepVariants(model, training).graph(Variant())),
    )
    cost = CostModel(Hardware(devices_per_host=4))
    space = Space(factored, recipe.mesh, cost, limits=recipe_limits(factored, recipe))
    passes += ("shard-optimizer",) if recipe.zero else ()
    return space.complete(Request(recipe_holding(space, recipe), Rewrites(passes, **rewrites)))


@pytest.mark.parametrize("recipe", ["dp=2", "dp=3,ep=3", "dp=4,ep=4", "dp=4,ep=2,zero=3"])
def test_any_routing_gives_the_gradients_of_a_loop_over_tokens(recipe):
    model, rng = layer(), np.random.default_rng(0)
    plan = recipe_plan(model, Training(), recipe)
    for ids in (rng.integers(EXPERTS, size=(TOKENS, 3)), np.full((TOKENS, 3), 4), np.eye(1, 3)):
        inputs = {"x": rng.normal(size=(len(ids), 4)).astype("f"), "ids": ids.astype("int64")}
        assert_close(run_plan(plan, inputs)[2], gradients_by_loop(model, inputs))


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_between_hosts_each_tensor_parallel_rank_sends_its_share(ranks, backend):
    model, rng = layer(width=9), np.random.default_rng(0)
    rewrites = {"devices_per_host": 2, "overlaps_experts": True}
    plan = recipe_plan(model, Training(), "dp=2,ep=2,tp=2", "overlap", **rewrites)
    nodes = compile_plan(plan, backend).program.graph.nodes
    sizes = {"batch": TOKENS, "@0": 0, "@1": 0}
    widths = Counter(n.outputs[0].at(sizes).shape[1] for n in nodes if n.op in EXPERT_EXCHANGES)
    assert (widths[5], widths[9]) == (4, 0), widths
    for ids in (rng.integers(EXPERTS, size=(TOKENS, 3)), np.full((TOKENS, 3), 4), np.eye(1, 3)):
        inputs = {"x": rng.normal(size=(len(ids), 9)).astype("f"), "ids": ids.astype("int64")}
        if backend == "torch":
            [(_, shards)] = loaded(ranks, plan).run(inputs, {"batch": len(ids)}, 1, True)
            found = {name: assemble(each) for name, each in shards.items()}
        else:
            found = run_plan(plan, inputs)[2]
        assert_close(found, gradients_by_loop(model, inputs))


def test_an_expert_that_does_not_exist_is_an_error(ranks):
    inputs = {"x": np.ones((2, 4), "f"), "ids": np.array([[0, 1, 2], [0, 1, EXPERTS]])}
    with pytest.raises(Error, match="chose expert 5"):
        evaluate(layer(), inputs)
    with pytest.raises(Error, match="chose expert 5"):
        loaded(ranks, recipe_plan(layer(), Training(), "dp=2,ep=2")).run(inputs, {"batch": 2})


@pytest.mark.parametrize(
    ("mesh", "choices"),
    [
        ((3,), {"micro_batches": 2, "recompute": "layers"}),
        ((2, 2), {"passes": ("overlap", "fuse-collectives")}),
        ((2,), {"stages": 2, "micro_batches": 3}),
    ],
)
def test_random_layouts_give_the_gradients_of_the_whole(mesh, choices):
    training = Training(loss="causal-lm")
    step = StepVariants(MOE, training).graph(Variant())
    inputs = make_up(step)
    got = run_plan(variant_plan(MOE, training, mesh, seed=len(choices), **choices), inputs)[2]
    assert_close(got, evaluate(step, inputs).gradients)


def test_rows_make_one_trip_in_each_pass_and_the_planned_imbalance_sizes_them():
    plan = recipe_plan(MOE, Training(loss="causal-lm"), "dp=2,ep=2", imbalance=1.25)
    graph = compile_plan(plan, "torch").program.graph
    sizes = {**graph.sizes, "@0": 0}
    sent = Counter(n.outputs[0].at(sizes).shape for n in graph.nodes if n.op.name == "ToExperts")
    # Three of five experts get 3/5 of 48 slots, times 1.25. The gates travel too.
    assert sent == {(36, 8): 2, (36, 1): 1}


def test_tensor_parallelism_keeps_a_fused_weight_as_its_product_reads_it():
    plan = recipe_plan(MOE, Training(loss="causal-lm", optimizer="adam"), "tp=2")
    fused = [name for name in plan.graph.weights if "gate_up_proj" in name]
    assert len(fused) == 3 and all(plan.held[name].is_strided for name in fused)
    assert all(node.op.name != "AllToAllv" for node in compile_plan(plan).program.graph.nodes)


def test_a_token_that_is_sent_once_crosses_the_network_as_often_as_random_routing_says():
    hosts_met = np.random.default_rng(0).integers(4, size=(10_000, 8, 1)) == np.arange(1, 4)
    share = hosts_met.any(1).sum() / hosts_met.sum()
    usual = preset("h100", hosts=4)
    once = replace(usual, software=Software(sends_tokens_once=True))
    before, after = (
        CostModel(x, devices=32).trip((32,), (0,), (), 1e12, 8, 1) for x in (usual, once)
    )
    assert after / before == pytest.approx(share, rel=0.02)


def test_the_imbalance_is_that_of_the_busiest_device():
    ids = np.array(
        [[0, 1, 2], [0, 1, 3]]
    )  # Of two devices, the first gets 5 where 3.6 is its share.
    assert measured_imbalance(layer(), {"x": np.ones((2, 4), "f"), "ids": ids}, 2) == 1.39


def test_the_search_finds_expert_parallelism_and_says_so(tmp_path):
    dims = {
        "experts": 64,
        "width": 2048,
        "expert_hidden": 1024,
        "heads": 16,
        "kv_heads": 1,
        "sequence": 511,
    }
    shardtune.search(
        "moe",
        cluster="h100:1x4",
        dims=dims,
        train=True,
        dtype="bfloat16",
        predict_only=True,
        imbalance=1.5,
        for_="megatron",
        stages=1,
        micro_batches=1,
        out=tmp_path,
    )
    sentence = " ".join(invoke("show", tmp_path).stdout.split())
    assert "expert parallel on 4 devices (planned for an imbalance of 1.5)" in sentence
    assert "tensor parallel" not in sentence.lower()
    invoke("export", tmp_path, "--to", "megatron", "--output", tmp_path / "flags.json")
    flags = (tmp_path / "flags.json").read_text()
    assert "--expert-model-parallel-size 4" in flags


@pytest.mark.parametrize(
    ("model", "recipe", "cause"),
    [("moe", "dp=2,tp=2,ep=4", "must divide dp=2"), ("llama", "ep=2", "the model has none")],
)
def test_an_impossible_ep_is_refused(tmp_path, model, recipe, cause):
    with pytest.raises(Error, match=cause):
        shardtune.search(model, 4, recipes=[recipe], predict_only=True, out=tmp_path)
