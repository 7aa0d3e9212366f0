"""What `parallelize` adds to a module: its `forward`, and a few methods.

They are attributes of the one instance, so its class stays as it is.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import OptionError
from opgraph.evaluation.inputs import size_names
from opgraph.ir.region import Region
from opgraph.names import some_of
from opgraph.training.step import Training
from shardtune.common.files import PathLike, user_path
from shardtune.options.values import whole
from shardtune.pytorch import saving
from shardtune.pytorch.engine import Engine
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.shards import Shard, shards_of, tensors_of
from shardtune.pytorch.steps.randomness import StepCounter
from shardtune.pytorch.tensors.moving import Move, move
from shardtune.pytorch.tensors.parameters import lending_whole, placement_of, unshard
from shardtune.pytorch.tensors.rules import reading_whole
from shardtune.pytorch.tensors.sharded import ShardedTensor, serving
from shardtune.pytorch.trainers import accelerate
from shardtune.pytorch.trainers.transformers import refuse_stock_trainer
from shardtune.pytorch.world import World

HANDLE = "shardtune"
"""The attribute of a parallelized module that holds its `Parallelized`."""
_ADDED = ("train_step", "clip_grad_norm_", "full_state_dict", "rows", "save", "load", "no_sync")
"""The module gets each of these methods unless it has an attribute of that name."""
_REPLACED = ("forward", "generate", "save_pretrained", "merge_and_unload", "unload")
"""These take the place of the module's own, if it has them."""
_ABSENT = ...
"""Stands for an attribute that an instance does not have. A deep copy leaves it as it is."""
_ADAPTER_EXTRAS = ("embed", "lm_head", "bias")
"""Besides its adapters, peft may save the tensors that have one of these words in their names."""


