"""The candidate kernels of the collectives, the choice among them, and its price."""

import math

import numpy as np
import pytest

from opgraph.errors import OptionError, StrategyError
from opgraph.ir.dims import symbol
from opgraph.ops.collectives import COLLECTIVES
from opgraph.ops.tile_formats import DEFAULT, FORMATS, NC1HWC0
from strategy.layouts.device_profiles import (
    Transfer,
    candidates,
    conversion_bytes,
    mindspore_format,
    select,
)
from strategy.layouts.redistribution import redistribute
from tests.support.layouts import layout
from tests.support.reference import mindspore_cases

FIVE = ["int8", "int32", "float16", "float32", "int16"]
FLOAT32 = np.dtype("float32")


def transfer(op, stored, shape, dtype="float32", parallel_optimizer=False, ranks=2, axis=0):
    """`shape` is the whole tensor's. AllGather and ReduceScatter split `axis`."""
    whole = layout((ranks,), shape, *[()] * len(shape)).box
    piece = layout((ranks,), shape, *[(0,) * (a == axis) for a in range(len(shape))]).box
    boxes = {"AllGather": (piece, whole), "ReduceScatter": (whole, piece)}.get(op, (whole, whole))
    return Transfer(
        op, np.dtype(dtype), FORMATS[stored], (ranks,), (0,), *boxes, parallel_optimizer
    )


@pytest.mark.parametrize("op", [op.name for op in COLLECTIVES])
def test_candidates(op):
    call = transfer(op, "NC1HWC0", (32, 16, 2, 2), "int16")
    stored = DEFAULT if op in ("Send", "Receive", "AllToAllv") else NC1HWC0
    dtypes = ["int16"] if op == "Receive" else FIVE
    assert candidates(call, "ascend") == [(op, np.dtype(each), stored) for each in dtypes]
    assert select(call, "ascend") == (op, np.dtype("int16"), stored)
    wide = call._replace(dtype=np.dtype("float64"))
    assert select(wide, "cpu") == (op, wide.dtype, DEFAULT)


def test_other_operators_have_no_candidates():
    assert candidates(transfer("MatMul", "FRACTAL_NZ", (4, 4)), "ascend") == []


def test_what_cannot_run_is_refused():
    with pytest.raises(StrategyError, match="Receive cannot be declared as int64"):
        candidates(transfer("Receive", "DefaultFormat", (4,), "int64"), "ascend")
    with pytest.raises(StrategyError, match="cannot carry object"):
        select(transfer("AllGather", "DefaultFormat", (4,), object), "ascend")
    with pytest.raises(OptionError, match="Use cpu or ascend"):
        select(transfer("AllGather", "DefaultFormat", (4,)), "tpu")


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        ("Receive", "int64", ("Receive", "int32")),
        ("AllGather", "bool", ("AllGather", "int8")),
        ("Broadcast", "uint16", ("Broadcast", "int16")),
        ("AllReduce", "float64", ("AllGather", "int32")),
        ("ReduceScatter", "uint8", ("AllToAllv", "int8")),
    ],
)
def test_a_dtype_without_a_kernel_travels_as_words(op, dtype, expected):
    kernel = select(transfer(op, "DefaultFormat", (4,), dtype), "ascend")
    assert (kernel.op, kernel.dtype.name) == expected


