from itertools import product
from math import prod

import numpy as np
import pytest

from opgraph.ir.box import coordinates, group_of
from opgraph.ir.dims import symbol
from strategy.layouts.layout import Layout
from tests.support.layouts import layout, replicas


def shards(each, whole, **sizes):
    ranks = range(prod(each.mesh))
    return [each.box.at(sizes | coordinates(each.mesh, r)).take(whole).tolist() for r in ranks]


def test_ranks_fill_the_mesh_row_major():
    assert coordinates((2, 5), 7) == {"@0": 1, "@1": 2}
    assert [group_of((2, 5), [axis], 7) for axis in (0, 1)] == [[2, 7], [5, 6, 7, 8, 9]]


def test_tensor_map_counts_from_the_right():
    each = Layout.from_tensor_map((3, 2), (4, 6), [0, -1])
    assert (each.splits, each.tensor_map, replicas(each, 3)) == ((2, 1), [0, -1], [1, 3, 5])


def test_remainders_go_to_the_first_ranks():
    assert shards(layout((2, 2), [7], (0, 1)), np.arange(7)) == [[0, 1], [2, 3], [4, 5], [6]]
    assert layout((2, 2), [7], (0, 1)).largest_shape({}) == (2,)


def test_dynamic_size_may_leave_ranks_empty():
    assert shards(layout((3,), [symbol("n")], (0,)), np.arange(2), n=2) == [[0], [1], []]


def test_inner_factor_is_strided():
    assert shards(layout((2,), [(2, 3)], (), (0,)), np.arange(6)) == [[0, 1, 3, 4], [2, 5]]


def test_text():
    each = layout((2, 2, 2, 2), [4, (2, 3)], (3,), (), (0,), pending=(1,), reduction="max")
    assert str(each) == "S(1.1) P(max) R S(0)"


def test_normalized_drops_axes_of_size_one():
    each = Layout.from_tensor_map((3, 1, 5), (6, 6), [2, 1]).normalized()
    assert (each.mesh, each.tensor_map) == ((3, 5), [1, -1])


def test_normalized_merges_axes_only_if_they_divide():
    assert layout((2, 3), [12], (0, 1)).normalized() == layout((6,), [12], (0,))
    assert layout((2, 3), [8], (0, 1)).normalized().mesh == (2, 3)


@pytest.mark.parametrize("mesh", [(2, 2), (1, 2, 3), (2, 1, 2), (2, 2, 2)])
@pytest.mark.parametrize("shape", [(8, 12), (10, 7)])
def test_normalized_keeps_every_rank_its_data(mesh, shape):
    whole = np.arange(prod(shape)).reshape(shape)
    for roles in product("rcpn", repeat=len(mesh)):
        rows, columns, pending = (
            tuple(axis for axis, role in enumerate(roles) if role == kind) for kind in "rcp"
        )
        each = layout(mesh, shape, rows, columns[::-1], pending=pending)
        normal = each.normalized()
        assert shards(normal, whole) == shards(each, whole)
        assert group_of(normal.mesh, normal.pending, 1) == group_of(mesh, pending, 1)
