"""What sample inputs tell of a file that the file does not tell itself."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import ArrayLike

from opgraph.ir.guards import flag_values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    flags: Mapping[str, int] = field(default_factory=dict)
    """The values of the inputs that are one boolean or integer, by the name that guards use."""
    misnamed: Mapping[tuple[str, int], str] = field(default_factory=dict)
    """The input and the axis of each dimension whose name stands for another size elsewhere, with
    a sentence that says so."""

    @classmethod
    def of(cls, graph: onnx.GraphProto, given: Mapping[str, ArrayLike]) -> Sample:
        arrays = {i.name: np.asarray(given[i.name]) for i in graph.input if i.name in given}
        shapes = {name: array.shape for name, array in arrays.items()}
        return cls(shapes, flag_values(arrays), _misnamed(graph, shapes))


def _misnamed(
    graph: onnx.GraphProto, shapes: Mapping[str, tuple[int, ...]]
) -> dict[tuple[str, int], str]:
    """A name keeps the size that it has most often, and rather not 1, which may be broadcast."""
    places: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
    for info in graph.input:
        dims, shape = info.type.tensor_type.shape.dim, shapes.get(info.name, ())
        for axis, dim in enumerate(dims if len(dims) == len(shape) else ()):
            if dim.dim_param:
                places[dim.dim_param][info.name, axis] = shape[axis]
    found = {}
    for name, sizes in places.items():
        counts = Counter(sizes.values())
        usual = max(counts, key=lambda size: (size != 1, counts[size]))
        giver = next(place[0] for place, size in sizes.items() if size == usual)
        for place, size in sizes.items():
            if size != usual:
                found[place] = (
                    f"the size '{name}' is {size} in input '{place[0]}' but {usual} in input "
                    f"'{giver}'."
                )
    return found


def warn_of_misnamed(sample: Sample) -> None:
    for (name, axis), fault in sample.misnamed.items():
        logger.warning("%s The first is taken as a size of its own, '%s.%d'.", fault, name, axis)
