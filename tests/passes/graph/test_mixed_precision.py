"""Steps in bfloat16: which values are rounded, what that saves, and what it costs in accuracy."""

import json
from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import in_float32, with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes, make_up
from opgraph.frontends.builtin import BUILT_IN
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.ir.dtypes import BFLOAT16, FLOAT32
from opgraph.ir.graph import Phase
from opgraph.ops.record import nbytes
from opgraph.ops.user import user_operator
from opgraph.serialize import graph_from_json, graph_to_json
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from runtime.group import DeviceGroup
from strategy.plan import Variant
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import Request, Rewrites
from tests.support.onnx_files import normal
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    best_plan,
    make_space,
    random_plan,
    run_plan,
    run_program,
)
from tests.support.threads import ThreadPool


def step_of(model, training=None, dtype="bfloat16", passes=()):
    return StepVariants(model, training, dtype).graph(Variant(passes))


def built_in(name, **dims):
    sizes = {**BUILT_IN[name].sizes, "batch": 6, "width": 32, "layers": 2, **dims}
    return with_sizes(BUILT_IN[name].build(**sizes), sizes)


def language_model(name):
    return built_in(name, sequence=16, vocab=50, **({"hidden": 48} if name == "llama" else {}))


def on_devices(plan, use):
    pool = ThreadPool(int(np.prod(plan.mesh)))
    try:
        group = DeviceGroup(pool)
        group.load(compile_plan(plan).job, plan.graph.weights)
        return use(group)
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("name", "mesh", "passes"),
    [
        ("vit", (3,), ()),
        ("llama", (2,), ("fuse-attention", "fuse-collectives")),
        ("bert", (2,), ("expand",)),
    ],
)
def test_training_follows_pytorchs_float32_curve(name, mesh, passes):
    path = CASES / "models" / f"{name}.onnx"
    case, batch = (
        json.loads(path.with_suffix(".training.json").read_text()),
        arrays(path, "training"),
    )
    file = OnnxFile(path)
    model = import_onnx(file, bind_sizes(file.inputs, batch), {})
    training = Training(case["loss"], optimizer=case["optimizer"], lr=case["lr"])
    plan = random_plan(make_space(step_of(model, training, passes=passes), mesh), 0, passes=passes)
    steps = on_devices(plan, lambda group: group.run(batch, {}, len(case["losses"])))
    losses = [outputs["loss"][0][1] for outputs, _ in steps]
    np.testing.assert_allclose(losses, case["losses"], rtol=0.02)
    assert not np.allclose(losses, case["losses"], rtol=1e-5, atol=0)


def saved_bytes(graph):
    """Of the values that a forward kernel makes and the backward pass reads, views resolved."""
    saved = set()
    for node in graph.nodes:
        for value in node.inputs if node.origin.phase == Phase.BACKWARD else ():
            while (maker := graph.producers.get(value.name)) and maker.op.view and maker.inputs:
                value = maker.inputs[0]
            if maker and maker.origin.phase == Phase.FORWARD:
                saved.add(value)
    return sum(map(nbytes, saved))


@pytest.mark.parametrize("passes", [(), ("expand",)])
@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_saved_activations_take_half_the_bytes(name, passes):
    model, training = language_model(name), Training("causal-lm")
    full, mixed = (
        saved_bytes(step_of(model, training, d, passes)) for d in ("float32", "bfloat16")
    )
    assert mixed < 0.53 * full  # each row's statistics stay in float32


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_gradients_and_gathered_weights_travel_in_half_the_bytes(zero):
    def received(dtype):
        step = step_of(language_model("gpt"), Training("causal-lm", optimizer="adam"), dtype)
        space = make_space(step, (2,))
        allowed = data_parallel(space) | (sharded_state(space, zero == 3) if zero else {})
        plan = space.complete(Request(allowed, Rewrites(("shard-optimizer",) * bool(zero))))
        return on_devices(
            plan, lambda g: g.feed(make_up(step), {}) or g.profile()[0].received_bytes
        )

    assert received("bfloat16") == pytest.approx(received("float32") / 2, rel=0.01)


@pytest.mark.parametrize("profile", ["cpu", "ascend"])
@pytest.mark.parametrize("seed", range(2))
def test_the_widened_program_computes_what_float32_does(seed, profile):
    model, training = built_in("mlp", hidden=40), Training("mse", optimizer="momentum")
    step = step_of(model, training)
    inputs = make_up(step)
    want = evaluate(step_of(model, training, "float32"), inputs)
    plan = random_plan(make_space(step, (3,)), seed, device_profile=profile)
    program = compile_plan(plan).program
    outputs, _, _ = run_program(program, step.weights, inputs, {})  # replicas must agree
    assert_close(outputs, want.outputs, tolerance=0.02)
    wide = replace(program, graph=in_float32(program.graph))
    outputs, updates, gradients = run_program(wide, step.weights, inputs, {})
    assert_close(outputs, want.outputs)
    assert_close(gradients, want.gradients)
    assert_close({name: updates[name] for name in want.updates}, want.updates)


