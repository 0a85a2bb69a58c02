"""Substitution into expressions and indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from axloom.ir.expr import Call, Expr, IndexValue, Lookup, Read, When, index_value, select, when
from axloom.ir.index import Atom, Index, map_atoms


class Rewriter:
    """Rebuilds expressions from the leaves up, visiting each distinct one once.

    `bindings` replaces variables, all at once. `replace` sees every rebuilt expression and
    returns what takes its place, which is not rewritten further.
    """

    def __init__(
        self,
        bindings: Mapping[Any, Index] | None = None,
        replace: Callable[[Expr], Expr] | None = None,
    ) -> None:
        self._atoms: dict[Atom, Index] = dict(bindings or {})
        self._exprs: dict[Expr, Expr] = {}
        self._replace = replace

    def index(self, index: Index) -> Index:
        return map_atoms(index, self._atom)

    def indices(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple([map_atoms(index, self._atom) for index in indices])

    def __call__(self, expr: Expr) -> Expr:
        done = self._exprs.get(expr)
        if done is None:
            done = self._rebuilt(expr)
            self._exprs[expr] = done = self._replace(done) if self._replace else done
        return done

    def _rebuilt(self, expr: Expr) -> Expr:
        if isinstance(expr, Read):
            at = self.indices(expr.at)
            return expr if at == expr.at else Read(expr.tensor, at)
        if isinstance(expr, Call):
            args = tuple([self(arg) for arg in expr.args])
            if args == expr.args:
                return expr
            if expr.op == "cast":
                return args[0].to(expr.dtype)
            return select(*args) if expr.op == "select" else Call(expr.op, args, expr.dtype)
        if isinstance(expr, IndexValue):
            return index_value(self.index(expr.index))
        if isinstance(expr, When):
            return when(self.indices(expr.conditions), self(expr.then), self(expr.otherwise))
        return expr

    def _atom(self, atom: Atom) -> Index:
        done = self._atoms.get(atom)
        if done is None:
            if isinstance(atom, Lookup):
                done = Lookup(self(atom.value), self.index(atom.extent))
            else:
                operands = self.indices(atom.operands)
                done = atom if operands == atom.operands else atom.rebuilt(*operands)
            self._atoms[atom] = done
        return done


def substitute(index: Index, bindings: Mapping[Any, Index]) -> Index:
    return Rewriter(bindings).index(index)
