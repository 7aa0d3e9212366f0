"""The passes before the solver, which make the variants of a step from an imported model."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from itertools import combinations
from typing import Any

from opgraph.ir.graph import Graph
from opgraph.names import matching
from opgraph.ops.normalization import RMS_NORM
from opgraph.training.step import Training, training_step
from passes.graph.balance_loss import balance_loss
from passes.graph.clean_up import clean_up
from passes.graph.expand import expand_for_sharding, split_cross_entropy
from passes.graph.fuse_attention import fuse_attention
from passes.graph.fuse_norms import fuse_norms
from passes.graph.micro_batch import micro_batched
from passes.graph.mixed_precision import mixed_precision
from passes.manager import Pass, PassResult, checked, run_passes
from strategy.plan import Plan, Variant


def _differentiated(model: Graph, training: Training | None) -> Graph:
    return clean_up(training_step(model, training)) if training else model


def expanded(step: Graph, keep: Collection[str] = ()) -> Graph:
    """The graph after the `expand` pass, but for the nodes named in `keep`."""
    graph = expand_for_sharding(step, keep=keep)
    return step if graph is step else clean_up(graph)


def _has_fused_attention(plan: Plan) -> bool:
    is_on = "fuse-attention" in plan.rewrites.passes
    return is_on and any(node.op.is_attention for node in plan.graph.nodes)


def _has_fused_norms(plan: Plan) -> bool:
    is_on = "fuse-norms" in plan.rewrites.passes
    return is_on and any(node.op is RMS_NORM for node in plan.graph.nodes)


GRAPH_PASSES = (
    Pass("balance-loss", balance_loss, ("has_micro_batches",)),
    Pass("clean-up", clean_up),
    Pass(
        "fuse-attention",
        fuse_attention,
        ("training", "pinned"),
        optional=True,
        applies=lambda situation: situation.has("Softmax"),
        shows_in=_has_fused_attention,
    ),
    Pass(
        "fuse-norms",
        fuse_norms,
        ("pinned",),
        optional=True,
        applies=lambda situation: situation.has("ReduceMean") and situation.has("Sqrt"),
        may_gain=lambda situation: bool(situation.hardware.gpu) or situation.backend == "torch",
        is_searched=False,
        shows_in=_has_fused_norms,
    ),
    Pass("autodiff", _differentiated, ("training",)),
    Pass("split-cross-entropy", split_cross_entropy),
    Pass("mixed-precision", mixed_precision, ("dtype",)),
    Pass(
        "expand",
        expanded,
        ("pinned",),
        optional=True,
        applies=lambda situation: any(node.op.expansion for node in situation.step.nodes),
        shows_in=lambda plan: any(node.origin.composite for node in plan.graph.nodes),
    ),
    Pass("micro-batch", micro_batched, ("micro_batches", "is_pipelined")),
)
"""In order. A parameter is a field of `Variant`, `training`, `dtype`, `has_micro_batches`, or
`pinned`: the names of the nodes that the user has pinned."""
OPTIONAL_BEFORE_SOLVER = tuple(each.name for each in GRAPH_PASSES if each.optional)


class StepVariants:
    """The graphs of one model's step. Variants that begin with the same passes share that work."""

    def __init__(self, model: Graph, training: Training | None, dtype: str = "float32") -> None:
        self._given = {"training": training, "dtype": dtype}
        self._imported = PassResult("import", checked("import", model), True)
        self._results: dict[Hashable, PassResult] = {}

    def history(self, variant: Variant, pinned: Collection[str] = ()) -> list[PassResult]:
        """The graph after each pass. The last is the variant itself."""
        context: dict[str, Any] = {**self._given, "pinned": sorted(pinned)}
        context |= {**variant._asdict(), "has_micro_batches": variant.micro_batches > 1}
        results = [self._imported]
        for each in GRAPH_PASSES:
            if not each.optional or each.name in variant.passes:
                graph = results[-1].graph
                if (key := (graph, each.name, repr(each.arguments(context)))) not in self._results:
                    (self._results[key],) = run_passes(graph, [each], context)
                results.append(self._results[key])
        return results

    def graph(self, variant: Variant, pinned: Collection[str] = ()) -> Graph:
        return self.history(variant, pinned)[-1].graph

    def with_nodes(self, patterns: Collection[str]) -> Variant:
        """The plainest variant in which every pattern matches a node, as `*.Attention` does only
        once attention is fused. If there is none, the plain one."""
        for count in range(len(OPTIONAL_BEFORE_SOLVER) + 1):
            for passes in combinations(OPTIONAL_BEFORE_SOLVER, count):
                names = [node.name for node in self.graph(Variant(passes)).nodes]
                if all(matching(names, pattern) for pattern in patterns):
                    return Variant(passes)
        return Variant()

    def for_pins(self, patterns: Collection[str]) -> Graph:
        """The graph whose nodes these pins mean."""
        return self.graph(self.with_nodes(patterns))


def prepare(model: Graph, training: Training | None) -> list[PassResult]:
    """From an imported model to the plain graph of one step, with no optional pass."""
    return StepVariants(model, training).history(Variant())
