"""Tells a cache from state, for a `forward` that changes something in Python.

A graph does the same in every step, and leaves Python alone. That is right if a second call of
`forward` computes what a first one would, and leaves nothing for anyone else to read. So
`forward` is run on fake tensors, each with a fingerprint of how it was computed.
"""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opgraph.frontends.torch.capture.refusals import INTERNAL, Refusal
from opgraph.frontends.torch.capture.saving import Saved
from opgraph.frontends.torch.capture.slots import Slot
from opgraph.frontends.torch.state import Same, changed, snapshot
from opgraph.names import some_of

_RANDOM = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial")
_READS_TYPE_OF_FIRST = re.compile(r"^new_|_like$")
_READS_TYPE_OF_REST = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class _Print(NamedTuple):
    digest: int
    of_inputs: bool = False
    """The tensor depends on the values of the call's inputs."""


class _Fingerprints(TorchFunctionMode):
    """Two tensors have the same fingerprint if the same calls made them from the same tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.step = 0
        self._own: dict[Same, _Print] = {}
        self._writes: dict[int, _Print] = {}
        """The last write to each storage, which its views see too."""

    def stamp(self, tensor: torch.Tensor, label: Hashable, is_input: bool = False) -> None:
        self._own[Same(tensor)] = _Print(hash(label), is_input)
        self._writes.pop(tensor.untyped_storage()._cdata, None)

    def of(self, tensor: torch.Tensor) -> _Print:
        own = self._own.setdefault(Same(tensor), _Print(id(tensor)))
        write = self._writes.get(tensor.untyped_storage()._cdata, _Print(0))
        return _Print(hash((own.digest, write.digest)), own.of_inputs or write.of_inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, leaves = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        tensors = read = [x for x in leaves if isinstance(x, torch.Tensor)]
        if _READS_TYPE_OF_FIRST.search(name):
            read = tensors[1:]
        elif name in _READS_TYPE_OF_REST:
            read = tensors[:1]
        prints = [self.of(x) for x in read]
        plain = [repr(x) for x in leaves if isinstance(x, int | float | str | slice | torch.dtype)]
        step = self.step if _RANDOM.search(name) else 0
        digest = hash((name, step, *plain, *prints))
        made = _Print(digest, any(each.of_inputs for each in prints))
        versions = [_version(x) for x in tensors]
        result = func(*args, **(kwargs or {}))
        for tensor, version in zip(tensors, versions, strict=True):
            if _version(tensor) != version or (name == "__set__" and tensor is args[0]):
                self._writes[tensor.untyped_storage()._cdata] = made
        for index, each in enumerate(tree_leaves(result)):
            if isinstance(each, torch.Tensor):
                self._own.setdefault(Same(each), made._replace(digest=hash((digest, index))))
        return result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def check_repeats(
    module: nn.Module,
    call: Callable[[list[torch.Tensor]], Mapping[str, torch.Tensor]],
    make_inputs: Callable[[], list[torch.Tensor]],
    carried: list[Slot],
    changing: Collection[str],
    paths: list[str],
) -> None:
    """Refuse the module unless what it changes in Python, at `paths`, is only a cache.

    The module holds fake tensors. `carried` are the slots that the graph keeps itself, and
    `changing` are the paths of those among them whose values differ from step to step.
    """
    prints, saved = _Fingerprints(), Saved(module)
    kept = {slot.path for slot in carried}

    def run(step: int) -> tuple[list[_Print], dict[str, object]]:
        prints.step, inputs = step, make_inputs()
        for index, tensor in enumerate(inputs):
            prints.stamp(tensor, (index, step), is_input=True)
        for slot in carried:
            prints.stamp(slot.get(), (slot.path, step if slot.path in changing else 0))
        with prints:
            outputs = call(inputs)
        results = [*outputs.values(), *(slot.get() for slot in carried)]
        state = {path: entry for path, entry in snapshot(module).items() if path not in kept}
        return [prints.of(x) for x in results], state

    with _noting_code() as ran:
        alone, _ = run(step=2)
    saved.restore()
    _, first = run(step=1)
    after_another, second = run(step=2)
    growing = changed(*({path: _anonymous(x) for path, x in s.items()} for s in (first, second)))
    if growing or alone != after_another:
        raise Refusal(
            f"it keeps state in Python, in {some_of(growing or paths)}, which a graph would not "
            "advance from step to step",
            "Keep that state in a buffer of a fixed shape, and compute with it as a tensor. Or "
            "change it in the training loop, outside `forward` and its hooks.",
        )
    for path in changed(saved.state.entries, second):
        tensor = _tensor_in(second.get(path))
        if tensor is not None and prints.of(tensor).of_inputs and not _is_read(path, ran):
            raise Refusal(
                f"it stores an activation in '{path}', which a graph would not fill",
                "Return the tensor from `forward` instead, or remove the hook or the line that "
                "stores it. If it only passes between layers, delete it before `forward` returns.",
            )


def _tensor_in(entry: Any) -> torch.Tensor | None:
    is_tensor = isinstance(entry, tuple) and entry and isinstance(entry[0], Same)
    return entry[0].target if is_tensor else None


def _anonymous(entry: Any) -> object:
    """An entry of a snapshot, without the identity of its tensor or object."""
    if isinstance(entry, Same):
        return type(entry.target)
    return entry if _tensor_in(entry) is None else entry[1:3]


@contextmanager
def _noting_code() -> Iterator[set[CodeType]]:
    """Collects the functions that run in the block."""
    ran: set[CodeType] = set()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        ran.add(frame.f_code)

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield ran
    finally:
        sys.settrace(previous)


def _is_read(path: str, ran: set[CodeType]) -> bool:
    """Whether the model's own code reads an attribute of this name, as when a layer leaves an
    auxiliary loss in one for the root to add."""
    name = path.rpartition(".")[2]
    return any(
        instruction.argval == name and instruction.opname in ("LOAD_ATTR", "LOAD_CONST")
        for code in ran
        if not code.co_filename.startswith(INTERNAL) and name in (*code.co_names, *code.co_consts)
        for instruction in dis.get_instructions(code)
    )
