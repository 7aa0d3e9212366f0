"""The places in which a module keeps its tensors, and what `forward` leaves in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from opgraph.frontends.torch.capture.refusals import Refusal
from opgraph.names import some_of

_SEEDED = torch.Tag.nondeterministic_seeded


class Slot(NamedTuple):
    """A parameter, a buffer, or a tensor that is a plain attribute."""

    path: str
    owner: nn.Module
    table: dict[str, Any]
    name: str
    real: torch.Tensor
    """What it held before the capture."""

    @property
    def is_attribute(self) -> bool:
        return self.table is vars(self.owner)

    def get(self) -> Any:
        return self.table.get(self.name)


def slots_of(module: nn.Module) -> list[Slot]:
    return [
        Slot(f"{path}.{name}".removeprefix("."), owner, table, name, value)
        for path, owner in module.named_modules()
        for table in (owner._parameters, owner._buffers, vars(owner))
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    ]


def put_stand_ins(
    slots: list[Slot], fake: FakeTensorMode, needs_one: Callable[[torch.Tensor], bool]
) -> None:
    """Replace tensors by plain fake ones on the CPU, which have no hooks. Ties are kept."""
    made: dict[int, torch.Tensor] = {}
    for slot in slots:
        real = slot.real
        if id(real) not in made and needs_one(real):
            shape, dtype, is_trained = real.shape, real.dtype, real.requires_grad
            with fake:
                empty = torch.empty(shape, dtype=dtype, device="cpu")
                is_parameter = isinstance(real, nn.Parameter)
                made[id(real)] = nn.Parameter(empty, is_trained) if is_parameter else empty
        slot.table[slot.name] = made.get(id(real), real)


def move_attributes(slots: list[Slot], to_buffers: bool) -> None:
    """Export takes a plain attribute for a constant. So it is shown each as a buffer, while
    `forward` finds it where it was."""
    for slot in slots:
        if slot.is_attribute:
            tables = [slot.table, slot.owner._buffers]
            source, target = tables if to_buffers else tables[::-1]
            target[slot.name] = source.pop(slot.name)


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """The node that stands for a tensor in the graph that is being traced."""
    mode = get_proxy_mode()
    found: Any = mode and get_proxy_slot(tensor, mode.tracer, None)
    return found.proxy.node if found else None


class Changes:
    """Watches the slots during one traced call. A graph carries a slot from step to step if it
    still holds a tensor of the same type afterwards. Any other change is one of Python state."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._old = {slot.path: slot.get() for slot in slots}
        self._nodes = {path: node_of(tensor) for path, tensor in self._old.items()}
        self._versions = {path: tensor._version for path, tensor in self._old.items()}

    def is_read(self, slot: Slot) -> bool:
        node = self._nodes[slot.path]
        return bool(node and node.users)

    def is_carried(self, slot: Slot) -> bool:
        old, new = self._old[slot.path], slot.get()
        if new is old:
            return True
        if not isinstance(new, torch.Tensor) or isinstance(old, nn.Parameter):
            return False
        is_alike = new.dtype == old.dtype and str(new.shape) == str(old.shape)
        is_state = not slot.is_attribute or (self.is_read(slot) and not slot.real.requires_grad)
        return is_alike and is_state

    def final_values(self) -> dict[str, torch.Tensor]:
        """The tensor at the end of the call, for each carried slot that may have changed."""
        names: dict[int, list[Slot]] = defaultdict(list)
        for slot in self._slots:
            names[id(slot.real)].append(slot)
        finals, written = {}, self._written()
        for first, *others in names.values():
            path, new = first.path, first.get()
            for other in others:
                if other.get() is not new and (self.is_read(first) or self.is_read(other)):
                    raise Refusal(
                        f"'{path}' and '{other.path}' are one tensor, and it assigns another to "
                        "one of them, which ends the tie",
                        "Write the tensor in place with copy_, or give each name its own clone.",
                    )
            # BatchNorm writes its buffers without counting that in their versions.
            may_differ = path in written or not isinstance(first.real, nn.Parameter)
            if may_differ and self.is_carried(first):
                finals[path] = new
        return finals

    def _written(self) -> set[str]:
        return {
            slot.path
            for slot, old in zip(self._slots, self._old.values(), strict=True)
            if slot.get() is not old
            or old._version != self._versions[slot.path]
            or node_of(old) is not self._nodes[slot.path]
        }

    def why_read(self, node: torch.fx.Node | None) -> Refusal | None:
        """The cause, if Python asked for values that come from a random draw or from buffers."""
        sources = [node] if node else []
        seen = set(sources)
        for each in sources:
            sources += [operand for operand in each.all_input_nodes if operand not in seen]
            seen.update(each.all_input_nodes)
        paths = {start: path for path, start in self._nodes.items()}
        starts = [each for each in sources if each.op == "placeholder"]
        if starts and all(each in paths for each in starts):
            return Refusal(
                f"its Python code reads the values of {some_of([paths[x] for x in starts])}, which "
                "a graph has only when it runs",
                "Compute with the tensor, as with torch.where. Or keep the number in a plain "
                "attribute that the training loop sets.",
            )
        is_drawn = any(_SEEDED in getattr(each.target, "tags", ()) for each in sources)
        if is_drawn and not starts:
            return Refusal(
                "it branches on a random number, and a graph runs the same layers in every step",
                "Compute both branches and choose with torch.where, or set the probability to 0.",
                is_random=True,
            )
        return None

    def refuse_hidden_parameters(self) -> None:
        for slot in self._slots:
            is_hidden = slot.real.requires_grad and not isinstance(slot.real, nn.Parameter)
            if is_hidden and self.is_read(slot):
                raise not_a_parameter(slot.path)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, each slot holds what it held before, where export expects it."""
        try:
            yield
        finally:
            for slot in self._slots:
                for table in (slot.owner._parameters, slot.owner._buffers, vars(slot.owner)):
                    if table is not slot.table:
                        table.pop(slot.name, None)
                slot.table[slot.name] = self._old[slot.path]
            move_attributes(self._slots, to_buffers=True)


def not_a_parameter(path: str) -> Refusal:
    return Refusal(
        f"it reads '{path}', which needs a gradient but is not one of the module's parameters",
        "Assign it to the module as an nn.Parameter, compute it in `forward`, or detach it.",
    )
