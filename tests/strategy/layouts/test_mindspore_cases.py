"""MindSpore's device matrices, strategies and layouts. test_strategies.py needs no such cases."""

from math import gcd, prod

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.ir.box import coordinates, group_of
from opgraph.ir.dims import symbol
from opgraph.ops.rule import Rule
from strategy.layouts.factoring import apply_rule
from strategy.layouts.layout import Layout
from strategy.layouts.redistribution import redistribute
from strategy.layouts.sharding import on_own_matrix, settle
from strategy.layouts.splits import InvalidStrategy, Policy, check_values, counts_of
from tests.support.layouts import replicas
from tests.support.reference import mindspore_cases
from tests.support.strategies import factoring_of, generated, last_factoring, reason_of

STRICT = Policy(strict=True)


def as_lists(strategy):
    return [list(counts) for counts in strategy]


def named(shape):
    return tuple(symbol(f"d{axis}") if size < 0 else size for axis, size in enumerate(shape))


def independent(shapes, splittable=None):
    labels = [
        [f"{i}.{a}" if not splittable or splittable[i][a] else None for a in range(len(shape))]
        for i, shape in enumerate(shapes)
    ]
    return apply_rule(Rule(labels, []), [named(shape) for shape in shapes], [])


def groups(group_of_rank, devices):
    found = sorted({tuple(group_of_rank(rank)) for rank in range(devices)})
    return [list(group) for group in found if len(group) > 1]


def mirror_groups(layout):
    return groups(lambda rank: replicas(layout, rank), prod(layout.mesh))


def default_strategy(shape, devices):
    """MindSpore's for a fill: the first dimension in as many equal parts as share the devices."""
    first = [gcd(size, devices) if isinstance(size, int) else 1 for size in shape[:1]]
    return (*first, *[1] * len(shape[1:])), ()


def assert_has(found, expected):
    """`found` has functions, since some answers take long on a thousand devices."""
    assert {key: found[key]() for key in expected} == expected


@pytest.mark.parametrize("case", mindspore_cases("device_matrix"))
def test_device_matrix(case):
    mesh, rank, expected = case["dev_matrix"], case.get("rank"), case["expected"]
    ranks, devices = range(prod(mesh)), case.get("device_list")

    def layout(shape):
        return Layout.from_tensor_map(mesh, tuple(shape), case["tensor_map"])

    match case["kind"]:
        case "groups_along_each_axis":
            assert [group_of(mesh, [axis], rank) for axis in range(len(mesh))] == expected
        case "coordinates":
            assert [list(coordinates(mesh, each).values()) for each in ranks] == expected
        case "ranks_with_same_slice":
            assert [devices[r] for r in replicas(layout((8, 8)), devices.index(rank))] == expected
        case "slice_values":
            tensor = np.array(case["tensor"])
            box = layout(tensor.shape).box.at(coordinates(mesh, rank))
            assert box.take(tensor).tolist() == expected
        case "slice_boxes":
            boxes = [layout(case["shape"]).box.at(coordinates(mesh, each)) for each in ranks]
            assert [list(box.starts) for box in boxes] == expected["begin_by_rank"]
            assert {box.shape for box in boxes} == {tuple(expected["slice_shape"])}
        case kind:
            assert kind == "invalid"
            with pytest.raises((InvalidStrategy, ValueError), match=r"not divide|out of bounds"):
                counts_of(independent([mesh]), (mesh,), len(devices), STRICT)
                coordinates(mesh, rank)


@pytest.mark.parametrize("case", mindspore_cases("strategies"))
def test_strategies(case):
    shapes, devices, expected = case["shapes"], case["devices"], case["expected"]
    if case["kind"] == "check_strategy_value":
        reason = reason_of(check_values, independent(shapes), case["strategy"], devices, STRICT)
        assert {"ok": reason is None, "reason": reason} == expected
        return
    if case["kind"] == "generate":
        factoring = independent(shapes, case["splittable"])
    else:
        factoring = factoring_of("Add", *shapes)
    policy = Policy(True, case["fully_use_devices"])
    found = generated(factoring, devices, policy)
    assert_has(
        {"count": lambda: len(found), "strategies": lambda: list(map(as_lists, found))}, expected
    )


