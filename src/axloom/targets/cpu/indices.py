"""Index arithmetic as LLVM instructions. Terms are added from the outermost loop inward, so
that the partial sums can be hoisted out of the inner loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce

from axloom.ir.expr import Lookup
from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Monomial,
    Quotient,
    Var,
    bounds_of,
    from_terms,
    is_nonnegative,
    nested_atoms,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.targets.cpu.function import LlvmFunction, Value, constant, constants


@dataclass(frozen=True)
class Lanes:
    """The vector loop being written."""

    var: Var
    width: int
    count: Index | None = None
    """The number of active lanes, or None unless the active lanes are the first ones."""


class IndexEmitter:
    """Takes indices in which the variables of unrolled loops have been replaced by constants."""

    def __init__(self, function: LlvmFunction, look_up: Callable[[Lookup], Value]) -> None:
        self._f, self._look_up = function, look_up
        self.values: dict[Atom, Value] = {}
        """The value of each symbol, and the counter of each open loop."""
        self.lanes: Lanes | None = None
        self.known: tuple[Index, ...] = ()
        """Conditions that an open loop's end has settled, though no bounds could prove them."""

    def varies(self, index: Index) -> bool:
        return self.lanes is not None and self.lanes.var in variables_of(index)

    def split(self, index: Index) -> tuple[Index, Index]:
        """The terms that are the same in every lane, and the rest."""
        if not self.varies(index):
            return index, 0
        varying = from_terms(t for t in terms_of(index) if any(map(self.varies, t[0])))
        return index - varying, varying

    def value(self, index: Index) -> Value:
        """`index` as an i64, or a vector of them."""
        value = self.narrowest(index)
        return self._f.convert("sext", value, "i64") if value.element == "i32" else value

    def low_half(self, index: Index) -> Value:
        """`index` as an i32, wrapping around. The terms wrap too, so no vector of i64 is needed."""
        return self._sum(index, "i32")

    def terms(self, terms: Iterable[tuple[Monomial, int]], element: str = "i64") -> list[Value]:
        """The value of each term: those of outer loops first, and the constant last."""
        values, last = [], []
        for monomial, coefficient in terms:
            if not monomial:
                last.append(constant(coefficient, element))
                continue
            factors = [self._atom(atom, element) for atom in monomial]
            factors.sort(key=_placement)
            if coefficient != 1:
                factors.insert(0, constant(coefficient, element))
            values.append(self._folded("mul", factors))
        return sorted(values, key=_placement) + last

    def holds(self, conditions: Iterable[Index]) -> Value | None:
        """A mask of the lanes where every condition is >= 0, or None if that always holds."""
        masks = [self._holds(c) for c in conditions if not is_nonnegative(c)]
        return self._folded("and", sorted(masks, key=_placement)) if masks else None

    def _holds(self, condition: Index) -> Value:
        f, lanes = self._f, self.lanes
        if condition in self.known:
            return constant(1, "i1")  # Its branch stays, so that no load is hoisted out of that.
        if lanes and self.varies(condition) and not self.varies(condition // lanes.var.extent):
            condition = condition // lanes.var.extent
        step = stride_along(condition, lanes.var) if lanes else None
        if lanes and isinstance(step, int) and step:
            # Clamped, the first lane's value fits the narrow type that compares fastest.
            first = self.value(substitute(condition, {lanes.var: 0}))
            if (reach := abs(step) * lanes.width) < 2**30:
                first = f.intrinsic("smin", first, constant(reach, "i64"))
                first = f.intrinsic("smax", first, constant(-reach, "i64"))
                falls = constants([-step * lane for lane in range(lanes.width)], "i32")
                return f.binary("icmp sge", f.convert("trunc", first, "i32"), falls)
        value = self.narrowest(condition)
        return f.binary("icmp sge", value, constant(0, value.element))

    def narrowest(self, index: Index) -> Value:
        """Like `value`, but a vector has 32 bits a lane where that is proved to be enough."""
        return self._sum(index, "i32" if self.varies(index) and _fits_32_bits(index) else "i64")

    def _sum(self, index: Index, element: str) -> Value:
        return self._folded("add", self.terms(terms_of(index), element) or [constant(0, element)])

    def _folded(self, op: str, values: list[Value]) -> Value:
        return reduce(partial(self._f.binary, op), values)

    def _atom(self, atom: Atom, element: str) -> Value:
        f = self._f
        if self.lanes and atom is self.lanes.var:
            width = self.lanes.width
            return constants(range(width), element) if width > 1 else constant(0, element)
        if isinstance(atom, (Quotient, Minimum)):
            own = "i32" if self.varies(atom) and _fits_32_bits(atom) else "i64"
            left, right = (self._sum(operand, own) for operand in atom.operands)
            if isinstance(atom, Minimum):
                value = f.intrinsic("smin", left, right)
            else:
                value = self._divide(atom, left, right)
        else:
            value = self._look_up(atom) if isinstance(atom, Lookup) else self.values[atom]
        if value.element == element:
            return value
        return f.convert("trunc" if element == "i32" else "sext", value, element)

    def _divide(self, atom: Atom, numerator: Value, divisor: Value) -> Value:
        f, element, known = self._f, numerator.element, atom.operands[1]
        if isinstance(known, int) and known & (known - 1) == 0:
            return f.binary("ashr", numerator, constant(known.bit_length() - 1, element))
        if not isinstance(known, int):
            # A size may be 0, and the division may be hoisted above the loop that 0 would skip.
            divisor = f.intrinsic("smax", divisor, constant(1, element))
        if is_nonnegative(atom.operands[0]):
            return f.binary("udiv", numerator, divisor)
        sign = f.binary("ashr", numerator, constant(int(element[1:]) - 1, element))
        return f.binary("xor", f.binary("udiv", f.binary("xor", numerator, sign), divisor), sign)


_placement = operator.attrgetter("depth", "width")


def _fits_32_bits(index: Index) -> bool:
    parts = [index, *(operand for atom in nested_atoms(index) for operand in atom.operands)]
    return all(isinstance(b, int) and abs(b) < 2**30 for part in parts for b in bounds_of(part))
