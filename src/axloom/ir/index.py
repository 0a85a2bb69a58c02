"""Sizes and indices: integer polynomials over loop variables and symbolic sizes.

A constant is a plain `int`. Everything else is simplified to one normal form as it is built, so
two indices that compare equal are proved to have the same value:

    (i * 8 + j) // 8   =>   i        if j runs over range(8)
    x // n * n + x % n =>   x        because x % n is stored as x - n * (x // n)

A polynomial is a sum of terms, and a term is an integer times a product of *atoms*: loop
variables, symbols, quotients and minimums. Divisors must be positive.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

Index: TypeAlias = "int | Symbolic"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Bounds: TypeAlias = "tuple[Index | None, Index | None]"

_serials = itertools.count()
_serial = operator.attrgetter("serial")
# Passes repeat the same few operations on the same indices, and interned keys are cheap to hash.
_remembered = lru_cache(maxsize=1 << 14)
_live: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Interned(type):
    """Hash-consing: equal constructor arguments give the same object, so `==` is just `is`.

    The class's `identity` method turns the arguments into a key, or into None to opt out.
    """

    def __call__(cls, *args: Any) -> Any:
        key = cls.identity(*args)  # type: ignore[attr-defined]
        if key is None:
            return super().__call__(*args)
        found = _live.get((cls, key))
        if found is None:
            with _lock:
                found = _live.setdefault((cls, key), super().__call__(*args))
        return found


class Symbolic(metaclass=Interned):
    """An index that is not a constant."""

    terms: Terms

    @staticmethod
    def identity(*args: Any) -> object:
        return args

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[atom.variables for atoms, _ in self.terms for atom in atoms])

    @cached_property
    def bounds(self) -> Bounds:
        """The least and the greatest value, free of loop variables. None if unknown."""
        return _with_remainders(self, _polynomial_bounds(self.terms))

    @cached_property
    def nested_atoms(self) -> tuple[Atom, ...]:
        return tuple(
            found
            for atom in atoms_of(self)
            for found in (atom, *itertools.chain(*map(nested_atoms, atom.operands)))
        )

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, int) else _subtract(self, other)

    def __rsub__(self, other: Index) -> Index:
        return _subtract(other, self)

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - other * (self // other)

    def __rmod__(self, other: Index) -> Index:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return format_index(self, repr)


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Symbolic):
    """A polynomial in normal form. Only `from_terms` makes one."""

    terms: Terms


class Atom(Symbolic):
    """A factor of a term. Terms and their factors are sorted by `serial`, the order of creation."""

    serial: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "serial", next(_serials))

    @property
    def terms(self) -> Terms:  # type: ignore[override]
        return (((self,), 1),)

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    def rebuilt(self, *operands: Index) -> Index:
        """The same operation on other operands, simplified."""
        return self

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*map(variables_of, self.operands))

    @property
    def least(self) -> float:
        """A numeric lower bound, for an atom that has no loop variables."""
        return -math.inf


@dataclass(frozen=True, eq=False, repr=False)
class Var(Atom):
    """A loop variable that runs over `range(extent)`. Compared by identity, never by name."""

    name: str
    extent: Index

    @staticmethod
    def identity(*args: Any) -> None:
        return None

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset((self,))

    @cached_property
    def bounds(self) -> Bounds:
        return 0, self.extent - 1

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """An integer, usually a size, that is known only at run time. Compared by identity."""

    name: str
    hint: int
    """The example value to plan for. It steers choices of speed, never what is legal."""
    minimum: int | None = 1

    @staticmethod
    def identity(*args: Any) -> None:
        return None

    @property
    def least(self) -> float:
        return -math.inf if self.minimum is None else self.minimum

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Quotient(Atom):
    """`numerator // divisor`, rounded down."""

    numerator: Index
    divisor: Index

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.numerator, self.divisor

    def rebuilt(self, *operands: Index) -> Index:
        return operands[0] // operands[1]

    @cached_property
    def bounds(self) -> Bounds:
        if variables_of(self.divisor):
            return None, None
        low, high = (None if b is None else b // self.divisor for b in bounds_of(self.numerator))
        return low, high

    @property
    def least(self) -> float:
        low = _least(self.numerator)
        if low == -math.inf:
            return low
        return low // self.divisor if isinstance(self.divisor, int) else min(low, 0)


@dataclass(frozen=True, eq=False, repr=False)
class Minimum(Atom):
    left: Index
    right: Index

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.left, self.right

    def rebuilt(self, *operands: Index) -> Index:
        return minimum(*operands)

    @cached_property
    def bounds(self) -> Bounds:
        (low_a, high_a), (low_b, high_b) = bounds_of(self.left), bounds_of(self.right)
        low = None if low_a is None or low_b is None else minimum(low_a, low_b)
        if high_a is None or high_b is None:
            return low, high_b if high_a is None else high_a
        return low, minimum(high_a, high_b)

    @property
    def least(self) -> float:
        return min(_least(self.left), _least(self.right))


def terms_of(index: Index) -> Terms:
    if isinstance(index, int):
        return (((), index),) if index else ()
    return index.terms


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Index:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, coefficient = kept[0]
        if not monomial:
            return coefficient
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    kept.sort(key=_term_order)
    return Sum(tuple(kept))


def _term_order(term: tuple[Monomial, int]) -> tuple[int, ...]:
    return (term[0][0].serial,) if len(term[0]) == 1 else tuple(map(_serial, term[0]))


def atoms_of(index: Index) -> Iterator[Atom]:
    """The top-level atoms, without those inside a quotient or a minimum."""
    return (atom for monomial, _ in terms_of(index) for atom in monomial)


def nested_atoms(index: Index) -> tuple[Atom, ...]:
    return () if isinstance(index, int) else index.nested_atoms


def variables_of(index: Index) -> frozenset[Var]:
    return frozenset() if isinstance(index, int) else index.variables


def bounds_of(index: Index) -> Bounds:
    if isinstance(index, int) or not index.variables:
        return index, index
    return index.bounds


@_remembered
def is_nonnegative(index: Index) -> bool:
    """True if `index >= 0` is proved. False means only that no proof was found."""
    low = bounds_of(index)[0]
    return low is not None and _least(low) >= 0


@_remembered
def is_within(index: Index, extent: Index) -> bool:
    """True only if `0 <= index < extent` is proved."""
    return is_nonnegative(index) and is_nonnegative(extent - 1 - index)


def minimum(left: Index, right: Index) -> Index:
    if is_nonnegative(right - left):
        return left
    if is_nonnegative(left - right):
        return right
    return Minimum(left, right)


def maximum(left: Index, right: Index) -> Index:
    return -minimum(-left, -right)


def ceil_div(numerator: Index, divisor: Index) -> Index:
    return (numerator + divisor - 1) // divisor


def next_power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def dot(indices: Iterable[Index], strides: Iterable[Index]) -> Index:
    terms: list[tuple[Monomial, int]] = []
    for index, stride in zip(indices, strides, strict=True):
        if isinstance(stride, int):
            terms += [(atoms, count * stride) for atoms, count in terms_of(index)]
        else:
            terms += terms_of(index * stride)
    return from_terms(terms)


def dense_strides(shape: Iterable[Index]) -> tuple[Index, ...]:
    """Row-major strides."""
    extents = list(shape)
    return tuple(product(extents[axis + 1 :]) for axis in range(len(extents)))


def unflatten(flat: Index, shape: Iterable[Index]) -> tuple[Index, ...]:
    """The position in `shape` of row-major element number `flat`, which must be in bounds."""
    extents = list(shape)
    if 0 in extents:
        return (0,) * len(extents)
    quotients = [flat // stride for stride in dense_strides(extents)]
    return tuple(
        0 if extent == 1 else inner - outer * extent
        for outer, inner, extent in zip([0, *quotients], quotients, extents)
    )


@_remembered
def stride_along(index: Index, variable: Var) -> Index | None:
    """How far `index` moves for each step of `variable`, or None if that varies."""
    steps = []
    for monomial, coefficient in terms_of(index):
        moving = [atom for atom in monomial if variable in atom.variables]
        if moving == [variable]:
            steps.append((tuple(atom for atom in monomial if atom is not variable), coefficient))
        elif moving:
            return None
    return from_terms(steps)


def map_atoms(index: Index, replace: Callable[[Atom], Index]) -> Index:
    if isinstance(index, int):
        return index
    if isinstance(index, Atom):
        return replace(index)
    terms: list[tuple[Monomial, int]] = []
    is_changed = False
    for monomial, coefficient in index.terms:
        factors = (replace(monomial[0]),) if len(monomial) == 1 else tuple(map(replace, monomial))
        if factors == monomial:
            terms.append((monomial, coefficient))
            continue
        is_changed = True
        for atoms, count in terms_of(factors[0] if len(factors) == 1 else product(factors)):
            terms.append((atoms, count * coefficient))
    return from_terms(terms) if is_changed else index


def evaluate(index: Index, value_of: Callable[[Atom], Any]) -> Any:
    """The value of `index`, given those of its variables, symbols and lookups (ints or arrays)."""
    total: Any = 0
    for monomial, coefficient in terms_of(index):
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Quotient | Minimum):
                left, right = (evaluate(operand, value_of) for operand in atom.operands)
                if isinstance(atom, Quotient):
                    term = term * (left // (right + (right == 0)))
                else:
                    term = term * (right + (left - right) * (left < right))
            else:
                term = term * value_of(atom)
        total = total + term
    return total


def size_value(size: Index, sizes: Mapping[Any, int]) -> int:
    """A size at run time, given the value of each symbol."""
    return size if isinstance(size, int) else int(evaluate(size, sizes.__getitem__))


def size_values(size: Index, sizes: Mapping[Any, Any]) -> Sequence[int]:
    """Like `size_value`, but a symbol may have many values, in a NumPy array of Python's ints."""
    values = evaluate(size, sizes.__getitem__)
    return values if getattr(values, "ndim", 0) else (int(values),)


