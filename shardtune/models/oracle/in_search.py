"""The check that a search makes once: the imported graph, evaluated here, against the module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from opgraph.build.builder import STEP_COUNTER
from opgraph.build.rewrite import without_dead_code
from opgraph.evaluation.evaluate import Arrays, evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.capture.saving import left_as_it_was
from opgraph.frontends.torch.tensors import HALVES, OwnedTensor, named_tensors, to_numpy
from opgraph.frontends.torch.tracing import Imported, float_dtype
from opgraph.ir.graph import Graph
from opgraph.ir.sources import InMemory
from opgraph.training.selection import trained_weights
from opgraph.training.step import COTANGENT, Training, training_step, with_cotangents
from runtime.system.host import free_memory, process_allowance
from shardtune.models.memory_needs import bytes_of, weight_bytes
from shardtune.models.oracle.comparison import FULL, HALF, Oracle, small_sizes, with_noise
from shardtune.models.oracle.own_code import Tensors, forward_of

_COPIES = 6
"""Each side of the check has the weights, their gradients, and their first values."""


@dataclass
class _Whole:
    """Copies of the module's tensors on the CPU, from wherever its values are."""

    tensors: Tensors
    owned: Mapping[str, OwnedTensor]
    trained: Collection[str]

    def copies(self, noise: float, seed: int) -> Tensors:
        copies = {}
        for name, own in self.tensors.items():
            if self.owned[name].name != name or own.grad_fn is not None:
                continue
            if own.is_meta:
                copy = torch.tensor(self.owned[name].load()).to(own.dtype)
            else:
                copy = own.detach().to("cpu", copy=True)
            if isinstance(own, nn.Parameter):
                copy = with_noise(copy, noise, seed) if noise else copy
                copy = nn.Parameter(copy, requires_grad=name in self.trained)
                for hook in (own._backward_hooks or {}).values() if copy.requires_grad else ():
                    copy.register_hook(hook)
            else:
                copy.requires_grad_(name in self.trained)
            copies[name] = copy
        return copies

    def is_untouched(self, copy: torch.Tensor) -> bool:
        return False

    def agree(self, numbers: list[float]) -> list[float]:
        return numbers


def check_import(
    module: nn.Module,
    owned: Mapping[str, OwnedTensor],
    arguments: Arguments,
    imported: Imported,
    training: Training | None,
    sample: Arrays | None,
    export: Callable[[], object],
) -> None:
    """Raises a ModelError if the graph differs from the module."""
    graph = step = imported.graph
    if not _fits(graph):
        return
    trained, differentiated = set(), []
    if training:
        trained = trained_weights(graph, training.freeze, training.unfreeze)
        differentiated = [next(iter(graph.outputs))]
        step = _differentiated(graph, training)
    floats = float_dtype(module)
    arrays = sample or make_up(replace(graph, sizes=next(small_sizes(graph, graph.sizes))))
    batch = {value.name: torch.tensor(arrays[value.name]) for value in graph.inputs}
    batch = {name: x.to(floats) if x.is_floating_point() else x for name, x in batch.items()}
    is_half = any(each.dtype in HALVES for each in owned.values())
    holder = _Whole(dict(named_tensors(module)), owned, trained)
    forward = forward_of(arguments, None)
    oracle = Oracle(module, imported, graph, forward, holder, HALF if is_half else FULL, export)
    with left_as_it_was(module), torch.inference_mode(False), torch.device("cpu"):
        if not training:
            module.eval()
        with torch.set_grad_enabled(bool(training)), torch.autocast("cpu", enabled=False):
            oracle.check(partial(_evaluated, without_dead_code(step)), batch, differentiated)


def _differentiated(model: Graph, training: Training) -> Graph:
    """The step that takes a cotangent for the first output, without the optimizer's own state."""
    names = {name: f"{name}/kept" for name in model.outputs}
    kept = replace(model, outputs={names[name]: value for name, value in model.outputs.items()})
    # With a rate of 0, the update of a trained weight is whatever `forward` wrote to it.
    plain = Training(None, COTANGENT, "sgd", 0.0, training.freeze, training.unfreeze)
    step = training_step(
        with_cotangents(kept, [*kept.outputs][:1]), replace(plain, keep_outputs=(*kept.outputs,))
    )
    return replace(
        step,
        outputs={name: step.outputs[names[name]] for name in names},
        updates={name: step.updates[name] for name in model.updates if name in step.updates},
    )


def _fits(graph: Graph) -> bool:
    """Whether this process has room for the check. If not, `parallelize` makes it on the ranks."""
    small = replace(graph, sizes=next(small_sizes(graph, graph.sizes)))
    activations = bytes_of(small, (value for node in small.nodes for value in node.outputs))
    needed = _COPIES * weight_bytes(small) + activations
    return needed < min(free_memory(), process_allowance()) / 2


def _evaluated(
    step: Graph, state: Tensors, inputs: Tensors, counter: int, cotangents: Tensors
) -> tuple[Tensors, Tensors]:
    sources = {name: InMemory(partial(to_numpy, x)) for name, x in state.items()}
    sources[STEP_COUNTER] = InMemory(lambda: np.array(counter, np.int32))
    given = inputs | {f"{COTANGENT}{name}/kept": x for name, x in cotangents.items()}
    results = evaluate(step.with_sources(sources), {n: to_numpy(x) for n, x in given.items()})
    news = {name: torch.tensor(new) for name, new in results.updates.items() if name in state}
    for name, new in news.items():
        state[name].data = new.to(state[name].dtype)
    outputs, gradients = (
        {name: torch.tensor(array) for name, array in group.items()}
        for group in (results.outputs, results.gradients)
    )
    return outputs, gradients
