"""Single operators, for questions about their strategies."""

from opgraph.builder import Builder
from opgraph.rewrite import as_tuple
from strategy.factoring import factor_node
from strategy.sharding import on_own_matrix
from strategy.splits import enumerate_counts


def last_factoring(tensor):
    return factor_node(tensor.builder.finish({}).producers[tensor.value.name])


def factoring_of(op, *shapes, **attrs):
    b = Builder()
    inputs = [b.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    return last_factoring(as_tuple(b.apply(op, *inputs, **attrs))[0])


def generated(factoring, devices, policy):
    every = enumerate_counts(factoring, devices, policy)
    return [on_own_matrix(factoring, counts, devices).strategy for counts in every]
