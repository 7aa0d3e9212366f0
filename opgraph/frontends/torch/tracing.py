"""Exports a module as people have it, and leaves it as it was."""

from __future__ import annotations

import inspect
import io
import logging
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim as ExportDim
from torch.export import ExportedProgram

from opgraph.errors import Error, InputError, ModelError
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.draws import Draws
from opgraph.frontends.torch.idioms import TraceableIdioms, check_backward
from opgraph.frontends.torch.importer import Sizes, import_program
from opgraph.frontends.torch.outputs import Rebuild, take_apart, wanted
from opgraph.frontends.torch.program import Exported
from opgraph.frontends.torch.sizes import guards
from opgraph.frontends.torch.tensors import Held, held_tensors
from opgraph.ir.dims import Dim, Expr, concrete, substitute
from opgraph.ir.graph import Graph, Value
from opgraph.training.step import Training

_PLAIN = (torch.Tensor, nn.Parameter)


class Imported(NamedTuple):
    graph: Graph
    rebuild: Rebuild
    """Makes what `forward` returns from a tensor for each of an inference graph's outputs."""
    draws: Draws
    """For `same_draws`."""


def import_module(
    module: nn.Module,
    arguments: Arguments,
    static: Sizes,
    dynamic: Sizes,
    training: Training | None = None,
    held: Mapping[str, Held] | None = None,
    *,
    current_modes: bool = False,
    root_hooks: bool = True,
    grad: bool = True,
) -> Imported:
    """The graph of `module(**arguments)`. `dynamic` sizes stay symbolic, with these samples.

    For `training`, the module is taken in the mode that it is in, and the graph's one output is
    the loss or what the loss is taken of. Otherwise it is taken in eval mode, with all its
    outputs. `held` says where the module's values are, if not in the module.

    With `current_modes`, all outputs are kept and each submodule is taken in the mode that it is
    in. Without `root_hooks`, the root's `forward` is called directly. `grad` is the grad mode in
    which the call is made. The caller's own grad mode and autocast have no effect.
    """
    held = held_tensors(module) if held is None else held
    inputs = tuple(
        replace(value, shape=tuple(substitute(dim, static) for dim in value.shape))
        for value in arguments.inputs
    )
    caller = _Caller(module, arguments, training, root_hooks)
    current_modes = current_modes or training is not None
    # Export takes a size of 1 for a constant.
    samples = {name: max(size, 2) for name, size in dynamic.items()}
    examples = tuple(_example(value, samples, float_dtype(module)) for value in inputs)
    free = tuple(
        {axis: ExportDim.AUTO for axis, dim in enumerate(value.shape) if isinstance(dim, Expr)}
        for value in inputs
    )
    with _ready_for_export(module, current_modes, grad):
        program = _export(caller, examples, free)
    for call in caller.seen.idioms.functions.items() if current_modes and grad else ():
        check_backward(*call)
    assumed = guards(program, _symbols(program, inputs))
    exported = Exported(program, inputs, tuple(caller.seen.names), held, assumed, "module.")
    graph, draws = import_program(exported, static, dynamic)
    return Imported(graph, caller.seen.rebuild, draws)


def float_dtype(module: nn.Module) -> torch.dtype:
    """The dtype in which the module takes floats: that of its first parameter."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def _example(value: Value, sizes: Sizes, floats: torch.dtype) -> torch.Tensor:
    """Export reads only the shape and the dtype."""
    dtype = floats if value.is_float else getattr(torch, value.dtype.name)
    return torch.empty(concrete(value.shape, sizes), dtype=dtype, device="cpu")


class _Seen:
    """What the traced call did. Export undoes changes to a module's own attributes."""

    names: list[str]
    rebuild: Rebuild

    def __init__(self) -> None:
        self.idioms = TraceableIdioms()


