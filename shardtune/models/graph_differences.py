"""Tells whether a stored step computes what a newly imported one does, and says how they differ.

Graphs that one importer made are compared by their structure, which misses nothing. Another version
of shardtune or of PyTorch makes another graph of the same model, so those are compared by results.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from opgraph.build.rewrite import with_sizes, without_dead_code
from opgraph.evaluation.compare import error_scale, ordinary_magnitude, relative_error
from opgraph.evaluation.evaluate import Arrays, evaluate, evaluate_streaming
from opgraph.ir.graph import Graph, Node, Weight
from opgraph.ir.job import MICRO
from opgraph.ir.sources import InMemory
from opgraph.names import some_of
from opgraph.ops.dropout import HASH
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES

_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_NOISE = {"float32": 1e-3, "bfloat16": 1e-1}
"""A gradient below this share of the largest one may be mere rounding noise."""
_SAMPLED = 4096
"""So many elements of each result are kept, beside its norm."""
_KEEPS_ALL = 1e-30
_WORDS = {"outputs": "the output", "gradients": "the gradient of", "updates": "the new value of"}


def interface_difference(stored: Graph, fresh: Graph) -> str | None:
    """A difference in what the steps take, give or train."""
    kinds = {
        "inputs": ({value.name for value in graph.inputs} for graph in (stored, fresh)),
        "outputs": (set(graph.outputs) for graph in (stored, fresh)),
        "trained weights": (set(graph.gradients) for graph in (stored, fresh)),
    }
    for kind, (old, new) in kinds.items():
        if old - new:
            return f"the run has {some_of(sorted(old - new))} among its {kind}, and the model not"
        if new - old:
            return f"the model has {some_of(sorted(new - old))} among its {kind}, and the run not"
    return None


def structural_difference(stored: Graph, fresh: Graph) -> str | None:
    """The first operation that only one of the steps has. Names and order do not count."""
    old, new = _expressions(stored), _expressions(fresh)
    if _results(stored, old) == _results(fresh, new):
        return None
    was, now = (
        _first_other(stored, old, set(new.values())),
        _first_other(fresh, new, {*old.values()}),
    )
    if was and now and (was.op, was.origin.scope) == (now.op, now.origin.scope):
        for name in was.attrs:
            if repr(was.attrs[name]) != repr(now.attrs.get(name)):
                values = (_short(node.attrs.get(name)) for node in (now, was))
                return "{} has {} = {} in the model, but {} in the run".format(
                    _described(now), name, *values
                )
        return f"{_described(now)} has other operands"
    return f"the model computes {_described(now)} where the run has {_described(was)}"


def _expressions(graph: Graph) -> dict[str, str]:
    """For each value, a hash of the expression that computes it from the graph's arguments."""
    hashes = {value.name: f"{value.name} {value.type}" for value in graph.arguments}
    for node in graph.nodes:
        operands = [hashes[value.name] for value in node.inputs]
        text = repr((node.op.name, sorted(node.attrs.items()), operands))
        digest = hashlib.sha256(text.encode()).hexdigest()
        hashes |= {value.name: f"{digest} {at}" for at, value in enumerate(node.outputs)}
    return hashes


def _results(graph: Graph, hashes: dict[str, str]) -> list[dict[str, str]]:
    groups = graph.outputs, graph.updates, graph.gradients
    return [{name: hashes[value.name] for name, value in group.items()} for group in groups]


def _first_other(graph: Graph, hashes: dict[str, str], known: set[str]) -> Node | None:
    return next((node for node in graph.nodes if hashes[node.outputs[0].name] not in known), None)


def _described(node: Node | None) -> str:
    if node is None:
        return "nothing"
    return f"{node.op.name} in '{node.origin.scope}'" if node.origin.scope else node.op.name


