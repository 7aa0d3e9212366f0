"""What the exports of a recipe share: the facts of the trial, and the command that starts it."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import NamedTuple

from opgraph.errors import StrategyError
from opgraph.ir.dims import concrete, evaluate
from opgraph.ir.graph import Phase
from opgraph.ops.collectives import ALL_REDUCE, REDUCE_SCATTER
from passes.compile import compile_plan
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import best_recipe
from strategy.frameworks import OBJECTIONS, Step
from strategy.layouts.factoring import FactoredGraph
from strategy.recipe import Recipe
from strategy.space.cutting import Blocks
from strategy.space.recipes import expert_counts, inner_sizes, position_counts


class Launch(NamedTuple):
    text: str
    """Of the file that is written."""
    command: str
    """For a shell, on every host."""
    advice: str
    """What is left to the user."""


class Variable(str):
    """The name of a variable that the user's shell fills in. All other words are quoted."""


def shell_command(environment: Mapping[str, str], words: Sequence[str]) -> str:
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    quoted = [f'"${word}"' if isinstance(word, Variable) else shlex.quote(word) for word in words]
    return " ".join([*settings, *quoted])


class RecipeTrial:
    """A trial whose recipe the target can follow. Any other is refused, with the reason."""

    def __init__(self, folder: RunFolder, number: int, target: str) -> None:
        self.folder, self.number, self._target = folder, number, target
        self.plan = folder.priced_plan(number)
        if not self.plan.rewrites.recipe:
            best = best_recipe(folder.results)
            other = "" if best is None else f" The best recipe is --trial {best}."
            raise StrategyError(
                f"cannot export trial {number} to {target}: its plan is not a recipe.{other} "
                f"Search with --for {target} to get only plans that it can express."
            )
        self.recipe = Recipe.parse(self.plan.rewrites.recipe)
        if not folder.training:
            raise self.refusal("its settings are for training")
        if self.recipe.pp > 1 and self.plan.rewrites.schedule == "gpipe":
            raise self.refusal("the gpipe schedule is not exported")
        self.training, self.micro_batches = folder.training, self.plan.rewrites.micro_batches
        factored = FactoredGraph.of(self.plan.graph)
        self.positions = max(position_counts(factored), default=1)
        sizes = (
            self.micro_batches,
            self.positions,
            inner_sizes(factored),
            expert_counts(self.plan.graph),
        )
        cause = OBJECTIONS[target](self.recipe, Step(self.training.optimizer, *sizes))
        if cause:
            raise self.refusal(cause)
        self.rows = self.recipe.micro_batch or 1
        self.global_rows = self.rows * self.recipe.degrees[0] * self.micro_batches
        self.is_mixed = folder.identity["dtype"] == "bfloat16"
        self.software = (folder.identity["cluster"] or {}).get("software", {})
        per_host = folder.hardware.get("devices_per_host")
        self.per_host = min(per_host or self.plan.devices, self.plan.devices)
        self.hosts = ceil(self.plan.devices / self.per_host)
        if self.plan.devices % self.per_host:
            raise self.refusal(f"{self.plan.devices} devices do not fill hosts of {self.per_host}")

    def refusal(self, cause: str) -> StrategyError:
        return StrategyError(
            f"cannot export '{self.recipe}' to {self._target}, since {cause}. "
            f"Search with --for {self._target} to get only plans that it can express."
        )

    def check_trains_all(self) -> None:
        """For a framework that builds the model itself, and so would train all of it."""
        if self.training.freeze or self.folder.identity["lora"]:
            raise StrategyError(
                f"cannot export to {self._target}: the plan counts on frozen weights, which its "
                "settings cannot name. Export to accelerate, where your script builds the model."
            )

    @property
    def given_lr(self) -> float | None:
        """The default rate suits a search's trials, and no real training."""
        return None if "lr" in self.folder.description["defaults"] else self.training.lr

    @cached_property
    def layers(self) -> int:
        graph = self.plan.graph
        first_time = tuple(node for node in graph.nodes if node.origin.phase != Phase.RECOMPUTE)
        return len(self.plan.repeats.layers or Blocks(replace(graph, nodes=first_time)).layers)

    def shape_of(self, weight: str) -> tuple[int, ...] | None:
        found = self.plan.graph.weights.get(weight)
        return concrete(found.value.shape, {}) if found else None

    @cached_property
    def reduces_in_16_bits(self) -> bool:
        """Whether that is how most of the weights' gradients travel in the job that was priced."""
        if self.software.get("narrow_gradients"):
            return self.is_mixed
        replicas = set(range(sum(degree > 1 for degree in self.recipe.axis_sizes[:3])))
        plan = replace(self.plan, rewrites=self.plan.rewrites.in_one_piece)
        graph, elements = compile_plan(plan).job.program.graph, Counter[int]()
        for node in graph.nodes:
            if node.op in (ALL_REDUCE, REDUCE_SCATTER) and replicas & set(node.attrs["axes"]):
                value = node.inputs[0]
                if value.rank <= 3 and all(isinstance(dim, int) for dim in value.shape):
                    elements[value.dtype.itemsize] += evaluate(value.size, {})
        return elements[2] > elements[4]

    def torchrun(self) -> list[str]:
        words = ["torchrun", "--nproc-per-node", str(self.per_host)]
        if self.hosts > 1:
            words += ["--nnodes", str(self.hosts), "--node-rank", Variable("NODE_RANK")]
            words += ["--master-addr", Variable("MASTER_ADDR")]
        return words
