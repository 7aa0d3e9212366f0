"""Which split counts an operator's factors may take: the enumerator, and the strategy check."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from opgraph.errors import StrategyError
from opgraph.ir.dims import Dim
from strategy.layouts.factoring import Factoring, Part

Counts = tuple[int, ...]
"""A split count for each factor of an operator."""
Strategy = tuple[tuple[int, ...], ...]
"""A split count for each dimension of each operand."""


@dataclass(frozen=True)
class Policy:
    """The rules by which split counts are accepted. The default allows uneven splits."""

    strict: bool = False
    """MindSpore's rules and order: counts divide their dimensions and are powers of two."""
    all_devices: bool = False
    """Only strategies that use every device, and the one that splits nothing."""


class InvalidStrategy(StrategyError):
    """Its message is the cause alone, to follow the operator and the strategy."""


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def _fits(size: Dim, count: int, factoring: Factoring, strict: bool) -> bool:
    if count == 1:
        return True
    if not isinstance(size, int):
        return not factoring.strict
    if strict:
        return size % count == 0
    # Uneven splits may leave devices empty, but never more than half of them.
    return size > 1 and count <= 2 * size


def enumerate_counts(
    factoring: Factoring, devices: int, policy: Policy, among: Sequence[Collection[int]] = ()
) -> list[Counts]:
    """Every way to split the factors on `devices`. `among` has the counts worth trying for each."""
    strict = policy.strict or factoring.strict
    sizes = [factor.size for factor in factoring.factors]
    odd = devices // (devices & -devices) if strict else 1
    budget = devices // odd
    if not among or odd > 1:
        among = [[count for count in range(1, budget + 1) if budget % count == 0]] * len(sizes)
    options = [
        [count for count in sorted(counts) if _fits(size, count, factoring, strict)]
        for size, counts in zip(sizes, among, strict=True)
    ]

    def extend(counts: Counts, left: int) -> Iterator[Counts]:
        if len(counts) == len(sizes):
            if not policy.all_devices or left in (1, budget):
                yield counts
            return
        for count in options[len(counts)]:
            if left % count == 0:
                yield from extend((*counts, count), left // count)

    found = list(extend((), budget))
    if odd == 1:
        return found
    # MindSpore gives the odd part of the device count to one dimension at a time.
    variants = [
        (*counts[:index], counts[index] * odd, *counts[index + 1 :])
        for counts in found
        for index, size in enumerate(sizes)
        if _fits(size, counts[index] * odd, factoring, strict)
    ]
    return [*variants, (1,) * len(sizes)]


def check_values(factoring: Factoring, strategy: Strategy, devices: int, policy: Policy) -> None:
    """Check each count alone: what MindSpore's CheckStrategyValue does, in its order."""
    strict = policy.strict or factoring.strict
    operands = factoring.strategy_operands
    if len(strategy) != len(operands):
        message = f"it needs {len(operands)} tuples, one per operand, and has {len(strategy)}."
        raise InvalidStrategy(message)
    for number, (counts, operand) in enumerate(zip(strategy, operands, strict=True)):
        if len(counts) != len(operand):
            message = f"operand {number} has rank {len(operand)}, but {len(counts)} counts."
            raise InvalidStrategy(message)
        for dim, (count, parts) in enumerate(zip(counts, operand, strict=True)):
            where, size = f"dimension {dim} of operand {number}", _outermost(parts).size
            if count < 1:
                raise InvalidStrategy(f"the count for {where} is below 1.")
            if not _fits(size, count, factoring, strict):
                if not isinstance(size, int):
                    cause = f"{where} is dynamic ('{size}')."
                else:
                    verb = "does not divide" if strict else "is too many parts for"
                    cause = f"{count} {verb} {where}, which is {size}."
                raise InvalidStrategy(cause)
            if strict and _is_power_of_two(devices) and not _is_power_of_two(count):
                raise InvalidStrategy(f"{count} is not a power of two.")


def _outermost(parts: Sequence[Part]) -> Part:
    """The part of a dimension that a strategy's count splits."""
    return next((part for part in parts if part.factor is not None), parts[0])


def counts_of(factoring: Factoring, strategy: Strategy, devices: int, policy: Policy) -> Counts:
    """The factors' counts under a strategy. Raises InvalidStrategy if it is not valid."""
    check_values(factoring, strategy, devices, policy)
    chosen: dict[int, tuple[int, str]] = {}
    for number, operand in enumerate(factoring.strategy_operands):
        for dim, (count, parts) in enumerate(zip(strategy[number], operand, strict=True)):
            where, factor = f"dimension {dim} of operand {number}", _outermost(parts).factor
            if factor is None and count > 1:
                raise InvalidStrategy(f"the operator needs {where} whole.")
            if factor is not None and chosen.setdefault(factor, (count, where))[0] != count:
                message = f"{chosen[factor][1]} and {where} must be split alike."
                raise InvalidStrategy(message)
    counts = tuple(chosen.get(factor, (1,))[0] for factor in range(len(factoring.factors)))
    if devices % prod(counts):
        message = f"it makes {prod(counts)} parts, which does not divide {devices} devices."
        raise InvalidStrategy(message)
    return counts
