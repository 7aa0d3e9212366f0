"""One call of the module under the plan, as a node of PyTorch's autograd.

Nobody knows during the forward pass what will be differentiated, so a step expects what the last
one saw, and at first the loss. If that is only the loss, the job runs whole, with its micro-batches
and stages, and `backward` scales what it found. Otherwise the job pauses after its forward pass. A
job that cannot pause, or that expected something else, runs the forward pass again in `backward`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import InputError, OptionError, RunError
from opgraph.ir.dims import Sizes
from opgraph.training.step import COTANGENT, GRADIENT
from passes.stages.pause import SAVED
from runtime.torch_backend.checks import Checked
from runtime.torch_backend.runner import StepResults, Tensors
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.steps.batches import Batch
from shardtune.pytorch.steps.captures import WRITTEN, Capture
from shardtune.pytorch.steps.decisions import KEPT, Goal
from shardtune.pytorch.steps.deferred import DeferredOutputs
from shardtune.pytorch.steps.faults import LateFaults
from shardtune.pytorch.tensors.moving import Move, move
from shardtune.pytorch.tensors.parameters import like, local, placement_of
from shardtune.pytorch.tensors.sharded import ShardedTensor
from shardtune.pytorch.world import World

Scalars = Mapping[str, Any]
"""Numbers or, on a GPU, tensors that the host has not read."""
_NOTHING_CHECKED = Checked()


@dataclass(eq=False)
class Step:
    """Every rank makes the same calls on its own copy."""

    capture: Capture
    goal: Goal
    """What the caller is expected to want."""
    batch: Batch
    sizes: Sizes
    tensors: Mapping[str, torch.Tensor]
    """The module's parameters and buffers."""
    counter: int
    """From which the graph's random numbers follow."""
    job_for: Callable[[Goal], RankJob]
    world: World
    device: torch.device
    late_faults: LateFaults | None = None
    """With this, the host does not wait for the step's checks."""
    kernels_draw: bool = False
    """Whether a GPU's attention kernels draw their own dropout masks."""
    deferred: tuple[str, ...] = ()
    """The outputs that the caller gets besides those of the goal. See `deferred.py`."""
    keep_deferred: Callable[[], Collection[str]] = tuple
    """Makes later steps keep those outputs if they fit, and gives all that they will keep."""
    _failed: torch.Tensor | None = field(default=None, init=False)
    """Whether a check has failed for which the host did not wait."""
    _first_job: RankJob = field(init=False)
    _found: StepResults | None = field(default=None, init=False)
    """The results of the job that `forward` ran, until `backward` has used them."""
    _before: Tensors = field(default_factory=dict, init=False)
    """The values that the tensors which `forward` changed had before."""
    _versions: list[int] = field(default_factory=list, init=False)

    @torch.no_grad()
    def forward(self) -> Tensors:
        """This rank's outputs. It also updates the tensors that the module's `forward` changes."""
        goal = self.goal
        if goal.takes_cotangents and not self.job_for(goal).pauses:
            goal = Goal(goal.outputs, goal.dtype)
        job = self._first_job = self.job_for(goal)
        if self.kernels_draw and job.kernel_draws != self.job_for(self.goal).kernel_draws:
            self.kernels_draw = False
        results = self._run(job, {}, self.batch.compared_on_gpus(self.world.rank))
        outputs = self._own_outputs(job, results, goal.outputs)
        if self._failed is not None:
            scalars = (n for n, x in outputs.items() if x.is_floating_point() and not x.ndim)
            outputs |= {n: outputs[n].masked_fill(self._failed, torch.nan) for n in scalars}
        self._write(job, results)
        if goal == self.goal and goal.differentiated:
            kept = {n: x for n, x in results.outputs.items() if not n.startswith(KEPT)}
            self._found = results._replace(outputs=kept)
        self._versions = self._current_versions()
        # The caller may write to an output, which must not change a saved value or another output.
        shared = [*outputs.values(), *map(local, self.tensors.values()), *self.batch.parts.values()]
        shared += (
            [*self._found.outputs.values(), *self._found.gradients.values()] if self._found else []
        )
        owners = [x.untyped_storage().data_ptr() for x in shared]
        return {
            name: x.to(self.capture.outputs[name][0], copy=owners.count(owner) > 1).contiguous()
            for (name, x), owner in zip(outputs.items(), owners, strict=False)
        }

    def _own_outputs(self, job: RankJob, results: StepResults, names: Collection[str]) -> Tensors:
        places = job.outputs(self.sizes)
        moves = {
            name: self._leaving(job, results.outputs, KEPT + name, places, self._returned(name))
            for name in names
        }
        return move(moves, self.world.rank)

    @torch.no_grad()
    def compute_deferred(self) -> Tensors:
        """Run the forward pass again for those of the deferred outputs that can still be had."""
        has_changed = any(self.world.gather(self._current_versions() != self._versions))
        kept = self.keep_deferred()
        names = tuple(name for name in self.deferred if name in kept)
        if has_changed or not names:
            return {}
        job = self.job_for(Goal(names, self.goal.dtype, updates_state=False))
        with torch.autocast(self.device.type, enabled=False):
            outputs = self._own_outputs(job, self._run(job, {}), names)
        return {
            name: x.to(self.capture.outputs[name][0]).contiguous() for name, x in outputs.items()
        }

    def form_of(self, name: str) -> tuple[str, tuple[int, ...], torch.dtype, torch.device]:
        """The name, shape, dtype and device of an output on this rank."""
        shape = self._returned(name).local_shape(self.world.rank)
        return name, shape, self.capture.outputs[name][0], self.device

    @torch.no_grad()
    def backward(self, cotangents: Mapping[str, torch.Tensor]) -> Tensors:
        """The gradients of the parameters and, under `GRADIENT` and their names, of the inputs.

        They are those of the mean over ranks of whatever each rank differentiates.
        """
        names, scalars = self._scalars(cotangents)
        found, self._found, expected = self._found, None, self.goal
        is_expected = found is not None and names == expected.differentiated
        if found and is_expected and not expected.takes_cotangents:
            scale = scalars[names[0]]
            if self.capture.is_linear_in_cotangent or scale == 1:
                return self._gradients(self.job_for(expected), found, scale)
            is_expected = False
        self._check_unchanged()
        self.capture.differentiated = names
        job = self.job_for(expected._replace(differentiated=names, takes_cotangents=True))
        if self.kernels_draw and job.kernel_draws != self._first_job.kernel_draws:
            raise RunError(
                "these outputs are differentiated for the first time, and their plan cannot draw "
                "the dropout masks of the forward pass again. Repeat both passes, which then agree."
            )
        late = self._cotangents(job, {name: cotangents.get(name) for name in names}, scalars)
        if not (found and is_expected):
            found = self._run(job, {} if job.pauses else late)
        if job.pauses:
            saved = [name for name in found.outputs if name.startswith(SAVED)]
            late |= {name.removeprefix(SAVED): found.outputs.pop(name) for name in saved}
            found = self._agreed(job.resume(late, self.sizes, self._seed))
        return self._gradients(job, found, 1.0)

    def _returned(self, name: str) -> Placement:
        return self.capture.rows.placement(name, self.batch, self.sizes, self.world.size)

    @property
    def _seed(self) -> int | None:
        return self.counter if self.kernels_draw else None

    def _scalars(self, cotangents: Mapping[str, torch.Tensor]) -> tuple[tuple[str, ...], Scalars]:
        """The outputs that any rank differentiates, and the mean cotangent of the scalar ones."""
        on_gpu = self.device.type == "cuda"
        of_ranks = self.world.gather(
            {name: None if x.ndim or on_gpu else x.item() for name, x in cotangents.items()}
        )
        names = tuple(n for n in self.capture.outputs if any(n in each for each in of_ranks))
        scalars = [name for name in names if not self.capture.graph.outputs[name].rank]
        if not (on_gpu and scalars):
            means = (sum(each.get(n) or 0.0 for each in of_ranks) / len(of_ranks) for n in scalars)
            return names, dict(zip(scalars, means, strict=True))
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        totals = torch.stack([cotangents.get(name, zero).double() for name in scalars])
        if self.world.size > 1:
            dist.all_reduce(totals)
        return names, dict(zip(scalars, totals / self.world.size, strict=True))

    def _run(self, job: RankJob, late: Tensors, checked: Checked = _NOTHING_CHECKED) -> StepResults:
        moves = {}
        for name, want in job.inputs(self.sizes).items():
            if name in self.batch.parts:
                part = _as_input(name, self.batch.parts[name], job.dtype(name))
                moves[name] = Move(part, self.batch.placements[name], want)
        for name, want in job.weights.items():
            if name == STEP_COUNTER:
                tensor = torch.full((), self.counter, dtype=torch.int32, device=self.device)
            else:
                tensor = _as_real(self.tensors[name])
            part = self._before.get(name, local(tensor)).to(self.device, job.dtype(name))
            moves[name] = Move(part, placement_of(tensor, self.world), want)
        arguments = {n: x.contiguous() for n, x in move(moves, self.world.rank).items()} | late
        del moves
        results = job.run(arguments, self.sizes, self._seed)
        return self._agreed(results._replace(checked=checked.plus(results.checked)))

    def _agreed(self, results: StepResults) -> StepResults:
        if self.late_faults is None:
            with self.world.together():
                if fault := results.fault:
                    raise fault
        elif any(self.world.gather(bool(results.checked.checks))):
            failed = self.late_faults.note(results.checked)
            self._failed = failed if self._failed is None else self._failed | failed
        return results

    def _leaving(
        self,
        job: RankJob,
        results: Tensors,
        name: str,
        places: Mapping[str, Placement],
        want: Placement,
    ) -> Move:
        """The move of a result. A rank of another stage, or an idle one, has nothing of it."""
        part = results.get(name)
        if part is None:
            shape = places[name].local_shape(self.world.rank)
            part = torch.empty(shape, dtype=job.dtype(name), device=self.device)
        return Move(part, places[name], want)

    def _write(self, job: RankJob, results: StepResults) -> None:
        def place(name: str) -> Placement:
            return placement_of(_as_real(self.tensors[name]), self.world)

        names = [name for name in self.capture.graph.updates if name != STEP_COUNTER]
        moves = {n: self._leaving(job, results.updates, n, job.weights, place(n)) for n in names}
        if written := self.capture.written:
            # A job of their own computes these, so that mixed precision cannot round a parameter.
            writer = self.job_for(Goal(written, "float32", updates_state=False))
            outputs, places = self._run(writer, {}).outputs, writer.outputs(self.sizes)
            for output in written:
                name = output.removeprefix(WRITTEN)
                moves[name] = self._leaving(writer, outputs, KEPT + output, places, place(name))
        # A new value may be a view of another tensor, so all are copied before any is written.
        news = {name: x.clone() for name, x in move(moves, self.world.rank).items()}
        for name, new in news.items():
            tensor = _as_real(self.tensors[name])
            values = tensor.part.writable() if isinstance(tensor, ShardedTensor) else tensor.data
            if self.goal.differentiated:
                self._before[name] = values.clone()
                _unshare(results.outputs, values)
            values.copy_(new if self._failed is None else torch.where(self._failed, values, new))

    def _current_versions(self) -> list[int]:
        read = [x for name, x in self.tensors.items() if name not in self._before]
        return [x._version for x in (*read, *self.batch.parts.values()) if not x.is_inference()]

    def _check_unchanged(self) -> None:
        with self.world.together():
            if self._current_versions() != self._versions:
                raise OptionError(
                    "a parameter, a buffer or an input was changed in place between the forward "
                    "pass and its backward pass. Call backward() before optimizer.step()."
                )

    def _cotangents(
        self, job: RankJob, own: Mapping[str, torch.Tensor | None], scalars: Scalars
    ) -> Tensors:
        moves, wanted = {}, job.inputs(self.sizes)
        for name, part in own.items():
            key, have = COTANGENT + KEPT + name, self._returned(name)
            if key not in wanted:
                continue
            if part is None or name in scalars:
                shape, value = have.local_shape(self.world.rank), scalars.get(name, 0.0)
                part = torch.empty(shape, dtype=job.dtype(key), device=self.device).fill_(value)
            part = part.to(job.dtype(key))
            if self.batch.rank_shapes and self.world.size > 1 and name not in scalars:
                part = part.div(self.world.size).contiguous()
                if name not in self.capture.rows:
                    dist.all_reduce(part)
            moves[key] = Move(part, have, wanted[key])
        return {name: x.contiguous() for name, x in move(moves, self.world.rank).items()}

    def _gradients(self, job: RankJob, results: StepResults, scale: Any) -> Tensors:
        places, tensors = job.outputs(self.sizes), self.tensors
        moves = {
            name: self._leaving(
                job, results.gradients, name, job.weights, placement_of(tensors[name], self.world)
            )
            for name in job.graph.gradients
        }
        of_inputs = {GRADIENT + n: n for n in self.goal.input_gradients if GRADIENT + n in places}
        for name, of in of_inputs.items():
            moves[name] = self._leaving(
                job, results.outputs, name, places, self.batch.placements[of]
            )
        results.gradients.clear()
        parts = move(moves, self.world.rank)
        del moves
        for name in parts:
            like_this = tensors[name] if name in tensors else self.batch.parts[of_inputs[name]]
            parts[name] = parts[name].to(like_this.dtype).contiguous()
        _separate(parts)
        _scale(list(parts.values()), scale)
        if self._failed is not None:
            for part in parts.values():
                part.masked_fill_(self._failed, 0)
        for name, of in of_inputs.items():
            # The code that made an input takes its own mean over ranks, as under DDP.
            if self.batch.rank_shapes and not self.batch.placements[of].is_replicated:
                parts[name] *= self.world.size
        return {name: like(tensors[name], x) if name in tensors else x for name, x in parts.items()}


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A graph holds a complex buffer as pairs of real numbers."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _as_input(name: str, part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if part.is_floating_point() and not dtype.is_floating_point:
        raise InputError(f"input '{name}' has dtype {part.dtype}, but {dtype} is needed.")
    return part.detach().to(dtype)


