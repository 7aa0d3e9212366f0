"""Random graphs under random plans, at sizes other than those they were planned for."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.dims import concrete
from opgraph.training.recompute import POLICIES
from opgraph.training.step import Training
from passes.compile import OPTIONAL
from passes.graph.micro_batch import MixesRows
from passes.variants import expanded, prepare
from tests.support.layouts import picked_plan
from tests.support.plans import assert_close, make_space, run_plan, variant_plan

MESHES = [(1,), (2,), (3,), (4,), (2, 2), (6,), (2, 3), (3, 2)]


class Grower:
    """Each `grow_` method gives a tensor made from `x`, or None if `x` does not suit it."""

    def __init__(self, rng):
        self.rng, self.b, self.weights = rng, Builder(), 0
        shape = rng.choice([("batch", 6), ("batch", "length", 12), ("batch", 5, 4)])
        x = self.b.input("x", shape, "float64")
        self.tensors = [x * self.weight(shape[-1])]

    def weight(self, *shape):
        self.weights += 1
        values = np.random.default_rng(self.weights).uniform(-1, 1, shape)
        return self.b.weight(f"w{self.weights}", values)

    def static_axis(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if isinstance(size, int)]
        return self.rng.choice(axes) if axes else None

    def grow_unary(self, x):
        return x.apply(self.rng.choice(["Tanh", "Relu", "Neg", "Gelu", "Sigmoid"]))

    def grow_binary(self, x):
        other = self.rng.choice([t for t in self.tensors if t.shape == x.shape])
        return x.apply(self.rng.choice(["Add", "Sub", "Mul"]), other)

    def grow_linear(self, x):
        if x.rank > 1 and isinstance(x.shape[-1], int):
            width = self.rng.choice([3, 4, 6, 12])
            return x @ self.weight(x.shape[-1], width) + self.weight(width)
        return None

    def grow_scores(self, x):
        return x.apply("MatMul", x, transpose_b=True).apply("Tanh") if x.rank > 1 else None

    def grow_normalize(self, x):
        op = self.rng.choice(["Softmax", "LogSoftmax"])
        return x.apply(op, axis=self.rng.randrange(x.rank))

    def grow_layer_norm(self, x):
        if isinstance(width := x.shape[-1], int):
            return x.apply("LayerNorm", self.weight(width), self.weight(width), epsilon=0.1)[0]
        return None

    def grow_reduce(self, x):
        op = self.rng.choice(["ReduceSum", "ReduceMean", "ReduceMax"])
        y = x.apply(op, axes=[self.rng.randrange(x.rank)])
        return self.rng.choice([y, y.expand(x.shape), x + y])

    def grow_transpose(self, x):
        return x.transpose(self.rng.sample(range(x.rank), x.rank))

    def grow_merge(self, x):
        if x.rank < 2:
            return None
        axis = self.rng.randrange(x.rank - 1)
        return x.reshape((*x.shape[:axis], -1, *x.shape[axis + 2 :]))

    def grow_cut(self, x):
        axis, size = self.static_axis(x), self.rng.choice([2, 3])
        if axis is None or x.shape[axis] % size or x.rank > 3:
            return None
        return x.reshape((*x.shape[:axis], -1, size, *x.shape[axis + 1 :]))

    def grow_concat(self, x):
        return x.apply("Concat", x * 2, axis=self.rng.randrange(x.rank))

    def grow_split(self, x):
        axis = self.static_axis(x)
        if axis is None or x.shape[axis] < 2:
            return None
        half = x.shape[axis] // 2
        return self.rng.choice(x.apply("Split", axis=axis, sizes=(half, x.shape[axis] - half)))

    def grow_gather(self, x):
        axis = self.rng.randrange(x.rank)
        size = x.shape[axis]
        return x.apply("Gather", self.b.apply("Range", shape=(size,), start=-1), axis=axis)

    def grow_slice(self, x):
        axis = self.rng.randrange(x.rank)
        size = x.shape[axis]
        return x.apply("Slice", axis=axis, start=size - 1, count=(size + 1) // 2, step=-2)

    def grow_scan(self, x):
        return x.apply("CumSum", axis=self.rng.randrange(x.rank))

    def grow_fill(self, x):
        return x + self.b.fill(x.shape, self.weight())

    def graph(self, length):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        for _ in range(length):
            if grown := self.rng.choice(moves)(self.tensors[-1]):
                self.tensors.append(grown)
        return replace(self.b.finish({"y": self.tensors[-1]}), sizes={"batch": 8, "length": 4})


@pytest.mark.sample(1)
@pytest.mark.parametrize("part", range(2))  # Hypothesis draws other examples for each.
@settings(
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    rng=st.randoms(use_true_random=True),
    length=st.integers(2, 9),
    mesh=st.sampled_from(MESHES),
    sizes=st.fixed_dictionaries({"batch": st.integers(1, 7), "length": st.integers(1, 5)}),
    optimizer=st.sampled_from([None, "sgd", "nesterov"]),
    expand=st.booleans(),
)
def test_any_plan_of_any_graph_equals_whole(part, rng, length, mesh, sizes, optimizer, expand):
    model = Grower(rng).graph(length)
    step = prepare(model, optimizer and Training("mse", optimizer=optimizer))[-1].graph
    plan = picked_plan(make_space(expanded(step) if expand else step, mesh), rng.choice)
    data = np.random.default_rng(0)
    inputs = {v.name: data.uniform(-1, 1, concrete(v.shape, sizes)) for v in step.inputs}

    results = run_plan(plan, inputs)

    for got, want in zip(results, evaluate(step if optimizer else model, inputs), strict=True):
        assert_close(got, want, floor=1, tolerance=1e-9)


@pytest.mark.sample(1)
@pytest.mark.parametrize("part", range(2))
@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    rng=st.randoms(use_true_random=True),
    length=st.integers(2, 9),
    mesh=st.sampled_from(MESHES[:5]),
    sizes=st.fixed_dictionaries({"batch": st.integers(1, 7), "length": st.integers(1, 5)}),
    optimizer=st.sampled_from([None, "sgd", "nesterov"]),
    passes=st.lists(st.sampled_from(list(OPTIONAL)), unique=True),
    micro_batches=st.integers(1, 3),
    recompute=st.sampled_from(["none", *POLICIES]),
)
def test_micro_batches_and_recomputation_change_no_result(
    part, rng, length, mesh, sizes, optimizer, passes, micro_batches, recompute
):
    model, training = Grower(rng).graph(length), optimizer and Training("mse", optimizer=optimizer)
    choices = {"passes": tuple(passes), "micro_batches": micro_batches, "recompute": recompute}
    try:
        plan = variant_plan(model, training, mesh, rng.random(), **choices)
    except MixesRows:
        reject()
    step, data = prepare(model, training)[-1].graph, np.random.default_rng(0)
    inputs = {v.name: data.uniform(-1, 1, concrete(v.shape, sizes)) for v in step.inputs}

    for got, want in zip(run_plan(plan, inputs), evaluate(step, inputs), strict=True):
        assert_close(got, want, floor=1, tolerance=1e-9)
