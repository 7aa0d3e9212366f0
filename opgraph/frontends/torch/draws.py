"""Gives a module that runs eagerly the random numbers that its imported graph draws.

`number_random_calls` numbers a program's random calls in the order in which the module makes them.
The importer notes the seeds that each of them takes from our generator. `same_draws` intercepts
the module's k-th random call, and computes its result by the same converter from the same seeds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from opgraph.build.builder import STEP_COUNTER
from opgraph.build.rewrite import as_tuple, without_dead_code
from opgraph.errors import ModelError
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.torch.builder import Seeds, TorchBuilder
from opgraph.frontends.torch.converters.call import AtenCall, in_schema_order
from opgraph.frontends.torch.converters.random_ops import CONVERTERS
from opgraph.frontends.torch.tensors import OwnedTensor, to_numpy
from opgraph.ir.dims import Shape, substitute
from opgraph.ir.sources import InMemory
from opgraph.ir.tensor import Tensor

if TYPE_CHECKING:
    from opgraph.frontends.torch.tracing import Imported

_POSITION = "first_random_call"
"""A key in a node's `custom` metadata, which PyTorch hands on to the node's decomposition."""

_FIRST_SEED = 0x5EED << 40
"""During `same_draws`, PyTorch's generator has this seed plus the number of random calls so far.
Activation checkpointing restores the generator before a replay, and with it that number."""

_FUNCTIONAL = {"normal_": "normal_functional", "rrelu_with_noise": "rrelu_with_noise_functional"}


@dataclass(frozen=True)
class Draws:
    """The random calls of one forward pass."""

    count: int
    seeds: Mapping[int, Sequence[Seeds]]
    """For each call by its position, but for the calls on which no result depends."""


def random_calls(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """How many times PyTorch draws a random tensor in this call of an operator."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return 0
    given: dict[str, Any] = {
        argument.name: argument.default_value for argument in op._schema.arguments
    }
    given |= dict(zip(given, args, strict=False)) | dict(kwargs)
    ratio = given.get("p" if "dropout" in str(op) else "dropout_p", given.get("dropout"))
    if ratio in (0, 1) or given.get("train", given.get("training")) is False:
        return 0
    if given.get("generator") is not None:
        raise ModelError(
            f"the model calls {op} with a torch.Generator of its own, whose state a plan cannot "
            "follow. Leave out `generator=`: the numbers then follow torch.manual_seed."
        )
    return given.get("num_layers", 2) - 1  # a recurrent network has dropout between its layers


def number_random_calls(module: fx.GraphModule, count: int = 0) -> int:
    """Mark each random node with its position, and return how many random calls there are.

    This must come before decomposition, which drops the calls whose results are not used.
    """
    for node in module.graph.nodes:
        inner = getattr(module, str(node.target), None) if node.op == "get_attr" else None
        if isinstance(inner, fx.GraphModule):  # a region such as `no_grad`
            before, count = count, number_random_calls(inner, count)
            if count > before:  # compiled code would not hand on the metadata of its nodes
                inner.forward = fx.Interpreter(inner, garbage_collect_values=False).run
            continue
        calls = random_calls(node.target, node.args, node.kwargs)
        if calls and not _is_empty(node.meta["val"]):
            node.meta["custom"] = {**node.meta.get("custom", {}), _POSITION: count}
            count += calls
    return count


def by_position(drawn: Iterable[tuple[fx.Node, Sequence[Seeds]]]) -> dict[int, Sequence[Seeds]]:
    """The seeds that each node took, by the position of its random call."""
    found: dict[int, Sequence[Seeds]] = {}
    for node, seeds in drawn:
        position = node.meta.get("custom", {}).get(_POSITION)
        if seeds and position is not None:
            while position in found:  # the layers of a recurrent network were one node
                position += 1
            found[position] = seeds
    return found


def _is_empty(results: Any) -> bool:
    return any(isinstance(size, int) and not size for size in as_tuple(results)[0].shape)


@contextmanager
def same_draws(imported: Imported, counter: int, sizes: Mapping[str, int]) -> Iterator[None]:
    """Inside, one forward pass of the module, and its backward pass, see the random numbers that
    `imported.graph` draws at these dynamic sizes when its step counter equals `counter`.

    PyTorch's generators are left as they were. If the module does not make the random calls that
    were captured, a ModelError is raised.
    """
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        if gpus and imported.draws.count:  # fused kernels would draw their masks unseen
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # `cudnn.flags` would also switch TF32 on.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        torch.default_generator.manual_seed(_FIRST_SEED)
        with _OurNumbers(imported.draws, counter, sizes):
            yield
        made = _position(imported.draws)
        if made < imported.draws.count:
            raise _unlike_capture(f"makes {made} random calls instead of {imported.draws.count}")


