"""What each float tensor of a model file is: a parameter, or a table that training leaves alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Form: TypeAlias = Literal["same", "transposed", "rearranged", "computed", "absent"]


@dataclass(frozen=True, slots=True)
class Role:
    """What an importer found out about one stored tensor."""

    trained: bool
    """Whether it is trained unless the user says otherwise."""
    guessed: bool = False
    """The file does not say what it is, so `trained` follows from its values and its readers."""
    parameter: str = ""
    """The parameter of the source model that it holds, if the exporter recorded one."""
    form: Form = "same"
    """How it holds that parameter. `rearranged` is reshaped or sliced, `computed` is the result of
    arithmetic on it, and `absent` stands for a parameter that no tensor of the file holds."""
    copy_of: str = ""
    """An earlier tensor that holds the same parameter. The graph reads that one instead."""
    repeated: tuple[int, ...] = ()
    """The axes along which the exporter repeated the parameter, as it does a class token for each
    row of the batch. The graph reads only the first copy, so that there is one gradient."""


Roles: TypeAlias = Mapping[str, Role]


def is_transposed_copy(roles: Roles, name: str) -> bool:
    """Whether a copy is the transpose of its original, and not just a reshape of it."""
    copy = roles[name]
    return (copy.form == "transposed") != (roles[copy.copy_of].form == "transposed")
