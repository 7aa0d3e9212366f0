"""A recipe: a plan in the words that practitioners use, such as `dp=8,tp=4,pp=2,zero=1`.

`strategy/space/recipes.py` turns one into constraints on a space.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, fields

from opgraph.errors import OptionError
from opgraph.training.recompute import POLICIES
from strategy.layouts.layout import Mesh

_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_WORDS: dict[str, dict[str, object]] = {
    "zero": {str(level): level for level in range(4)},
    "sp": dict(_SWITCH),
    "recompute": {name: name for name in ("none", *POLICIES)},
}
_EXAMPLE = "dp=8,tp=4,pp=2,zero=1,sp=on,micro_batch=2,recompute=layers"
RECIPE_MARGIN = 0.01
"""Any other plan must gain this share of a recipe's time to be preferred, since predictions are no
finer than that and a recipe can be exported."""


@dataclass(frozen=True)
class Recipe:
    """A field that is None follows from the search's devices and batch."""

    dp: int | None = None
    """The degree of data parallelism. By default it takes the devices that the others leave."""
    tp: int = 1
    """Of tensor parallelism."""
    pp: int = 1
    """Of pipeline parallelism, which is the number of stages."""
    cp: int = 1
    """Of context parallelism."""
    zero: int = 0
    """1 shards the optimizer's state, 2 the gradients too, and 3 also the weights (FSDP)."""
    sp: bool = False
    """Sequence parallelism: between tensor-parallel products, that axis splits the positions."""
    micro_batch: int | None = None
    """The rows that one data-parallel group takes at a time. By default that is one in a
    pipeline, and otherwise all that it has."""
    virtual: int = 1
    """The chunks of each stage. More than one means the interleaved schedule."""
    recompute: str = "none"
    recompute_layers: int | None = None
    """To how many layers of each stage `recompute` applies. By default, to all."""
    ep: int = 1
    """Of expert parallelism. It takes no devices: so many data-parallel ranks share the experts."""

    @classmethod
    def parse(cls, text: str) -> Recipe:
        names, given = [field.name for field in fields(cls)], dict[str, object]()

        def refusal(cause: str) -> OptionError:
            return OptionError(f"--recipe '{text}': {cause}.")

        for entry in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(",; \t\r\n")):
            name, equals, word = entry.partition("=")
            name = name.replace("-", "_")
            if not equals:
                raise refusal(f"'{entry}' is not NAME=VALUE, as in {_EXAMPLE}")
            if name not in names:
                raise refusal(f"'{name}' is not one of {', '.join(names)}")
            if name in given:
                raise refusal(f"{name} is given twice")
            if name in _WORDS and word not in _WORDS[name]:
                valid = "on or off" if name == "sp" else f"one of {', '.join(_WORDS[name])}"
                raise refusal(f"{name} must be {valid}, not '{word}'")
            if name not in _WORDS and not re.fullmatch(r"0*[1-9][0-9]{0,8}", word):
                raise refusal(f"{name} must be a whole number from 1 on, not '{word}'")
            given[name] = _WORDS[name][word] if name in _WORDS else int(word)
        return cls(**given)  # type: ignore[arg-type]

    def __str__(self) -> str:
        """The text that `parse` reads, without the fields that have their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        given = [(field.name, value) for field, value in pairs if value != field.default]
        text = ",".join(f"{name}={'on' if value is True else value}" for name, value in given)
        return text or "tp=1"

    def is_fsdp(self) -> bool:
        """Whether it is plain FSDP: data parallelism alone, with everything sharded."""
        return self.zero == 3 and self.tp == self.pp == self.cp == self.ep == 1

    @property
    def degrees(self) -> tuple[int, int, int]:
        """Of the data, context and tensor axes. The last has the nearest devices."""
        return self.dp or 1, self.cp, self.tp

    @property
    def axis_sizes(self) -> tuple[int, int, int, int]:
        """`degrees`, with the data axis as two, of which the inner one splits the experts too."""
        return (self.dp or 1) // self.ep, self.ep, self.cp, self.tp

    @property
    def mesh(self) -> Mesh:
        """That of one stage."""
        return tuple(degree for degree in self.axis_sizes if degree > 1) or (1,)
