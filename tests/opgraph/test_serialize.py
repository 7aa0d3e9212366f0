import json
import random
from dataclasses import replace

import numpy as np
import pytest

from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import gpt
from opgraph.ir.dims import minimum, symbol
from opgraph.ir.verify import verify
from opgraph.serialize import decode, encode, graph_from_json, graph_to_json
from opgraph.training.step import Training
from passes.variants import expanded, prepare
from strategy.plan import Rewrites, plan_from_json, plan_to_json
from tests.support.layouts import picked_plan
from tests.support.plans import MODELS, assert_close, load_case, make_space, run_plan
from tests.support.samples import sample_case, samples

N = symbol("n")


def through_text(data):
    return json.loads(json.dumps(data, allow_nan=False))


def contents(graph):
    nodes = [(n.name, n.op, n.inputs, n.outputs, repr(n.attrs), n.origin) for n in graph.nodes]
    weights = {name: (w.value, w.trainable) for name, w in graph.weights.items()}
    results = graph.outputs, graph.updates, graph.gradients
    return graph.inputs, weights, nodes, results, graph.sizes, graph.guards


def round_trip(graph):
    again = graph_from_json(through_text(graph_to_json(graph)))
    verify(again)
    assert contents(again) == contents(graph)
    return again


@pytest.mark.parametrize(
    "value", [minimum(N, 3) * ((N + 1) // 2) - N, (1, (N, "x"), None, True), -np.inf, np.nan, -0.0]
)
def test_attribute(value):
    assert repr(decode(through_text(encode(value)))) == repr(value)


@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.rule))
def test_operator(op, sample):
    round_trip(sample_case(op, sample)[0])


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_imported_model(model):
    round_trip(load_case(model, dynamic=True))


def test_training_plan_runs_from_its_json_alone():
    model = replace(gpt(2, 3, 8, 2, 1, 11), sizes={"batch": 2, "sequence": 3})
    step = expanded(prepare(model, Training("causal-lm", optimizer="momentum"))[-1].graph)
    plan = picked_plan(make_space(step, (2,)), random.Random(0).choice)
    plan = replace(plan, rewrites=Rewrites(("expand",), 123))

    again = plan_from_json(through_text(plan_to_json(plan)), round_trip(step))

    assert (again.shardings, again.held) == (plan.shardings, plan.held)
    assert (again.rewrites, again.digest()) == (plan.rewrites, plan.digest())
    inputs = make_up(step)
    assert_close(run_plan(again, inputs)[0], evaluate(step, inputs).outputs)
