"""Calls a module's `forward` on fake tensors, and leaves the module as it was."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from opgraph.errors import InputError
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.calls.backwards import OwnGradients
from opgraph.frontends.torch.calls.markers import traced_graph
from opgraph.frontends.torch.capture.lengths import Comparisons, symbolic_len
from opgraph.frontends.torch.capture.regions import mark_grad_modes
from opgraph.frontends.torch.capture.saving import Saved, left_as_it_was
from opgraph.frontends.torch.capture.slots import Changes, move_attributes, put_stand_ins, slots_of
from opgraph.frontends.torch.forward.balance_loss import balance_loss
from opgraph.frontends.torch.forward.checkpoints import without_checkpoints
from opgraph.frontends.torch.forward.experts import tracing_experts
from opgraph.frontends.torch.forward.idioms import TraceableIdioms
from opgraph.frontends.torch.forward.repeating import check_repeats
from opgraph.frontends.torch.outputs import Rebuild, take_apart, wanted
from opgraph.frontends.torch.state import changed, snapshot
from opgraph.training.step import Training


class Call:
    """One call of a module. `export` traces it, and notes what it did in the public attributes."""

    rebuild: Rebuild
    outputs: tuple[str, ...]
    """The names of the program's first results."""
    kinds: dict[str, tuple[torch.dtype, bool]]
    finals: tuple[str, ...]
    """The paths of the module's tensors whose final values are the program's other results."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        training: Training | None,
        root_hooks: bool,
        differentiates: bool,
    ) -> None:
        self.idioms, self.comparisons = TraceableIdioms(), Comparisons()
        self._module, self._arguments, self._training = module, arguments, training
        self._root_hooks, self._differentiates = root_hooks, differentiates
        self._names = [value.name for value in arguments.inputs]
        self._slots = slots_of(module)
        self._gradients = OwnGradients(module, differentiates)
        self._carried = self._slots
        self._changed_in_python: list[str] = []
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

    def export(self, examples: tuple[Tensor, ...], dynamic_shapes: Any) -> ExportedProgram:
        """A call that draws from Python or numpy is made again, to find the line."""
        with left_as_it_was(self._module) as saved:
            put_stand_ins(self._slots, FakeTensorMode(), _needs_stand_in)
            move_attributes(self._slots, to_buffers=True)
            root = _Root(self._module, lambda inputs: self._traced(inputs, saved))
            try:
                return torch.export.export(root, examples, dynamic_shapes=dynamic_shapes)
            finally:
                if saved.generators.drawn_from():
                    saved.restore()
                    with self._on_fake_tensors() as call:
                        saved.generators.refuse_first_draw(lambda: call(_fakes_like(examples)))

    def check_python_state(self, examples: Sequence[Tensor], changing: Collection[str]) -> None:
        """Refuse the module if the traced call changed more in Python than a cache. `changing`
        are the paths of its tensors that are trained or that the graph updates."""
        if not self._changed_in_python:
            return
        with self._on_fake_tensors() as call:
            found = self._carried, changing, self._changed_in_python
            check_repeats(self._module, call, lambda: _fakes_like(examples), *found)

    def _traced(self, inputs: Sequence[Tensor], saved: Saved) -> tuple[Tensor, ...]:
        """What export traces. By now it has put fake tensors in place of the module's."""
        move_attributes(self._slots, to_buffers=False)
        changes, before = Changes(self._slots), snapshot(self._module)
        # Export's own hook for assigned buffers knows only those of the root.
        no_hooks = patch.dict(nn.modules.module._global_buffer_registration_hooks, clear=True)
        with changes.undone(), no_hooks, self.comparisons.noting():
            try:
                with self._gradients.tracing():
                    result = self._call(inputs, saved)
                    with self.idioms:
                        self._gradients.trace_backwards()
            except GuardOnDataDependentSymNode as error:
                refusal = changes.why_read(self.idioms.last_read)
                raise (refusal or error).with_traceback(error.__traceback__) from None
            if self._differentiates:
                changes.refuse_hidden_parameters()
            finals = changes.final_values()
            self._carried = [slot for slot in self._slots if changes.is_carried(slot)]
            carried = {slot.path for slot in self._carried}
            differing = changed(before, snapshot(self._module))
            self._changed_in_python = [path for path in differing if path not in carried]
        mark_grad_modes(traced_graph())
        outputs, self.rebuild = take_apart(result)
        self.outputs, self.finals = tuple(wanted(outputs, self._training)), tuple(finals)
        self.kinds = {name: (x.dtype, x.requires_grad) for name, x in outputs.items()}
        return (*(outputs[name] for name in self.outputs), *finals.values())

    def _call(self, inputs: Sequence[Tensor], saved: Saved) -> Any:
        args, kwargs = self._arguments.call(dict(zip(self._names, inputs, strict=True)))
        if self._no_cache:
            kwargs["use_cache"] = False
        fakes = {id(slot.real): slot.get() for slot in self._slots}
        own = {slot.path for slot in self._slots}
        self.idioms.elsewhere = {
            id(tensor): (path, fakes.get(id(tensor)))
            for path, tensor in saved.state.tensors.items()
            if path not in own
        }
        buffers = [slot for slot in self._slots if slot.table is slot.owner._buffers]

        def writes() -> list[object]:
            return [(id(slot.get()), getattr(slot.get(), "_version", 0)) for slot in buffers]

        with (
            tracing_experts(),
            symbolic_len(self._module),
            balance_loss(self._module, inputs, by_row=False),
            self.idioms,
            without_checkpoints(writes, self._differentiates),
        ):
            return (self._module if self._root_hooks else self._module.forward)(*args, **kwargs)

    @contextmanager
    def _on_fake_tensors(self) -> Iterator[Callable[[Sequence[Tensor]], Mapping[str, Tensor]]]:
        """Gives a function that calls the module as export does, but without tracing it."""
        fake = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        with left_as_it_was(self._module) as saved, _compiling_state_context():
            put_stand_ins(self._slots, fake, lambda tensor: True)
            with fake:
                yield lambda inputs: take_apart(self._call(inputs, saved))[0]


class _Root(nn.Module):
    """Takes and returns plain tensors, so that export need not know any container's class."""

    def __init__(self, module: nn.Module, run: Callable[[Any], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._run(tensors)


def _needs_stand_in(tensor: Tensor) -> bool:
    """Export makes its own fake tensors from the others."""
    is_plain = type(tensor) is nn.Parameter or (type(tensor) is Tensor and not tensor.requires_grad)
    return not (is_plain and tensor.is_cpu) or tensor.is_inference()


def _fakes_like(examples: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty(each.shape, dtype=each.dtype) for each in examples]