def _position(draws: Draws) -> int:
    """The number of random calls so far, which is read off PyTorch's generator."""
    seed = torch.initial_seed()
    if not 0 <= seed - _FIRST_SEED <= draws.count:
        raise ModelError(
            "the module seeds PyTorch's generator while it runs, which a plan cannot follow. "
            "Call torch.manual_seed outside `forward`."
        )
    if not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()):
        raise _unlike_capture("draws random numbers inside an operator of its own")
    return seed - _FIRST_SEED


def _unlike_capture(what: str) -> ModelError:
    return ModelError(
        f"when it runs, the module {what}, unlike when it was captured. `forward` must make the "
        "same random calls of PyTorch each time, and activation checkpointing must keep "
        "preserve_rng_state=True."
    )


class _OurNumbers(TorchDispatchMode):
    """Lets PyTorch make each random tensor, and then overwrites its values."""

    def __init__(self, draws: Draws, counter: int, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self._draws, self._counter, self._sizes = draws, counter, sizes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not random_calls(func, args, kwargs):
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode, dropout and attention arrive here whole
                return func.decompose(*args, **kwargs)
        position = _position(self._draws)
        # The noise of rrelu_ depends on the operand that the call overwrites.
        operands = (args[0].clone(), *args[1:]) if "rrelu" in str(func) else args
        result = func(*args, **kwargs)
        if _is_empty(result):
            return result
        if position == self._draws.count:
            raise _unlike_capture(f"calls {func} after the {position} random calls expected")
        if seeds := self._draws.seeds.get(position):
            values = _Replay(seeds, self._sizes).run(func, operands, kwargs, result, self._counter)
            targets = (result, args[1]) if "rrelu" in str(func) else as_tuple(result)
            for target, array in zip(targets, values, strict=True):
                target.copy_(torch.tensor(array, device=target.device))
        torch.default_generator.manual_seed(_FIRST_SEED + position + 1)
        return result


class _Replay(TorchBuilder):
    """Builds and evaluates one random call, with the seeds that it has in the model's graph."""

    def __init__(self, seeds: Sequence[Seeds], sizes: Mapping[str, int]) -> None:
        super().__init__(sizes)
        self._first, self._unused = seeds[0], list(seeds)

    def run(self, op: Any, args: Any, kwargs: Any, result: Any, counter: int) -> list[np.ndarray]:
        node = fx.Graph().call_function(op)
        node.meta["val"] = result
        call, name = AtenCall(self, node), op.overloadpacket.__name__
        name = _FUNCTIONAL.get(name) or _FUNCTIONAL.get(name.rstrip("_"), name.rstrip("_"))
        given, _ = in_schema_order(op, args, kwargs)
        given = [self._lazy(x) if isinstance(x, torch.Tensor) else x for x in given]
        if self._first.is_mask and op is torch.ops.aten.bernoulli_.float:  # dropout, on a CPU
            ones = self.constant(1).expand(given[0].shape)
            results = self.dropout(ones, 1 - given[1]).cast(bool)
        elif name in CONVERTERS:
            results = CONVERTERS[name](call, *given)
        else:
            raise _unlike_capture(f"calls {op} in '{self._first.scope}'")
        graph = self.finish({str(index): y for index, y in enumerate(as_tuple(results))})
        graph = graph.with_sources({STEP_COUNTER: InMemory(lambda: np.array(counter, np.int32))})
        return list(evaluate(without_dead_code(graph), {}).outputs.values())

    def dropout_seeds(self, shape: Shape, seed: int = 0) -> tuple[Tensor, Tensor]:
        if not self._unused or not self._fits(self._unused[0].shape, shape):
            raise _unlike_capture(
                f"draws other random numbers, of shape {list(shape)}, in '{self._first.scope}'"
            )
        self._dropouts = self._unused.pop(0).number - 1
        return super().dropout_seeds(shape, seed)

    def _fits(self, captured: Shape, shape: Shape) -> bool:
        """The number of rows of `x[mask]` is not among the known sizes, and may be any."""
        sizes = [substitute(size, self.sizes) for size in captured]
        return len(sizes) == len(shape) and all(
            size == given or not isinstance(size, int)
            for size, given in zip(sizes, shape, strict=True)
        )

    def _lazy(self, x: torch.Tensor) -> Tensor:
        """Most random operators need only the shape of their operand."""
        name, values = f"operand {len(self._weights)}", InMemory(partial(_values, x))
        return self.owned(OwnedTensor(name, tuple(x.shape), x.dtype, False, False, values))


def _values(x: torch.Tensor) -> np.ndarray:
    """By way of a copy, because a subclass of Tensor may have no memory of its own."""
    return to_numpy(torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x))