class Parallelized:
    """Every rank must call the same methods in the same order, except for `rows`."""

    def __init__(
        self,
        module: nn.Module,
        planned: nn.Module,
        training: Training | None,
        world: World,
        device: torch.device,
        compile: bool,
        outputs: tuple[str, ...] | None,
    ) -> None:
        """`planned` is the module, or the one submodule whose calls the plan serves."""
        self._module, self.planned, self._world = module, planned, world
        self._options = training, world, device, compile, outputs
        self.engine = Engine(planned, *self._options, self._as_given, StepCounter())
        self.first_job: RankJob | None = None
        """The one by which the parameters were placed, and from which `rows` answers."""
        self.beginning = saving.Beginning({}, ())
        self._reads_own_rows = False
        self._hidden: list[tuple[nn.Module, str, Any]] = []
        """Each attribute that we have set, with the value that it hides. Empty while it is off."""

    def install(self) -> None:
        module, ours = self._module, {HANDLE: self, **accelerate.ATTRIBUTES}
        ours |= {name: getattr(self, name) for name in _ADDED if not hasattr(module, name)}
        for name in (name for name in _REPLACED if hasattr(module, name)):
            ours[name] = _Method(self, name, getattr(module, name))
        if self.planned is not module:
            ours["forward"] = _Method(self, "forward_around", module.forward)
        places = [(module, name, value) for name, value in ours.items()]
        if self.planned is not module:
            places.append((self.planned, "forward", _Method(self, "forward", self.planned.forward)))
        self._hidden = _swapped(places)

    def uninstall(self) -> list[tuple[nn.Module, str, Any]]:
        hidden, self._hidden = self._hidden, []
        return _swapped(hidden)

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        ours = self.uninstall()
        try:
            yield
        finally:
            self._hidden = _swapped(ours)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parallelized:
        """A copy of the module, such as one for a moving average, follows the same decisions."""
        module, planned = copy.deepcopy(self._module, memo), copy.deepcopy(self.planned, memo)
        twin = memo[id(self)] = Parallelized(module, planned, *self._options)
        twin.engine.decisions = self.engine.decisions
        twin.first_job, twin.beginning = self.first_job, self.beginning
        twin._hidden = copy.deepcopy(self._hidden, memo)
        return twin

    def __reduce__(self) -> Any:
        raise OptionError(
            "a parallelized module cannot be pickled, since each rank holds only a part. On every "
            "rank, call model.save(folder, optimizer), or save what model.full_state_dict() gives."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own kind of result for this rank's rows. A scalar is the whole batch's."""
        is_decoding = kwargs.get("use_cache") or kwargs.get("past_key_values") is not None
        if is_decoding and not torch.is_grad_enabled():
            return self._own_code(self.planned, "forward", args, kwargs)
        if self._world.size > 1:
            refuse_stock_trainer()
        return self.engine.call(args, kwargs)

    def forward_around(self, *args: Any, **kwargs: Any) -> Any:
        """The root's own code, if the plan covers only a submodule. The rest gets whole weights."""
        [own] = (x for owner, name, x in self._hidden if (owner, name) == (self._module, "forward"))
        forward = partial(type(self._module).forward, self._module) if own is _ABSENT else own
        inside = set(self.planned.modules())
        with lending_whole(each for each in self._module.modules() if each not in inside):
            return forward(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank generates for its own rows, and may stop when it likes."""
        return self._own_code(self._module, "generate", args, kwargs)

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> Any:
        """peft returns the base model, which no plan serves. So every rank gets it whole."""
        return self._made_plain("merge_and_unload")(*args, **kwargs)

    def unload(self) -> Any:
        return self._made_plain("unload")()

    def _made_plain(self, method: str) -> Any:
        with self._world.calling(method):
            self._world.gather(None)
            self.uninstall()
            unshard(self._module)
        return getattr(self._module, method)

    def _own_code(self, owner: nn.Module, method: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Runs the module's code on this rank's rows. Each weight is gathered when it is read."""
        parts = {}
        for name, parameter in self._module.named_parameters():
            if isinstance(parameter, ShardedTensor):
                parameter.part.name, parts[name] = name, parameter.part
        world = self._world
        with world.calling(method), self._as_given(), reading_whole(), serving(parts, world):
            return getattr(owner, method)(*args, **kwargs)

    def train_step(self, **batch: Any) -> torch.Tensor:
        """Run the forward and the backward pass, add to each `.grad`, and return the loss.

        Every rank is given the same whole batch, and gets the whole batch's loss.
        """
        if not self.engine.training:
            raise OptionError("this plan is for inference. Search with train=True to train.")
        read = self._read(batch) if self._reads_own_rows else {}
        return self.engine.train_step(batch, read)

    def _read(self, batch: Mapping[str, Any]) -> Mapping[str, Placement]:
        assert self.first_job
        graph = self.first_job.graph
        sizes = {
            name: size
            for value in graph.inputs
            for dim, size in zip(
                value.shape, getattr(batch.get(value.name), "shape", ()), strict=False
            )
            for name in size_names([replace(value, shape=(dim,))])
        }
        return self.first_job.inputs({**graph.sizes, **sizes})

    def rows(self, **sizes: int) -> dict[str, list[int]]:
        """For each input, the rows of the batch that this rank reads in `train_step`. It ignores
        what the others hold. Dynamic sizes, such as `batch=7`, default to those of the search."""
        assert self.first_job
        graph, dynamic = self.first_job.graph, size_names(self.first_job.graph.inputs)
        for name, size in sizes.items():
            if name not in dynamic:
                known = some_of(dynamic) or "none"
                raise OptionError(f"'{name}' is not a dynamic size of this plan. It has {known}.")
            whole(name, size)
        self._reads_own_rows = True
        rows = {}
        placements = self.first_job.inputs({**graph.sizes, **sizes})
        for name in (value.name for value in graph.inputs if value.rank):
            box = placements[name].boxes[self._world.rank] if name in placements else None
            rows[name] = list(Region.of(box).axes[0]) if box and 0 not in box.extents else []
        return rows

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """The same as `torch.nn.utils.clip_grad_norm_` on all of the module's parameters."""
        parameters = self._module.parameters()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=True)

    def no_sync(self) -> AbstractContextManager[None]:
        """For loops that were written for DDP. Every backward pass reduces its gradients anyway."""
        return nullcontext()

    @property
    def predicted_peak_bytes(self) -> int:
        """Of the latest kind of step, with the outputs that it keeps, at the searched sizes."""
        jobs = [job for each in self.engine.captures for job in each.jobs.values()]
        assert self.first_job
        return self.engine.decisions.predicted_peak(jobs[-1] if jobs else self.first_job)

    def full_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """The module's state dict, whole and on the CPU. With `rank`, only that rank keeps it, and
        the others get an empty dict."""
        with self._world.calling("full_state_dict"):
            return self._gathered(self._module.state_dict(), rank)

    def _gathered(self, state: Mapping[str, Any], rank: int | None) -> dict[str, Any]:
        world, wholes, gathered = self._world, {}, {}
        world.gather(None)
        self.engine.late_faults.settle()
        for name, x in state.items():
            if isinstance(x, ShardedTensor):
                if x.part not in wholes:  # Tied weights stay tied.
                    want = Placement.whole(
                        x.part.placement.shape, world.size, None if rank is None else (rank,)
                    )
                    moved = move({name: Move(x.part.values, x.part.placement, want)}, world.rank)
                    wholes[x.part] = moved[name].to("cpu", copy=True)
                gathered[name] = wholes[x.part]
            else:
                gathered[name] = x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x
        return gathered if rank in (None, world.rank) else {}

    def save_pretrained(
        self, save_directory: PathLike, *args: Any, state_dict: Any = None, **kwargs: Any
    ) -> None:
        """Gather the weights on rank 0, which writes them with the module's own method."""
        folder = str(user_path(save_directory))
        with self.gathered_for_saving(state_dict) as state:
            if state is not None:
                self._module.save_pretrained(folder, *args, state_dict=state, **kwargs)  # type: ignore[operator]

    @contextmanager
    def gathered_for_saving(self, state: Mapping[str, Any] | None) -> Iterator[Any]:
        """Gives the whole state dict on rank 0, and None on the others, which wait for the block.
        Of a peft model it has only what peft may save."""
        state = self._module.state_dict() if state is None else state
        if adapters := getattr(self._module, "peft_config", None):
            words = (*adapters, *_ADAPTER_EXTRAS)
            state = {name: x for name, x in state.items() if any(word in name for word in words)}
        with self._world.calling("save_pretrained"):
            state = self._gathered(state, 0)
            with self._world.together(is_slow=True), self._as_given():
                saving.check_finite(self._module, state, self.beginning)
                yield state if self._world.rank == 0 else None

    def save(
        self,
        folder: PathLike,
        optimizer: Optimizer | None = None,
        extra: Any = None,
        *,
        with_base: bool = False,
    ) -> None:
        """Write each rank's part of the weights, and of the optimizer's state, to a folder or URI
        that all ranks share. `extra` is plain data, such as the step and a scheduler's state.
        `with_base` also stores the frozen weights of a model that is mostly frozen."""
        with self._world.calling("save"):
            self.engine.late_faults.settle()
            beginning = replace(self.beginning, base={}) if with_base else self.beginning
            state = self._module, *self.stored(), optimizer, extra
            saving.save(folder, *state, self._world, beginning)

    def load(self, folder: PathLike, optimizer: Optimizer | None = None) -> Any:
        """Read what `save` wrote, under any plan and number of ranks, and return its `extra`."""
        counter = self.engine.counter
        version = counter.value._version
        with self._world.calling("load"):
            extra = saving.load(folder, self._module, *self.stored(), optimizer, self._world)
        if counter.value._version != version:
            counter.note_loaded()
        return extra

    def stored(self) -> tuple[dict[str, Shard], dict[str, torch.Tensor]]:
        """The records of what a checkpoint can hold, and those tensors themselves."""
        world, counter = self._world, self.engine.counter.value
        inner = tensors_of(self.planned)
        changed = {id(inner[name]) for name in self.engine.written if name in inner}
        written = {name for name, x in tensors_of(self._module).items() if id(x) in changed}
        shards = shards_of(self._module, lambda _, x: placement_of(x, world), written)
        placement = placement_of(counter, world)
        shards[STEP_COUNTER] = Shard((STEP_COUNTER,), placement, counter.dtype)
        return shards, tensors_of(self._module) | {STEP_COUNTER: counter}


def _swapped(places: list[tuple[nn.Module, str, Any]]) -> list[tuple[nn.Module, str, Any]]:
    """Set these attributes of instances, and give the values that they had."""
    before = [(owner, name, vars(owner).pop(name, _ABSENT)) for owner, name, _ in places]
    for owner, name, value in places:
        if value is not _ABSENT:
            vars(owner)[name] = value
    return before


class _Method:
    """One of `Parallelized`'s methods, with the signature of the module's own, which libraries
    read. Unlike a closure, it follows a deep copy of the module."""

    def __init__(self, owner: Parallelized, name: str, own: Callable[..., Any]) -> None:
        update_wrapper(self, own, updated=())
        self._owner, self._name = owner, name

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._owner, self._name)(*args, **kwargs)


def _refuse_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_wrapper = isinstance(parent, DistributedDataParallel | nn.DataParallel)
    if is_wrapper and child and any(HANDLE in vars(each) for each in child.modules()):
        raise OptionError(
            f"a parallelized module must not be wrapped in {type(parent).__name__}: it already "
            "takes each rank's own rows, and averages the gradients."
        )


register_module_module_registration_hook(_refuse_wrapping)