def sharding_or_refusal(case, build):
    """What `build` gives; None if it refuses, as the case expects."""
    expected = case["expected"]
    if expected["ok"]:
        return build()
    reason = reason_of(build)
    assert reason
    assert reason == expected.get("reason", reason).replace("k_factors", "factors")
    return None


@pytest.mark.parametrize("case", mindspore_cases("matmul"))
def test_matmul(case):
    devices, expected = case["devices"], dict(case["expected"])
    transposes = {key: case[key] for key in ("transpose_a", "transpose_b")}
    factoring = factoring_of("MatMul", case["a_shape"], case["b_shape"], **transposes)

    def build():
        counts = counts_of(factoring, case["in_strategy"], devices, STRICT)
        sharding = on_own_matrix(factoring, counts, devices)
        (raw,) = sharding.outputs
        return *sharding.inputs, raw, settle(raw, (case["out_strategy"] or [raw.splits])[0])

    if not (built := sharding_or_refusal(case, build)):
        return
    a, b, raw, out = built
    (step,) = redistribute(raw, out) or [None]
    if step and step.op == "ReduceScatter" and "out_map" in expected:
        # MindSpore merges the two axes that split the rows. We keep one matrix for the operator.
        matrix, entries = expected.pop("out_dev_matrix"), expected.pop("out_map")
        theirs = Layout.from_tensor_map(matrix, out.box.global_shape, entries)
        assert out.normalized() == theirs.normalized()
    found = {
        "ok": lambda: True,
        "dev_matrix": lambda: list(a.mesh),
        "out_dev_matrix": lambda: list(out.mesh),
        "normalised_dev_matrix": lambda: list(a.normalized().mesh),
        "repeat": lambda: devices // raw.count(raw.used),
        "forward_op": lambda: step and step.op,
        "forward_groups": lambda: groups(lambda r: group_of(raw.mesh, raw.pending, r), devices),
        "loss_divisor": lambda: len(replicas(out, 0)),
    }
    for name, layout in {"a": a, "b": b, "out": out}.items():
        found[f"{name}_map"] = lambda x=layout: x.tensor_map
        found[f"normalised_{name}_map"] = lambda x=layout: x.normalized().tensor_map
        found[f"{name}_slice"] = lambda x=layout: list(x.box.shape)
        found[f"{name}_mirror_groups"] = lambda x=layout: mirror_groups(x)
    assert_has(found, expected)


@pytest.mark.parametrize("case", mindspore_cases("fillv2"))
def test_fill(case):
    b, shape, devices = Builder(), named(case["shape"]), case["devices"]
    as_tensor = case.get("shape_given_as") == "int32 tensor"
    factoring = last_factoring(b.fill(b.constant(shape, "int32") if as_tensor else shape, 1.0))
    if case.get("kind") == "generate":
        found = generated(factoring, devices, Policy(all_devices=case["fully_use_devices"]))
        assert list(map(as_lists, found)) == case["expected"]["strategies"]
        return

    def build():
        strategy = case["strategy"] or default_strategy(shape, devices)
        counts = counts_of(factoring, strategy, devices, Policy())
        return on_own_matrix(factoring, counts, devices)

    if not (sharding := sharding_or_refusal(case, build)):
        return
    out, value = sharding.strategy_layouts
    found = {
        "ok": lambda: True,
        "strategy": lambda: as_lists(sharding.strategy),
        "dev_matrix": lambda: list(out.mesh),
        "repeat": lambda: devices // sharding.parts,
        "input_maps": lambda: [out.tensor_map, value.tensor_map],
        "out_map": lambda: sharding.outputs[0].tensor_map,
        "rewritten": lambda: out.box.shape != shape,
        "local_shape": lambda: [dim if isinstance(dim, int) else -1 for dim in out.box.shape],
        "shape_mirror_groups": lambda: mirror_groups(out),
        "value_mirror_groups": lambda: mirror_groups(value),
    }
    assert_has(found, case["expected"])
