"""What every kind of MODEL offers to a search."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.dims import Sizes
from opgraph.ir.graph import Graph, Value
from opgraph.ir.sources import Source
from opgraph.serialize import Json
from opgraph.training.step import Training
from shardtune.models.code_files import code_file, hashes_of
from shardtune.models.seeds import chosen_seed

if TYPE_CHECKING:
    from opgraph.frontends.torch.tensors import OwnedTensor

Given = Mapping[str, Any] | None
"""The user's sample inputs, if there are any."""


class Model(Protocol):
    """A model that is open, but not yet imported at any sizes."""

    name: str
    reference: str | None
    """What opens it again from any folder; None for one that only lives in memory."""
    sizes: Sizes
    """The sizes that the model sets or takes itself, whether or not its inputs show them."""
    loss: str | None
    takes_positional: bool = False
    """Its sample inputs may also be a tuple of positional arguments, or the only argument."""

    def called_with(self, given: Given, training: Training | None) -> tuple[Model, Given]:
        """The model as this search calls it, and the arrays among the sample inputs.

        A PyTorch module has no inputs or outputs of its own until the sample shows them.
        """
        return self, given

    @property
    def inputs(self) -> Sequence[Value]: ...

    @property
    def details(self) -> Json:
        """What else `run.json` stores about it."""
        return {}

    @property
    def code_hashes(self) -> Mapping[str, str]:
        """Of the Python files that opening it runs, by their places in its folder."""
        path = code_file(self.reference)
        return {} if path is None else hashes_of(path)

    @property
    def random_seed(self) -> int | None:
        """The seed of a PyTorch model's random numbers; None for a model of another kind."""
        return None if self.state_dict is None else chosen_seed() or 0

    @property
    def state_dict(self) -> Mapping[str, OwnedTensor] | None:
        """What a checkpoint of a PyTorch model holds; None for a model of another kind."""
        return None

    def graph(self, static: Sizes, dynamic: Sizes) -> Graph: ...

    def check_training(self, graph: Graph, trained: Collection[str], training: Training) -> None:
        """Refuse to train these weights of its graph, if that would train another model."""
        return

    def check(self, graph: Graph, sample: Arrays | None) -> None:
        """Refuse a graph that differs from the model's own code, if the model has any."""
        return

    def digest(self) -> str:
        """A hash of its content, weights included. Of a PyTorch model, only the state dict."""

    def sources(self) -> Mapping[str, Source]:
        """The weights that a stored graph leaves to the model."""
