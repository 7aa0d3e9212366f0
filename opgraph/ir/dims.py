"""Sizes: an integer, or a polynomial in named sizes and in floor divisions and minima of them.

Arithmetic keeps one normal form, so equal polynomials compare equal, and a result without a
symbol is a plain `int`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from numbers import Integral
from typing import Literal, TypeAlias, TypeVar, cast


@dataclass(frozen=True, slots=True)
class Opaque:
    """A term that no polynomial expresses."""

    function: Literal["floordiv", "min"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Monomial: TypeAlias = tuple[str | Opaque, ...]


@dataclass(frozen=True, slots=True)
class Expr:
    """A symbolic size: monomials with their coefficients, the leading one first."""

    terms: tuple[tuple[Monomial, int], ...]
    _hash: int = field(init=False, compare=False)
    _may_vanish: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash(self.terms))
        may_vanish = any(isinstance(name, MayBeZero) for name in symbols_in(self))
        object.__setattr__(self, "_may_vanish", may_vanish)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        """Another process hashes the names differently."""
        return Expr, (self.terms,)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if isinstance(other, _KINDS_OF_DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _times(self, other) if isinstance(other, _KINDS_OF_DIM) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return 0 if other == 0 else _opaque(Opaque("floordiv", other, self))

    def __str__(self) -> str:
        parts = [
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ")

    __repr__ = __str__


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, int]
"""The values of named sizes."""
_KINDS_OF_DIM = (int, Expr, Integral)
_Result = TypeVar("_Result")


def _may_vanish(dim: Dim) -> bool:
    return isinstance(dim, Expr) and dim._may_vanish


def _remembered(function: Callable[[Dim, Dim], _Result]) -> Callable[[Dim, Dim], _Result]:
    """A graph has few distinct sizes, and does the same arithmetic on them for every node."""
    cached = lru_cache(maxsize=1 << 14, typed=True)(function)

    @wraps(function)
    def calculate(left: Dim, right: Dim) -> _Result:
        # The cache would take a MayBeZero for a plain name.
        return (function if _may_vanish(left) or _may_vanish(right) else cached)(left, right)

    return calculate


@_remembered
def _sum(left: Dim, right: Dim) -> Dim:
    return polynomial([*_terms(left), *_terms(right)])


@_remembered
def _times(left: Dim, right: Dim) -> Dim:
    return polynomial((m + n, a * b) for m, a in _terms(left) for n, b in _terms(right))


@_remembered
def _floor(left: Dim, right: Dim) -> Dim:
    exact = divide(left, right)
    return _opaque(Opaque("floordiv", left, right)) if exact is None else exact


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), int(dim)),) if dim else ()


def _opaque(call: Opaque) -> Expr:
    return Expr((((call,), 1),))


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of these terms, in normal form."""
    total: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        total[tuple(sorted(monomial, key=str))] += factor
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total[()]
    # Degree, then names: an order that multiplication keeps, which long division needs.
    kept.sort(key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))
    return Expr(tuple(kept))


class MayBeZero(str):
    """The name of a size that may be 0, as a decoder's cache is at first. Others are at least 1."""


def symbol(name: str) -> Expr:
    return Expr((((name,), 1),))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(cast(Iterable[int], dims))


def minimum(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return _opaque(Opaque("min", left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    return -minimum(-left, -right)


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient if it is exact for every value of the symbols, else None."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    return _long_division(dividend, divisor)


@_remembered
def _long_division(dividend: Dim, divisor: Dim) -> Dim | None:
    lead, lead_factor = _terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, factor = _terms(dividend)[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        rest = tuple((Counter(monomial) - Counter(lead)).elements())
        term = polynomial([(rest, factor // lead_factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def common_divisor(left: Dim, right: Dim) -> Dim:
    """A large size that divides both: the greatest, if they are monomials."""
    if divide(left, right) is not None:
        return right
    if divide(right, left) is not None:
        return left
    terms = _terms(left) + _terms(right)
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    return polynomial([(tuple(shared.elements()), math.gcd(*(factor for _, factor in terms)))])


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Replace the symbols that `sizes` names; others stay."""
    if not isinstance(dim, Expr):
        return dim
    if Expr not in map(type, sizes.values()):
        with suppress(KeyError):  # Numbers alone are much faster than polynomials.
            return evaluate(dim, cast("Mapping[str, int]", sizes))
    bindings = tuple(sizes.items())
    value = _substituted(dim, bindings)
    if isinstance(value, Expr) and any(map(_may_vanish, (dim, *sizes.values()))):
        return _substituted.__wrapped__(dim, bindings)  # The cache takes a MayBeZero for a str.
    return value


_Bindings: TypeAlias = tuple[tuple[str, Dim], ...]


@lru_cache(maxsize=1 << 14)
def _substituted(dim: Dim, bindings: _Bindings) -> Dim:
    """Cached, since a program has few distinct sizes and a device binds them for every node."""
    total: Dim = 0
    for monomial, factor in _terms(dim):
        total = total + factor * product(_substituted_atom(atom, bindings) for atom in monomial)
    return total if isinstance(total, Expr) else int(total)


def _substituted_atom(atom: str | Opaque, bindings: _Bindings) -> Dim:
    if isinstance(atom, str):
        return dict(bindings).get(atom, symbol(atom))
    left, right = _substituted(atom.left, bindings), _substituted(atom.right, bindings)
    return minimum(left, right) if atom.function == "min" else left // right


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms:
        for atom in monomial:
            if isinstance(atom, str):
                if atom not in sizes:
                    raise KeyError(f"the size {atom} is not bound")
                factor *= sizes[atom]
            else:
                left, right = evaluate(atom.left, sizes), evaluate(atom.right, sizes)
                factor *= min(left, right) if atom.function == "min" else left // right
        total += factor
    return int(total)


def concrete(shape: Sequence[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    if Expr not in map(type, shape):
        return cast(tuple[int, ...], tuple(shape))
    return tuple(evaluate(dim, sizes) for dim in shape)


def symbols_in(dim: Dim) -> Iterator[str]:
    """The names that a size mentions, some of them more than once."""
    for monomial, _ in _terms(dim):
        for atom in monomial:
            if isinstance(atom, str):
                yield atom
            else:
                yield from symbols_in(atom.left)
                yield from symbols_in(atom.right)


def symbol_name(dim: Dim) -> str | None:
    """The name, if `dim` is one bare symbol."""
    match _terms(dim):
        case (((str(name),), 1),):
            return name
    return None


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved, with every named size at its least."""
    terms = _terms(dim)
    grows = all(
        factor > 0 and all(isinstance(atom, str) for atom in monomial)
        for monomial, factor in terms
        if monomial
    )
    least = (n for monomial, n in terms if not any(isinstance(a, MayBeZero) for a in monomial))
    return grows and sum(least) >= 0


def format_shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"
