"""The operators' samples, as graphs of one node."""

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import as_tuple
from opgraph.ops import OPERATORS


def samples(wanted):
    """`(op, sample)` parameters for the operators for which `wanted(op)` holds."""
    return [
        pytest.param(op, sample, id=f"{op.name}-{number}")
        for op in OPERATORS.values()
        if wanted(op)
        for number, sample in enumerate(op.samples)
    ]


def one_node(op, arrays, **attrs):
    """A graph that applies `op` to inputs named and typed like `arrays`."""
    b = Builder()
    inputs = [b.input(name, array.shape, array.dtype) for name, array in arrays.items()]
    outputs = as_tuple(b.apply(op, *inputs, **attrs))
    return b.finish({f"y{index}": each for index, each in enumerate(outputs)})


def sample_case(op, sample):
    rng = np.random.default_rng(0)
    arrays = {f"x{index}": data.draw(rng) for index, data in enumerate(sample.inputs)}
    return one_node(op, arrays, **sample.attrs), arrays
