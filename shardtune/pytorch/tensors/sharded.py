"""A tensor that has its global shape, while this rank holds only one box of it.

Parameters, their gradients and an optimizer's state are all of this class. DTensor would not do,
since it cannot express a pipeline's stages, splits with a unit, or fused q/k/v.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types

from opgraph.errors import OptionError
from opgraph.ir.region import Positions, Region
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.tensors.moving import Move, gathered, move
from shardtune.pytorch.world import World


@dataclass(eq=False)
class Part:
    """This rank's part of a tensor. Its aliases, such as its `.data`, share this record."""

    values: torch.Tensor
    placement: Placement
    world: World
    name: str = ""
    """Of the parameter, if the tensor is one."""
    is_borrowed: bool = False
    """The values belong to another tensor, and are copied before they are first written."""

    def like(self, values: torch.Tensor) -> Part:
        return Part(values, self.placement, self.world)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's box of a tensor that broadcasts to the global shape."""
        return self.placement.part_of(whole.expand(self.placement.shape), self.world.rank)

    def writable(self) -> torch.Tensor:
        if self.is_borrowed:
            self.values, self.is_borrowed = self.values.clone(), False
        return self.values

    def whole(self) -> torch.Tensor:
        """A collective, unless every rank holds all of the tensor."""
        if self.placement.is_replicated:
            return self.values
        if self.name in _SERVED.get():
            return _serve(self.world, self.name)[self.name]
        self.world.meet(f"a read of all of {repr(self.name) if self.name else 'a sharded tensor'}")
        return gathered(self.values, self.placement, self.world.rank)


_SERVED: ContextVar[Mapping[str, Part]] = ContextVar("served", default={})  # noqa: B039


@contextmanager
def serving(parts: Mapping[str, Part], world: World) -> Iterator[None]:
    """Within the block, each rank may read any of these parameters as often as it likes, as ranks
    do that generate texts of different lengths. A rank that is done goes on serving the others."""
    split = {name: part for name, part in parts.items() if not part.placement.is_replicated}
    if _SERVED.get() or not split:
        yield
        return
    token = _SERVED.set(split)
    try:
        yield
    finally:
        try:
            while _serve(world, None):
                pass
        finally:
            _SERVED.reset(token)


def _serve(world: World, name: str | None) -> dict[str, torch.Tensor]:
    """Give each rank the parameter that it asks for. The result is empty once none asks."""
    asked, moves = world.gather(name), {}
    for each in dict.fromkeys(filter(None, asked)):
        part, askers = _SERVED.get()[each], [r for r, wish in enumerate(asked) if wish == each]
        wanted = Placement.whole(part.placement.shape, world.size, tuple(askers))
        moves[each] = Move(part.values, part.placement, wanted)
    return move(moves, world.rank)


