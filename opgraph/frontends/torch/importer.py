"""Turns an exported program into a graph, one ATen operator at a time."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import fx

from opgraph.build.rewrite import as_tuple, without_dead_code
from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.builder import Seeds, TorchBuilder
from opgraph.frontends.torch.converters.call import AtenCall, in_schema_order
from opgraph.frontends.torch.draws import Draws, by_position, number_random_calls
from opgraph.frontends.torch.lookup import added_converter, check_supported, converter
from opgraph.frontends.torch.program import Exported
from opgraph.frontends.torch.sizes import ARITHMETIC, compute
from opgraph.frontends.torch.tensors import Held, to_numpy
from opgraph.ir.dims import Expr, substitute
from opgraph.ir.graph import Graph
from opgraph.ir.guards import check_guards, guarded
from opgraph.ir.roles import Role
from opgraph.ir.tensor import Tensor
from opgraph.ops.user import blaming

Sizes = Mapping[str, int]

_LARGEST_CONSTANT = 8192
"""A tensor that no checkpoint holds, such as rotary frequencies, is stored in the graph if it has
no more elements than this. A run then needs the model for nothing but its state dict."""


def import_program(exported: Exported, static: Sizes, dynamic: Sizes) -> tuple[Graph, Draws]:
    """`static` sizes become integers. `dynamic` ones stay symbolic, with these sample values."""
    check_guards(exported.guards, {**static, **dynamic})
    count = number_random_calls(exported.program.graph_module)
    exported = exported.simplified()
    check_supported(exported.needed(), exported.scope)
    importer = _Importer(exported, static, dynamic)
    return importer.convert(), Draws(count, by_position(importer.seeds.items()))


class _Importer:
    def __init__(self, exported: Exported, static: Sizes, dynamic: Sizes) -> None:
        self._exported, self._static = exported, static
        self._builder = TorchBuilder(dynamic)
        self._values: dict[fx.Node, Any] = {}
        self._weights: dict[str, Tensor] = {}
        self._outputs, self._updates = exported.results()
        self.seeds: dict[fx.Node, list[Seeds]] = {}

    def convert(self) -> Graph:
        builder, needed = self._builder, self._exported.needed()
        self._declare_arguments(set(needed))
        for node in needed:
            if node.op == "call_function":
                self._values[node] = self._convert(node)
                self.seeds[node] = builder.take_seeds()
        for path, node in self._updates.items():
            state = self._weight(self._exported.held[path])
            if (new := self._values[node]).value != state.value:
                builder.update(state, new.cast(state.dtype))
        graph = builder.finish({name: self._values[node] for name, node in self._outputs.items()})
        assumed = (replace(g, size=substitute(g.size, self._static)) for g in self._exported.guards)
        guards = (*builder.guards.values(), *(g for g in assumed if isinstance(g.size, Expr)))
        graph = replace(graph, sizes=dict(builder.sizes), guards=guards)
        graph = guarded(without_dead_code(graph), builder.sizes)
        roles = {
            name: Role(weight.trainable, parameter=name, exact=True)
            for name, weight in graph.weights.items()
            if name in self._weights
        }
        return replace(graph, roles=roles)

    def _declare_arguments(self, needed: set[fx.Node]) -> None:
        program, inputs = self._exported.program, iter(self._exported.inputs)
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind.name != "USER_INPUT":
                if node in needed:
                    self._values[node] = self._stored(str(spec.target))
            elif isinstance(node.meta["val"], torch.Tensor):
                value = next(inputs)
                shape = [substitute(dim, self._static) for dim in value.shape]
                self._values[node] = self._builder.input(value.name, shape, value.dtype)
            else:
                self._values[node] = getattr(spec.arg, "value", None)

    def _stored(self, target: str) -> Tensor:
        path = self._exported.path(target)
        if (held := self._exported.held.get(path)) is None:  # a literal in the model's code
            values = to_numpy(self._exported.program.constants[target])
        elif self._is_constant(held):
            values = held.load()
        else:
            return self._weight(held)
        with self._builder.within(path.rpartition(".")[0]):
            return self._builder.constant(values, values.dtype)

    def _is_constant(self, held: Held) -> bool:
        changes = any(self._exported.held[path] is held for path in self._updates)
        small = np.prod(held.shape) <= _LARGEST_CONSTANT
        return bool(small and held.has_values and not held.saved and not changes)

    def _weight(self, held: Held) -> Tensor:
        if held.name not in self._weights:
            self._weights[held.name] = self._builder.held(held)
        return self._weights[held.name]

    def _convert(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        scope = self._exported.scope(node)
        if node.target is operator.getitem:
            results, index = cast(tuple[Any, int], args)
            if index < len(results) and results[index] is not None:
                return results[index]
            source = node.all_input_nodes[0].target
            raise ModelError(
                f"result {index} of {source} in '{scope or 'forward'}' is not supported."
            )
        try:
            with self._builder.within(scope):
                return self._call(AtenCall(self._builder, node), args, kwargs)
        except (Error, ValueError, TypeError) as error:  # the last two: an unusual argument
            where = scope or "forward"
            raise ModelError(f"cannot import {node.target} in '{where}': {error}") from error

    def _call(self, call: AtenCall, args: Any, kwargs: Any) -> Any:
        target = call.node.target
        if target in ARITHMETIC:
            return compute(call, *args)
        positional, named = in_schema_order(target, args, kwargs)
        if not (added := added_converter(target)):
            convert = converter(target)
            assert convert
            return convert(call, *positional, **named)
        with blaming("its converter"):
            results = as_tuple(added(*positional, **named))
        if not all(isinstance(each, Tensor) for each in results):
            raise ModelError("its converter must return a tensor for each output.")
        return results[0] if isinstance(call.node.meta["val"], torch.Tensor) else results
