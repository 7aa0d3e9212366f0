"""The migration to format 3: it corrects plans that leave a sum pending where that can give NaN.

The first release let a pending sum pass through any multiplication or division, though `a / t +
b / t` is NaN at t = 0 where `(a + b) / t` is not. Each such sum is now reduced before the node, and
lowering adds the collective. Like every migration, this works on plain JSON. So it repeats the rule
of `strategy/layouts/pending.py` as that stood at format 3, and must not follow later changes.
"""

from __future__ import annotations

import json
import sqlite3
from functools import cache
from math import inf
from typing import Any

Json = dict[str, Any]
Bounds = dict[str, tuple[float, float]]
"""The least and the greatest magnitude that each float value may have."""

_MOST_GROWTH = 2.0**20
_AT_MOST_ONE = {"Cos", "Erf", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
_SAME_MAGNITUDES = {"Abs", "Cast", "Expand", "FillV2", "Neg", "Reshape", "Slice", "Transpose"}


def reduce_unsafe_sums(db: sqlite3.Connection) -> None:
    @cache
    def graph_named(name: str) -> tuple[Json, Bounds]:
        [(text,)] = db.execute("SELECT data FROM shardtune_notes WHERE name = ?", [name])
        graph = json.loads(text)
        return graph, _bounds(graph)

    for number, text in db.execute("SELECT number, plan FROM shardtune_trials").fetchall():
        plan = json.loads(text)
        if any(layout["pending"] for layout in plan["layouts"]):
            _correct(plan, *graph_named(plan["graph"]))
            update = "UPDATE shardtune_trials SET plan = ? WHERE number = ?"
            db.execute(update, [json.dumps(plan), number])


def _correct(plan: Json, graph: Json, bounds: Bounds) -> None:
    layouts = plan["layouts"]

    def without(number: int, axes: list[int]) -> int:
        pending = [axis for axis in layouts[number]["pending"] if axis not in axes]
        reduction = layouts[number]["reduction"] if pending else "sum"
        layout = layouts[number] | {"pending": pending, "reduction": reduction}
        if layout not in layouts:
            layouts.append(layout)
        return layouts.index(layout)

    for node, (inputs, outputs, _) in zip(graph["nodes"], plan["nodes"], strict=True):
        pending = [layouts[number]["pending"] for number in inputs]
        operands = zip(node["inputs"], pending, strict=True)
        others = [bounds[name] for name, axes in operands if not axes and name in bounds]
        if node["op"] == "Div":
            is_safe = all(least >= 1 / _MOST_GROWTH for least, _ in others)
        else:
            is_safe = all(most <= _MOST_GROWTH for _, most in others)
        if any(pending) and not is_safe:
            passing = next(filter(None, pending))
            inputs[:] = map(without, inputs, pending)
            outputs[:] = [without(number, passing) for number in outputs]


def _bounds(graph: Json) -> Bounds:
    produced = (value for node in graph["nodes"] for value in node["outputs"])
    dtypes = {v["name"]: v["dtype"] for v in (*graph["inputs"], *graph["weights"], *produced)}
    bounds = {name: (0.0, 1.0 if dtype == "bool" else inf) for name, dtype in dtypes.items()}
    for node in graph["nodes"]:
        op, result = node["op"], node["outputs"][0]["name"]
        operands = [bounds[name] for name in node["inputs"]]
        if "float" not in dtypes[result]:
            continue
        if op == "Constant":
            values = node["attrs"]["values"]
            if all(isinstance(value, int | float) for value in values):
                sizes = [abs(value) for value in values]
                bounds[result] = min(sizes, default=inf), max(sizes, default=0)
        elif op in _AT_MOST_ONE:
            bounds[result] = 0, 1
        elif op in _SAME_MAGNITUDES:
            bounds[result] = operands[0]
        elif op == "Mul" and all(most <= _MOST_GROWTH for _, most in operands):
            bounds[result] = 0, operands[0][1] * operands[1][1]
    return {name: each for name, each in bounds.items() if "float" in dtypes[name]}