def _unshare(results: Tensors, values: torch.Tensor) -> None:
    """Copy the values saved for the backward pass that show `values`, which are about to change."""
    for name, x in results.items():
        if x.untyped_storage().data_ptr() == values.untyped_storage().data_ptr():
            results[name] = x.clone()


def _scale(gradients: list[torch.Tensor], scale: float | torch.Tensor) -> None:
    if isinstance(scale, torch.Tensor):  # With the gradients' own dtype, one kernel serves many.
        is_double = any(x.dtype == torch.float64 for x in gradients)
        scale = scale if is_double else scale.float()
    elif scale == 1:
        return
    if gradients:
        torch._foreach_mul_(gradients, scale)


def _separate(gradients: Tensors) -> None:
    """Give each gradient memory of its own, since optimizers write to them. Two biases that are
    added together get one and the same gradient from the graph, for example."""
    spans = sorted((g.data_ptr(), g.nbytes, name) for name, g in gradients.items() if g.numel())
    for (start, size, name), (following, _, _) in pairwise(spans):
        if following < start + size:
            gradients[name] = gradients[name].clone()


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, names: list[str], *_: torch.Tensor) -> tuple[Any, ...]:
        ctx.step, ctx.names = step, names
        ctx.set_materialize_grads(False)
        outputs = step.forward()
        if step.deferred:
            ctx.deferred = DeferredOutputs(step.world, step.compute_deferred)
            outputs |= {name: ctx.deferred.stand_in(*step.form_of(name)) for name in step.deferred}
        has_inputs = bool(step.goal.input_gradients)
        ctx.mark_non_differentiable(
            *(
                x
                for name, x in outputs.items()
                if not (step.capture.outputs[name][1] or (has_inputs and x.is_floating_point()))
            )
        )
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise OptionError("a plan has no second derivatives, so create_graph=True cannot work.")
        step: Step = ctx.step
        pairs = zip(step.goal.outputs + step.deferred, given, strict=True)
        cotangents = {name: x for name, x in pairs if x is not None}
        with step.world.calling("a backward pass"), torch.autocast(step.device.type, enabled=False):
            if step.deferred:
                ctx.deferred.before_backward()
            gradients = step.backward(cotangents)
        return None, None, *(gradients.pop(name, None) for name in ctx.names)


def with_autograd(step: Step) -> Tensors:
    """Take the step's forward pass, and leave its backward pass to PyTorch's autograd."""
    if not step.goal.differentiated:
        return step.forward()
    graph = step.capture.graph
    sources = {name: step.tensors[name] for name, w in graph.weights.items() if w.trainable}
    sources |= {GRADIENT + name: step.batch.parts[name] for name in step.goal.input_gradients}
    outputs = _Planned.apply(step, list(sources), *sources.values())
    return dict(zip(step.goal.outputs + step.deferred, outputs, strict=True))
