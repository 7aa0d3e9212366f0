"""Turns nodes of a lowered program into a `torch.fx` graph for one rank.

The graph takes its operands in a dict and pops them from it, so that each tensor is freed as soon
as it dies. Where an operand dies at a node, the node's form may write over it. The dynamic
sizes stay symbolic, so the graph serves all sizes at which its guards hold (see `sizes.py`).
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import fx

from opgraph.build.composites import body_of, has_body
from opgraph.build.rewrite import as_tuple
from opgraph.evaluation.evaluate import run_node
from opgraph.ir.dims import Sizes, symbol
from opgraph.ir.graph import Node, Phase, Value
from opgraph.ops.collectives import AMONG_RANKS, SEND, STAGE_TRANSFERS, WAIT, awaited
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES
from opgraph.ops.routing import GROUPED_MATMUL, SORT_ROWS
from runtime.torch_backend.collectives import Place, start_collective, start_exchange
from runtime.torch_backend.forms import FORMS
from runtime.torch_backend.forms.site import IndexCheck, Operand, Site
from runtime.torch_backend.sizes import Shape, SizeTrace
from runtime.torch_backend.stage_links import StageLink
from runtime.torch_backend.tensors import from_numpy, to_numpy, torch_dtype
from runtime.torch_backend.tracer import Emitted, Tracer, graph_module, varying_call

SEED = "/seed"
"""Among a graph's operands, the integer from which a GPU's kernels draw dropout masks."""
_IN_FLIGHT = 2
"""Collectives that may be under way at once. Each keeps its operand alive until it ends. Those that
have a Wait do not count, since the program says when they end."""


@dataclass(frozen=True)
class Target:
    """The rank, device and sizes for which graphs are emitted."""

    place: Place
    device: torch.device
    sizes: Sizes
    """Those that never change, such as the rank's coordinates."""
    in_place: bool = True
    """Off for `torch.compile`, which plans memory itself."""
    links: Mapping[int, StageLink] = field(default_factory=dict)
    """To the other stages of a pipeline, by their numbers."""
    dynamic: Sizes = field(default_factory=dict)
    """One value of each size that stays symbolic, including the micro-batch's number."""
    has_seed: bool = False
    """Whether the graphs will be given `SEED`."""

    def site(self, node: Node, shapes: Iterable[tuple[int, ...]]) -> Site:
        dtypes = tuple(torch_dtype(value.dtype) for value in node.outputs)
        return Site(tuple(shapes), dtypes, self.device, self.in_place)


@dataclass
class _Memory:
    """An allocation, which a value shares with its views."""

    size: int
    """Elements."""
    writable: bool = True
    reads: int = 0
    """Those that are still to come, through any of its values."""


