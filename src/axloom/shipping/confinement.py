"""Keep every read and write of an untrusted operation inside its tensor.

x[i - 1] where i >= 1      proved, and left as it is
table[i], for i < n        proved if n <= len(table), which each call then checks
x[i // 4 - i // 16 * 4]    repeats every 16 points, so trying those proves it
x[i * i % 7 + j * j]       not proved: checked as the kernel runs
x[i + 1], for i < len(x)   refused
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from axloom.errors import ModelFileError
from axloom.ir.bounds import is_proved_within, survey
from axloom.ir.expr import (
    Call,
    Expr,
    Guard,
    Guards,
    IndexValue,
    Lookup,
    Read,
    When,
    gather,
    index_value,
    is_size,
    lookup,
    lookups_in,
    walk,
    when,
)
from axloom.ir.graph import Compute, Scatter
from axloom.ir.index import (
    Index,
    Quotient,
    Var,
    ceil_div,
    from_terms,
    hint,
    is_nonnegative,
    is_within,
    nested_atoms,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, substitute
from axloom.shipping.fields import expect

_MOST_COPIES = 16
"""How far an operation's expressions may multiply. Each side of a choice gets its own copy."""
_MOST_SURVEYED_LOOPS = 12
_SHORT, _LONGEST_PERIOD = 1 << 12, 1 << 16


class Assumptions:
    """Size expressions that the proofs take to be >= 0, which holds at the sizes planned for."""

    def __init__(self) -> None:
        self.sizes: dict[Index, None] = {}

    def add(self, size: Index) -> None:
        expect(is_size(size), "a divisor that varies may not be positive")
        expect(hint(size) >= 0, "a size or a divisor is not positive")
        if not is_nonnegative(size):
            self.sizes[size] = None

    def at_most(self, left: Index, right: Index) -> bool:
        self.add(right - left)
        return True


class Confinement:
    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._done: dict[tuple[Expr, Guards], Expr] = {}
        self._most_visits = 0

    def confined(self, node: Compute) -> Compute:
        self._done.clear()
        self._most_visits = _MOST_COPIES * (len(walk(node.expressions)) + 64)
        is_scatter, shape = isinstance(node, Scatter), node.result.shape
        has_no_points = any(axis.extent == 0 for axis in node.inner_axes)
        # `simplify` drops the expressions of an empty loop.
        if 0 in shape or (has_no_points and not is_scatter):
            return node
        node = replace(node, bodies=tuple(self._expr(body, ()) for body in node.bodies))
        if isinstance(node, Scatter) and not has_no_points:
            at = self._inside(node.at, shape, ())
            node = replace(node, at=at, value=self._expr(node.value, ()))
        return node

    def _expr(self, expr: Expr, guards: Guards) -> Expr:
        if (expr, guards) not in self._done:
            expect(len(self._done) < self._most_visits, "it has too many nested choices")
            self._done[expr, guards] = self._rebuilt(expr, guards)
        return self._done[expr, guards]

    def _rebuilt(self, expr: Expr, guards: Guards) -> Expr:
        if isinstance(expr, Read):
            at = self._inside(expr.at, expr.tensor.shape, guards)
            return expr if at == expr.at else gather(expr.tensor, at)
        if isinstance(expr, IndexValue):
            return index_value(*self._looked_up(expr.indices, guards))
        if isinstance(expr, When):
            sides = [
                self._expr(side, (*guards, Guard(expr.conditions, holds)))
                for side, holds in zip(expr.operands, (True, False))
            ]
            return when(self._looked_up(expr.conditions, guards), *sides)
        if isinstance(expr, Call):
            return Call(expr.op, tuple([self._expr(a, guards) for a in expr.args]), expr.dtype)
        return expr

    def _looked_up(self, indices: tuple[Index, ...], guards: Guards) -> tuple[Index, ...]:
        """The indices, with the reads inside their lookups confined too."""
        found = {f: Lookup(self._expr(f.value, guards), f.extent) for f in lookups_in(indices)}
        return Rewriter(found).indices(indices) if found else indices

    def _inside(
        self, at: tuple[Index, ...], shape: Sequence[Index], guards: Guards
    ) -> tuple[Index, ...]:
        return tuple(
            index if self._is_proved(given, extent, guards) else lookup(index_value(index), extent)
            for given, index, extent in zip(at, self._looked_up(at, guards), shape, strict=True)
        )

    def _is_proved(self, index: Index, extent: Index, guards: Guards) -> bool:
        # A lookup is checked at run time, so a proof may treat it as a loop over its extent.
        loops = {each: Var("found", each.extent) for each in lookups_in([index])}
        index = substitute(index, loops) if loops else index
        if is_within(index, extent):
            return True
        # A guard that depends on data proves nothing, and may keep a read from ever happening.
        known = tuple(guard for guard in guards if not any(lookups_in(guard.conditions)))
        if is_proved_within(index, extent, known, self._assumptions):
            return True
        variables = variables_of(index).union(*(guard.variables for guard in guards))
        if loops or known != guards or len(variables) > _MOST_SURVEYED_LOOPS:
            return False
        seen = survey(index, extent, guards)
        for position in seen.reached or ():
            if not 0 <= position < hint(extent):
                raise ModelFileError(f"an index reaches {position}, on an axis of {hint(extent)}")
        return seen.is_complete or is_within(_loosened(index, guards), extent)


def _loosened(index: Index, guards: Guards) -> Index:
    """A simpler index that takes every value of this one. The terms in short loops become one loop
    over the range that they are seen to reach. A long loop is first split at its period.

    Folding views together gives such indices, and a rounded model's views have been folded.
    """
    quotients = [atom for atom in nested_atoms(index) if isinstance(atom, Quotient)]
    short = {v for v in variables_of(index) if isinstance(v.extent, int) and v.extent <= _SHORT}
    split: dict[Var, Index] = {}
    for loop in variables_of(index) - short:
        own = (each.divisor for each in quotients if loop in each.variables)
        period = math.lcm(*(divisor for divisor in own if isinstance(divisor, int)))
        if 1 < period <= _LONGEST_PERIOD:
            short.add(within := Var("within", period))
            split[loop] = Var("turn", ceil_div(loop.extent, period)) * period + within
    index = substitute(index, split)
    part = from_terms(term for term in terms_of(index) if variables_of(from_terms([term])) <= short)
    seen = survey(part, 0, tuple(guard for guard in guards if guard.variables <= short))
    if not (seen.is_complete and seen.reached):
        return index
    least, greatest = seen.reached
    return index - part + least + Var("part", greatest - least + 1)
