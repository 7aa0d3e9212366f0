"""Turns an exported program into a graph, one ATen operator at a time."""

from __future__ import annotations

import operator
from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from opgraph.build.rewrite import as_tuple, without_dead_code
from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.builder import Seeds, TorchBuilder
from opgraph.frontends.torch.calls import markers
from opgraph.frontends.torch.calls.complex_numbers import Complex
from opgraph.frontends.torch.calls.scalars import is_assertion
from opgraph.frontends.torch.converters.call import AtenCall
from opgraph.frontends.torch.converters.half_precision import given_dtypes, rounded
from opgraph.frontends.torch.dispatch import Dispatcher, result_of
from opgraph.frontends.torch.draws import Draws, by_position, number_random_calls, random_calls
from opgraph.frontends.torch.program import Exported
from opgraph.frontends.torch.tensors import OwnedTensor, to_numpy
from opgraph.ir.dims import Expr, Sizes, substitute
from opgraph.ir.graph import Graph
from opgraph.ir.guards import check_guards, guarded
from opgraph.ir.roles import Role
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require

_NOT_COMPLEX = "{} is complex. Use torch.view_as_real there, and torch.view_as_complex to go back."


def import_program(exported: Exported, static: Sizes, dynamic: Sizes) -> tuple[Graph, Draws]:
    """`static` sizes become integers. `dynamic` ones stay symbolic, with these sample values."""
    check_guards(exported.guards, {**static, **dynamic})
    count = number_random_calls(exported.program.graph_module)
    exported = exported.simplified()
    importer = _Importer(exported, static, dynamic)
    return importer.convert(), Draws(count, by_position(importer.seeds.items()))


