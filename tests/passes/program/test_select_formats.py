"""Programs under the ascend profile, on threads, against their graphs run whole."""

import random
from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import in_float64
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import bind_sizes
from opgraph.ir.dims import concrete
from opgraph.ir.text import format_graph
from opgraph.ir.verify import verify
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.lower import lower
from passes.program.fuse_kernels import fuse_kernels
from passes.program.select_formats import select_formats
from passes.variants import prepare
from strategy.layouts import device_profiles as formats
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan, Rewrites
from tests.support.layouts import collectives, layout, moving_program, picked_plan, terms_for
from tests.support.plans import (
    CASES,
    TRAPS,
    arrays,
    assert_close,
    assert_matches_whole,
    load_case,
    make_space,
    run_program,
)

MESHES = [(2,), (3,), (2, 2)]
ASCEND = Rewrites(device_profile="ascend")


def selected(program):
    graph = select_formats(program.graph, program.mesh, "ascend")
    verify(graph)
    return replace(program, graph=graph)


def traffic(program):
    return [(node.op.name, node.attrs.get("format")) for node in collectives(program)]


def made_up(graph, sizes):
    rng = np.random.default_rng(0)
    return {v.name: rng.normal(size=concrete(v.shape, sizes)).astype(v.dtype) for v in graph.inputs}


def product_plan(mesh, shape, made, wanted, dtype="float32"):
    """A MatMul whose result has `shape`. `made` and `wanted` say, for each mesh axis, which
    dimension it splits; `k` leaves a sum pending, and `.` repeats."""
    *batch, m, n = shape
    b = Builder()
    y = b.input("a", (*batch, m, 5), dtype) @ b.input("b", (*batch, 5, n), dtype)
    graph, dims = b.finish({"y": y}), [str(dim) for dim in range(len(shape))]

    def placed(value, labels, marks, pending=()):
        axes = (tuple(a for a, mark in enumerate(marks) if mark == label) for label in labels)
        return layout(mesh, value.shape, *axes, pending=pending)

    labels = [*dims[:-1], "k"], [*dims[:-2], "k", dims[-1]]
    inputs = tuple(placed(v, each, made) for v, each in zip(graph.inputs, labels, strict=True))
    pending = tuple(axis for axis, mark in enumerate(made) if mark == "k")
    held = {"a": inputs[0], "b": inputs[1], y.value.name: placed(y.value, dims, wanted)}
    return Plan(graph, mesh, (Sharding(inputs, (placed(y.value, dims, made, pending),)),), held)


def assert_computes(program, graph, tolerance=1e-4, **sizes):
    inputs = made_up(graph, sizes)
    outputs, _, _ = run_program(program, graph.weights, inputs, sizes)
    assert_close(outputs, evaluate(graph, inputs).outputs, tolerance=tolerance)


NZ = "FRACTAL_NZ"
ROUTES = [
    ((3,), (5, 17), "k", ".", [("AllReduce", NZ)]),
    ((2,), (4, 3, 17), "k", "0", [("ReduceScatter", NZ)]),
    ((2, 2), (8, 3, 17), "kk", "00", [("ReduceScatter", NZ)]),
    ((2, 2), (4, 3, 17), "k2", "02", [("ReduceScatter", NZ)]),
    ((2,), (32, 16, 2, 3), "0", ".", [("AllGather", NZ)]),
    ((2, 2), (4, 1, 2, 3, 17), "00", "..", [("AllGather", NZ)]),
    ((2, 2), (33, 17), "0.", ".0", [("Broadcast", NZ)]),
    ((3, 3), (2, 17), "0.", ".0", [("Broadcast", NZ)]),
    ((2,), (32, 32), "k", "0", [("ReduceScatter", None)]),
    ((2,), (5, 3, 17), "k", "0", [("ReduceScatter", None)]),
    ((2,), (4, 3, 32), "k", "2", [("ReduceScatter", None)]),
    ((2,), (32, 32), "0", ".", [("AllGather", None)]),
    ((2,), (32, 32), "0", "1", [("AllToAllv", None)]),
    ((2, 2), (32, 32), "01", "10", [("Send", None), ("Receive", None)]),
]


