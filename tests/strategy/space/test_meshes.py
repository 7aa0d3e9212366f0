from dataclasses import replace

import pytest

from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import llama, mlp
from opgraph.training.step import Training
from passes.variants import prepare
from strategy.space.meshes import meshes
from strategy.space.tying import roles
from tests.support.plans import assert_close, make_space, run_plan, variant_plan

TRAINING = Training("causal-lm", optimizer="momentum")


def small_llama(batch, layers=1):
    model = llama(batch, 8, 16, 4, 2, 24, layers, 13)
    return with_sizes(model, {"batch": batch, "sequence": 8})


def step_of(model, training=TRAINING):
    return prepare(model, training)[-1].graph


def test_a_context_axis_comes_first_where_rows_are_fewer_than_hosts():
    few, many = (meshes(step_of(small_llama(rows)), 64, 8) for rows in (2, 64))
    assert few[0] == (2, 4, 8)
    assert many[0] == (8, 8)
    assert (4, 2, 8) in many


def test_feature_vectors_get_no_context_axis():
    step = step_of(with_sizes(mlp(64, 8, 8, 20), {"batch": 64}), Training("mse"))
    assert max(map(len, meshes(step, 64, 8))) == 2


def test_the_three_axes_split_batch_positions_and_features():
    space = make_space(step_of(small_llama(4)), (2, 2, 2))
    names = [node.name for node in space.graph.nodes]
    choices = space.choices[names.index("model.layers.0.mlp.up_proj.MatMul")]
    widest = {str(choice.outputs[0]) for choice in choices if choice.parts == 8}
    assert widest == {"S(0) S(1) S(2)", "S(0) S(1) P(sum)", "S(0) S(1) S(1)"}


@pytest.mark.parametrize("stages", [1, 2])
def test_random_plans_on_three_axes_and_stages_equal_the_whole(stages):
    model = small_llama(4)
    choices = {"stages": stages, "micro_batches": stages, "passes": ("fuse-attention",)}
    step = step_of(model)
    got = run_plan(variant_plan(model, TRAINING, (2, 2, 2), 0, **choices), make_up(step))
    for found, want in zip(got, evaluate(step, make_up(step)), strict=True):
        assert_close(found, want, floor=1e-2)


def test_layers_are_tied_although_the_model_has_a_number_in_its_name():
    def role_count(layers):
        step = step_of(small_llama(2, layers), None)
        nodes = (
            replace(n, origin=replace(n.origin, scope=f"gpt2.{n.origin.scope}")) for n in step.nodes
        )
        return len(set(roles(make_space(replace(step, nodes=tuple(nodes)), (2,)))))

    assert role_count(5) == role_count(3)
