from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.sources import InMemory
from opgraph.structure.memory_plan import ALIGNMENT, MemoryPlan
from opgraph.training.step import Training
from passes.program.fuse_kernels import fuse_kernels
from passes.variants import prepare
from tests.support.layouts import picked_plan
from tests.support.plans import CASES, assert_close, load_case, make_space, run_plan

SIZE = 16 * 16 * 4


def graph_of(function):
    """`function(x, w)` gives the outputs and the new `w`, or None to leave it."""
    b = Builder()
    outputs, new = function(b.input("x", (16, 16)), b.weight("w", (16, 16)))
    graph = b.finish({f"y{index}": each for index, each in enumerate(outputs)})
    return replace(graph, updates={"w": new.value} if new else {})


def test_dead_values_give_their_memory_back():
    def chain(x, w):
        for _ in range(10):
            x = x @ w
        return [x], None

    assert MemoryPlan(graph_of(chain), {}).place() == 2 * SIZE


def test_elementwise_chain_runs_in_place_but_spares_its_arguments():
    storage = MemoryPlan(graph_of(lambda x, w: ([-(x + w).apply("Exp") * x], None)), {})
    assert storage.place() == SIZE
    assert [name for name, block in storage.own.items() if block.argument] == ["x", "w"]


def test_views_take_no_memory_unless_they_need_a_copy():
    def arena(function):
        return MemoryPlan(graph_of(lambda x, w: ([function(x)], None)), {}).place()

    assert arena(lambda x: x.reshape((4, 64)).transpose((1, 0))) == 0
    assert arena(lambda x: x.transpose((1, 0)).reshape((256,))) == SIZE


def test_update_is_written_straight_into_its_weight():
    graph = graph_of(lambda x, w: ([], w - x))
    storage = MemoryPlan(graph, {})
    assert storage.own[graph.updates["w"].name] is storage.own["w"]
    assert storage.place() == 0


def test_blocks_that_live_together_never_overlap():
    model = load_case(CASES / "models" / "bert.onnx")
    step = fuse_kernels(prepare(model, Training("mse", optimizer="adam"))[-1].graph)
    storage = MemoryPlan(step, {})
    blocks = [block for block in set(storage.own.values()) if not block.argument]
    assert storage.place() < sum(block.nbytes for block in blocks) / 2
    assert all(block.offset % ALIGNMENT == 0 for block in blocks)
    for a, b in combinations(blocks, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset


def flipped(x):
    return x.transpose((1, 0))


def first_row(x):
    return x.apply("Slice", axis=0, start=0, count=1)


def reversed_rows(x):
    return x.apply("Slice", axis=0, start=15, count=16, step=-1)


HAZARDS = {
    "read-through-its-own-transpose": lambda x, w: ([(h := x @ w) + flipped(h)], None),
    "read-through-its-own-row": lambda x, w: ([(h := x @ w) - first_row(h)], None),
    "read-backwards": lambda x, w: ([-reversed_rows(x @ w)], None),
    "view-outlives-its-source": lambda x, w: ([flipped(h := x @ w), -h @ w], None),
    "output-is-read-again": lambda x, w: ([h := x @ w, -h], None),
    "two-results-from-one-operand": lambda x, w: ([-(h := x @ w), h * h], None),
    "weight-is-read-after-its-update": lambda x, w: (new := w - x, ([x @ w], new))[1],
    "old-weight-is-an-output": lambda x, w: ([flipped(w)], w - x),
    "update-reads-its-weight-transposed": lambda x, w: ([], flipped(w) + x),
    "update-is-a-view-of-its-weight": lambda x, w: ([x @ w], flipped(w)),
    "update-is-a-product-with-its-weight": lambda x, w: ([], w @ x),
    "update-is-read-again": lambda x, w: ([-(new := w * x)], new),
}


@pytest.mark.parametrize("block_bytes", [128, 1 << 17], ids=["many-blocks", "one-block"])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_writing_in_place_changes_no_result(hazard, block_bytes, monkeypatch):
    monkeypatch.setattr("runtime.execution.kernels.BLOCK_BYTES", block_bytes)
    graph = graph_of(HAZARDS[hazard])
    inputs = {"x": np.random.default_rng(0).normal(size=(16, 16)).astype("float32")}
    first = evaluate(graph, inputs)
    second = graph.with_sources({name: InMemory(new.copy) for name, new in first.updates.items()})
    plan = picked_plan(make_space(graph, (1,)), lambda options: options[0])

    for got, want in zip(run_plan(plan, inputs, steps=2), evaluate(second, inputs), strict=True):
        assert_close(got, want, tolerance=1e-6)
