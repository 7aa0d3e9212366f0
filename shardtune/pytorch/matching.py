"""Refuses a module that is not the one for which a plan was made.

The plan's graph runs in place of the module's code, so a difference would otherwise go unnoticed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch import nn

from opgraph.errors import ModelError
from opgraph.frontends.torch.fingerprint import differences, fingerprint
from opgraph.frontends.torch.tensors import Held
from opgraph.ir.dims import format_shape
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded
from opgraph.serialize import Json

_SHOWN = 4


def check_module(
    module: nn.Module,
    held: Mapping[str, Held],
    graph: Graph,
    weights: Collection[str],
    searched: Json | None,
    run: str,
) -> None:
    """`weights` are those that the step reads, and `searched` is the fingerprint of the searched
    module. A run that was made from another kind of model has none."""
    faults = list(_unlike_weights(held, graph, weights))
    if searched:
        faults += differences(fingerprint(module, held), searched, training=bool(graph.probes))
    else:
        unknown = {each.name for each in held.values() if each.trainable} - graph.weights.keys()
        faults += [f"it has '{name}', which the plan lacks" for name in sorted(unknown)]
    if faults := list(dict.fromkeys(faults)):
        more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise ModelError(
            f"this {type(module).__name__} is not the module that '{run}' was made for: "
            f"{'; '.join(faults[:_SHOWN])}{more}. Give that module, or search again."
        )


def _unlike_weights(
    held: Mapping[str, Held], graph: Graph, weights: Collection[str]
) -> Iterator[str]:
    for name in weights:
        weight = graph.weights[name]
        if name not in held:
            own_state = isinstance(weight.source, Seeded) and not weight.source.deviation
            if weight.trainable or not own_state:
                yield f"it lacks '{name}'"
        elif held[name].name != name:
            yield f"its '{name}' is tied to '{held[name].name}'"
        elif held[name].shape != weight.value.shape:
            shapes = map(format_shape, (held[name].shape, weight.value.shape))
            yield "its '{}' has shape {}, not {}".format(name, *shapes)
