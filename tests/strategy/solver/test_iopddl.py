import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

from opgraph.errors import InputError
from strategy.solver import solve
from strategy.solver.iopddl import exact_cost, read_problem

LARGE = 2**53 - 1


def document(**changes):
    """A valid instance. A change such as `nodes_costs=...` replaces a field, and None drops it."""
    problem = {
        "nodes": {
            "costs": [[LARGE, LARGE], [LARGE, 10**18, LARGE]],
            "usages": [[8, 2], [5, 1, 1]],
            "intervals": [[0, 4], [3, 6]],
        },
        "edges": {"nodes": [[0, 1]], "costs": [[1, 0, 9, 3, 0, 10**18]]},
        "usage_limit": 8,
    }
    for name, value in changes.items():
        holder, key = (problem, name) if name in problem else name.split("_")
        holder = holder if isinstance(holder, dict) else problem[holder]
        holder[key] = value
        if value is None:
            del holder[key]
    return json.dumps({"problem": problem}).encode()


@pytest.fixture
def read(tmp_path):
    def read(data, name="instance.json"):
        (tmp_path / name).write_bytes(data)
        return read_problem(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (document(), "a.json"),
        (gzip.compress(document()), "a.json.gz"),
        (document(), "unpacked-by-a-browser.json.gz"),
        (b"\xef\xbb\xbf" + document(), "with-a-byte-order-mark.json"),
        (document().replace(b"1000000000000000000", b"1e18"), "floats.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_instance_is_read(read, data, name):
    problem = read(data, name)
    ((a, b, table),) = problem.edges
    assert (a, b, table.tolist()) == (0, 1, [[1, 0, 9], [3, 0, np.inf]])
    assert problem.costs[1].tolist() == [LARGE, np.inf, LARGE]
    assert (problem.memory.intervals, problem.memory.limit) == ([(0, 4), (3, 6)], 8)
    assert solve(problem).choices == (1, 0)


def test_without_a_limit_there_is_no_memory(read):
    assert read(document(usage_limit=None)).memory is None


def test_equal_tables_are_shared_only_at_equal_shapes(read):
    problem = read(document(edges_nodes=[[0, 1], [0, 1], [1, 0]], edges_costs=[[0] * 6] * 3))
    first, second, third = (table for _, _, table in problem.edges)
    assert first is second
    assert (first.shape, third.shape) == ((2, 3), (3, 2))


def test_the_cost_is_exact_where_floats_are_not(read):
    problem = read(document())
    assert exact_cost(problem, (1, 0)) == 2 * LARGE + 3
    assert exact_cost(problem, (1, 2)) == 2 * LARGE + 10**18


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (document()[:-9], "not JSON"),
        (b"\x89PNG\xff\xfe", "not JSON"),
        (gzip.compress(document())[:-9], "damaged gzip"),
        (b"[]", "problem is missing"),
        (document(edges=None), "problem.edges is missing"),
        (document(nodes_usages=None), "problem.nodes.usages is missing"),
        (document(nodes_costs=7), "problem.nodes.costs must be a list"),
        (document(nodes_costs=[[1, 2], []]), r"costs\[1\] is empty"),
        (document(nodes_costs=[[1, 2], [1, "2", 3]]), r"costs\[1\] must be a list of whole"),
        (document(nodes_costs=[[1, [2]], [1, 2, 3]]), r"costs\[0\] must be a list of whole"),
        (document(nodes_costs=[[1, float("nan")], [1, 2, 3]]), r"costs\[0\] must be"),
        (document(nodes_usages=[[1, -2], [1, 2, 3]]), r"usages\[0\] must be"),
        (document(nodes_usages=[[1, 2**63], [1, 2, 3]]), r"usages\[0\] must be"),
        (document(nodes_usages=[[1, 2], [1, 2]]), r"usages\[1\] has 2 entries, but needs 3"),
        (document(nodes_intervals=[[0, 1]]), "intervals has 1 entries, but needs 2"),
        (document(nodes_intervals=[[0, 1], [2]]), r"intervals\[1\] must be two"),
        (document(edges_nodes=[[0, 2]]), "names node 2, but there are 2 nodes"),
        (document(edges_costs=[[1, 2, 3]]), r"costs\[0\] has 3 entries, but needs 6"),
        (document(edges_costs=[]), "edges.costs has 0 entries, but needs 1"),
        (document().replace(b"usage_limit", b"usage_limt"), "problem.usage_limt is not a key"),
        (document(usage_limit="8 GB"), "usage_limit must be a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(read, data, cause):
    with pytest.raises(InputError, match=f"instance.json .*{cause}"):
        read(data)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.json: No such file"):
        read_problem(tmp_path / "absent.json")


@pytest.mark.parametrize(("name", "best"), [("B", 532_843), ("G", 217_039)])
def test_the_small_contest_instances_reach_the_best_known_cost(name, best):
    folder = Path(os.environ.get("SHARDTUNE_REFERENCE_DIR", "")) / "iopddl"
    if not folder.is_dir():
        pytest.skip("needs the contest's instances in $SHARDTUNE_REFERENCE_DIR/iopddl")
    problem = read_problem(folder / f"asplos-2025-iopddl-{name}.json.gz")
    solution = solve(problem)
    assert solution.feasible
    assert solution.lower_bound <= best <= exact_cost(problem, solution.choices) <= 1.01 * best
