"""Exports a module as people have it, and leaves it as it was."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim as ExportDim

from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.arguments import SEQUENCE, TARGET_SEQUENCE, Arguments
from opgraph.frontends.torch.capture.fx_source import forgetting_source, without_stack_traces
from opgraph.frontends.torch.capture.lengths import size_symbols, untied
from opgraph.frontends.torch.capture.refusals import explained
from opgraph.frontends.torch.draws import Draws
from opgraph.frontends.torch.forward.calling import Call
from opgraph.frontends.torch.forward.hooks import watching_hooks
from opgraph.frontends.torch.importer import import_program
from opgraph.frontends.torch.outputs import Rebuild
from opgraph.frontends.torch.program import Exported
from opgraph.frontends.torch.sizes import guards
from opgraph.frontends.torch.tensors import OwnedTensor, owned_tensors, sharing_memory
from opgraph.ir.dims import Expr, Sizes, concrete, substitute
from opgraph.ir.graph import Graph, Value
from opgraph.training.step import Training


class Imported(NamedTuple):
    graph: Graph
    rebuild: Rebuild
    """Makes what `forward` returns from a tensor for each of an inference graph's outputs."""
    draws: Draws
    """For `same_draws`."""
    kinds: Mapping[str, tuple[torch.dtype, bool]]
    """The dtype in which the module gives each output, and whether that has a gradient."""


@forgetting_source()
def import_module(
    module: nn.Module,
    arguments: Arguments,
    static: Sizes,
    dynamic: Sizes,
    training: Training | None = None,
    owned: Mapping[str, OwnedTensor] | None = None,
    *,
    current_modes: bool = False,
    root_hooks: bool = True,
    grad: bool = True,
) -> Imported:
    """The graph of `module(**arguments)`. `dynamic` sizes stay symbolic, with these samples.

    For `training`, the module is taken in the mode that it is in, and the graph's one output is
    the loss or what the loss is taken of. Otherwise it is taken in eval mode, with all its
    outputs. `owned` says where the module's values are, if not in the module.

    With `current_modes`, all outputs are kept and each submodule is taken in the mode that it is
    in. Without `root_hooks`, the root's `forward` is called directly. `grad` is the grad mode in
    which the call is made. The caller's own grad mode and autocast have no effect.

    The graph's `updates` hold the new value of each tensor that `forward` changes, which may be a
    trained parameter or a plain attribute. Its inputs may have the size `target_sequence` where
    `arguments` has `sequence`, if the model does not need the two to be equal. Its guards may
    exclude a size of 1, and a sample that they exclude is refused: keep that size static then.
    """
    owned = owned_tensors(module) if owned is None else owned
    inputs = tuple(
        replace(value, shape=tuple(substitute(dim, static) for dim in value.shape))
        for value in arguments.inputs
    )
    keeps_modes = current_modes or training is not None
    call = Call(module, arguments, training, root_hooks, differentiates=keeps_modes and grad)
    # Export takes a size of 1 for a constant.
    samples = {name: max(size, 2) for name, size in dynamic.items()}
    examples = tuple(_example(value, samples, float_dtype(module)) for value in inputs)
    free = tuple(
        {axis: ExportDim.AUTO for axis, dim in enumerate(value.shape) if isinstance(dim, Expr)}
        for value in inputs
    )
    with watching_hooks(module, call.idioms, keeps_modes and grad):
        with _ready_for_export(module, keeps_modes, grad):
            program = call.export(examples, (free,) if any(free) else None)
        if (named := untied(program, inputs)) != inputs:
            inputs, dynamic = named, {**dynamic, TARGET_SEQUENCE: dynamic[SEQUENCE]}
        symbols = size_symbols(program, inputs)
        assumed = (*guards(program, symbols), *call.comparisons.guards(program, symbols))
        exported = Exported(program, inputs, call.outputs, owned, assumed, "module.", call.finals)
        graph, draws = import_program(exported, static, dynamic)
        _check_shared_memory(module, graph)
        changing = {
            path for path, each in owned.items() if each.trainable or each.name in graph.updates
        }
        with _ready_for_export(module, keeps_modes, grad):
            call.check_python_state(examples, changing)
    return Imported(graph, call.rebuild, draws, call.kinds)


def _check_shared_memory(module: nn.Module, graph: Graph) -> None:
    """A graph has a tensor for each, so a write to one would not reach the other."""
    for pair in sharing_memory(module):
        if any(name in graph.updates for name in pair):
            raise ModelError(
                f"'{pair[0]}' and '{pair[1]}' are two tensors over the same memory, and `forward` "
                "writes to it. Keep one tensor, and take the view of it in `forward`."
            )


def float_dtype(module: nn.Module) -> torch.dtype:
    """The dtype in which the module takes floats: that of its first parameter."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def _example(value: Value, sizes: Sizes, floats: torch.dtype) -> torch.Tensor:
    """Export reads only the shape and the dtype."""
    dtype = floats if value.is_float else getattr(torch, value.dtype.name)
    return torch.empty(concrete(value.shape, sizes), dtype=dtype, device="cpu")


@contextmanager
def _ready_for_export(module: nn.Module, keeps_modes: bool, grad: bool) -> Iterator[None]:
    """For a while, the module and PyTorch are in the right modes, and export is quiet."""
    with ExitStack() as undo:

        def change(owner: object, attribute: str, value: object) -> None:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)

        for owner in () if keeps_modes else module.modules():
            change(owner, "training", False)
        undo.enter_context(without_stack_traces())
        # Without those stacks, export warns that it cannot find the line that our own error gives.
        change(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True)
        # It logs a traceback for each error that it also raises.
        change(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        # In eval mode, nn.TransformerEncoderLayer would call a kernel of its own.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.autocast("cpu", enabled=False))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        # On failure, export prints the whole graph so far.
        undo.enter_context(redirect_stderr(io.StringIO()))
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(grad), torch.device("cpu"):
                yield
        except Error:
            raise
        except Exception as error:
            raise explained(module, error) from error
