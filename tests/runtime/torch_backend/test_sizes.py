"""One runner at many shapes of batch: its results, how often it emits, and what it keeps."""

import gc
import linecache
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import gpt, llama
from opgraph.ir.dims import symbol
from opgraph.ops.user import user_operator
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import StepVariants
from runtime.torch_backend import collectives, runner
from runtime.torch_backend.forms import FORMS
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.runner import Runner
from runtime.torch_backend.sizes import SizeTrace
from runtime.torch_backend.tensors import from_numpy, to_numpy
from strategy.plan import Variant
from tests.support.plans import assert_close, best_plan, make_space, variant_plan
from tests.support.torch_oracle import imported

BATCH, SEQUENCE = symbol("batch"), symbol("sequence")
CPU = torch.device("cpu")


def test_a_trace_serves_the_sizes_at_which_its_decisions_hold():
    trace = SizeTrace({"@0": 1}, {"batch": 4, "sequence": 6})
    rows, length = trace.bind(((BATCH + 1 - symbol("@0")) // 2, SEQUENCE))
    tokens = rows * length if rows > 1 else None
    assert trace.replay({"batch": 7, "sequence": 1})[tokens.slot] == 3
    assert trace.replay({"batch": 3, "sequence": 6}) is None


@pytest.mark.parametrize("read", [int, float, range, hash, "{}".format, torch.ones(1).__add__])
def test_reading_a_size_leaves_a_guard(read):
    trace = SizeTrace({}, {"batch": 4})
    size = trace.bind(BATCH)
    if read(size) is NotImplemented:
        assert (torch.ones(1) + size).item() == 5
    assert trace.replay({"batch": 4}) and trace.replay({"batch": 5}) is None


def test_a_size_cannot_be_read_once_its_graph_is_complete():
    trace = SizeTrace({}, {"batch": 4})
    size = trace.bind(BATCH)
    trace.close()
    with pytest.raises(RuntimeError, match="kept a size"):
        int(size)


def step(one, arrays, sizes):
    """Each output's and each gradient's box and part."""
    program = one.program
    parts = {n: from_numpy(one.box(b, sizes).take(arrays[n])) for n, b in program.arguments.items()}
    results = one.step(parts, sizes, with_gradients=True)
    if results.fault:
        raise results.fault
    return [
        {name: (one.box(boxes[name], sizes), to_numpy(part)) for name, part in group.items()}
        for group, boxes in (
            (results.outputs, program.outputs),
            (results.gradients, program.gradients),
        )
    ]


def steps_on_rank(job, batches, native):
    """For each batch, the results and the number of graphs that were emitted for it."""
    create_groups(job, CPU)
    one, found = Runner(job, dist.get_rank(), CPU), []
    with mock.patch.object(collectives, "_has_native_kernels", lambda device: native):
        for arrays, sizes in batches:
            with mock.patch.object(runner, "emit", wraps=runner.emit) as emit:
                found.append((step(one, arrays, sizes), emit.call_count))
    return found


def batch_of(graph, sizes):
    weights = {n: np.asarray(w.load(), w.value.dtype) for n, w in graph.weights.items()}
    return weights | make_up(replace(graph, sizes=sizes)), sizes


def assert_right(graph, batch, groups):
    want = evaluate(graph, {value.name: batch[0][value.name] for value in graph.inputs})
    floor = 1e-2 * max((np.abs(gradient).max() for gradient in want.gradients.values()), default=0)
    for got, whole in zip(groups, (want.outputs, want.gradients), strict=True):
        expected = {name: box.take(whole[name]) for name, (box, _) in got.items()}
        assert_close({name: part for name, (_, part) in got.items()}, expected, floor)


def tiny(model):
    if model == "gpt":
        graph = gpt(4, 6, width=12, heads=3, layers=2, vocab=13)
    else:
        graph = llama(4, 6, width=16, heads=4, kv_heads=2, hidden=10, layers=2, vocab=13)
    return replace(graph, sizes={"batch": 4, "sequence": 6})


@pytest.mark.parametrize(
    ("model", "mesh", "native", "choices"),
    [
        ("gpt", (3,), True, {"passes": ("fuse-collectives",)}),
        ("llama", (2,), False, {"passes": ("fuse-attention",), "stages": 2, "micro_batches": 2}),
    ],
)
def test_a_random_plan_is_right_at_every_size_and_soon_stops_emitting(
    ranks, model, mesh, native, choices
):
    """The sizes leave ranks and micro-batches without rows, and give them one, or unequal parts."""
    plan = variant_plan(tiny(model), Training("causal-lm"), mesh, seed=1, **choices)
    whole = StepVariants(tiny(model), Training("causal-lm")).graph(Variant())
    first = [(12, 18), (1, 2), (13, 19), (2, 3), (3, 7)]
    later = [(24, 12), (25, 25), (12, 36)]
    batches = [batch_of(whole, {"batch": b, "sequence": s}) for b, s in first + later]
    job = compile_plan(plan, "torch").job
    for found in ranks.run(job.devices, steps_on_rank, job, batches, native):
        for batch, (groups, _) in zip(batches, found, strict=True):
            assert_right(whole, batch, groups)
        emitted = [count for _, count in found]
        assert emitted[0] and not any(emitted[len(first) :]), emitted


def runner_of(graph, **options):
    plan = best_plan(make_space(replace(graph, sizes={"sequence": 4}), (1,)))
    return Runner(compile_plan(plan, "torch").job, 0, CPU, **options)


def test_an_index_is_checked_against_each_steps_own_length():
    b = Builder()
    picked = b.input("x", (SEQUENCE,)).apply("Gather", b.input("at", (1,), "int64"))
    one = runner_of(b.finish({"y": picked}))
    arguments = {"x": torch.arange(9.0), "at": torch.tensor([7])}
    assert one.step(dict(arguments), {"sequence": 9}).outputs["y"] == 7
    fault = one.step(arguments | {"x": torch.arange(5.0)}, {"sequence": 5}).fault
    assert "index 7 is out of range for an axis of size 5" in str(fault)


def test_a_numpy_kernel_and_a_constant_get_each_steps_own_sizes():
    b = Builder()
    scaled = user_operator("acme.Scaled", lambda x, by: x * by, "...->...", "", None)
    positions = b.apply("Range", shape=(SEQUENCE,), start=SEQUENCE, dtype="float32").apply("Neg")
    y = b.apply(scaled, b.input("x", (SEQUENCE,)), by=SEQUENCE)
    one = runner_of(b.finish({"y": y + positions, "positions": positions}))
    for length in (3, 5, 3):
        outputs = one.step({"x": torch.ones(length)}, {"sequence": length}).outputs
        assert outputs["y"].tolist() == [-at for at in range(length)]
        outputs["positions"].zero_()  # The runner's own copy must not change.


def test_a_call_into_pytorch_gets_each_steps_own_sizes():
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.fft.fft(x, n=2 * x.shape[1]).real

    graph = imported(Spectrum(), {"x": torch.ones(2, 4, 3)}, dynamic=["sequence"])
    assert "TorchCall" in {node.op.name for node in graph.nodes}
    one = runner_of(graph)
    for length in (3, 5):
        x = torch.randn(2, length, 3)
        (y,) = one.step({"x": x}, {"sequence": length}).outputs.values()
        torch.testing.assert_close(y, Spectrum()(x))


def test_pytorch_does_not_compile_again_for_each_length():
    plan = variant_plan(tiny("llama"), Training("causal-lm"), (1,), passes=("fuse-attention",))
    compiled, counts = [], []

    def backend(module, examples):
        compiled.append(module)
        return module

    with mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        one = Runner(compile_plan(plan, "torch").job, 0, CPU, compile=True)
        for length in (6, 7, 9, 11, 23):
            batch = batch_of(plan.graph, {"batch": 3, "sequence": length})
            assert_right(plan.graph, batch, step(one, *batch))
            counts.append(len(compiled))
    assert counts[0] > 0 and counts[1:] == [counts[0] + 1] * 4


def kept_sources():
    gc.collect()
    cached = [name for name in linecache.cache if name.startswith("<eval_with_key>")]
    return len(torch.fx.graph_module._loader.eval_cache), len(cached)


def test_the_source_of_graphs_that_are_dropped_is_freed(monkeypatch):
    """A form that reads a size, as resampling does, needs a graph for each value."""
    monkeypatch.setitem(FORMS, "Neg", lambda site, x: x * -int(x.shape[0]))
    b = Builder()
    one = runner_of(b.finish({"y": b.input("x", (SEQUENCE,)).apply("Neg")}))

    def sources_after(lengths):
        for length in lengths:
            outputs = one.step({"x": torch.ones(length)}, {"sequence": length}).outputs
            assert outputs["y"][0] == -length
        return kept_sources()

    assert sources_after(range(1, 50)) == sources_after(range(50, 100))


def test_capturing_a_module_leaves_no_source_behind():
    before = kept_sources()
    imported(torch.nn.Linear(3, 2), {"input": torch.ones(4, 3)})
    assert kept_sources() == before
