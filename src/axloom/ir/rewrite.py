"""Substitution into expressions and indices, and the state that copying nodes needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from axloom.ir.expr import (
    Call,
    Expr,
    FiniteOr,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    index_value,
    select,
    when,
)
from axloom.ir.index import Atom, Index, Symbol, Var, map_atoms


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
        self._replace, self._has_bindings = replace, bool(bindings)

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
            at = self.indices(expr.at) if self._has_bindings or expr.children else expr.at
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
        if isinstance(expr, FiniteOr):
            return FiniteOr(self(expr.value), expr.over, self(expr.term))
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


def replacing(replacements: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    """A `replace` function that swaps whole expressions."""
    return lambda expr: replacements.get(expr, expr)


def with_parts(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """`expr`, with other values for some of its parts."""
    return Rewriter(replace=replacing(values))(expr)


def redirecting(
    tensors: Mapping[Tensor, Tensor], at: Callable[[Read], tuple[Index, ...]] = lambda r: r.at
) -> Callable[[Expr], Expr]:
    """A `replace` function that sends reads of these tensors to their replacements, at `at`."""

    def redirected(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in tensors:
            return tensors[expr.tensor][at(expr)]
        return expr

    return redirected


class Copier:
    """Maps the tensors and sizes of some nodes to those of their copies; see `NodeBase.copied`.

    Nodes must be copied in order. A result that `tensors` lacks gets a new tensor there.
    """

    def __init__(
        self,
        tensors: Mapping[Tensor, Tensor],
        sizes: Mapping[Symbol, Index] | None = None,
        rename: Callable[[str], str] = str,
    ) -> None:
        self.tensors, self.sizes, self._rename = dict(tensors), dict(sizes or {}), rename
        self._resize = Rewriter(self.sizes)

    def index(self, size: Index) -> Index:
        return self._resize.index(size)

    def shape_of(self, tensor: Tensor) -> tuple[Index, ...]:
        return self._resize.indices(tensor.shape)

    def define(self, tensor: Tensor) -> Tensor:
        """The copy of a result or a parameter."""
        if tensor not in self.tensors:
            strides = tensor.strides and self._resize.indices(tensor.strides)
            home = tensor.alias_of and self.define(tensor.alias_of)
            name = self._rename(tensor.name)
            self.tensors[tensor] = Tensor(name, self.shape_of(tensor), tensor.dtype, strides, home)
        return self.tensors[tensor]

    def uses(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        """What a copy reads in place of `tensors`. One that was not copied stands for itself."""
        return tuple(self.tensors.get(tensor, tensor) for tensor in tensors)

    def loops(self, loops: tuple[Var, ...]) -> tuple[tuple[Var, ...], Rewriter]:
        """New variables for `loops`, and the rewriter that copies the expressions inside them."""
        new = tuple(Var(loop.name, self.index(loop.extent)) for loop in loops)
        bindings: dict[Any, Index] = {o: 0 if n.extent == 1 else n for o, n in zip(loops, new)}
        return new, Rewriter(bindings | self.sizes, redirecting(self.tensors))
