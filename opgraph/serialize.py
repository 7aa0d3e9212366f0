"""A graph as plain JSON data. Weights that live in the model are stored by name only."""

from __future__ import annotations

import math
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any

import numpy as np

from opgraph.ir.dims import Expr, Opaque, Shape, polynomial
from opgraph.ir.graph import Graph, Guard, Node, Origin, Phase, Section, Value, Weight
from opgraph.ir.roles import Role
from opgraph.ir.sources import Detached, Seeded
from opgraph.ops import ADDED_OPERATORS, lookup
from opgraph.ops.record import Operator
from opgraph.ops.user import stand_in

Json = dict[str, Any]

_ORIGIN_FIELDS = [field.name for field in fields(Origin)]


def encode(value: Any) -> Any:
    """An attribute or a size as JSON."""
    if isinstance(value, Expr):
        return {"sum": [[factor, *map(encode, monomial)] for monomial, factor in value.terms]}
    if isinstance(value, Opaque):
        return {value.function: [encode(value.left), encode(value.right)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def decode(data: Any) -> Any:
    match data:
        case {"sum": terms}:
            return polynomial((decode(atoms), factor) for factor, *atoms in terms)
        case {"floordiv": operands}:
            return Opaque("floordiv", *decode(operands))
        case {"min": operands}:
            return Opaque("min", *decode(operands))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(map(decode, data))
    return data


@lru_cache(maxsize=1024)
def _type(dtype: np.dtype, shape: Shape) -> Json:
    return {"dtype": dtype.name, "shape": encode(shape)}


def _value(value: Value) -> Json:
    return {"name": value.name, **_type(value.dtype, value.shape)}


def _weight(weight: Weight) -> Json:
    seeded = {"seeded": asdict(weight.source)} if isinstance(weight.source, Seeded) else {}
    own = {}
    if weight.own_dtype is not None and weight.own_dtype != weight.value.dtype:
        own = {"own_dtype": weight.own_dtype.name}
    return {**_value(weight.value), "trainable": weight.trainable, **seeded, **own}


def _node(node: Node) -> Json:
    return {
        "name": node.name,
        "op": node.op.name,
        "inputs": [value.name for value in node.inputs],
        "outputs": [_value(value) for value in node.outputs],
        "attrs": {name: encode(value) for name, value in node.attrs.items()},
        "origin": {key: value for key in _ORIGIN_FIELDS if (value := getattr(node.origin, key))},
    }


def graph_to_json(graph: Graph) -> Json:
    # The first release stored the gradients as "probes".
    groups = {"outputs": graph.outputs, "updates": graph.updates, "probes": graph.gradients}
    roles = {name: asdict(role) for name, role in graph.roles.items()}
    return {
        "inputs": [_value(value) for value in graph.inputs],
        "weights": [_weight(weight) for weight in graph.weights.values()],
        "nodes": [_node(node) for node in graph.nodes],
        **{kind: {key: v.name for key, v in group.items()} for kind, group in groups.items()},
        "sizes": dict(graph.sizes),
        "guards": [[encode(g.size), g.relation, g.node, g.reason] for g in graph.guards],
        # Left out if empty, since a run knows a graph from the builder by a hash of this data.
        **({"roles": roles} if roles else {}),
    }


def decode_fields(entry: Json) -> dict[str, Any]:
    return {key: decode(value) for key, value in entry.items()}


def _operator(name: str) -> Operator:
    return stand_in(name) if "." in name and name not in ADDED_OPERATORS else lookup(name)


def _origin(phase: str, section: str = "", **others: Any) -> Origin:
    return Origin(phase=Phase(phase), section=Section(section), **others)


def _role(exact: bool = False, **others: Any) -> Role:
    """Runs of format 2 have the field `exact`, which nothing reads now."""
    return Role(**others)


def graph_from_json(data: Json) -> Graph:
    values: dict[str, Value] = {}

    def define(entry: Json) -> Value:
        value = Value(entry["name"], np.dtype(entry["dtype"]), decode(entry["shape"]))
        values[value.name] = value
        return value

    def weight(entry: Json) -> Weight:
        source = Seeded(**entry["seeded"]) if "seeded" in entry else Detached()
        own_dtype = np.dtype(entry["own_dtype"]) if "own_dtype" in entry else None
        return Weight(define(entry), source, entry["trainable"], own_dtype)

    def node(entry: Json) -> Node:
        return Node(
            entry["name"],
            _operator(entry["op"]),
            tuple(values[name] for name in entry["inputs"]),
            tuple(map(define, entry["outputs"])),
            decode_fields(entry["attrs"]),
            _origin(**entry["origin"]),
        )

    def named(kind: str) -> dict[str, Value]:
        return {key: values[name] for key, name in data[kind].items()}

    return Graph(
        tuple(map(define, data["inputs"])),
        {entry["name"]: weight(entry) for entry in data["weights"]},
        tuple(map(node, data["nodes"])),
        named("outputs"),
        named("updates"),
        named("probes"),
        data["sizes"],
        tuple(Guard(*decode(guard)) for guard in data["guards"]),
        roles={name: _role(**decode_fields(role)) for name, role in data.get("roles", {}).items()},
    )
