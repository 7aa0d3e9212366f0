"""A plan in one sentence, and a line for each axis of its mesh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from opgraph.ir.graph import Phase
from opgraph.structure.layers import layer_paths
from shardtune.report.axes import AxisKind, AxisPurpose, Zero
from shardtune.report.explain import fold
from strategy.cost.collectives import widest_group
from strategy.layouts.sharding import expert_axes
from strategy.plan import Plan

_NEGLIGIBLE = 0.1
"""A kind of parallelism with a smaller share of an axis's work is left out of the sentence."""
_MOST_NAMED = 3
_SPLITS = {
    AxisKind.DATA: "splits the batch",
    AxisKind.CONTEXT: "splits positions",
    AxisKind.TENSOR: "splits features",
    AxisKind.REPEATED: "repeats the work",
}
_BETWEEN = {AxisKind.CONTEXT: "sequence parallelism", AxisKind.DATA: "norms split by batch"}
_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B"}
_RECOMPUTED = {"attention": "attention scores", "cheap": "cheap operators"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' if count != 1 else ''}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def first_few(words: Sequence[str]) -> str:
    more = [f"{len(words) - _MOST_NAMED} more"] if len(words) > _MOST_NAMED else []
    return listed([*words[:_MOST_NAMED], *more])


def _percent(share: float) -> str:
    return f"{min(max(share, 0.01), 0.99):.0%}"


@dataclass(frozen=True)
class PlanWords:
    plan: Plan
    purposes: Sequence[AxisPurpose]
    devices_per_host: int

    def sentence(self) -> str:
        text = ", ".join(self.phrases())
        return text[0].upper() + text[1:]

    def phrases(self) -> list[str]:
        """Axes that do the same make one phrase."""
        plan, rewrites = self.plan, self.plan.rewrites
        alike: dict[tuple[str, str], list[int]] = {}
        for purpose in self.purposes:
            alike.setdefault(self._name(purpose), []).append(purpose.number)
        found = [f"{name} {self._extent(axes)}{more}" for (name, more), axes in alike.items()]
        nodes = zip(plan.graph.nodes, plan.shardings, strict=True)
        for axes in sorted({expert_axes(node, sharding) for node, sharding in nodes} - {()}):
            planned = f"planned for an imbalance of {rewrites.imbalance:g}"
            found.append(f"expert parallel {self._extent(axes)} ({planned})")
        if rewrites.is_pipelined:
            schedule = _SCHEDULES.get(rewrites.schedule, rewrites.schedule)
            found.append(f"{rewrites.stages} pipeline stages ({schedule})")
        if plan.devices == 1:
            found.append("one device")
        if rewrites.micro_batches > 1:
            found.append(f"{rewrites.micro_batches} micro-batches")
        return [*found, *self._recomputation()]

    def axis_lines(self) -> list[str]:
        lines = []
        for purpose in self.purposes:
            group = counted(purpose.size, "device") + self._place((purpose.number,))
            lines.append(f"Axis {purpose.number} ({group}) {'; '.join(self._actions(purpose))}.")
        return lines

    def _name(self, purpose: AxisPurpose) -> tuple[str, str]:
        """What comes before the count of devices, and what after."""
        kinds = [kind for kind, share in purpose.work.items() if share >= _NEGLIGIBLE]
        useful = [kind for kind in kinds if kind != AxisKind.REPEATED]
        if not useful:
            return "work repeated", ""
        is_fsdp = AxisKind.DATA in useful and purpose.zero == Zero.WEIGHTS
        name = listed(
            ["FSDP" if is_fsdp and k == AxisKind.DATA else f"{k} parallel" for k in useful]
        )
        if useful != kinds:
            name = f"partly {name}"
        elif len(useful) > 1:
            name = f"a mix of {name}"
        if useful == [AxisKind.TENSOR]:
            between = _BETWEEN.get(purpose.between_products)
            return name, f" with {between}" if between else ""
        return name, f" with ZeRO {purpose.zero:d}" if purpose.zero and not is_fsdp else ""

    def _extent(self, axes: Sequence[int]) -> str:
        size, place = prod(self.plan.mesh[axis] for axis in axes), self._place(tuple(axes))
        if not place:
            return f"on {size:,} devices" if size == self.plan.devices else f"{size:,} ways"
        return place.strip() if place == f" over {size:,} hosts" else f"{size:,}{place}"

    def _place(self, axes: tuple[int, ...]) -> str:
        """Nothing if the whole plan is on one host."""
        plan = self.plan
        if plan.devices <= self.devices_per_host:
            return ""
        hosts = widest_group(plan.mesh, axes, plan.devices, self.devices_per_host).hosts
        return " within a host" if hosts == 1 else f" over {hosts:,} hosts"

    def _actions(self, purpose: AxisPurpose) -> Iterator[str]:
        (main, share), *others = purpose.work.items()
        yield _SPLITS[main] + (f" for {_percent(share)} of the arithmetic" if others else "")
        for kind, share in others:
            labels = [label for label, _ in fold(dict.fromkeys(purpose.modules[kind]))]
            yield f"{_SPLITS[kind]} for {_percent(share)}, in {first_few(labels)}"
        if purpose.work.get(AxisKind.TENSOR, 0) > 1 - _NEGLIGIBLE:
            if purpose.between_products in _BETWEEN:
                yield f"{_SPLITS[purpose.between_products]} in the norms"
        elif sharded := list(self._sharded(purpose)):
            yield f"shards {listed(sharded)}"

    def _sharded(self, purpose: AxisPurpose) -> Iterator[str]:
        """A level of ZeRO implies those below it, so they are named only if they go further."""
        graph, above = self.plan.graph, 0.0
        has_state = any(map(graph.is_optimizer_state, graph.weights))
        state = "optimizer state" if has_state else "updates"
        for level, noun in zip(reversed(Zero), ("weights", "gradients", state), strict=False):
            if (share := purpose.sharded[level]) >= above + _NEGLIGIBLE:
                yield f"the {noun}" if share > 0.99 else f"{share:.0%} of the {noun}"
                above = share

    def _recomputation(self) -> Iterator[str]:
        graph, rewrites = self.plan.graph, self.plan.rewrites
        again = {node.origin.scope for node in graph.nodes if node.origin.phase == Phase.RECOMPUTE}
        if not again:
            return
        paths = layer_paths({node.origin.scope for node in graph.nodes})
        every = len(self.plan.repeats.layers) or len({path.layer for path in paths.values()} - {""})
        layers = len({paths[scope].layer for scope in again} - {""})
        if self.plan.repeats:
            layers = sum(rewrites.recomputed_layers)
        where = f"{layers} of {counted(every, 'layer')}"
        if any(not paths[scope].layer for scope in again):  # The model names no layers.
            where = counted(sum(rewrites.recomputed_layers), "segment")
        what = _RECOMPUTED.get(rewrites.recompute)
        yield f"{what} recomputed in {where}" if what else f"{where} recomputed"
