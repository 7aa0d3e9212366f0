"""Chooses the weights to train: the model's parameters, amended by --freeze and --unfreeze."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opgraph.errors import OptionError
from opgraph.ir.graph import Graph
from opgraph.ir.roles import Role, Roles
from opgraph.names import matching, some_of


def roles_of(model: Graph) -> dict[str, Role]:
    """The role of each float weight, and of each stored number that became a constant.

    State that the model itself updates, such as running statistics, cannot be trained and has none.
    """
    roles = {
        name: Role(weight.trainable)
        for name, weight in model.weights.items()
        if weight.value.is_float
    }
    return {
        name: role
        for name, role in (roles | dict(model.roles)).items()
        if role.form != "absent" and (name not in model.updates or model.weights[name].trainable)
    }


def trained_weights(model: Graph, freeze: Sequence[str], unfreeze: Sequence[str]) -> set[str]:
    """A weight that both options match is trained."""
    roles = roles_of(model)
    trained = {name for name, weight in model.weights.items() if weight.trainable}
    if not trained and not unfreeze:
        advice = (
            f"--unfreeze can name {some_of(list(roles))}" if roles else "it has no float weights"
        )
        raise OptionError(f"there is nothing to train: the model has no parameters, and {advice}.")
    absent = [name for name, role in model.roles.items() if role.form == "absent"]
    for pattern in freeze:
        # Freezing a parameter that the file has lost says that it need not be trained.
        if matching(absent, pattern):
            trained -= _matching(roles, pattern)
        else:
            trained -= _matches(roles, pattern, "--freeze")
    trained |= unfrozen(roles, unfreeze)
    if not trained:
        raise OptionError("there is nothing to train: --freeze matches every weight.")
    return trained


def unfrozen(roles: Roles, patterns: Sequence[str]) -> set[str]:
    """What `--unfreeze` means. A tensor that is certainly no parameter, such as a buffer, counts
    only if the pattern matches nothing else: `head.*` must not train `head.running_mean`."""
    names: set[str] = set()
    for pattern in patterns:
        matches = _matches(roles, pattern, "--unfreeze")
        names |= {name for name in matches if roles[name].trained or roles[name].guessed} or matches
    return names


def with_unfrozen(roles: Roles, patterns: Sequence[str]) -> dict[str, Role]:
    """Roles with which an importer keeps the tensors that `--unfreeze` names as weights."""
    names = unfrozen(roles, patterns)
    return {
        name: replace(role, trained=True, guessed=False) if name in names else role
        for name, role in roles.items()
    }


def _matching(roles: Roles, pattern: str) -> set[str]:
    """A tensor answers to its name in the file, and to that of the parameter that it holds."""
    return {
        role.copy_of or name
        for name, role in roles.items()
        if role.form != "absent" and matching([name, role.parameter or name], pattern)
    }


def _matches(roles: Roles, pattern: str, flag: str) -> set[str]:
    matches = _matching(roles, pattern)
    if not matches:
        present = (role.parameter or name for name, role in roles.items() if role.form != "absent")
        names = list(dict.fromkeys(present))
        raise OptionError(f"{flag} '{pattern}' matches no weight. They are {some_of(names)}.")
    return matches
