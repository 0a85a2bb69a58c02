"""The choices by position that lead to an expression or a statement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Expr, when
from axloom.ir.index import Index, Var, variables_of


@dataclass(frozen=True)
class Guard:
    """One side of a choice: where every condition is >= 0, or else where one is not."""

    conditions: tuple[Index, ...]
    holds: bool = True

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*map(variables_of, self.conditions))


Guards: TypeAlias = tuple[Guard, ...]


def within(guards: Guards, inside: Expr, outside: Expr) -> Expr:
    """`inside` where the guards lead, and `outside` elsewhere."""
    for guard in reversed(guards):
        inside = when(guard.conditions, *((inside, outside) if guard.holds else (outside, inside)))
    return inside
