"""Says what a training step trains, what it does not, and which of that was guessed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph
from opgraph.names import some_of
from opgraph.structure.repeats import Repeats
from opgraph.training.selection import roles_of


def describe_trained(step: Graph, optimizer: str, repeats: Repeats) -> Iterator[str]:
    roles = {name: role for name, role in roles_of(step).items() if not role.copy_of}

    def listed(names: Iterable[str], most: int = 8) -> str:
        known = (each for name in names for each in repeats.modules(roles[name].parameter or name))
        return some_of(list(dict.fromkeys(known)), most) or "none"

    size = sum(
        repeats.count_of_value(step, name)
        * math.prod(
            evaluate(dim, {})
            for axis, dim in enumerate(step.weights[name].value.shape)
            if axis not in roles[name].repeated
        )
        for name in step.gradients
    )
    # Frozen parameters come first, then tables, then lone numbers.
    fixed = sorted(
        (name for name in roles if name not in step.gradients),
        key=lambda name: (not roles[name].trained, name not in step.weights),
    )
    count = sum(repeats.count_of_value(step, name) for name in step.gradients)
    yield (
        f"Trained with {optimizer}: {count} weights, {size:,} parameters "
        f"({listed(sorted(step.gradients), 3)}). Not trained: {listed(fixed)}."
    )
    parameters = [name for name in sorted(step.gradients) if roles[name].guessed]
    constants = [name for name in fixed if roles[name].guessed and not roles[name].trained]
    if parameters or constants:
        yield (
            f"The file does not say what is a parameter. Guessed to be: {listed(parameters)}. "
            f"Guessed not to be: {listed(constants, 20)}. --freeze and --unfreeze change that."
        )