class _Importer:
    def __init__(self, exported: Exported, static: Sizes, dynamic: Sizes) -> None:
        self._exported, self._static = exported, static
        self._builder = TorchBuilder(dynamic)
        self._dispatcher = Dispatcher(self._builder)
        self._values: MutableMapping[fx.Node, Any] = {}
        self._weights: dict[str, Tensor] = {}
        self._outputs, self._updates = exported.results()
        self._given_dtypes = given_dtypes(exported.program.graph)
        self.seeds: dict[fx.Node, list[Seeds]] = {}
        self._marked: dict[tuple[Any, Any], list[fx.Node]] = defaultdict(list)
        """The markers of each kind that belong to each backward."""
        self._hooks: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        """For each tensor, the hooks that are to be applied when it is first read."""
        self._first_name: dict[fx.Node, fx.Node] = {}
        """For a tied weight's placeholder, the one that stands for all of its names."""
        self._assertions = list(filter(is_assertion, exported.program.graph.nodes))
        self._backward_of: str | None = None
        """While a backward is converted, the module to which it belongs."""

    @property
    def _is_in_backward(self) -> bool:
        return self._backward_of is not None

    def convert(self) -> Graph:
        builder, needed = self._builder, self._exported.needed()
        self._declare_arguments(set(needed))
        for node in needed:
            if node.target in (markers.BACKWARD, markers.COTANGENT):
                self._marked[node.target, node.args[0]].append(node)
            elif node.target is markers.HOOK:
                (hooked,) = node.all_input_nodes
                self._hooks[self._first_name.get(hooked, hooked)].append(node)
        self._convert_up_to([*self._outputs.values(), *self._updates.values()])
        for path, node in self._updates.items():
            state, new = self._weight(self._exported.owned[path]), self._values[node]
            new = new.pairs() if isinstance(new, Complex) else new
            if new.value != state.value:
                builder.update(state, new.cast(state.dtype))
        outputs = {
            name: _real(self._read(node), "an output") for name, node in self._outputs.items()
        }
        for assertion in self._assertions:
            outputs = self._checked(outputs, assertion)
        graph = self._dispatcher.selections.with_all_rows(builder.finish(outputs))
        assumed = (replace(g, size=substitute(g.size, self._static)) for g in self._exported.guards)
        guards = (*builder.guards.values(), *(g for g in assumed if isinstance(g.size, Expr)))
        graph = replace(graph, sizes=dict(builder.sizes), guards=guards)
        graph = guarded(without_dead_code(graph), builder.sizes)
        roles = {
            name: Role(weight.trainable, parameter=name)
            for name, weight in graph.weights.items()
            if name in self._weights
        }
        return replace(graph, roles=roles)

    def _declare_arguments(self, needed: set[fx.Node]) -> None:
        program, inputs = self._exported.program, iter(self._exported.inputs)
        placeholders = program.graph.find_nodes(op="placeholder")
        first: dict[Tensor, fx.Node] = {}
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind.name != "USER_INPUT":
                if node in needed:
                    stored = self._stored(str(spec.target))
                    self._first_name[node] = first.setdefault(stored, node)
                    is_complex = node.meta["val"].is_complex()
                    self._values[node] = Complex.of_pairs(stored) if is_complex else stored
            elif isinstance(node.meta["val"], torch.Tensor):
                value = next(inputs)
                require(not node.meta["val"].is_complex(), _NOT_COMPLEX.format("an input"))
                shape = [substitute(dim, self._static) for dim in value.shape]
                self._values[node] = self._builder.input(value.name, shape, value.dtype)
                self._dispatcher.note_sizes(node.meta["val"], self._values[node])
            else:
                self._values[node] = getattr(spec.arg, "value", None)

    def _stored(self, target: str) -> Tensor:
        path = self._exported.path(target)
        if (owned := self._exported.owned.get(path)) is None:  # a literal in the model's code
            values = to_numpy(self._exported.program.constants[target])
        elif self._is_constant(owned):
            values = owned.load()
        else:
            return self._weight(owned)
        with self._builder.within(path.rpartition(".")[0]):
            return self._builder.constant(values, values.dtype)

    def _is_constant(self, owned: OwnedTensor) -> bool:
        changes = any(self._exported.owned[path] is owned for path in self._updates)
        return owned.may_be_built_in and not changes

    def _weight(self, owned: OwnedTensor) -> Tensor:
        if owned.name not in self._weights:
            self._weights[owned.name] = self._builder.owned(owned)
        return self._weights[owned.name]

    def _convert_up_to(self, wanted: Iterable[fx.Node]) -> None:
        for node in _missing(wanted, self._values):
            if self._is_in_backward and random_calls(node.target, node.args, node.kwargs):
                raise ModelError(
                    "a backward or a hook reads a tensor that `forward` computes later from "
                    "random numbers. Compute that tensor before the one whose gradient is changed."
                )
            self._values[node] = rounded(node, self._convert(node), self._given_dtypes)
            self.seeds[node] = self._builder.take_seeds()

    def _convert(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._read)
        scope = self._backward_of or self._exported.scope(node)
        if node.target is markers.FUNCTION:
            return self._with_own_gradient(node, args[1], args[2])
        try:
            if node.target is operator.getitem:
                return result_of(node, *args)
            with self._builder.within(scope):
                return self._dispatcher.convert(AtenCall(self._builder, node), args, kwargs)
        except (Error, ValueError, TypeError) as error:  # the last two: an unusual argument
            where = scope or "forward"
            raise ModelError(f"cannot import {node.target} in '{where}': {error}") from error

    def _read(self, node: fx.Node) -> Any:
        """A hook sees the gradient of all uses of its tensor, even of those that came before it."""
        if node.op == "get_attr":
            return None  # a part of the program, such as a branch, whose reader is refused
        node = self._first_name.get(node, node)
        if not self._is_in_backward:
            for hook in reversed(self._hooks.pop(node, [])):  # the first hook is to run first
                x = [self._values[node]]
                (self._values[node],) = self._with_own_gradient(hook, x, x)
        return self._values[node]

    def _with_own_gradient(self, marker: fx.Node, results: Any, operands: Any) -> list[Tensor]:
        """The results, with the backward that the marker names between them and the operands.

        A backward may read tensors that the forward pass makes later. Those are converted for it
        alone, so that their other readers still pass through every backward of the model's own.
        """
        if self._is_in_backward:
            return results
        builder, number = self._builder, marker.args[0]
        backward: Any = self._marked[markers.BACKWARD, number][0]
        _, traced, refusal = backward.args
        require(not refusal, refusal)
        for x in (*results, *operands):
            _real(x, "a tensor with a hook or a backward of its own")
        name = results[0].value.name
        owner = name.rpartition(".")[0] if name in self._weights else self._exported.scope(marker)
        with builder.within(owner):
            cotangents = [y.apply("Cotangent") for y in results]
        stand_ins: list[Any] = self._marked[markers.COTANGENT, number]
        given = {node: cotangents[node.args[1]] for node in stand_ins}
        forward = self._values
        self._values, self._backward_of = ChainMap(given | {marker: results}, forward), owner
        self._convert_up_to(node for node in traced if node is not None)
        gradients = {index: self._read(node) for index, node in enumerate(traced) if node}
        for assertion in self._assertions:
            if stand_ins[0] < assertion < backward:
                gradients = self._checked(gradients, assertion)
        self._values, self._backward_of = forward, None
        inputs = (*results, *cotangents, *(operands[i] for i in gradients), *gradients.values())
        with builder.within(owner):
            return list(as_tuple(builder.apply("OwnGradient", *inputs, results=len(results))))

    def _checked(self, outputs: dict[Any, Tensor], assertion: fx.Node) -> dict[Any, Tensor]:
        """The outputs or gradients, which a step gives only if the assertion holds."""
        condition = assertion.all_input_nodes[0]
        if any(node.target is markers.COTANGENT for node in _missing([condition], self._values)):
            return outputs  # The backward to which it belongs checks it.
        try:
            self._convert_up_to([condition])
        except ModelError:
            if condition.target in (operator.ge, operator.le):
                return outputs  # Export states the bounds of every size, even of an unused one.
            raise
        holds, scope = self._values[condition], self._exported.scope(assertion)
        if holds is True:
            return outputs
        message = (
            f"the batch breaks a condition that the model asserts in '{scope or 'forward'}'. Call "
            f"the model itself on it for its own message.{markers.line_of(assertion)}"
        )
        with self._builder.within(""):
            if not isinstance(holds, Tensor):
                holds = self._builder.constant(holds, bool)
            holds = holds.cast(bool).reshape(())
            return {name: y.apply("Check", holds, message=message) for name, y in outputs.items()}


def _real(x: Any, what: str) -> Any:
    require(not isinstance(x, Complex), _NOT_COMPLEX.format(what))
    return x


def _missing(wanted: Iterable[fx.Node], known: Container[fx.Node]) -> list[fx.Node]:
    """The calls that lead from the known nodes to the wanted ones, in the program's order."""
    found: set[fx.Node] = set()
    waiting = list(wanted)
    while waiting:
        node = waiting.pop()
        if node not in known and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    calls = (node for node in found if node.op == "call_function")
    return sorted(calls)
