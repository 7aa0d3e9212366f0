"""Compares single calls of PyTorch with their imported graphs, forward and gradient.

Export costs about the same for one call as for dozens, so the calls share one module.
"""

import logging
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.errors import Error
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.tensors import to_numpy as widened_array
from opgraph.frontends.torch.tracing import import_module
from opgraph.ir.verify import verify
from opgraph.training.autodiff import gradients, without_own_gradients
from passes.graph.clean_up import clean_up
from runtime.torch_backend.checks import Checked
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.emit import Target, emit
from runtime.torch_backend.tensors import from_numpy, to_numpy

RELATIVE, ABSOLUTE = 2e-4, 2e-5
"""The second is a share of the largest finite element, or of 1 if that is more."""


class Call(NamedTuple):
    """`function(*operands)`. The operands that require a gradient become parameters."""

    function: Callable
    operands: list

    def results(self, operands):
        found = [y for y in tree_leaves(self.function(*operands)) if isinstance(y, torch.Tensor)]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in found]

    def copies(self):
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in self.operands]


class _Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        for number, call in enumerate(calls):
            for index, x in enumerate(call.copies()):
                if x.requires_grad:
                    self.register_parameter(f"x{number}_{index}", nn.Parameter(x.detach()))
                else:
                    self.register_buffer(f"x{number}_{index}", x)

    def forward(self):
        results = {}
        for number, call in enumerate(self.calls):
            operands = [getattr(self, f"x{number}_{i}") for i in range(len(call.operands))]
            results |= {f"y{number}_{i}": y for i, y in enumerate(call.results(operands))}
        return results


@contextmanager
def quiet():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _cotangent(shape):
    return np.cos(np.arange(1, 1 + np.prod(shape, dtype=int), dtype="float32")).reshape(shape)


def in_pytorch(call):
    """The results and the gradients by name, as arrays."""
    operands = call.copies()
    results = call.results(operands)
    found = {f"result {i}": widened_array(y).copy() for i, y in enumerate(results)}
    terms = [(y * torch.tensor(_cotangent(y.shape))).sum() for y in results if y.requires_grad]
    if terms:
        sum(terms).backward()
    for index, x in enumerate(operands):
        if x.requires_grad:
            found[f"gradient {index}"] = widened_array(x * 0 if x.grad is None else x.grad)
    return found


def graphs_of(*groups):
    """For each call, a graph whose outputs are named like those of `in_pytorch`, or else the Error
    with which it was refused. After a refusal each group is tried alone, and then each call."""
    calls = [call for group in groups for call in group]
    try:
        whole = import_module(_Calls(calls), Arguments(), {}, {}).graph if calls else None
    except Error as error:
        if len(calls) == 1:
            return [error]
        parts = groups if len(groups) > 1 else [[call] for call in calls]
        return [graph for part in parts for graph in graphs_of(part)]
    return [_with_gradients(whole, number, call) for number, call in enumerate(calls)]


def _with_gradients(whole, number, call):
    own = {k: y for k, y in whole.outputs.items() if k.startswith(f"y{number}_")}
    graph = without_dead_code(replace(whole, outputs=own, updates={}, guards=()))
    b = Rewriter(graph)
    for node in graph.nodes:
        b.keep(node)
    results = b.tensors(own.values())
    outputs = {f"result {index}": y.value for index, y in enumerate(results)}
    loss = b.constant(0, "float64")
    for y in results:
        if y.value.is_float:
            term = y * b.constant(_cotangent(y.shape), y.dtype)
            loss += term.sum().reshape(()).cast("float64")
    trained = {f"x{number}_{i}": i for i, x in enumerate(call.operands) if x.requires_grad}
    found = dict(gradients(b, b.result().nodes, loss, trained))
    for name, index in trained.items():
        zeros = b.constant(0).expand(tuple(call.operands[index].shape))
        outputs[f"gradient {index}"] = found.get(name, zeros).value
    graph = without_own_gradients(without_dead_code(b.result(outputs=outputs)))
    verify(graph)
    return graph


def on_numpy(graph):
    return evaluate(graph, {}).outputs


def on_torch(graph):
    """As a PyTorch device runs it."""
    graph = clean_up(graph)
    weights = {n: from_numpy(np.asarray(w.load(), w.value.dtype)) for n, w in graph.weights.items()}
    target = Target(Place((1,), 0), torch.device("cpu"), {})
    made = list({value.name for value in graph.outputs.values()} - weights.keys())
    emitted = emit(graph.nodes, target, {}, made)
    binding = emitted.at({})
    results, ranges = emitted.module(dict(weights), binding.sized)
    if fault := Checked(binding.checks, ranges).fault():
        raise fault
    found = weights | dict(zip(made, results, strict=True))
    return {name: to_numpy(found[value.name]) for name, value in graph.outputs.items()}


def differences(got, want):
    """In words. Where PyTorch's gradient is not finite, any gradient is accepted."""
    found = []
    for name, theirs in want.items():
        ours = got[name]
        is_result = name.startswith("result")
        if ours.shape != theirs.shape or (is_result and ours.dtype != theirs.dtype):
            found.append(f"{name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
            continue
        wrong = ours != theirs
        if theirs.dtype.kind == "f":
            finite = np.isfinite(theirs)
            floor = ABSOLUTE * np.abs(theirs[finite]).max(initial=1)
            wrong = ~np.isclose(ours, theirs, RELATIVE, floor, equal_nan=True)
            wrong = wrong if is_result else wrong & finite
        if np.any(wrong):
            found.append(f"{name} has {ours[wrong][:3]} for {theirs[wrong][:3]}")
    return found
