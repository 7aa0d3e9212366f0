"""What a checkpoint holds, in the same terms whichever trainer wrote it.

Tensors have the model's names. The optimizer is described as PyTorch's, and a tensor of its state
is named `optimizer/PARAMETER/KEY`, with PyTorch's keys, such as `exp_avg`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from opgraph.errors import RunError
from opgraph.names import some_of
from opgraph.serialize import Json
from shardtune.storage.checkpoints.plain_data import encode

OPTIMIZER = "optimizer/"

OPTIMIZERS: dict[str, tuple[str, Json]] = {
    "sgd": ("SGD", {"momentum": 0, "dampening": 0, "nesterov": False}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0, "nesterov": False}),
    "nesterov": ("SGD", {"momentum": 0.9, "dampening": 0, "nesterov": True}),
    "adam": ("Adam", {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}),
    "adamw": ("AdamW", {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}),
}
"""For each optimizer of shardtune's devices, PyTorch's class and the settings that make it so."""

SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "momentum": "momentum_buffer"}
"""PyTorch's key for each tensor that those optimizers keep for a weight."""


def state_name(parameter: str, key: str) -> str:
    return f"{OPTIMIZER}{parameter}/{key}"


@dataclass(frozen=True)
class OptimizerState:
    kind: str
    """The name of PyTorch's class."""
    groups: list[Any]
    """The encoded settings of each group, with the names of its parameters under `params`."""
    tensors: dict[str, list[str]]
    """For each parameter, the keys of the state that is stored as tensors."""
    numbers: dict[str, dict[str, list[Any]]]
    """For each parameter and every other key: the encoded value, and the dtype if it is a tensor
    without dimensions."""

    @classmethod
    def of_devices(
        cls, optimizer: str, tensors: dict[str, list[str]], steps: int, settings: Json
    ) -> OptimizerState:
        """`tensors` has an entry for every trained weight."""
        kind, fixed = OPTIMIZERS[optimizer]
        group = encode({"params": list(tensors), **fixed, **settings}, "the optimizer")
        counted = [] if kind == "SGD" else list(tensors)
        numbers = {name: {"step": [float(steps), "float32"]} for name in counted}
        return cls(kind, [group], tensors, numbers)


@dataclass
class History:
    """The steps that `Run.train` has taken."""

    losses: list[float] = field(default_factory=list)
    batches: list[str | None] = field(default_factory=list)
    """A hash of each step's batch. Format 1 has only the first."""
    starts: list[int] = field(default_factory=list)
    """The steps at which the batches of each call of `train` began."""
    earlier_steps: int = 0
    """Those that PyTorch's optimizer had taken before the first of these."""


@dataclass(frozen=True)
class Contents:
    """All of a checkpoint that is not a tensor."""

    optimizer: OptimizerState | None = None
    base: dict[str, int] = field(default_factory=dict)
    """The fingerprint of each of the model's tensors that was left out, because training did not
    change it."""
    extra: list[Any] = field(default_factory=lambda: [None])
    """The user's encoded data: once, or for each rank if theirs differ."""
    extra_state: Json = field(default_factory=dict)
    """What each submodule's `get_extra_state` gave, encoded."""
    history: History | None = None
    model: Json | None = None
    """What identifies the model of the run that trained it."""
    has_unlisted_base: bool = False

    def leaves_out(self, name: str, is_trained: bool) -> bool:
        """Whether the model itself is meant to have this tensor's values.

        In format 1, `Run.train` left out all that is not trained, and listed none of it.
        """
        return name in self.base or (self.has_unlisted_base and not is_trained)

    @classmethod
    def from_json(cls, data: Json) -> Contents:
        optimizer, history = data["optimizer"], data["history"]
        return cls(
            optimizer and OptimizerState(**optimizer),
            dict(data["base"]),
            list(data["extra"]),
            dict(data["extra_state"]),
            history and History(**history),
            data["model"],
        )


def check_base(where: object, base: Mapping[str, int], found: Mapping[str, int]) -> None:
    """`found` has the model's fingerprint of each tensor in the checkpoint's `base`."""
    if others := [name for name in base if found[name] != base[name]]:
        raise RunError(
            f"'{where}' belongs to another base model. It leaves out {some_of(others)}, which "
            "training did not change, and this model has other values there. Load it into the "
            "model from which that training began, in the same dtype."
        )


def check_names(
    where: object, stored: Collection[str], needed: Collection[str], allowed: Collection[str]
) -> None:
    """A checkpoint must account for each of the `needed` tensors, and only for `allowed` ones.

    Names with a slash are not the model's: they are the optimizer's state, or dropout's counter.
    """
    if lacking := [name for name in needed if name not in stored]:
        raise RunError(f"'{where}' is a checkpoint of another model: it lacks {some_of(lacking)}.")
    if surplus := [n for n in stored if n not in allowed and "/" not in n]:
        raise RunError(
            f"'{where}' is a checkpoint of another model: it has {some_of(surplus)}, which this "
            "model lacks."
        )


def from_format_1(data: Json, names: Collection[str]) -> tuple[Contents, dict[str, str]]:
    """The contents of a checkpoint of format 1, and today's name for each tensor that is kept.

    Each trainer had its own dialect then. That of `parallelize` is close to today's.
    """
    if "training" not in data:
        old, optimizer = data.get("optimizer"), None
        if old:
            groups = encode(old["groups"], "the optimizer")
            optimizer = OptimizerState(old["class"], groups, old["tensors"], old["numbers"])
        extra = encode(_with_milestones(data.get("extra")), "`extra`")
        return Contents(optimizer, extra=[extra]), {name: name for name in names}
    training, renamed = data["training"], {}
    tensors: dict[str, list[str]] = {}
    for name in names:
        weight, _, slot = name.removeprefix(OPTIMIZER).rpartition("/")
        if not name.startswith(OPTIMIZER):
            renamed[name] = name
        elif slot in SLOTS:  # the others are powers of the betas, which follow from the step
            renamed[name] = state_name(weight, SLOTS[slot])
            tensors.setdefault(weight, []).append(SLOTS[slot])
    losses = [float(loss) for loss in training["losses"]]
    history = History(losses, [training["first_batch"], *[None] * (len(losses) - 1)])
    optimizer = OptimizerState.of_devices(training["optimizer"], tensors, len(losses), {})
    contents = Contents(optimizer, history=history, model=training["model"], has_unlisted_base=True)
    return contents, renamed


def _with_milestones(data: Any) -> Any:
    """Format 1 made strings of integer keys, with which a `MultiStepLR` never lowers its rate."""
    if isinstance(data, list):
        return list(map(_with_milestones, data))
    if not isinstance(data, dict):
        return data
    data = {key: _with_milestones(item) for key, item in data.items()}
    if isinstance(data.get("milestones"), dict) and {"gamma", "last_epoch"} <= data.keys():
        data["milestones"] = Counter({int(float(k)): n for k, n in data["milestones"].items()})
    return data