@pytest.mark.parametrize(("mesh", "shape", "made", "wanted", "expected"), ROUTES)
def test_a_collective_moves_tiles_only_where_that_is_exact(mesh, shape, made, wanted, expected):
    plan = product_plan(mesh, shape, made, wanted)
    program = selected(lower(plan))
    assert traffic(program) == expected
    for node in collectives(program):
        assert node.inputs[0].rank == len(shape) + 2 * ("format" in node.attrs)
    assert_computes(program, plan.graph)


@pytest.mark.parametrize(("mesh", "shape", "made", "wanted", "expected"), ROUTES)
def test_float64_keeps_its_formats_and_its_precision(mesh, shape, made, wanted, expected):
    """Otherwise the check in float64 would excuse a fault in the formats."""
    plan = product_plan(mesh, shape, made, wanted, "float64")
    program = selected(lower(plan))
    assert [stored for _, stored in traffic(program)] == [stored for _, stored in expected]
    assert {node.inputs[0].dtype.name for node in collectives(program)} == {"int32"}
    assert_computes(program, plan.graph, tolerance=1e-14)


@pytest.mark.parametrize("batch", [1, 2, 35])
@pytest.mark.parametrize(("made", "wanted"), [("k0", ".0"), ("0.", ".0")])
def test_raw_buffers_follow_a_dynamic_size(made, wanted, batch):
    plan = product_plan((2, 2), ("batch", 17), made, wanted)
    program = selected(lower(plan))
    assert [stored for _, stored in traffic(program)] == [NZ]
    assert_computes(program, plan.graph, batch=batch)


@pytest.mark.parametrize(
    ("rule", "shape", "made", "wanted"),
    [
        (lambda transfer: transfer.stored, (32, 32), "0", "."),
        (lambda transfer: transfer.stored, (32, 32), "k", "0"),
        (
            lambda t: formats.mindspore_format(t.op, t.stored, t.have.shape, False),
            *((4, 16, 32), "k", "2"),
        ),
    ],
    ids=["no fallback, AllGather", "no fallback, ReduceScatter", "only MindSpore's fallbacks"],
)
def test_results_go_wrong_without_the_fallback(monkeypatch, rule, shape, made, wanted):
    plan = product_plan((2,), shape, made, wanted)
    assert_computes(selected(lower(plan)), plan.graph)
    monkeypatch.setattr(formats, "safe_format", rule)
    with pytest.raises(AssertionError, match="is off by"):
        assert_computes(selected(lower(plan)), plan.graph)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float64"])
@pytest.mark.parametrize(
    ("source", "pending", "target"),
    [
        (((0, 1), ()), (), ((), ())),
        (((0,), ()), (), ((), (0,))),
        (((0,), (1,)), (), ((1,), (0,))),
        (((0,), ()), (), ((1,), ())),
        (((), ()), (0, 1), ((), ())),
        (((), ()), (0, 1), ((), (1, 0))),
    ],
)
def test_a_dtype_without_a_kernel_arrives_whole(dtype, source, pending, target):
    reduction = "max" if pending and dtype != "int64" else "sum"
    source = layout((2, 2), (5, 3), *source, pending=pending, reduction=reduction)
    terms = terms_for(source, "int64") * (2**53 + 1)  # too wide for int32 and for float64
    terms = terms > 0 if dtype == "bool" else terms.astype(dtype)
    program = moving_program(source, layout((2, 2), (5, 3), *target), terms)
    carried = selected(program)
    assert {node.inputs[0].dtype.name for node in collectives(carried)} <= {"int8", "int32"}
    got = run_program(carried, {}, {"x": terms}, {})[0]["y0"]
    expected = getattr(terms, reduction)(axis=0, keepdims=True).astype(dtype)
    np.testing.assert_array_equal(got, expected, strict=True)


def chain(training=None):
    b = Builder()
    y = b.input("x", (3, 20)) @ b.weight("w1", (20, 18)) @ b.weight("w2", (18, 5))
    return prepare(b.finish({"y": y}), training)[-1].graph


def first_plan(graph):
    return picked_plan(make_space(graph, (1,)), lambda options: options[0])


def test_tiles_pass_from_product_to_product_and_constants_are_converted_once():
    graph = selected(lower(first_plan(chain()))).graph
    assert [(node.op.name, node.origin.once) for node in graph.nodes] == [
        ("ToFormat", False),
        ("ToFormat", True),
        ("TiledMatMul", False),
        ("ToFormat", True),
        ("TiledMatMul", False),
        ("FromFormat", False),
    ]
    assert "float32[2, 1, 16, 16] = ToFormat(%x, format=FRACTAL_NZ)" in format_graph(graph)
    assert all(node.op.work(node).streamed > 0 for node in graph.nodes)


