"""Finds weights that an exporter merged, duplicated or computed, which changes training."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import combinations

import numpy as np

from opgraph.ir.dims import concrete
from opgraph.ir.graph import Graph
from opgraph.ir.roles import Roles
from opgraph.ir.sources import Seeded
from opgraph.names import some_of


def sharing_warnings(model: Graph, trained: Collection[str]) -> Iterator[str]:
    """Each way in which training these weights may differ from training the source model."""
    yield from _recorded(model.roles, trained)
    doubtful = (name for name in trained if not (name in model.roles and model.roles[name].exact))
    stored = [name for name in doubtful if not isinstance(model.weights[name].source, Seeded)]
    merged = [name for name in stored if _seems_merged(model, name)]
    if merged:
        yield (
            f"{some_of(merged)} hold one value throughout and have several users. The exporter has "
            "probably merged equal weights, which now train as one. Export after they differ, or "
            "--freeze them."
        )
    for first, second in _twins(model, stored):
        yield (
            f"'{first}' and '{second}' hold the same values. If they were one tied weight, the "
            "exporter has duplicated it, and the copies now train apart."
        )


def _recorded(roles: Roles, trained: Collection[str]) -> Iterator[str]:
    computed = [roles[n].parameter for n in trained if n in roles and roles[n].form == "computed"]
    if computed:
        yield (
            f"the file holds values computed from {some_of(sorted(set(computed)))}, which are "
            "trained in place of those parameters. Export with optimize=False to keep them."
        )
    if absent := [name for name, role in roles.items() if role.form == "absent"]:
        yield (
            f"the file has no tensor for {some_of(absent)}. That is right for a tied or unused "
            "parameter. Otherwise the exporter merged or removed it: export with optimize=False."
        )


def _seems_merged(model: Graph, name: str) -> bool:
    if len(set(model.consumers[name])) < 2:
        return False
    values = model.weights[name].load()
    return bool(values.min() == values.max())


def _twins(model: Graph, names: list[str]) -> Iterator[tuple[str, str]]:
    """Matrices that are equal, or equal once one is transposed."""
    alike: dict[tuple, list[str]] = {}
    for name in names:
        weight = model.weights[name]
        if weight.value.rank == 2 and (values := weight.load()).min() != values.max():
            key = (
                *sorted(concrete(weight.value.shape, {})),
                float(values[0, 0]),
                float(values[-1, -1]),
            )
            alike.setdefault(key, []).append(name)
    for first, second in (pair for group in alike.values() for pair in combinations(group, 2)):
        a, b = model.weights[first].load(), model.weights[second].load()
        if np.array_equal(a, b) or np.array_equal(a, b.T):
            yield first, second