class _Caller(nn.Module):
    """Takes and returns plain tensors, so that export need not know any container's class."""

    def __init__(
        self, module: nn.Module, arguments: Arguments, training: Training | None, root_hooks: bool
    ) -> None:
        super().__init__()
        self.module, self.seen, self._training = module, _Seen(), training
        self._arguments, self._root_hooks = arguments, root_hooks
        self._names = [value.name for value in arguments.inputs]
        signature = inspect.signature(module.forward)
        args, kwargs = arguments.call(dict.fromkeys(self._names))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            taken = ", ".join(signature.parameters)
            raise InputError(
                f"the inputs are not the arguments of {type(module).__name__}.forward({taken}): "
                f"{error}."
            ) from error
        # A cache would be filled, and never read.
        self._no_cache = "use_cache" in list(signature.parameters)[len(args) :]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._arguments.call(dict(zip(self._names, tensors, strict=True)))
        if self._no_cache:
            kwargs["use_cache"] = False
        with self.seen.idioms:
            result = (self.module if self._root_hooks else self.module.forward)(*args, **kwargs)
        outputs, self.seen.rebuild = take_apart(result)
        self.seen.names = wanted(outputs, self._training)
        return tuple(outputs[name] for name in self.seen.names)


@contextmanager
def _ready_for_export(module: nn.Module, training: bool, grad: bool) -> Iterator[None]:
    """For a while, the module is in the right mode, and its tensors seem to be on the CPU."""
    with ExitStack() as undo:

        def change(owner: object, attribute: str, value: object) -> None:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)

        stand_ins: dict[int, torch.Tensor] = {}
        fake = FakeTensorMode()
        for owner in module.modules():
            change(owner, "training", owner.training and training)
            table: Any
            for table in (owner._parameters, owner._buffers):
                undo.callback(table.update, dict(table))
                for name, tensor in table.items():
                    if tensor is not None and not (tensor.is_cpu and type(tensor) in _PLAIN):
                        table[name] = stand_ins.setdefault(id(tensor), _stand_in(tensor, fake))
        # Noting each node's stack would take a good part of export's time.
        change(torch.fx.config, "do_not_emit_stack_traces", True)
        # Without those stacks, export warns that it cannot find the line that our own error gives.
        change(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True)
        # In eval mode, nn.TransformerEncoderLayer would call a kernel of its own.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.enter_context(torch.autocast("cpu", enabled=False))
        with torch.inference_mode(False), torch.set_grad_enabled(grad), torch.device("cpu"):
            yield


def _stand_in(tensor: torch.Tensor, fake: FakeTensorMode) -> torch.Tensor:
    with fake:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty


def _export(caller: _Caller, examples: tuple[torch.Tensor, ...], free: Any) -> ExportedProgram:
    try:
        # On failure, export prints the whole graph so far.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return torch.export.export(
                caller, examples, dynamic_shapes=(free,) if any(free) else None, strict=False
            )
    except Error:
        raise
    except Exception as error:
        raise ModelError(_why_not_exported(caller.module, error)) from error


def _why_not_exported(module: nn.Module, error: Exception) -> str:
    internal = (*(str(Path(file).parent) + os.sep for file in (torch.__file__, __file__)), "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(internal)
    ]
    place = f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__:
        cause = "it branches on, or takes a size from, the values of a tensor"
    return (
        f"{type(module).__name__} does not export: {cause}{place}\n"
        "A model must pass torch.export.export with these inputs; see docs/pytorch.md."
    )


def _symbols(program: ExportedProgram, inputs: tuple[Value, ...]) -> dict[Any, Dim]:
    """Our size for each of PyTorch's symbols."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    symbols: dict[Any, Dim] = {}
    for name, value in zip(program.graph_signature.user_inputs, inputs, strict=True):
        for dim, size in zip(value.shape, nodes[name].meta["val"].shape, strict=True):
            if not isinstance(dim, Expr):
                continue
            if not (isinstance(size, torch.SymInt) and size.node.expr.is_Symbol):
                raise ModelError(
                    f"the model only takes input '{value.name}' with {dim} = {size}. "
                    f"Drop --dynamic {dim}, or write x.shape[0] where the model has len(x)."
                )
            symbols.setdefault(size.node.expr, dim)
    return symbols
