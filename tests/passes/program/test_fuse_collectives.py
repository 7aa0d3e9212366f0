"""Fusion and the ReduceScatter input split, on programs that hold little but collectives."""

from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.program import Program
from passes.manager import checked
from passes.program.fuse_collectives import fuse_collectives, pack_buckets
from passes.program.split_scatter_inputs import split_scatter_inputs
from runtime.group import DeviceGroup
from tests.support.layouts import collectives, layout
from tests.support.reference import mindspore_cases
from tests.support.threads import ThreadPool


class Moves:
    """Builds a program in which every rank is given its own term of each input."""

    def __init__(self, *mesh):
        self.mesh, self.b = mesh, Builder()
        self._arguments, self._outputs, self._boxes = {}, {}, {}

    def add(self, op, shape, *split, axes=(0,), dtype="float32", x=None, **attrs):
        """`split` is how the scattered or ungathered tensor is cut; by default, on its rows."""
        count = sum(len(dim) if isinstance(dim, tuple) else 1 for dim in shape)
        whole = layout(self.mesh, shape, *[()] * count)
        cut = replace(whole, axes=split or (axes, *whole.axes[1:])[:count])
        have = (cut if op == "AllGather" else whole).box
        want = (cut if op == "ReduceScatter" else whole).box
        name = f"x{len(self._outputs)}"
        if x is None:
            every = tuple(range(len(self.mesh)))
            held = cut if op == "AllGather" else whole
            terms = ((int(np.prod(self.mesh)),), *held.factors)
            stacked = replace(held, factors=terms, axes=(every, *held.axes)).box
            x = self.b.input(name, stacked.shape, dtype).reshape(have.shape)
            self._arguments[name] = stacked
        if op != "AllGather":
            attrs.setdefault("reduction", "sum")
        self._outputs[name] = self.b.apply(op, x, axes=axes, have=have, want=want, **attrs)
        self._boxes[name] = want
        return self._outputs[name]

    def program(self):
        return Program(self.mesh, self.b.finish(self._outputs), self._arguments, self._boxes, {})


def fused(program, bucket_bytes=1 << 20, split=True):
    """The pass or, without `split`, only its first half."""
    rewrite = fuse_collectives if split else pack_buckets
    graph = checked("fuse", rewrite(program.graph, program.mesh, bucket_bytes))
    return replace(program, graph=graph)


def run(program, terms=None):
    """Each rank's outputs. `terms` has, for each input, an array with a row per rank."""
    boxes, rng = program.arguments, np.random.default_rng(0)
    terms = terms or [rng.integers(-99, 99, box.global_shape) for box in boxes.values()]
    pool = ThreadPool(program.devices)
    try:
        group = DeviceGroup(pool)
        group.load(program, {})
        inputs = dict(zip(boxes, map(np.array, terms), strict=True))
        outputs = group.run(inputs, {})[0][0].values()
    finally:
        pool.close()
    return [[shard.tolist() for _, shard in rank] for rank in zip(*outputs, strict=True)]


def buckets(program):
    """The numbers of the inputs that each fused collective carries."""
    graph = program.graph
    packs = [node for node in graph.nodes if node.op.name == "Pack"]
    sources = [[graph.producers[v.name].inputs[0] for v in node.inputs] for node in packs]
    return sorted([graph.inputs.index(value) for value in each] for each in sources)


def scatters(*shapes, ranks=2):
    moves = Moves(ranks)
    for shape in shapes:
        moves.add("ReduceScatter", tuple(shape))
    return moves.program()


@pytest.mark.parametrize("op", ["AllReduce", "AllGather", "ReduceScatter"])
@pytest.mark.parametrize(
    ("mesh", "axes"), [((3,), (0,)), ((2, 2), (1,)), ((2, 3), (0, 1)), ((2, 1, 2), (0, 2))]
)
def test_uneven_empty_and_strided_pieces_travel_as_one_buffer(op, mesh, axes):
    moves = Moves(*mesh)
    moves.add(op, (7, 2), axes=axes)
    moves.add(op, (1,), axes=axes)
    moves.add(op, (3, 5), (), axes[::-1], axes=axes)
    moves.add(op, (2, (3, 5)), (), (), axes, axes=axes)
    moves.add(op, (5, 4), axes[1:], axes[:1], axes=axes)
    program = moves.program()
    (only,) = collectives(fused(program))
    assert (only.op.name, only.inputs[0].rank) == (op, 1)
    assert run(fused(program)) == run(program)


def test_results_go_wrong_without_the_rank_major_order():
    program = scatters((4,), (2, 2))
    terms = [[[1, 2, 3, 4], [10, 20, 30, 40]], [[[5, 6], [7, 8]], [[50, 60], [70, 80]]]]
    assert run(fused(program), terms) == [[[11, 22], [[55, 66]]], [[33, 44], [[77, 88]]]]
    wrong = run(fused(program, split=False), terms)
    assert wrong == [[[11, 22], [[33, 44]]], [[55, 66], [[77, 88]]]]


@pytest.mark.parametrize(
    "other",
    [{"axes": (1,)}, {"reduction": "max"}, {"dtype": "int32"}, {"fusion": 2}],
    ids=lambda other: next(iter(other)),
)
def test_buckets_do_not_mix(other):
    moves = Moves(2, 2)
    for index in range(4):
        moves.add("AllReduce", (3,), **other if index % 2 else {})
    program = moves.program()
    assert buckets(fused(program)) == [[0, 2], [1, 3]]
    assert run(fused(program)) == run(program)


