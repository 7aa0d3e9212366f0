"""Loading the cases, making plans, and running them on threads."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from opgraph.evaluation.compare import error_scale, ordinary_magnitude, relative_error
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes, conform
from opgraph.frontends.onnx.file import OnnxFile
from opgraph.frontends.onnx.importer import import_onnx
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from runtime.group import DeviceGroup, assemble
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Rewrites
from strategy.space.baselines import data_parallel
from strategy.space.cutting import cut_places
from strategy.space.space import FactoredGraph, Request, Space
from tests.support.threads import ThreadPool

CASES = Path(__file__).parent.parent / "cases"
MODELS = sorted(CASES.glob("models/*.onnx"))
TRAPS = sorted(CASES.glob("traps/*.onnx"))


def arrays(model, kind):
    """A case's `inputs`, `expected` outputs or `training` batch."""
    return dict(np.load(model.with_suffix(f".{kind}.npz")))


def training_of(model):
    """The settings with which plain PyTorch trained a case, and the losses that it got."""
    settings = json.loads(model.with_suffix(".training.json").read_text())
    losses = settings.pop("losses")
    return settings, losses


def load_case(model, dynamic=False):
    file = OnnxFile(model).with_sample(arrays(model, "inputs"))
    sizes = bind_sizes(file.inputs, arrays(model, "inputs"))
    return import_onnx(file, {} if dynamic else sizes, sizes if dynamic else {})


def make_space(graph, mesh):
    hardware = Hardware(devices_per_host=int(np.prod(mesh)))
    return Space(FactoredGraph.of(graph), mesh, CostModel(hardware))


def best_plan(space, **rewrites):
    return space.complete(Request(rewrites=Rewrites(**rewrites)))


def data_parallel_plan(space, **rewrites):
    return space.complete(Request(data_parallel(space), Rewrites(**rewrites)))


def random_plan(space, seed, **rewrites):
    rng = random.Random(seed)
    allowed = {variable: [rng.randrange(len(each))] for variable, each in enumerate(space.choices)}
    return space.complete(Request(allowed, Rewrites(**rewrites)))


def variant_plan(model, training, mesh, seed=None, dtype="float32", **choices):
    """A plan with these fields of `Rewrites`: a random one or, without a seed, the solver's."""
    rewrites = Rewrites(**{"recomputed_layers": (99,) * choices.get("stages", 1), **choices})
    graph = StepVariants(model, training, dtype).graph(rewrites.variant)
    cost = CostModel(Hardware(devices_per_host=int(np.prod(mesh))))
    space = Space(FactoredGraph.of(graph), mesh, cost, micro_batches=rewrites.micro_batches)
    if seed is None:
        places = cut_places(graph)
        cuts = (places[len(places) * n // rewrites.chunks].name for n in range(1, rewrites.chunks))
        return space.complete(
            Request(rewrites=replace(rewrites, cuts=rewrites.cuts or tuple(cuts)))
        )
    rng = random.Random(seed)
    if rewrites.is_pipelined:
        cuts = rng.sample([node.name for node in cut_places(graph)[1:]], rewrites.chunks - 1)
        rewrites = replace(rewrites, cuts=tuple(cuts))
    return space.plan(list(map(rng.randrange, space.choice_counts)), rewrites)


def case_plan(name, mesh, seed, dynamic=False, **choices):
    """A `variant_plan` that trains one of `MODELS`, with its batch and PyTorch's losses."""
    model = CASES / "models" / f"{name}.onnx"
    settings, losses = training_of(model)
    plan = variant_plan(load_case(model, dynamic), Training(**settings), mesh, seed, **choices)
    return plan, conform(plan.graph, arrays(model, "training")), losses


def run_program(job, weights, inputs, sizes, steps=1):
    """Every output, gradient and updated weight after the last step, whole. Replicas agree."""
    pool = ThreadPool(job.devices)
    try:
        group = DeviceGroup(pool)
        group.load(job, weights)
        outputs, gradients = group.run(inputs, sizes, steps, with_gradients=True)[-1]
        groups = outputs, group.state(list(group.program.graph.updates)), gradients
    finally:
        pool.close()
    results = [{name: assemble(shards) for name, shards in each.items()} for each in groups]
    for each, wholes in zip(groups, results, strict=True):
        for name, shards in each.items():
            for box, shard in shards:
                np.testing.assert_array_equal(shard, box.take(wholes[name]), err_msg=name)
    return results


def run_plan(plan, inputs, steps=1):
    sizes = bind_sizes(plan.graph.inputs, inputs)
    return run_program(compile_plan(plan).job, plan.graph.weights, inputs, sizes, steps)


def plan_losses(plan, batch, steps):
    """The loss before each of some steps on one batch."""
    job = compile_plan(plan).job
    with DeviceGroup(ThreadPool(job.devices)) as group:
        group.load(job, plan.graph.weights)
        results = group.run(batch, bind_sizes(plan.graph.inputs, batch), steps)
    return [float(assemble(outputs["loss"])) for outputs, _ in results]


def assert_close(got, want, floor=0.0, tolerance=1e-4):
    """Floats are within `tolerance` of their `error_scale`. All else is equal, as are NaNs."""
    assert got.keys() == want.keys()
    for name, expected in want.items():
        assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype), name
        error = relative_error(got[name], expected, error_scale(expected, floor))
        assert error <= tolerance, f"'{name}' is off by {error:.1e}:\n{got[name]}\nnot\n{expected}"


def assert_matches_whole(plan, inputs):
    """The plan gives the outputs, gradients and new weights of its graph run unsharded."""
    outputs, updates, gradients = run_plan(plan, inputs)
    want = evaluate(plan.graph, inputs)
    largest = max(map(ordinary_magnitude, want.gradients.values()), default=0)
    assert_close(outputs, want.outputs)
    assert_close(gradients, want.gradients, floor=1e-2 * largest)
    assert_close(updates, want.updates, floor=1e-2 * largest)