def hint(size: Index) -> int:
    """The value of a size at its symbols' hints. Use it to estimate costs, never for legality."""
    if isinstance(size, int):
        return size
    return int(evaluate(size, lambda atom: atom.hint if isinstance(atom, Symbol) else 0))


def format_index(index: Index, name: Callable[[Atom], str]) -> str:
    """The index as text, which does not depend on the order in which its atoms were made."""
    if isinstance(index, int | Var):
        return str(index) if isinstance(index, int) else name(index)

    def operand(part: Index) -> str:
        text = format_index(part, name)
        return text if text.isalnum() else f"({text})"

    def factor(atom: Atom) -> str:
        if isinstance(atom, Minimum):
            return f"min({format_index(atom.left, name)}, {format_index(atom.right, name)})"
        if isinstance(atom, Quotient):
            return f"({operand(atom.numerator)} // {operand(atom.divisor)})"
        return name(atom)

    index, remainders = _without_remainders(index)
    terms = [(sorted(map(factor, atoms)), count) for atoms, count in terms_of(index)]
    for quotient, count in remainders:
        text = f"{operand(quotient.numerator)} % {quotient.divisor}"
        is_alone = not terms and len(remainders) == count == 1
        terms.append(([text if is_alone else f"({text})"], count))
    return polynomial_text(terms, "*")


