"""Part of the migration to format 3: a folded plan becomes a shortened one.

In format 2, each node of a folded graph had `layers` in its origin: the first of the model's layers
for which it stood, and how many these were. Its module was that of this first layer. Now the plan
lists all layers, each with the one that stands for it. This works on plain JSON.
"""

from __future__ import annotations

import json
import re
import sqlite3
from functools import cache


def list_repeated_layers(db: sqlite3.Connection) -> None:
    @cache
    def repeats_in(name: str) -> dict[str, str]:
        [(text,)] = db.execute("SELECT data FROM shardtune_notes WHERE name = ?", [name])
        graph, scopes = json.loads(text), dict[tuple[int, int], str]()
        for origin in (node["origin"] for node in graph["nodes"]):
            if "layers" in origin:
                scopes[tuple(origin.pop("layers"))] = origin["scope"]
        if scopes:
            update = "UPDATE shardtune_notes SET data = ? WHERE name = ?"
            db.execute(update, [json.dumps(graph), name])
        return _repeats(scopes)

    for number, text in db.execute("SELECT number, plan FROM shardtune_trials").fetchall():
        plan = json.loads(text)
        if repeats := repeats_in(plan["graph"]):
            update = "UPDATE shardtune_trials SET plan = ? WHERE number = ?"
            db.execute(update, [json.dumps(plan | {"repeats": repeats}), number])


def _repeats(scopes: dict[tuple[int, int], str]) -> dict[str, str]:
    """`scopes` has a module of each group of layers. Empty if every layer stood for itself."""
    found: dict[str, str] = {}
    for (_, count), scope in sorted(scopes.items()):
        layer = _layer_of(scope, list(scopes.values()))
        before, number, after = re.split(r"(\d+)(?=\D*$)", layer)
        following = (f"{before}{int(number) + more}{after}" for more in range(1, count))
        found |= dict.fromkeys([layer, *following], layer)
    return found if len(found) > len(scopes) else {}


def _layer_of(scope: str, others: list[str]) -> str:
    """A path up to its first part that is a number or, failing that, that differs by one."""
    parts = scope.split(".")

    def has_siblings(index: int) -> bool:
        paths = (other.split(".") for other in others)
        names = {p[index] for p in paths if p[:index] == parts[:index] and len(p) > index}
        return sum(re.sub(r"\d+", "#", n) == re.sub(r"\d+", "#", parts[index]) for n in names) > 1

    numbered = [index for index, part in enumerate(parts) if part.isdigit()]
    at = numbered[0] if numbered else next(filter(has_siblings, range(len(parts))))
    return ".".join(parts[: at + 1])
