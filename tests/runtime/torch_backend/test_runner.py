"""Whole jobs on Gloo ranks, against the unsharded graph in numpy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes, make_up
from opgraph.frontends.builtin import gpt, llama
from opgraph.training.step import Training, training_step
from passes.compile import compile_plan
from passes.graph.clean_up import clean_up
from passes.graph.expand import expand_for_sharding
from runtime.torch_backend import collectives
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.runner import Runner
from runtime.torch_backend.tensors import from_numpy, to_numpy
from tests.support.plans import assert_close, data_parallel_plan, make_space, random_plan


def step_on_rank(job, arrays, sizes, native=False):
    """Each result's box and part on this rank, and the fault."""
    create_groups(job, torch.device("cpu"))
    runner = Runner(job, dist.get_rank(), torch.device("cpu"))
    program = runner.program
    parts = {
        name: from_numpy(runner.box(box, sizes).take(arrays[name]))
        for name, box in program.arguments.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "_has_native_kernels", lambda device: native)
        *groups, checked = runner.step(parts, sizes, with_gradients=True)
    boxes = program.outputs, program.arguments, program.gradients
    return [
        {name: (runner.box(of[name], sizes), to_numpy(part)) for name, part in group.items()}
        for group, of in zip(groups, boxes, strict=True)
    ], checked.fault()


def run_on(ranks, plan, inputs, native=False):
    job, graph = compile_plan(plan, "torch").job, plan.graph
    weights = {n: np.asarray(w.load(), w.value.dtype) for n, w in graph.weights.items()}
    sizes = bind_sizes(graph.inputs, inputs)
    return ranks.run(job.devices, step_on_rank, job, weights | inputs, sizes, native)


def assert_matches_numpy(ranks, plan, inputs, native=False):
    want = evaluate(plan.graph, inputs)
    floor = 1e-2 * max(np.abs(gradient).max() for gradient in want.gradients.values())
    for groups, fault in run_on(ranks, plan, inputs, native):
        assert fault is None
        for got, whole in zip(groups, want, strict=True):
            expected = {name: box.take(whole[name]) for name, (box, _) in got.items()}
            assert_close({name: part for name, (_, part) in got.items()}, expected, floor)


def step_of(model, rows, expanded=False):
    sizes = {"batch": rows, "sequence": 5}
    if model == "gpt":
        graph = gpt(**sizes, width=12, heads=3, layers=1, vocab=13)
    else:
        graph = llama(**sizes, width=16, heads=4, kv_heads=2, hidden=10, layers=1, vocab=13)
    training = Training("causal-lm", optimizer="momentum")
    step = clean_up(training_step(clean_up(with_sizes(graph, sizes)), training))
    return clean_up(expand_for_sharding(step)) if expanded else step


@pytest.mark.sample(0, "llama-mesh0", "gpt-mesh1")
@pytest.mark.parametrize(
    ("model", "mesh", "seed", "native"),
    [
        ("llama", (2,), 0, False),
        ("gpt", (2,), 1, True),
        ("gpt", (3,), 2, False),
        ("llama", (2, 2), 3, True),
        ("gpt", (2, 2), 4, False),
    ],
)
def test_a_random_plan_trains_like_the_whole_graph(ranks, model, mesh, seed, native):
    step = step_of(model, rows=3, expanded=seed % 2 == 0)
    passes = ("fuse-collectives", "shard-optimizer") if seed < 4 else ()
    plan = random_plan(make_space(step, mesh), seed, passes=passes)
    assert_matches_numpy(ranks, plan, make_up(step), native)


def test_a_rank_may_get_no_rows(ranks):
    graph = llama(4, 5, width=16, heads=4, kv_heads=2, hidden=10, layers=1, vocab=13)
    step = training_step(clean_up(with_sizes(graph, {"sequence": 5})), Training("causal-lm"))
    step = replace(clean_up(step), sizes={"batch": 4})
    plan = data_parallel_plan(make_space(step, (4,)), passes=("fuse-collectives",))
    assert_matches_numpy(ranks, plan, {name: x[:3] for name, x in make_up(step).items()})


def test_an_index_out_of_range_is_reported_after_the_step(ranks):
    b = Builder()
    rows = b.weight("table", (7, 4)).apply("Gather", b.input("ids", (4,), "int64"))
    step = training_step(b.finish({"y": rows.sum()}), Training())
    plan = data_parallel_plan(make_space(step, (2,)))
    faults = [fault for _, fault in run_on(ranks, plan, {"ids": np.array([0, 1, 2, 9])})]
    assert faults[0] is None
    assert "index 9 is out of range for an axis of size 7" in str(faults[1])