@pytest.mark.parametrize(
    ("op", "stored", "shape", "options", "verdict"),
    [
        ("AllReduce", "FRACTAL_Z", (5, 3, 2, 2), {}, "kept"),
        ("Broadcast", "FRACTAL_Z", (5, 3, 2, 2), {}, "kept"),
        ("Broadcast", "FRACTAL_Z", (5, 3, 2, 2), {"parallel_optimizer": True}, "listed"),
        ("AllGather", "NC1HWC0", (32, 16, 1, 2), {}, "kept"),
        ("AllGather", "NC1HWC0", (16, 16, 1, 2), {}, "listed"),
        ("AllGather", "NC1HWC0", (32, 24, 1, 2), {}, "listed"),
        ("AllGather", "FRACTAL_NZ", (32, 16, 16), {}, "listed"),
        ("AllGather", "FRACTAL_NZ", (2, 1, 1, 3, 5), {}, "kept"),
        ("AllGather", "HWCN", (32, 16, 1, 2), {}, "missed"),
        ("ReduceScatter", "FRACTAL_NZ", (32, 16), {}, "listed"),
        ("ReduceScatter", "FRACTAL_Z", (32, 16, 1, 1), {}, "listed"),
        ("ReduceScatter", "FRACTAL_Z_C04", (32, 3, 1, 1), {}, "listed"),
        ("ReduceScatter", "C1HWNCoC0", (32, 16, 1, 1), {}, "listed"),
        ("ReduceScatter", "FRACTAL_NZ", (4, 3, 17), {}, "kept"),
        ("ReduceScatter", "FRACTAL_NZ", (2 * symbol("batch"), 3, 17), {}, "kept"),
        ("ReduceScatter", "FRACTAL_NZ", (symbol("batch"), 3, 17), {}, "missed"),
        ("ReduceScatter", "FRACTAL_NZ", (4, 3, 17), {"ranks": 3}, "missed"),
        ("ReduceScatter", "FRACTAL_NZ", (4, 32, 17), {"axis": 1}, "missed"),
        ("ReduceScatter", "NC1HWC0", (64, 2), {}, "kept"),
        ("ReduceScatter", "NC1HWC0", (40, 2), {}, "missed"),
    ],
)
def test_format_choice(op, stored, shape, options, verdict):
    """A fallback is `listed` if MindSpore makes it too, and `missed` if it does not."""
    call = transfer(op, stored, shape, **options)
    theirs = mindspore_format(op, call.stored, call.have.shape, call.parallel_optimizer)
    assert theirs is (DEFAULT if verdict == "listed" else call.stored)
    assert select(call, "ascend").format is (call.stored if verdict == "kept" else DEFAULT)


@pytest.mark.parametrize(
    ("axes", "kept"),
    [(((0, 1), ()), True), (((1, 0), ()), False), (((), (0, 1)), False)],
    ids=["in rank order", "out of rank order", "strided"],
)
def test_pieces_must_be_consecutive(axes, kept):
    shape = ((4, 4), 3, 2, 2)
    whole, piece = (layout((2, 2), shape, *each, (), (), ()).box for each in [((), ()), axes])
    call = Transfer("ReduceScatter", FLOAT32, NC1HWC0, (2, 2), (0, 1), whole, piece)
    assert select(call, "ascend").format is (NC1HWC0 if kept else DEFAULT)


def test_prices():
    def price(source, target, dtype=FLOAT32, profile="ascend"):
        (step,) = redistribute(source, target)
        return conversion_bytes(step, np.dtype(dtype), profile, {})

    shape = (4, 6, 8)
    pending, whole = (layout((2,), shape, (), (), (), pending=axes) for axes in [(0,), ()])
    rows, columns = layout((2,), shape, (0,), (), ()), layout((2,), shape, (), (), (0,))
    assert price(pending, whole) == price(pending, rows) == price(whole, rows) == 0
    assert price(pending, columns) == price(rows, whole) == 4 * (192 + 96) * 4
    assert price(rows, whole, "int64") == 0
    assert price(pending, whole, "int64") == 4 * 192 * 8
    assert price(rows, whole, object) == math.inf
    assert price(pending, columns, "float64", "cpu") == 0


@pytest.mark.parametrize("case", mindspore_cases("hccl_formats"))
def test_reference_case(case):
    op, (first, *rest), expected = case["op"], case["input_shape"], case["expected"]
    ranks = case.get("ranks", 2)
    shape = (first * ranks if op == "AllGather" else first, *rest)
    optimizer = case.get("parallel_optimizer", False)
    call = transfer(op, case["producer_format"], shape, "float32", optimizer, ranks)
    chosen = select(call, "ascend").format
    if case.get("kind") == "worked_counterexample":
        whole = np.array(case["reduced_tensor"])
        for stored, key in [(call.stored, "flat_collective_by_rank"), (chosen, "correct_by_rank")]:
            stored.store(whole, buffer := np.empty(stored.device_shape(shape)))
            chunks = np.split(buffer.ravel(), ranks)
            assert [stored.load(x, (first // ranks,)).tolist() for x in chunks] == expected[key]
        return
    theirs = mindspore_format(op, call.stored, call.have.shape, optimizer)
    assert theirs.name == expected["seed_format"]
    assert chosen is (DEFAULT if expected.get("verdict") == "SEED_WRONG" else theirs)
    if "verdict" in expected:
        exact = call.stored.stacks(call.piece_and_whole[0].shape)
        assert exact == expected["flat_collective_correct_in_producer_format"]