def test_only_trained_weights_have_a_master_and_it_gathers_small_updates():
    training = Training("mse", optimizer="momentum", lr=1e-5, freeze=("*.0.*",))
    step = step_of(built_in("mlp", hidden=40), training)
    stored = graph_from_json(json.loads(json.dumps(graph_to_json(step))))
    name = "layers.1.up.weight"
    assert {n: w.value.dtype for n, w in stored.weights.items() if ".up." in n} == {
        "layers.0.up.weight": BFLOAT16,
        name: BFLOAT16,
        f"{name}/master": FLOAT32,
        f"{name}/momentum": FLOAT32,
    }
    assert stored.masters[name] == f"{name}/master"
    _, state, _ = run_plan(best_plan(make_space(step, (2,))), make_up(step), steps=3)
    change = np.abs(state[name] - step.weights[name].load())
    assert 0 < np.median(change) < 1e-5
    assert state[name].dtype == FLOAT32  # Devices keep the master, and round it in each step.


def run_mixed(b, y, **inputs):
    model = b.finish({"y": y})
    (outputs, _, _) = run_plan(best_plan(make_space(step_of(model), (2,))), inputs)
    return outputs, evaluate(model, inputs).outputs


@pytest.mark.parametrize("shape", [(4, 1), (2, 4, 1)])
def test_rotary_angles_of_late_positions_keep_their_digits(shape):
    b = Builder()
    frequencies = b.weight("frequencies", np.abs(normal(*shape)), trainable=False)
    angles = frequencies @ b.input("positions", (1, 6), "int64").cast("float32")
    y = (b.weight("w", (4, 5)) @ b.input("x", (5, 6))) * angles.apply("Cos")
    got, want = run_mixed(b, y, x=normal(5, 6), positions=np.arange(30001, 30007)[None])
    assert_close(got, want, tolerance=0.02)


@pytest.mark.parametrize("source", ["constant", "weight", "input"])
def test_a_row_that_a_finite_mask_hides_throughout_stays_finite(source):
    b, mask = Builder(), np.triu(np.full((4, 4), np.finfo("float32").min))
    given = b.input("mask", (4, 4))
    added = {"constant": b.constant(mask), "weight": b.weight("m", mask), "input": given}[source]
    y = (b.input("x", (4, 5)) @ b.weight("w", (5, 4)) + added).apply("Softmax")
    got, want = run_mixed(b, y, x=normal(4, 5), mask=mask)
    assert_close(got, want, tolerance=0.02)


def test_the_gradient_of_a_maximum_finds_it_among_rounded_values():
    b = Builder()
    hidden = (b.input("x", (8, 5)) @ b.weight("w", (5, 7))).apply("Tanh") * 1.37
    step = step_of(b.finish({"y": hidden.max([-1])}), Training("mse"))
    inputs = make_up(step)
    _, _, gradients = run_plan(best_plan(make_space(step, (2,))), inputs)
    assert_close(gradients, evaluate(step, inputs).gradients, tolerance=0.05)


def test_a_users_kernel_is_given_float32():
    seen = set()

    def double(x):
        seen.add(x.dtype)
        return 2 * x

    b, op = Builder(), user_operator("test.Double", double, "...->...", "", None)
    y = b.apply(op, b.input("x", (4, 5)) @ b.weight("w", (5, 4)))
    got, want = run_mixed(b, y, x=normal(4, 5))
    assert seen == {FLOAT32}
    assert_close(got, want, tolerance=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_attention_with_dropout(seed):
    b = Builder()
    x = b.dropout(b.input("x", (3, 2, 9, 8)) @ b.weight("w", (8, 8)), 0.25)
    y, logsumexp = x.apply("Attention", x, x, causal=True, scale=0.3)
    model, training = b.finish({"y": y}), Training("mse")
    step = step_of(model, training)
    assert [step.values[each.value.name].dtype for each in (y, logsumexp)] == [BFLOAT16, FLOAT32]
    inputs = make_up(step)
    outputs, _, gradients = run_plan(random_plan(make_space(step, (3,)), seed), inputs)
    want = evaluate(step_of(model, training, "float32"), inputs)
    assert_close(outputs | gradients, want.outputs | want.gradients, tolerance=0.02)