def _short(value: object) -> str:
    text = repr(value[0] if isinstance(value, tuple) and len(value) == 1 else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def numerical_difference(
    stored: Graph,
    fresh: Graph,
    inputs: Arrays,
    *,
    micro_batches: int,
    dtype: str,
    state: Collection[str],
) -> str | None:
    """The first output, gradient or new value of a tensor in `state` on which the steps disagree.

    Both must have their weights attached. `stored` may be cut into `micro_batches`.
    """
    old_rates, new_rates = _dropout_rates(stored), _dropout_rates(fresh)
    if old_rates != new_rates:
        return f"the model's rates of dropout are {new_rates}, but the run's are {old_rates}"
    old = _summaries(_joined(_comparable(stored, state), inputs, micro_batches), inputs)
    new = _summaries(_comparable(fresh, state), inputs)
    floors = {
        part: _NOISE[dtype] * max(map(ordinary_magnitude, _gradients(new, part)), default=0)
        for part in ("sample", "norm")
    }
    for key in {**new, **old}:
        kind, name, part = key
        if key not in old or key not in new or old[key].shape != new[key].shape:
            return f"{_WORDS[kind]} '{name}' is missing from one of them, or has another shape"
        scale = error_scale(new[key], floors[part] if kind == "gradients" else 0)
        error = relative_error(old[key], new[key], scale)
        if error > _TOLERANCE[dtype]:
            return f"{_WORDS[kind]} '{name}' differs, with a relative error of {error:.2g}"
    return None


def _gradients(
    summaries: dict[tuple[str, str, str], np.ndarray], part: str
) -> Iterator[np.ndarray]:
    return (x for (kind, _, its), x in summaries.items() if (kind, its) == ("gradients", part))


def _rate_of(node: Node) -> str | None:
    """The name of the attribute that holds a node's rate of dropout, if it drops anything."""
    name = "ratio" if node.op.name == "Dropout" else "dropout"
    return name if node.attrs.get(name) else None


def _dropout_rates(graph: Graph) -> list[float]:
    named = ((node, _rate_of(node)) for node in graph.nodes)
    return sorted({round(node.attrs[name], 6) for node, name in named if name})


def _comparable(step: Graph, state: Collection[str]) -> Graph:
    """The step without its optimizer, and without randomness: importers may number their random
    streams differently. Dropout keeps every element, and all other draws give one number."""
    constant = replace(HASH, kernel=lambda *_, out: out.fill(0x2A555555))

    def settled(node: Node) -> Node:
        rate = _rate_of(node)
        if rate:
            return replace(node, attrs={**node.attrs, rate: _KEEPS_ALL})
        return replace(node, op=constant) if node.op is HASH else node

    updates = {
        name: value
        for name, value in step.updates.items()
        if name in state and name not in step.gradients
    }
    return without_dead_code(replace(step, nodes=tuple(map(settled, step.nodes)), updates=updates))


def _joined(step: Graph, inputs: Arrays, micro_batches: int) -> Graph:
    """Run the micro-batches, and give the rest of the step, with their results as its weights."""
    joins = [node for node in step.nodes if node.op in (ACCUMULATE, JOIN_MICRO_BATCHES)]
    if not joins:
        return step
    terms = {node.name: node.inputs[0] for node in joins}
    one = without_dead_code(replace(step, outputs=terms, updates={}, gradients={}))
    totals: dict[str, np.ndarray] = {}
    for number in range(micro_batches):
        results = evaluate(with_sizes(one, {MICRO: number}), inputs).outputs
        for node in joins:
            term = results[node.name].astype(node.outputs[0].dtype)
            if number == 0:
                totals[node.name] = term
            elif node.op is ACCUMULATE:
                totals[node.name] += term
            else:
                totals[node.name] = np.concatenate([totals[node.name], term], node.attrs["axis"])
    weights = dict(step.weights)
    for node in joins:
        weights[node.outputs[0].name] = Weight(node.outputs[0], InMemory(totals[node.name].view))
    rest = replace(step, weights=weights, nodes=tuple(n for n in step.nodes if n not in joins))
    return with_sizes(without_dead_code(rest), step.sizes)


def _summaries(step: Graph, inputs: Arrays) -> dict[tuple[str, str, str], np.ndarray]:
    """Some elements and the norm of each result, so that a large model's results are not kept."""
    found = {}

    def keep(kind: str, name: str, array: np.ndarray) -> None:
        places = np.random.default_rng(0).integers(array.size or 1, size=_SAMPLED)
        sample = array.flat[places] if array.size > _SAMPLED else array
        found[kind, name, "sample"] = np.array(sample, "float64")
        found[kind, name, "norm"] = np.array([np.linalg.norm(np.ravel(array).astype("float32"))])

    evaluate_streaming(step, inputs, keep, np.empty)
    return found