class _Local:
    """A value on this rank. Its fx nodes are made only when it is first needed."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        memory: _Memory,
        make: Callable[[], Operand],
        constant: torch.Tensor | None = None,
    ) -> None:
        self.shape, self.dtype, self.memory = Shape(shape), dtype, memory
        self.awaited = False
        """It is the result of a collective that is still under way, or a view of that."""
        self._make, self._constant = make, constant

    @cached_property
    def proxy(self) -> Operand:
        made = self._make()
        proxy: Operand = fx.Proxy(made.node, made.tracer)
        proxy.shape, proxy.dtype, proxy.constant = self.shape, self.dtype, self._constant
        self.awaited = False
        return proxy


def _numpy_call(node: Node, target: Target) -> Callable[..., list[torch.Tensor]]:
    @torch.compiler.disable
    def numpy_kernel(dynamic: Sizes, *tensors: torch.Tensor) -> list[torch.Tensor]:
        with np.errstate(all="ignore"):
            arrays = run_node(node, list(map(to_numpy, tensors)), {**target.sizes, **dynamic})
        return [from_numpy(array).to(target.device) for array in arrays]

    return numpy_kernel


def _created(target: Target, node: Node) -> Callable[..., tuple[torch.Tensor, ...]]:
    """The form of a node without operands, as a function of its shapes and its attributes."""

    def create(shapes: Iterable[tuple[int, ...]], attrs: Mapping[str, Any]) -> tuple:
        return as_tuple(FORMS[node.op.name](target.site(node, shapes), **attrs))

    return create


def _transfer_call(link: StageLink, channel: int) -> Callable[..., torch.Tensor | None]:
    @torch.compiler.disable
    def transfer(*sent: torch.Tensor) -> torch.Tensor | None:
        if not sent:
            return link.receive(channel)
        link.send(*sent)
        return None

    return transfer


def _value_range(values: torch.Tensor) -> torch.Tensor:
    """The least and the greatest of some integers and 0, which every check allows."""
    return torch.stack(torch.cat([values.reshape(-1).long(), values.new_zeros(1)]).aminmax())


class _Emitter:
    def __init__(self, target: Target) -> None:
        self._target, self._tracer = target, Tracer()
        self._trace = SizeTrace(target.sizes, target.dynamic)
        self._checks: list[IndexCheck] = []
        self._under_way: deque[_Local] = deque()
        self._awaited: Collection[str] = ()

    def emit(
        self,
        nodes: Sequence[Node],
        constants: Mapping[str, torch.Tensor],
        wanted: Sequence[str],
        owned: Collection[str],
    ) -> Emitted:
        known = {
            value.name: self._constant(constants[value.name])
            if value.name in constants
            else self._argument(value, value.name in owned)
            for value in operands_of(nodes)
        }
        self._awaited = awaited(nodes)
        # PyTorch holds a collective's operand itself, and may reduce it in place.
        nodes = [replace(n, inputs=n.inputs[:1]) if n.op is WAIT else n for n in nodes]
        results = self._trimmed(self._run(nodes, known, wanted))
        for local in list(self._under_way):  # even if nothing has read it
            _ = local.proxy
        tracer = self._tracer
        tracer.graph.output(tracer.create_arg((results, [each.values for each in self._checks])))
        checks = [check._replace(values=None) for check in self._checks]
        self._trace.close()
        return Emitted(graph_module(tracer.root, tracer.graph), checks, tracer.sized, self._trace)

    def _constant(self, tensor: torch.Tensor) -> _Local:
        memory, make = _Memory(tensor.numel(), False), partial(self._tracer.constant, tensor)
        return _Local(tensor.shape, tensor.dtype, memory, make, tensor)

    def _precomputed(self, shape: Sequence[int], dtype: torch.dtype, made: Operand) -> _Local:
        if isinstance(made, torch.Tensor):
            return self._constant(made)
        return _Local(shape, dtype, _Memory(prod(shape), False), lambda: made)

    def _attrs(self, node: Node) -> dict[str, Any]:
        return {name: self._trace.bind(value) for name, value in node.attrs.items()}

    def _argument(self, value: Value, owned: bool) -> _Local:
        shape, make = self._trace.bind(value.shape), partial(self._tracer.held.pop, value.name)
        return _Local(shape, torch_dtype(value.dtype), _Memory(prod(shape), owned), make)

    @staticmethod
    def _trimmed(results: Sequence[_Local]) -> list[Operand]:
        """Copy views that would keep much more memory alive than they use."""
        used: Counter[int] = Counter()
        for result in results:
            used[id(result.memory)] += result.shape.numel()
        return [
            each.proxy.clone()
            if each.memory.writable and 2 * used[id(each.memory)] <= each.memory.size
            else each.proxy
            for each in results
        ]

    def _run(
        self, nodes: Sequence[Node], known: dict[str, _Local], wanted: Sequence[str]
    ) -> list[_Local]:
        reads = Counter([*wanted, *(value.name for node in nodes for value in node.inputs)])
        for name, local in known.items():
            local.memory.reads += reads[name]
        for node in nodes:
            operands = [known[value.name] for value in node.inputs]
            for operand in operands:
                operand.memory.reads -= 1
            for value, result in zip(node.outputs, self._node(node, operands), strict=True):
                known[value.name] = result
                result.memory.reads += reads[value.name]
        for name in wanted:
            known[name].memory.reads -= 1
        return [known[name] for name in wanted]

    def _node(self, node: Node, operands: Sequence[_Local]) -> Sequence[_Local]:
        site = self._target.site(node, (self._trace.bind(value.shape) for value in node.outputs))
        site.precomputed = self._tracer.precomputed
        site.is_backward = node.origin.phase == Phase.BACKWARD
        site.ranks_along = self._target.place.ranks_along
        if node.op in (SEND, JOIN_MICRO_BATCHES):  # done by the Receive, and by the runner
            return operands
        if node.op is WAIT:
            _ = operands[0].proxy
            return operands
        if node.op is ACCUMULATE:
            return [self._accumulate(node, operands[0])]
        if node.op in AMONG_RANKS and not node.origin.varying_rows:
            return [self._collective(node, site, *operands)]
        if node.op in STAGE_TRANSFERS:
            return self._transfer(node, site, operands)
        if node.origin.varying_rows:
            for operand in operands:
                operand.memory.writable = False  # a result may be a view of it
            results = self._with_sizes(varying_call(node, self._emit_alone), node, site, operands)
            for result in results:
                result.memory.writable = False
            return results
        # Only the operands of these know how many rows even an empty result has.
        if not any(map(prod, site.shapes)) and node.op not in (GROUPED_MATMUL, SORT_ROWS):
            empty = partial(site.precomputed, torch.empty, device=site.device)
            pairs = zip(site.shapes, site.dtypes, strict=True)
            return [self._precomputed(s, d, empty(s, dtype=d)) for s, d in pairs]
        if not operands and node.op.name in FORMS:
            made = site.precomputed(_created(self._target, node), site.shapes, self._attrs(node))
            types = enumerate(zip(site.shapes, site.dtypes, strict=True))
            return [self._precomputed(shape, dtype, made[index]) for index, (shape, dtype) in types]
        if (node.op.view and node.op.name in FORMS) or node.op.broadcasts:
            return self._views(node, site, operands[0])
        site.spare = self._spare(node, site, operands)
        results = self._call(node, site, operands)
        if results is not NotImplemented:
            same = {id(operand.proxy): operand for operand in operands}
            fresh = zip(results, self._new(site, results), strict=True)
            return [same.get(id(result), new) for result, new in fresh]
        if node.op.expansion or has_body(node):
            body = body_of(node)
            known = {value.name: local for value, local in zip(body.inputs, operands, strict=True)}
            parts = [replace(part, name=node.name) for part in body.nodes]
            return self._run(parts, known, [value.name for value in body.outputs.values()])
        return self._with_sizes(_numpy_call(node, self._target), node, site, operands)

    @property
    def _emit_alone(self) -> Callable[[Node, Sizes], Emitted]:
        target = self._target
        return lambda node, dynamic: emit(
            [node], replace(target, dynamic=dynamic), {}, [value.name for value in node.outputs]
        )

    def _with_sizes(
        self, call: Callable[..., Any], node: Node, site: Site, operands: Sequence[_Local]
    ) -> list[_Local]:
        """Run the node as `call(dynamic sizes, *tensors)`."""
        proxies = tuple(operand.proxy for operand in operands)
        self._tracer.current = node.name
        dynamic = {str(name): self._trace.bind(symbol(name)) for name in self._target.dynamic}
        outputs: Any = self._tracer.create_proxy("call_function", call, (dynamic, *proxies), {})
        return self._new(site, [outputs[index] for index in range(len(node.outputs))])

    def _call(self, node: Node, site: Site, operands: Sequence[_Local]) -> Any:
        if node.op.name not in FORMS:
            return NotImplemented
        proxies = [operand.proxy for operand in operands]
        self._tracer.current = node.name
        if self._target.has_seed and "stream" in node.attrs:
            site.seed = self._tracer.held[SEED]
        results = FORMS[node.op.name](site, *proxies, **self._attrs(node))
        for check in site.checks:
            found = self._tracer.create_proxy("call_function", _value_range, (check.values,), {})
            self._checks.append(check._replace(values=found, message=_describe(node, check)))
        return results if results is NotImplemented else as_tuple(results)

    def _accumulate(self, node: Node, term: _Local) -> _Local:
        """The sum so far is in the dict, under the name of the node's output."""
        total = self._argument(node.outputs[0], owned=False)
        self._tracer.current = node.name
        total.proxy.add_(term.proxy)
        return total

    def _new(self, site: Site, results: Sequence[Operand]) -> list[_Local]:
        return [
            _Local(shape, dtype, _Memory(prod(shape)), partial(results.__getitem__, index))
            for index, (shape, dtype) in enumerate(zip(site.shapes, site.dtypes, strict=True))
        ]

    def _views(self, node: Node, site: Site, x: _Local) -> list[_Local]:
        """A view of what is still under way does not wait for it."""
        if node.op.broadcasts:
            x.memory.writable = False
        results = cache(partial(self._call, node, site, [x]))
        views = [
            _Local(shape, dtype, x.memory, partial(lambda index: results()[index], index))
            for index, (shape, dtype) in enumerate(zip(site.shapes, site.dtypes, strict=True))
        ]
        for view in views:
            view.awaited = x.awaited
            if not x.awaited:
                _ = view.proxy
        return views

    def _spare(self, node: Node, site: Site, operands: Sequence[_Local]) -> Operand | None:
        """The types are compared as polynomials, so that sizes that agree by chance at one length
        do not need a graph of their own."""
        if not self._target.in_place:
            return None
        for value, local in zip(node.inputs, operands, strict=True):
            memory, fits = local.memory, value.type == node.outputs[0].type
            alone = all(other is local or other.memory is not memory for other in operands)
            dead = memory.writable and not memory.reads
            if fits and alone and dead and memory.size == prod(site.shape):
                return local.proxy
        return None

    def _transfer(self, node: Node, site: Site, operands: Sequence[_Local]) -> list[_Local]:
        proxies = tuple(operand.proxy for operand in operands)
        for operand in operands:
            operand.memory.writable = False  # the send may still be reading it
        call = _transfer_call(self._target.links[node.attrs["peer"]], node.attrs["channel"])
        self._tracer.current = node.name
        return self._new(site, [self._tracer.create_proxy("call_function", call, proxies, {})])

    def _collective(
        self, node: Node, site: Site, x: _Local, counts: _Local | None = None
    ) -> _Local:
        while len(self._under_way) >= _IN_FLIGHT:
            _ = self._under_way.popleft().proxy
        site.spare, operand = None if counts else self._spare(node, site, [x]), x.proxy
        self._tracer.current = node.name
        if counts:
            finish = start_exchange(node, operand, counts.proxy, self._target.place)
        else:
            finish = start_collective(node, site, operand, self._target.place, self._trace)
        x.memory.writable = False  # the collective may still be reading it

        def wait() -> Operand:
            self._under_way = deque(each for each in self._under_way if each is not result)
            outer, self._tracer.current = self._tracer.current, node.name
            finished = finish()
            self._tracer.current = outer
            return finished

        result = _Local(site.shape, site.dtype, _Memory(prod(site.shape)), wait)
        result.awaited = True
        if node.outputs[0].name not in self._awaited:
            self._under_way.append(result)
        return result


def _describe(node: Node, check: IndexCheck) -> str:
    name = node.name.replace("{", "{{").replace("}", "}}")
    return f"{node.op.name} '{name}': {check.message}"


def operands_of(nodes: Sequence[Node]) -> list[Value]:
    """The values that these nodes read but do not make."""
    made = {value.name for node in nodes for value in node.outputs}
    return list({v.name: v for node in nodes for v in node.inputs if v.name not in made}.values())


def emit(
    nodes: Sequence[Node],
    target: Target,
    constants: Mapping[str, torch.Tensor],
    wanted: Sequence[str],
    owned: Collection[str] = (),
) -> Emitted:
    """A graph that runs `nodes` and gives the values `wanted`. It may overwrite those `owned`."""
    return _Emitter(target).emit(nodes, constants, wanted, owned)
