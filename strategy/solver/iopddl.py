"""The file format of the IOPDDL contest (github.com/google/iopddl)."""

import gzip
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgraph.errors import InputError
from strategy.solver.problem import Memory, Problem

FORBIDDEN = 10**18
GZIP_MAGIC = b"\x1f\x8b"
_KEYS = ("name", "nodes", "edges", "usage_limit")


def read_problem(path: str | Path) -> Problem:
    """Read a `.json` or `.json.gz` instance. Equal cost tables become one shared array."""
    try:
        data = Path(path).read_bytes()
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        return _problem(json.loads(data))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    except InputError as error:
        raise InputError(f"{path} is not an IOPDDL problem: {error}") from None


def exact_cost(problem: Problem, choices: Sequence[int]) -> int:
    """The cost as the contest counts it: an integer, with 1e18 for each forbidden term.

    Each term is exact up to 2^53, and so is their sum however large it grows.
    """
    terms = [cost[choice] for cost, choice in zip(problem.costs, choices, strict=True)]
    terms += [table[choices[a], choices[b]] for a, b, table in problem.edges]
    return sum(int(min(term, FORBIDDEN)) for term in terms)


def _problem(document: Any) -> Problem:
    costs = _cost_rows(document, "problem.nodes.costs")
    for node, row in enumerate(costs):
        if not len(row):
            raise InputError(f"problem.nodes.costs[{node}] is empty: a node needs a strategy")
    sizes = [len(row) for row in costs]
    return Problem(costs, _edges(document, sizes), _memory(document, sizes))


def _edges(document: Any, sizes: list[int]) -> list[tuple[int, int, np.ndarray]]:
    pairs = _pairs(document, "problem.edges.nodes")
    rows = _cost_rows(document, "problem.edges.costs")
    _expect_length("problem.edges.costs", rows, len(pairs), "edge")
    tables: dict[tuple[int, int], np.ndarray] = {}
    edges = []
    for index, ((a, b), row) in enumerate(zip(pairs, rows, strict=True)):
        if max(a, b) >= len(sizes):
            raise InputError(
                f"problem.edges.nodes[{index}] names node {max(a, b)}, "
                f"but there are {len(sizes)} nodes"
            )
        name = f"problem.edges.costs[{index}]"
        _expect_length(name, row, sizes[a] * sizes[b], "pair of strategies")
        edges.append((a, b, tables.setdefault((id(row), sizes[a]), row.reshape(sizes[a], -1))))
    return edges


def _memory(document: Any, sizes: list[int]) -> Memory | None:
    limit = document["problem"].get("usage_limit")
    if limit is None:
        strays = [f"problem.{key}" for key in document["problem"] if key not in _KEYS]
        strays += [key for key in document if key == "usage_limit"]
        if strays:
            raise InputError(f"{strays[0]} is not a key. A memory limit is problem.usage_limit")
        return None
    if not _is_count(limit):
        raise InputError(f"problem.usage_limit must be a whole number from 0, not {limit!r}")
    usages = _rows(document, "problem.nodes.usages")
    intervals = _pairs(document, "problem.nodes.intervals")
    _expect_length("problem.nodes.usages", usages, len(sizes), "node")
    _expect_length("problem.nodes.intervals", intervals, len(sizes), "node")
    for node, (row, size) in enumerate(zip(usages, sizes, strict=True)):
        _expect_length(f"problem.nodes.usages[{node}]", row, size, "strategy")
    return Memory(usages, intervals, int(limit))


def _cost_rows(document: Any, name: str) -> list[np.ndarray]:
    rows = _rows(document, name)
    distinct = {id(row): row for row in rows}
    costs = {key: np.where(row >= FORBIDDEN, np.inf, row) for key, row in distinct.items()}
    return [costs[id(row)] for row in rows]


def _pairs(document: Any, name: str) -> list[tuple[int, int]]:
    pairs = []
    for index, pair in enumerate(_list(document, name)):
        if not (isinstance(pair, list) and len(pair) == 2 and all(map(_is_count, pair))):
            raise InputError(f"{name}[{index}] must be two whole numbers from 0, not {pair!r:.40}")
        pairs.append((int(pair[0]), int(pair[1])))
    return pairs


def _rows(document: Any, name: str) -> list[np.ndarray]:
    """A list of lists of counts. Layers repeat, so each distinct row is checked and stored once."""
    distinct: dict[tuple[int, ...], np.ndarray] = {}
    rows = []
    for index, row in enumerate(_list(document, name)):
        try:
            array = distinct.get(tuple(row)) if isinstance(row, list) else None
        except TypeError:  # a nested list, which the check below reports
            array = None
        if array is None:
            if not (isinstance(row, list) and _are_counts(row)):
                raise InputError(f"{name}[{index}] must be a list of whole numbers in [0, 2^63)")
            array = distinct[tuple(row)] = np.array(row, np.int64)
        rows.append(array)
    return rows


def _list(document: Any, name: str) -> list[Any]:
    value = document
    keys = name.split(".")
    for depth, key in enumerate(keys, 1):
        if not isinstance(value, dict) or key not in value:
            raise InputError(f"{'.'.join(keys[:depth])} is missing")
        value = value[key]
    if not isinstance(value, list):
        raise InputError(f"{name} must be a list")
    return value


def _are_counts(values: list[Any]) -> bool:
    if set(map(type, values)) == {int}:  # the usual case, without a Python call per value
        return min(values) >= 0 and max(values) < 2**63
    return all(map(_is_count, values))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63 and value == int(value)


def _expect_length(name: str, values: Sequence[Any] | np.ndarray, count: int, each: str) -> None:
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} entries, but needs {count}: one per {each}")
