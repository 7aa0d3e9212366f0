"""Serves the calls of a parallelized module: finds the graph and the job for each, and runs it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import ModelError, OptionError
from opgraph.frontends.torch.arguments import flatten_call
from opgraph.frontends.torch.outputs import wanted
from opgraph.frontends.torch.state import HOOKS, changed
from opgraph.frontends.torch.tensors import named_tensors
from opgraph.names import some_of
from opgraph.training.step import LABELS, LOSS, Training
from runtime.torch_backend.tensors import from_numpy, to_device
from shardtune.common.quantities import format_bytes
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.shards import tensors_of, under_first_names
from shardtune.pytorch.steps import batches
from shardtune.pytorch.steps.batches import Batch
from shardtune.pytorch.steps.captures import Capture, Guards, capture, state_of
from shardtune.pytorch.steps.checking import check_batch_first, check_padding, check_step
from shardtune.pytorch.steps.decisions import Decisions, Goal
from shardtune.pytorch.steps.faults import LateFaults
from shardtune.pytorch.steps.left_out import LeftOut
from shardtune.pytorch.steps.randomness import StepCounter
from shardtune.pytorch.steps.step import Step, with_autograd
from shardtune.pytorch.tensors.parameters import adopt
from shardtune.pytorch.trainers.transformers import pad_token, without_kernel_hints
from shardtune.pytorch.world import World
from shardtune.report.progress import announcing

_KEPT_CAPTURES = 8
"""Training, evaluation and a last batch of one row need three. Older ones are made again."""

_CHUNK_LOSS = "chunk-loss"

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Engine:
    module: nn.Module
    training: Training | None
    """None for a plan of inference."""
    world: World
    device: torch.device
    compile: bool
    outputs: Sequence[str] | None
    """Those that a training step keeps besides its scalars. None keeps all that fit."""
    as_given: Callable[[], AbstractContextManager[None]]
    """Within this context, the module has its own `forward` and none of our attributes."""
    counter: StepCounter
    decisions: Decisions = field(init=False)
    """They are given once the first capture exists, since they may be made from it."""
    captures: deque[Capture] = field(default_factory=lambda: deque(maxlen=_KEPT_CAPTURES))
    written: set[str] = field(default_factory=set)
    """The tensors that `forward` has been seen to change."""
    _varying: set[str] = field(default_factory=set)
    """Small buffers that the user has changed, and that are therefore not built into graphs."""
    _shared: set[str] = field(default_factory=set)
    """The inputs that have been seen to have no rows."""
    _made: int = 0

    @cached_property
    def late_faults(self) -> LateFaults:
        return LateFaults(self.world, self.device)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the module returns for this rank's rows."""
        with self.world.calling("the module's forward pass"):
            step = self.step_for(args, kwargs)
            return step.capture.rebuild(self.run(step))

    def train_step(self, batch: Mapping[str, Any], read: Mapping[str, Placement]) -> torch.Tensor:
        """`read` says which part of each input counts, if the ranks were told of their rows."""
        with self.world.calling("train_step"), torch.enable_grad():
            step = self.step_for((), batch, read)
            loss = self.run(step)[step.goal.differentiated[0]]
        loss.sum().backward()
        return loss.detach().reshape(())

    def step_for(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        read: Mapping[str, Placement] | None = None,
    ) -> Step:
        """Without `read`, the ranks pass their own rows. With it, each passes the whole batch."""
        found, batch, tensors, needs_gradient = self.find(args, kwargs, read)
        goal = self._goal(found, needs_gradient, only_loss=read is not None)
        sizes, job_for = found.sizes_for(batch.shapes) or {}, partial(self.job_for, found)
        step = Step(found, goal, batch, sizes, tensors, 0, job_for, self.world, self.device)
        if read is None and goal.differentiated and found.deferred:
            step.deferred = found.deferred
            step.keep_deferred = partial(self._keep_deferred, found, goal)
        return step

    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], read: Mapping[str, Placement] | None
    ) -> tuple[Capture, Batch, dict[str, torch.Tensor], list[str]]:
        """A call's capture and batch, the module's tensors, and the inputs that need gradients."""
        rank = self.world.rank
        with self.world.together() as report:
            named = list(named_tensors(self.module))
            given, guards = self._guards(args, kwargs, named, is_whole=read is not None)
            tensors = under_first_names(named)
            if read is None:
                offers = batches.offers_of_own_rows(given)
            else:
                read = {n: x for n, x in read.items() if n in given and x.shape == given[n].shape}
                offers = batches.offers_of_whole_batch(given, read, rank)
            alike = [each for each in self.captures if each.guards == guards]
            stale = {each.number: each.stale(tensors) for each in alike}
            given = {name: to_device(x, self.device) for name, x in given.items()}
            differentiated = [name for name, x in given.items() if x.requires_grad]
            report.own = offers, stale, differentiated, self.late_faults.has_arrived()
        of_ranks, stale_on_ranks, needing, have_faults = zip(*report.of_ranks, strict=True)
        if any(have_faults):
            self.late_faults.settle()
        if read is None:
            token = pad_token(self.module)
            batch = batches.from_own_rows(given, of_ranks, self._shared, token, self.world)
            self._shared |= batch.shared
        else:
            batch = batches.from_whole_batch(given, of_ranks, read, rank)
        self._varying.update(n for each in stale_on_ranks for names in each.values() for n in names)
        valid = (c for c in alike if all(each.get(c.number) == [] for each in stale_on_ranks))
        found = next((each for each in valid if each.sizes_for(batch.shapes) is not None), None)
        found = found or self._capture(guards, batch)
        self.captures.remove(found)
        self.captures.append(found)
        needs_gradient = [name for name in batch.parts if any(name in each for each in needing)]
        return found, batch, tensors, needs_gradient

    def run(self, step: Step) -> dict[str, torch.Tensor]:
        """Check the step if it is of a new kind, and take its forward pass."""
        found = step.capture
        with torch.autocast(self.device.type, enabled=False):
            if (
                self.device.type == "cuda"
                and step.goal in found.checked
                and step.goal.differentiated
            ):
                step.late_faults = self.late_faults
            if step.goal not in found.checked and self.check(step):
                found.checked.add(step.goal)
            if len(step.batch.rank_shapes) > 1 and step.batch.padded not in found.checked:
                self._check_joining(step)
            if STEP_COUNTER in found.graph.weights:
                step.counter = self.counter.next(self.world)
                step.kernels_draw = self.device.type == "cuda"
            outputs = with_autograd(step)
        return outputs | {n: LeftOut(*step.form_of(n)) for n in found.outputs if n not in outputs}

    def check(self, step: Step) -> bool:
        adopt(self.module, self.world)
        with self._checking():
            return check_step(self.module, step)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        shown = announcing("checking the plan against the module", self.world.rank == 0)
        with shown, self.as_given(), torch.inference_mode(False):
            yield

    def _check_joining(self, step: Step) -> None:
        """Refuse a batch whose ranks' parts mean something else once they are joined."""
        padded, token = step.batch.padded, pad_token(self.module)
        with self._checking():
            check_batch_first(self.module, step)
            if not padded or check_padding(self.module, step, token):
                step.capture.checked.add(padded)

    def job_for(self, found: Capture, goal: Goal) -> RankJob:
        if goal not in found.jobs:
            with torch.inference_mode(False):
                found.jobs[goal] = self.decisions.job_for(
                    found.graph, goal, self.world, self.device, self.compile
                )
        return found.jobs[goal]

    def _guards(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        named: Sequence[tuple[str, torch.Tensor]],
        is_whole: bool,
    ) -> tuple[dict[str, torch.Tensor], Guards]:
        training = self.training
        loss = training if is_whole and training and training.loss else None
        labels = {LABELS: kwargs[LABELS]} if loss and LABELS in kwargs else {}
        kwargs = kwargs if is_whole else without_kernel_hints(kwargs)
        with self.as_given():
            given, form = flatten_call(
                self.module, args, {name: x for name, x in kwargs.items() if name not in labels}
            )
            # `train_step` goes round the module's `__call__`, so its graph holds the root's hooks.
            root_hooks = is_whole and _has_hooks(self.module)
            state = state_of(self.module, named, () if root_hooks else HOOKS)
        given = {
            name: from_numpy(x) if isinstance(x, np.ndarray) else x
            for name, x in (given | labels).items()
        }
        dtypes = {name: x.dtype for name, x in given.items()}
        has_gradients = torch.is_grad_enabled() and training is not None
        return given, Guards(state, form, dtypes, has_gradients, root_hooks, loss)

    def _capture(self, guards: Guards, batch: Batch) -> Capture:
        guards = guards._replace(dtypes={name: guards.dtypes[name] for name in batch.parts})
        shown = announcing("capturing the module", self.world.rank == 0)
        with shown, self.world.together(is_slow=True) as report, self.as_given():
            # To see whether a buffer on a GPU has changed, the host would have to wait for it.
            fed = tensors_of(self.module) if self.device.type == "cuda" else self._varying
            made = capture(self.module, guards, batch.shapes, fed)
            report.own = made.digest
        for rank, digest in enumerate(report.of_ranks):
            if digest != report.of_ranks[0]:
                raise ModelError(
                    f"the module computes something else on rank {rank} than on rank 0. Its mode, "
                    "its attributes, its buffers and the arguments that are not tensors must be "
                    "the same on all ranks."
                )
        self._made += 1
        made.number = self._made
        if self._made == 2 * _KEPT_CAPTURES:
            logger.warning(
                f"the module has been captured {self._made} times, which is slow. The last cause "
                f"was a change in {_cause(self.captures[-1].guards, guards)}. Keep a number that "
                "changes at each step in a buffer, or pass it as a tensor."
            )
        self.written |= made.graph.updates.keys()
        self.captures.append(made)
        return made

    def _goal(self, found: Capture, input_gradients: Sequence[str], only_loss: bool) -> Goal:
        is_autocast = torch.is_autocast_enabled(self.device.type)
        is_narrow = is_autocast and torch.get_autocast_dtype(self.device.type) == torch.bfloat16
        dtype = "bfloat16" if is_narrow else self.decisions.dtype
        ranks = {name: found.graph.outputs[name].rank for name in found.outputs}
        live = [
            name
            for name, (kind, has_gradient) in found.outputs.items()
            if has_gradient or (input_gradients and kind.is_floating_point)
        ]
        if only_loss:
            loss = self._loss_output(found)
            if loss not in live:
                raise OptionError("there is nothing to train: the loss depends on no parameter.")
            return Goal((loss,), dtype, (loss,), bool(ranks[loss]), (*input_gradients,))
        if not (found.guards.has_gradients and live):
            return Goal(tuple(ranks), dtype)
        scalars = [name for name in live if not ranks[name]]
        expected = found.differentiated or (LOSS if LOSS in scalars else (scalars or live)[0],)
        is_loss = len(expected) == 1 and expected[0] in scalars
        goal = Goal(tuple(ranks), dtype, expected, not is_loss, (*input_gradients,))
        if found.kept is None:
            found.deferred = self._deferred(found, goal) if is_loss else ()
            goal = goal._replace(outputs=tuple(n for n in ranks if n not in found.deferred))
            found.kept = self._kept(found, goal) if scalars else goal.outputs
        return goal._replace(outputs=found.kept)

    def _deferred(self, found: Capture, goal: Goal) -> tuple[str, ...]:
        """The logits, if the user has not said whether to keep them and the loss is chunked."""
        asked = (self.training or Training()).keep_outputs
        names = tuple(name for name in found.logits if name not in asked)
        is_open = self.outputs is None and _CHUNK_LOSS in self.decisions.plan.rewrites.passes
        if not (names and is_open):
            return ()
        without = goal._replace(outputs=tuple(n for n in goal.outputs if n not in names))
        if _CHUNK_LOSS in self.job_for(found, without).passes:
            return names
        del found.jobs[without]
        return ()

    def _keep_deferred(self, found: Capture, goal: Goal) -> tuple[str, ...]:
        """Logits that do not fit are left out from now on, and the other outputs stay."""
        if found.deferred:
            kept = self._kept(found, goal._replace(outputs=tuple(found.outputs)), found.kept)
            found.kept, found.deferred = kept, ()
        return found.kept or ()

    def _loss_output(self, found: Capture) -> str:
        if found.guards.loss:
            return LOSS
        like = {
            name: torch.empty([2] * found.graph.outputs[name].rank, dtype=dtype, device="meta")
            for name, (dtype, _) in found.outputs.items()
        }
        name = wanted(like, self.training or Training())[0]
        if found.graph.outputs[name].size != 1:
            raise OptionError(f"the output '{name}' is not a scalar, so it is no loss.")
        return name

    def _kept(
        self, found: Capture, goal: Goal, least: Sequence[str] | None = None
    ) -> tuple[str, ...]:
        """The outputs of a step that has a loss: those asked for, or all if they fit the limit.
        `least` are known to fit."""
        training, limit = self.training or Training(), self.decisions.memory_limit
        asked = least or (training.keep_outputs if self.outputs is None else self.outputs)
        fewer = tuple(n for n in goal.outputs if n in asked or not found.graph.outputs[n].rank)
        if self.outputs is not None:
            if unknown := [name for name in self.outputs if name not in goal.outputs]:
                raise OptionError(
                    f"`outputs` names {some_of(unknown)}, but the module returns "
                    f"{some_of(goal.outputs)}."
                )
            return fewer
        if not limit or fewer == goal.outputs:
            return goal.outputs
        peak = self.decisions.predicted_peak(self.job_for(found, goal))
        if peak <= limit:
            return goal.outputs
        del found.jobs[goal]
        logger.warning(
            f"training steps leave out {some_of([n for n in goal.outputs if n not in fewer])}: "
            f"with them, the predicted peak is {format_bytes(peak)}, and the run's limit is "
            f"{format_bytes(limit)}. Evaluation under torch.no_grad() still returns them."
        )
        return fewer


def _has_hooks(module: nn.Module) -> bool:
    own = [vars(module)[name] for name in HOOKS]
    return any(own) or any(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)


def _cause(before: Guards, after: Guards) -> str:
    if paths := changed(before.state, after.state):
        return some_of(paths)
    return "the shapes of the inputs" if before.form == after.form else "the call's arguments"