def _without_remainders(index: Index) -> tuple[Index, list[tuple[Quotient, int]]]:
    """Take each `k * (x % n)` out of `index`. Returns the rest, and the pairs (`x // n`, k)."""
    found = []
    for quotient, scale, remainder in _remainders_in(index):
        rest = index - remainder * scale
        if len(terms_of(rest)) + 1 < len(terms_of(index)):
            index = rest
            found.append((quotient, scale))
    return index, found


def _remainders_in(index: Index) -> Iterator[tuple[Quotient, int, Index]]:
    """For each term that may come from `k * (x % n)` with a constant n: `x // n`, k and `x % n`."""
    for monomial, coefficient in terms_of(index):
        match monomial:
            case (Quotient(divisor=int(divisor)) as quotient,) if coefficient % divisor == 0:
                yield quotient, -coefficient // divisor, quotient.numerator - quotient * divisor


@_remembered
def _add(left: Index, right: Index) -> Index:
    return from_terms((*terms_of(left), *terms_of(right)))


@_remembered
def _subtract(left: Index, right: Index) -> Index:
    return from_terms([*terms_of(left), *[(atoms, -count) for atoms, count in terms_of(right)]])


@_remembered
def _multiply(left: Symbolic, right: Index) -> Index:
    if isinstance(right, int):
        return from_terms([(atoms, count * right) for atoms, count in left.terms])
    return from_terms(
        (tuple(sorted(m + n, key=_serial)), c * d)
        for m, c in terms_of(left)
        for n, d in terms_of(right)
    )


def _least(size: Index) -> float:
    """A numeric lower bound of an index that has no loop variables."""
    if isinstance(size, int):
        return size
    total: float = 0  # An int while it is finite: a float would round large constants.
    for monomial, coefficient in terms_of(size):
        lows = [atom.least for atom in monomial]
        if monomial and (coefficient < 0 or (len(lows) > 1 and min(lows) < 0)):
            return _least_of_negated_minimum(size)
        total += coefficient * math.prod(lows)
    return total


def _least_of_negated_minimum(size: Index) -> float:
    """`x - min(a, b)` is at least `x - a` and `x - b`. A maximum is stored in this form."""
    for monomial, coefficient in terms_of(size):
        if coefficient < 0 and len(monomial) == 1 and isinstance(monomial[0], Minimum):
            rest = size - monomial[0] * coefficient
            return max(_least(rest + side * coefficient) for side in monomial[0].operands)
    return -math.inf