def test_a_trained_weight_is_converted_in_every_step():
    graph = chain(Training("mse", lr=0.5))
    program, inputs = lower(first_plan(graph)), made_up(graph, {})
    got, want = (
        run_program(replace(each, graph=fuse_kernels(each.graph)), graph.weights, inputs, {}, 3)
        for each in (selected(program), program)
    )
    assert_close(got[1], want[1])


def test_a_graph_with_nothing_to_change_is_returned_itself():
    graph = lower(product_plan((2,), (4, 4), "k", ".", "float64")).graph
    assert select_formats(graph, (2,), "cpu") is graph
    source = layout((2,), (4,), (0,))
    graph = moving_program(source, layout((2,), (4,), ()), terms_for(source)).graph
    assert select_formats(graph, (2,), "ascend") is graph


def test_broadcast_converts_when_the_optimizer_is_sharded():
    program = lower(product_plan((2, 2), (32, 32), "0.", ".0"))
    nodes = [replace(n, origin=replace(n.origin, phase="update")) for n in program.graph.nodes]
    updating = replace(program, graph=replace(program.graph, nodes=tuple(nodes)))
    assert traffic(selected(program)) == [("Broadcast", NZ)]
    assert traffic(selected(updating)) == [("Broadcast", None)]


def random_ascend_plan(graph, mesh, seed):
    plan = picked_plan(make_space(graph, mesh), random.Random(seed).choice)
    passes = ("concat-matmul", "fuse-collectives") if seed % 2 else ()
    return replace(plan, rewrites=replace(ASCEND, passes=passes))


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    ("spatial", "stored"),
    [
        ((4,), ("NC1HWC0", "NC1HWC0")),
        ((4, 3), ("NC1HWC0", "FRACTAL_Z")),
        ((2, 3, 2), ("NDC1HWC0", "FRACTAL_Z_3D")),
    ],
)
def test_convolutions_train(mesh, spatial, stored):
    b, taps = Builder(), (2,) * len(spatial)
    x = b.input("x", (4, 3, *spatial)).apply("Conv", b.weight("w1", (18, 3, *taps)))
    y = x.apply("Conv", b.weight("w2", (6, 6, *(1,) * len(spatial))), group=3)
    graph = prepare(b.finish({"y": y}), Training("mse"))[-1].graph
    for seed in range(4):
        plan = random_ascend_plan(graph, mesh, seed)
        nodes = compile_plan(plan).program.graph.nodes
        assert {n.attrs["formats"][:2] for n in nodes if n.op.name == "TiledConv"} == {stored}
        assert_matches_whole(plan, made_up(graph, {}))


def assert_case_matches(case, mesh, seed, dynamic=False, train=False, wide=False):
    model, inputs = load_case(case, dynamic), arrays(case, "inputs")
    name = next((name for name, value in model.outputs.items() if value.is_float), None)
    train = train and name and any(weight.trainable for weight in model.weights.values())
    graph = prepare(model, Training("mse", name, "momentum") if train else None)[-1].graph
    if train:
        inputs["labels"] = np.cos(arrays(case, "expected")[name])
    plan = random_ascend_plan(in_float64(graph) if wide else graph, mesh, seed)
    assert_matches_whole(plan, inputs)
    if sizes := bind_sizes(graph.inputs, inputs):
        other = {name: 1 if name == "batch" else size - 1 for name, size in sizes.items()}
        cut = {v.name: tuple(map(slice, concrete(v.shape, other))) for v in graph.inputs}
        assert_matches_whole(plan, {name: inputs[name][index] for name, index in cut.items()})


@pytest.mark.parametrize("case", TRAPS, ids=lambda case: case.stem)
def test_traps(case):
    for seed, mesh in enumerate(MESHES):
        assert_case_matches(case, mesh, seed, wide=seed == 2)
        assert_case_matches(case, mesh, seed + 3, dynamic=True, train=True)


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("resnet", (2,), {"train": True}),
        ("bert", (3,), {"dynamic": True}),
        ("gpt2", (2, 2), {}),
    ],
)
def test_models(name, mesh, options):
    assert_case_matches(CASES / "models" / f"{name}.onnx", mesh, 1, **options)