class Distributed(torch.Tensor):
    """What a sharded tensor and a view of one have in common."""

    part: Part
    rules: Callable[..., Any]
    """Runs an ATen operator on such tensors. `rules.py` sets it."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Distributed.rules(func, args, kwargs or {})

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """This tensor, given all the values of the one whose `part` it has."""
        return whole

    def full_tensor(self) -> torch.Tensor:
        """A plain copy of the whole tensor, without a gradient. Every rank must call this."""
        whole = self.within(self.part.whole())
        holds_all = self.part.values.shape == self.part.placement.shape
        return whole.clone() if holds_all else whole

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __format__(self, specification: str) -> str:
        return format(self.item() if specification else str(self), specification)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        held = self.part.placement.boxes[self.part.world.rank] or "nothing"
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, this rank holds {held})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.part.world.size == 1:
            return self.full_tensor().__reduce_ex__(protocol)
        raise OptionError(_NOT_WHOLE)

    def data_ptr(self) -> int:
        """Whoever asks, such as safetensors, is about to read the memory as the whole tensor."""
        raise OptionError(_NOT_WHOLE)


_NOT_WHOLE = (
    "a sharded tensor cannot be pickled or written as it is, since each rank holds only a part. "
    "On every rank, call model.save(folder, optimizer) for a checkpoint, or "
    "model.full_state_dict() or model.save_pretrained(folder) for whole weights."
)


class ShardedView(Distributed):
    """A view such as `weight.T` or `weight[3]`. It holds no values: a read gathers the tensor that
    it shows, and a write changes that tensor."""

    @staticmethod
    def __new__(
        cls: type[ShardedView], part: Part, like: torch.Tensor, within: Callable[..., torch.Tensor]
    ) -> ShardedView:
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=part.values.device,
        )
        made.part, made.within = part, within  # type: ignore[method-assign]
        return made


class ShardedTensor(Distributed):
    """Every operator gives what it would on the whole tensor. `rules.py` says at what cost."""

    @staticmethod
    def __new__(cls: type[ShardedTensor], part: Part) -> ShardedTensor:
        made = torch.Tensor._make_wrapper_subclass(
            cls, part.placement.shape, dtype=part.values.dtype, device=part.values.device
        )
        made.part = part
        return made

    def to_local(self) -> torch.Tensor:
        """The box that this rank holds, which may be empty. It is not a copy."""
        return self.part.values

    def like(self, values: torch.Tensor) -> ShardedTensor:
        """A tensor with the same placement, of which this rank holds `values`."""
        return ShardedTensor(self.part.like(values))

    def placed_alike(self, tensor: torch.Tensor) -> ShardedTensor:
        """`tensor` with this one's placement. A plain tensor must be equal on all ranks."""
        if isinstance(tensor, ShardedTensor) and tensor.part.placement == self.part.placement:
            return tensor
        if tensor.shape != self.shape:
            raise OptionError(
                f"'{self.part.name}' is sharded with shape {list(self.shape)}, and cannot take "
                f"values of shape {list(tensor.shape)}. Resize it before `parallelize`."
            )
        whole = tensor.full_tensor() if isinstance(tensor, Distributed) else tensor.detach()
        box = self.part.cut(whole)
        return self.like(box.to(self.device, memory_format=torch.contiguous_format, copy=True))

    @property
    def data(self) -> torch.Tensor:
        return ShardedTensor(self.part)

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        """As in PyTorch, aliases that were taken before keep the old values."""
        part = self.placed_alike(tensor).part
        part.name = self.part.name
        if part.values.dtype != self.dtype:  # as in `module.half()`
            gradient = self.grad
            become(self, part)
            self.grad = None if gradient is None else gradient.to(self.dtype)
        self.part = part

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if id(self.part) not in memo:
            memo[id(self.part)] = self.part.like(self.part.values.clone())
            memo[id(self.part)].name = self.part.name
        copy = memo[id(self)] = ShardedTensor(memo[id(self.part)])
        vars(copy).update(vars(self), part=copy.part)
        return copy.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    # The three methods by which torch.distributed.checkpoint saves and loads a tensor's parts.

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.part.values)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, block.shape) for at, block in self._blocks().items()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._blocks()[index.offset]

    def _blocks(self) -> dict[torch.Size, torch.Tensor]:
        """Views of this rank's part that have no gaps in the whole tensor, by their offsets."""
        box = self.part.placement.boxes[self.part.world.rank]
        if not self.numel():
            return {torch.Size([0] * self.ndim): self.part.values.reshape(self.shape)}
        runs: Any = product(*map(_runs, Region.of(box).axes)) if box else ()
        return {
            torch.Size(start for start, _ in each): self.part.values[(*(at for _, at in each), ...)]
            for each in runs
        }


def _runs(positions: Positions) -> list[tuple[int, slice]]:
    """For each run of consecutive positions, the first of them and their places in the list."""
    runs = []
    for gap, run in groupby(range(len(positions)), lambda place: positions[place] - place):
        places = list(run)
        runs.append((gap + places[0], slice(places[0], places[-1] + 1)))
    return runs


def become(tensor: torch.Tensor, content: Part | torch.Tensor) -> None:
    """Give a parameter or a buffer other content. It stays the same object, with its attributes
    and hooks, so ties, optimizers and the user's own references still hold."""
    is_sharded = isinstance(content, Part)
    plain = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    new = ShardedTensor(content) if isinstance(content, Part) else content.detach()
    new.requires_grad_(tensor.requires_grad)
    hooks, later_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    # torch.utils.swap_tensors refuses a parameter to which there is a weak reference, as in RNNs.
    torch._C._swap_tensor_impl(tensor, new)
    tensor.__class__ = ShardedTensor if is_sharded else plain
    vars(tensor).pop("part", None)
    if is_sharded:
        vars(tensor).update(part=content, _is_param=True)
    if hooks is not None:  # Setting them hands them to the new content.
        tensor._backward_hooks = hooks
    if later_hooks is not None:
        tensor._post_accumulate_grad_hooks = later_hooks


_FOREACH_TYPES: tuple[list[Any], ...] = foreach_types, optimizer_foreach_types
for _types in _FOREACH_TYPES:
    _types.append(ShardedTensor)
