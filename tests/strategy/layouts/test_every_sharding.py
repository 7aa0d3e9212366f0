"""Every candidate sharding of every operator, on threads, against the operator run whole."""

import random
from dataclasses import replace
from math import prod

import numpy as np
import pytest

from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.box import coordinates, group_of
from opgraph.ops import OPERATORS
from passes.compile import compile_plan
from passes.variants import expanded
from runtime.execution.protocol import DeviceProtocol
from runtime.group import DeviceGroup
from strategy.layouts.factoring import factor_graph, factor_node
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import candidates
from strategy.plan import Plan
from tests.support.layouts import picked_plan
from tests.support.plans import assert_close, make_space
from tests.support.samples import sample_case, samples
from tests.support.threads import ThreadPool

MESHES = [(2,), (3,), (2, 2)]
LARGE_MESH, TRIED_ON_IT = (2, 3), 4


@pytest.fixture(scope="module")
def group():
    pool = ThreadPool(prod(LARGE_MESH))
    yield DeviceGroup(pool)
    pool.close()


def shards_of(whole, layout):
    """Each rank's part. A pending sum has uneven terms of both signs."""
    terms = [whole]
    if layout.pending:
        rng = np.random.default_rng(1)
        others = rng.uniform(-2, 2, (layout.count(layout.pending) - 1, *whole.shape))
        terms = np.array([whole - others.sum(axis=0), *others], whole.dtype)
    return [
        layout.box.at(coordinates(layout.mesh, rank)).take(
            np.asarray(terms[group_of(layout.mesh, layout.pending, rank).index(rank)])
        )
        for rank in range(prod(layout.mesh))
    ]


def check(group, plan, inputs, want):
    program = compile_plan(plan).program
    placed = {name: shards_of(array, plan.held[name]) for name, array in inputs.items()}
    calls = [
        ({name: shards[rank] for name, shards in placed.items()}, {}, 1, False)
        for rank in range(program.devices)
    ]
    try:
        group.ensure_started()
        group.load(program, {})
        for rank, (results,) in enumerate(group.pool.call(DeviceProtocol.run, calls)):
            at = coordinates(plan.mesh, rank)
            mine = {name: box.at(at).take(want[name]) for name, box in program.outputs.items()}
            assert_close(results.outputs, mine, floor=1)
    except Exception as error:
        group.mark_broken()
        error.add_note(f"on {plan.mesh}: {[[*map(str, s.inputs)] for s in plan.shardings]}")
        raise


def test_a_failure_names_its_plan_and_leaves_the_devices_usable(group):
    graph, inputs = sample_case(OPERATORS["Exp"], OPERATORS["Exp"].samples[0])
    want, plan = evaluate(graph, inputs).outputs, picked_plan(make_space(graph, (2,)), in_turn(0))
    with pytest.raises(AssertionError, match=r"on \(2,\)"):
        check(group, plan, inputs, {name: -array for name, array in want.items()})
    check(group, plan, inputs, want)


def test_every_operator_that_can_be_sharded_has_samples():
    """Two have no meaning outside a loop over micro-batches. test_micro_batch.py shards those."""
    lacking = {op.name for op in OPERATORS.values() if op.rule and not op.samples}
    assert lacking == {"Accumulate", "JoinMicroBatches"}


@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.rule))
def test_sharded_equals_whole(group, op, sample):
    graph, inputs = sample_case(op, sample)
    want = evaluate(graph, inputs).outputs
    (factoring,), shapes = factor_graph(graph)
    # The samples are moderate values, so sums may pass wherever the operator's own rule says.
    factoring = replace(factoring, linear=factor_node(graph.nodes[0]).linear)
    for mesh in [*MESHES, LARGE_MESH]:
        found = candidates(factoring, mesh, [True] * len(inputs))
        if mesh == LARGE_MESH:
            found = random.Random(op.name).sample(found, min(len(found), TRIED_ON_IT))
        for sharding in found:
            held = {v.name: Layout.replicated(mesh, shapes[v.name]) for v in graph.results}
            held |= zip(inputs, sharding.inputs, strict=True)
            check(group, Plan(graph, mesh, (sharding,), held), inputs, want)


@pytest.mark.sample(12, "mesh0")
@pytest.mark.parametrize("mesh", [*MESHES, LARGE_MESH])
@pytest.mark.parametrize(("op", "sample"), samples(lambda op: op.expansion))
def test_sharded_expansion_equals_whole(group, op, sample, mesh):
    """The primitives go through their candidates together, each from a start of its own."""
    graph, inputs = sample_case(op, sample)
    want = evaluate(graph, inputs).outputs
    space = make_space(expanded(graph), mesh)
    turns = TRIED_ON_IT if mesh == LARGE_MESH else max(map(len, space.choices), default=1)
    for turn in range(turns):
        check(group, picked_plan(space, in_turn(turn)), inputs, want)


def in_turn(turn):
    starts = random.Random(0)
    return lambda options: options[(starts.randrange(1000) + turn) % len(options)]
