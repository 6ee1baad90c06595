"""Polynomials with whole coefficients, such as `i * m + j`, for reasoning about subscripts."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The names that are multiplied, in sorted order. It is empty for the constant term.
Product = tuple[str, ...]


@dataclass(frozen=True)
class Polynomial:
    # Each product with its coefficient, the highest degree first.
    terms: tuple[tuple[Product, int], ...] = ()

    @staticmethod
    def of(value: "Polynomial | int | str") -> "Polynomial":
        if isinstance(value, Polynomial):
            return value
        return _sum([((value,), 1)] if isinstance(value, str) else [((), value)])

    @property
    def names(self) -> set[str]:
        return {name for product, _ in self.terms for name in product}

    @property
    def constant(self) -> int:
        return dict(self.terms).get((), 0)

    @property
    def degree(self) -> int:
        return len(self.terms[0][0]) if self.terms else 0

    @property
    def subtracted(self) -> "Polynomial":
        """Of `n - 2 * r + 1`, it is `2 * r`."""
        return -_sum(term for term in self.terms if term[1] < 0)

    @property
    def is_a_name(self) -> bool:
        return any(self == Polynomial.of(name) for name in self.names)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return _sum([*self.terms, *Polynomial.of(other).terms])

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        right = Polynomial.of(other).terms
        return _sum((p + q, a * b) for p, a in self.terms for q, b in right)

    def __divmod__(self, divisor: "Polynomial") -> tuple["Polynomial", "Polynomial"]:
        """Long division. A term stays in the rest unless it divides exactly."""
        first, factor = divisor.terms[0]
        for product, coefficient in self.terms:
            if Counter(first) <= Counter(product) and coefficient % factor == 0:
                others = Counter(product) - Counter(first)
                step = _sum([(tuple(others.elements()), coefficient // factor)])
                quotient, rest = divmod(self - step * divisor, divisor)
                return step + quotient, rest
        return Polynomial(), self

    def coefficient(self, name: str) -> "Polynomial":
        return divmod(self, Polynomial.of(name))[0]

    def at(self, values: Mapping[str, int]) -> int:
        """A name without a value counts as 1."""
        return sum(c * math.prod(values.get(name, 1) for name in p) for p, c in self.terms)

    def is_at_least(self, other: "Polynomial | int") -> bool:
        """Whether that is sure to hold, given that each name is at least 1."""
        # With 1 + x in place of each name x, it is enough that no coefficient is negative.
        shifted = Polynomial()
        for product, coefficient in (self - other).terms:
            shifted += product_of(Polynomial.of(name) + 1 for name in product) * coefficient
        return all(coefficient > 0 for _, coefficient in shifted.terms)

    def __str__(self) -> str:
        text = ""
        for product, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            factors = list(product)
            if abs(coefficient) != 1 or not product:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip() or "0"


def product_of(factors: Iterable[Polynomial | int | str]) -> Polynomial:
    result = Polynomial.of(1)
    for factor in factors:
        result *= Polynomial.of(factor)
    return result


def greatest(candidates: Iterable[Polynomial]) -> list[Polynomial]:
    """Those that no other is sure to reach. Of `n`, `n - 1` and `m`, they are `n` and `m`."""
    different = list(dict.fromkeys(candidates))
    return [x for x in different if not any(y != x and y.is_at_least(x) for y in different)]


def _sum(terms: Iterable[tuple[Product, int]]) -> Polynomial:
    total: Counter[Product] = Counter()
    for product, coefficient in terms:
        total[tuple(sorted(product))] += coefficient
    order = sorted(total, key=lambda product: (len(product), product), reverse=True)
    return Polynomial(tuple((product, total[product]) for product in order if total[product]))