@pytest.mark.parametrize("attrs", [{"fusion": 0}, {"format": "FRACTAL_NZ"}])
def test_marked_collectives_are_left(attrs):
    moves = Moves(2)
    for _ in range(2):
        moves.add("ReduceScatter", (4,), **attrs)
    program = moves.program()
    assert fused(program).graph is program.graph


def test_a_bucket_holds_no_more_than_its_size():
    moves = Moves(2)
    for length in (2, 2, 50, 2, 3, 2):
        moves.add("AllReduce", (length,))
    assert buckets(fused(moves.program(), bucket_bytes=20)) == [[1, 3], [4, 5]]


def test_dependent_collectives_are_left():
    moves = Moves(2)
    moves.add("AllReduce", (3,), x=moves.add("AllReduce", (3,)) * 2)
    program = moves.program()
    assert fused(program).graph is program.graph


def test_buckets_that_would_need_each_other_are_not_both_made():
    moves = Moves(2)
    total, most = moves.add("AllReduce", (3,)), moves.add("AllReduce", (3,), reduction="max")
    moves.add("AllReduce", (3,), x=most)
    moves.add("AllReduce", (3,), x=total, reduction="max")
    program = moves.program()
    assert len(collectives(fused(program))) == 3
    assert run(fused(program)) == run(program)


def test_a_second_run_changes_nothing():
    once = fused(scatters((4,), (3,), (5,), (2,), (3,)), bucket_bytes=32)
    assert len(collectives(once)) == 3
    assert fused(once, bucket_bytes=32).graph is once.graph


def guarded(input_count, attrs):
    """What the split does to a ReduceScatter of this many tensors and with these marks."""
    graph = fused(scatters(*[(4,)] * input_count), split=False).graph

    def marked(node):
        kept = {k: v for k, v in node.attrs.items() if k not in ("fusion", "rank_size")}
        return replace(node, attrs=kept | attrs) if node.op.name == "ReduceScatter" else node

    graph = split_scatter_inputs(replace(graph, nodes=tuple(map(marked, graph.nodes))), (2,))
    (node,) = (node for node in graph.nodes if node.op.name == "ReduceScatter")
    return {
        "rewritten": any(each.op.name == "SplitByRank" for each in graph.nodes),
        "fusion": node.attrs.get("fusion"),
        "Fused": node.attrs.get("fused"),
        "input_count": len(graph.producers[node.inputs[0].name].inputs),
    }


@pytest.mark.parametrize(
    ("count", "attrs", "rewritten", "fusion"),
    [
        (1, {"fusion": 5, "rank_size": 2}, False, 0),
        (3, {"rank_size": 2}, False, None),
        (3, {"fusion": 5}, False, 5),
        (3, {"fusion": 5, "rank_size": 2}, True, 1),
    ],
)
def test_the_split_needs_several_inputs_a_fusion_and_a_rank_size(count, attrs, rewritten, fusion):
    result = guarded(count, attrs)
    assert (result["rewritten"], result["fusion"]) == (rewritten, fusion)


def check_grouping(case):
    moves = Moves(2)
    for reduction in case["reduce_ops"]:
        moves.add(case["op"], (1,), reduction=reduction)
    longest = sum(divmod(case["count"], case["segments"]))
    assert buckets(fused(moves.program(), bucket_bytes=4 * longest)) == case["expected"]


def check_end_to_end(case):
    ranks, values = case["ranks"], case["each_input_on_every_rank"]
    length = len(values) * (ranks if case["op"] == "AllGather" else 1)
    moves = Moves(ranks)
    for fusion in case["fusion_ids"]:
        moves.add(case["op"], (length,), fusion=fusion)
    program, count = fused(moves.program()), len(case["fusion_ids"])
    assert len(collectives(program)) == case["expected"]["collective_count"]
    outputs = run(program, [[np.resize(values, length)] * ranks] * count)
    assert outputs == [[case["expected"]["each_output"]] * count] * ranks


def check_split(case):
    program, expected = scatters(*case["shapes"], ranks=case["ranks"]), case["expected"]
    terms = list(zip(*case["inputs_by_rank"], strict=True))
    assert run(fused(program), terms) == expected["outputs_by_rank"]
    unordered = run(fused(program, split=False), terms)
    chunks = [np.concatenate(rank, axis=None).tolist() for rank in unordered]
    assert chunks == expected["flat_chunk_by_rank_without_the_pass"]
    *earlier, pack, scatter, _ = fused(program).graph.nodes
    splits = [node.outputs for node in earlier if node.op.name == "SplitByRank"]
    assert list(pack.inputs) == [splits[i][r] for i, r in expected["new_input_order_tensor_piece"]]
    assert [list(pieces[0].shape) for pieces in splits] == expected["piece_shapes"]
    assert scatter.attrs["fusion"] == expected["fusion"]


def check_guard(case):
    attrs = {name.lower(): value for name, value in case["attrs"].items()}
    assert case["expected"].items() <= guarded(case["input_count"], attrs).items()


@pytest.mark.parametrize("case", mindspore_cases("comm_fusion"))
def test_reference_cases(case):
    if case["kind"] in ("fused_slot_bytes", "copy_inserted"):
        pytest.skip("a detail of Ascend's allocator; see docs/internals/passes.md")
    checks = {
        "grouping": check_grouping,
        "end_to_end": check_end_to_end,
        "split_inputs_for_reduce_scatter": check_split,
        "split_guard": check_guard,
    }
    checks[case["kind"]](case)
