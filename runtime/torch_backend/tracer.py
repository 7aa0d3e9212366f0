"""Records calls on proxies as a `torch.fx` graph, and makes a module of it.

The graph is called as `graph(held, sized)`. `held` is a dict of its operands. `sized` is a list of
all that it needs to know of the dynamic sizes: numbers, and small tensors made from them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from opgraph.frontends.torch.capture.fx_source import forget_source
from opgraph.ir.dims import MayBeZero, Sizes, symbol
from opgraph.ir.graph import Node, Value
from opgraph.ops.routing import with_rows
from opgraph.ops.shapes import with_dim
from runtime.torch_backend.forms.site import IndexCheck
from runtime.torch_backend.sizes import Shape, Size, SizeTrace, filled_in, has_sizes

_ROWS = MayBeZero("@rows")
_KEPT_GRAPHS = 8


class Sized(NamedTuple):
    """How to make one item of `sized`, from arguments in which there is a `Size`."""

    function: Callable[..., Any]
    arguments: tuple
    keywords: dict[str, Any]

    def at(self, numbers: Sequence[Any]) -> Any:
        arguments, keywords = filled_in((self.arguments, self.keywords), numbers)
        return self.function(*arguments, **keywords)


class Binding(NamedTuple):
    """What an emitted graph needs at one value of the dynamic sizes."""

    sized: list[Any]
    """Its second argument."""
    checks: Sequence[IndexCheck]


@dataclass(frozen=True)
class Emitted:
    module: fx.GraphModule
    """Each fx node has the name of the node that it came from in `meta["node"]`. A call gives the
    wanted values, and the least and the greatest value that each of the `checks` saw."""
    checks: Sequence[IndexCheck]
    sized: Sequence[Size | Sized]
    trace: SizeTrace

    def at(self, dynamic: Sizes) -> Binding | None:
        """None if the graph does not serve these sizes."""
        numbers = self.trace.replay(dynamic)
        if numbers is None:
            return None
        sized = [numbers[x.slot] if isinstance(x, Size) else x.at(numbers) for x in self.sized]
        return Binding(sized, [filled_in(check, numbers) for check in self.checks])


class Tracer(fx.proxy.GraphAppendingTracer):
    """Real tensors among a call's arguments become buffers, and each `Size` an item of `sized`."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.root = torch.nn.Module()
        self.current = ""
        """The name of the program's node that is being emitted."""
        self.sized: list[Size | Sized] = []
        self._buffers = 0
        self._items: dict[object, Any] = {}
        self.held: Any = self.create_proxy("placeholder", "held", (), {})
        self._sized: Any = self.create_proxy("placeholder", "sized", ((),), {})

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        node = super().create_node(*arguments, **keywords)
        node.meta["node"] = self.current
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            return self.constant(a).node
        if isinstance(a, Size):
            return self._item(a.slot, a).node
        return super().create_arg(tuple(a) if isinstance(a, Shape) else a)

    def constant(self, tensor: torch.Tensor) -> fx.Proxy:
        self._buffers += 1
        self.root.register_buffer(f"constant{self._buffers}", tensor)
        return self.create_proxy("get_attr", f"constant{self._buffers}", (), {})

    def precomputed(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """See `Site.precomputed`."""
        if not has_sizes((arguments, keywords)):
            return function(*arguments, **keywords)
        key = function, repr((arguments, keywords))
        return self._item(key, Sized(function, arguments, keywords))

    def _item(self, key: object, item: Size | Sized) -> Any:
        if key not in self._items:
            self._items[key] = self._sized[len(self.sized)]
            self.sized.append(item)
        return self._items[key]


def graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """A module whose generated source is freed with it."""
    module = fx.GraphModule(root, graph)
    weakref.finalize(module, forget_source, module.forward.__code__.co_filename)
    return module


def varying_call(
    node: Node, emit: Callable[[Node, Sizes], Emitted]
) -> Callable[..., Sequence[torch.Tensor]]:
    """A node with `varying_rows` gets a graph of its own, in which the rows are a dynamic size."""
    positions = node.origin.varying_rows

    def free(value: Value) -> Value:
        return replace(value, shape=with_dim(value.shape, 0, symbol(_ROWS)))

    inputs = tuple(free(x) if at in positions else x for at, x in enumerate(node.inputs))
    outputs = tuple(map(free, node.outputs))
    attrs = with_rows(node.attrs, symbol(_ROWS))
    general = Node(
        node.name, node.op, inputs, outputs, attrs, replace(node.origin, varying_rows=())
    )
    graphs: list[Emitted] = []

    @torch.compiler.disable
    def on_routed_rows(dynamic: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        sizes = {**dynamic, _ROWS: len(tensors[positions[0]])}
        held = {value.name: tensor for value, tensor in zip(inputs, tensors, strict=True)}
        for emitted in graphs:
            binding = emitted.at(sizes)
            if binding:
                return emitted.module(held, binding.sized)[0]
        graphs[:] = [emit(general, sizes), *graphs[: _KEPT_GRAPHS - 1]]
        binding = graphs[0].at(sizes)
        assert binding
        return graphs[0].module(held, binding.sized)[0]

    return on_routed_rows