def _polynomial_bounds(terms: Terms) -> Bounds:
    """Interval arithmetic, term by term."""
    totals: list[Index | None] = [0, 0]
    for monomial, coefficient in terms:
        moving = [atom for atom in monomial if atom.variables]
        scale = (
            1 if len(moving) == len(monomial) else product(a for a in monomial if not a.variables)
        )
        ends: Bounds = (1, 1)
        if len(moving) > 1 or (moving and _least(scale) < 0):
            return None, None
        if moving:
            ends = moving[0].bounds
        for side, end in enumerate(ends if coefficient > 0 else ends[::-1]):
            total = totals[side]
            totals[side] = (
                None if total is None or end is None else total + end * scale * coefficient
            )
    return totals[0], totals[1]


def _with_remainders(index: Symbolic, plain: Bounds) -> Bounds:
    """Tighten the `plain` bounds of `k * (x % n) + rest`, whose terms hide that `x % n < n`."""
    for quotient, scale, remainder in _remainders_in(index):
        rest, divisor = index - remainder * scale, quotient.divisor
        assert isinstance(divisor, int)
        if quotient.variables and set(atoms_of(rest)) < set(atoms_of(index)).difference([quotient]):
            (low, high), reach = bounds_of(rest), scale * (divisor - 1)
            low = None if low is None else low + min(reach, 0)
            high = None if high is None else high + max(reach, 0)
            return _tighter(plain[0], low, 1), _tighter(plain[1], high, -1)
    return plain


def _tighter(bound: Index | None, other: Index | None, inwards: int) -> Index | None:
    """The tighter of two lower (`inwards` = 1) or upper (-1) bounds; `other` if in doubt."""
    if bound is None or other is None:
        return other if bound is None else bound
    return bound if _least((bound - other) * inwards) >= 0 else other


def _split_multiples(index: Index, unit: tuple[Monomial, int]) -> Index:
    """The sum of the terms that `unit` divides, each divided by it."""
    multiples = []
    for monomial, coefficient in terms_of(index):
        rest = list(monomial)
        for atom in unit[0]:
            if atom not in rest:
                break
            rest.remove(atom)
        else:
            if coefficient % unit[1] == 0 or not monomial:
                multiples.append((tuple(rest), coefficient // unit[1]))
    return from_terms(multiples)


@_remembered
def _divide(numerator: Index, divisor: Index) -> Index:
    """Floor division. It makes a `Quotient` only of the part that cannot be divided exactly."""
    if isinstance(divisor, int):
        if divisor <= 0:
            raise ValueError(f"an index may only be divided by a positive size, not {divisor}")
        if divisor == 1 or isinstance(numerator, int):
            return numerator if isinstance(numerator, Symbolic) else numerator // divisor
    leading = max(terms_of(divisor), key=lambda term: len(term[0]))
    whole = _split_multiples(numerator, leading)
    rest = numerator - whole * divisor
    if rest == 0 or is_within(rest, divisor):
        return whole
    if is_within(rest + divisor, divisor):
        return whole - 1
    if len(terms_of(divisor)) > 1:
        simpler = len(terms_of(rest)) < len(terms_of(numerator))
        return whole + Quotient(rest, divisor) if simpler else Quotient(numerator, divisor)
    if isinstance(rest, Quotient):
        return whole + rest.numerator // (rest.divisor * divisor)
    # Cancel a common factor: (8a + b) // 32 is a // 4 if 0 <= b < 8.
    for monomial, coefficient in sorted(terms_of(rest), key=lambda term: -abs(term[1])):
        common = tuple(dict.fromkeys(a for a in leading[0] if a in monomial))
        unit = (common, math.gcd(coefficient, leading[1]))
        step = from_terms([unit])
        if monomial and step not in (1, divisor):
            steps = _split_multiples(rest, unit)
            if is_within(rest - steps * step, step):
                return whole + steps // _split_multiples(divisor, unit)
    return whole + Quotient(rest, divisor)


def polynomial_text(terms: Iterable[tuple[Sequence[str], int]], times: str) -> str:
    """Format (factors, coefficient) terms, largest coefficient first and the constant last."""
    parts = []
    for factors, coefficient in terms:
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        body = times.join([*scale, *factors])
        parts.append((not factors, -abs(coefficient), body, coefficient < 0))
    text = "".join(f" {'-' if minus else '+'} {body}" for *_, body, minus in sorted(parts))
    return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"
