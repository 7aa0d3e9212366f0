"""Single operators, for questions about their strategies."""

from opgraph.build.builder import Builder
from opgraph.build.rewrite import as_tuple
from strategy.layouts.factoring import factor_node
from strategy.layouts.sharding import on_own_matrix
from strategy.layouts.splits import InvalidStrategy, enumerate_counts

_REASONS = {
    "one per operand": "input_count",
    "has rank": "rank",
    "below 1": "not_positive",
    "parts, which does not divide": "devices_not_divisible",
    "does not divide dimension": "not_divisible",
    "is dynamic": "not_divisible",
    "not a power of two": "not_power_of_two",
    "split alike": "factors_differ",
    "Only the first count may change": "bad_out_strategy",
}


def reason_of(function, *arguments):
    """Why a call refuses a strategy, as the reference cases name it; None if it does not."""
    try:
        function(*arguments)
    except InvalidStrategy as error:
        [reason] = [name for words, name in _REASONS.items() if words in str(error)]
        return reason
    return None


def last_factoring(tensor):
    return factor_node(tensor.builder.finish({}).producers[tensor.value.name])


def factoring_of(op, *shapes, **attrs):
    b = Builder()
    inputs = [b.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    return last_factoring(as_tuple(b.apply(op, *inputs, **attrs))[0])


def generated(factoring, devices, policy):
    every = enumerate_counts(factoring, devices, policy)
    return [on_own_matrix(factoring, counts, devices).strategy for counts in every]
