import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import in_float32, with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import mlp
from opgraph.ir.graph import Phase, Section
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from strategy.cost.memory import footprints
from strategy.space.baselines import data_parallel
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.plans import assert_close, make_space, run_program, variant_plan


def gathering_plan(width):
    """Data parallel, with the frozen weights of the last seven layers held in shards."""
    model = with_sizes(mlp(4, width, width, 8), {"batch": 4})
    step = prepare(model, Training("mse", freeze=("layers.[1-7].*",)))[-1].graph
    space = make_space(step, (4,))
    allowed = data_parallel(space)
    for name in step.weights.keys() - step.updates.keys():
        end = space.held[name]
        allowed[end.variable] = [int(np.argmax([x.splits[0] for x in end.port.layouts]))]
    return space.complete(Request(allowed))


def backward_gathers(job):
    gathers = (node for node in collectives(job.program) if node.op.name == "AllGather")
    return sum(node.origin.phase == Phase.BACKWARD for node in gathers)


def test_a_gathered_frozen_weight_is_not_kept_for_the_backward_pass():
    job, weight = compile_plan(gathering_plan(256)).job, 256 * 256 * 4
    assert backward_gathers(job) == 14
    held = 2 + 2 + 14 / 4  # the trained weights, their gradients, and the frozen shards
    assert footprints(job)[0].peak < (held + 4) * weight


def test_a_gathered_activation_is_not_kept_for_the_backward_pass():
    """Every product splits its weight's columns, so it gathers its input, as does its gradient."""
    rows, width, layers = 1024, 32, 8
    b = Builder()
    x = b.input("x", (rows, width))
    for layer in range(layers):
        x = (x @ b.weight(f"w{layer}", (width, width))).apply("Tanh")
    step = prepare(b.finish({"y": x}), Training("mse"))[-1].graph
    space = make_space(step, (4,))
    by_columns = {
        variable: [int(np.argmax([each.outputs[0].splits[-1] for each in options]))]
        for variable, options in enumerate(space.choices)
        if options[0].outputs[0].splits
    }
    for end in space.held.values():
        by_columns[end.variable] = [
            int(np.argmax([x.splits[-1:] or [0] for x in end.port.layouts]))
        ]
    job, whole = compile_plan(space.complete(Request(by_columns))).job, rows * width * 4
    assert backward_gathers(job) >= layers - 1
    assert footprints(job)[0].peak < (layers / 4 + 5) * whole


def test_a_small_gathered_copy_is_kept():
    assert backward_gathers(compile_plan(gathering_plan(16)).job) == 0


@pytest.mark.parametrize(
    ("mesh", "choices"),
    [
        ((2, 2), {"passes": ("fuse-collectives", "overlap")}),
        ((3,), {"dtype": "bfloat16", "micro_batches": 2, "passes": ("overlap",)}),
        ((2,), {"micro_batches": 2, "stages": 2}),
    ],
)
def test_a_job_gives_gradients_in_the_parameters_boxes_and_only_then_updates(mesh, choices):
    model = with_sizes(mlp(6, 12, 10, 3), {"batch": 6})
    training = Training("mse", optimizer="adamw")
    plan = variant_plan(model, training, mesh, seed=3, **choices)
    job = compile_plan(plan).job
    for stage in job.stages:
        program, graph = stage.program, stage.program.graph
        assert stage.actions[-1].section == Section.UPDATE
        for name, gradient in graph.gradients.items():
            assert program.gradients[name] == program.arguments[name]
            assert gradient.type == graph.weights[name].value.type
            assert graph.producers[graph.updates[name].name].origin.section == Section.UPDATE
    shorter, inputs = job.without_update().map_graphs(in_float32), make_up(plan.graph)
    assert shorter.program.graph.weights.keys() == model.weights.keys()
    outputs, state, gradients = run_program(shorter, plan.graph.weights, inputs, {}, steps=2)
    want = evaluate(prepare(model, training)[-1].graph, inputs)
    assert not state
    assert_close(outputs | gradients, want.outputs | want.gradients)
