"""What PyTorch assumed of the sizes while it traced, in terms of an export's named sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from axloom.errors import ExportError
from axloom.frontend.torch.aten.polynomials import as_index
from axloom.ir.index import Index, Symbol, hint
from axloom.shipping.formulas import TESTS
from axloom.shipping.tracing import Request


class _Inexpressible(Exception):
    """It needs more than whole-number arithmetic on the named sizes."""


class SizeGuards:
    def __init__(self, request: Request, fakes: Sequence[torch.Tensor]) -> None:
        self._axes = [
            (request.symbols[name], extent)
            for example, fake in zip(request.examples, fakes, strict=True)
            for name, extent in zip(example.shape, fake.shape)
            if isinstance(name, str) and name in request.symbols
        ]
        self._env: Any = fakes[0].fake_mode.shape_env if self._axes else None  # type: ignore
        self._known: dict[Any, Index] = {}
        for size, extent in self._axes:
            if isinstance(extent, torch.SymInt):
                self._known.setdefault(extent.node._expr, size)
        # After `view(-1, 4)`, an axis may be `4 * n`.
        for size, extent in self._axes:
            offset, multiple = _expr_of(extent).as_coeff_Add()
            factor, symbol = multiple.as_coeff_Mul()
            if symbol.is_Symbol and factor.is_Integer and factor > 0:
                self._known.setdefault(symbol, (size - int(offset)) // int(factor))

    def of_symbols(self, symbols: Sequence[Symbol]) -> dict[Symbol, Index]:
        by_name = {str(expr): index for expr, index in self._known.items()}
        return {symbol: by_name[symbol.name] for symbol in symbols if symbol.name in by_name}

    def conditions(self) -> dict[tuple[str, Index], str]:
        found: dict[tuple[str, Index], str] = {}
        for fact, place in self._facts():
            try:
                for condition in self._conditions(fact):
                    found.setdefault(condition, place)
            except _Inexpressible:
                raise ExportError(
                    f"the trace holds only while {fact}, which a file cannot say.{place}\n"
                    "On free sizes, it can hold only +, -, *, // and %. Use those, or fix the size."
                ) from None
        for size, extent in self._axes:
            found.setdefault(("==", size - self._index(_expr_of(extent))), "")
        return found

    def _facts(self) -> Iterator[tuple[Any, str]]:
        if self._env is None:
            return
        for guard in self._env.guards:
            yield guard.expr, f"\n  {guard.sloc}"
        for checks in self._env.deferred_runtime_asserts.values():
            yield from ((check.expr, "") for check in checks)
        for symbol in self._known:
            if (bounds := self._env.var_to_range.get(symbol)) is not None:
                if isinstance(bounds.lower, sympy.Integer):
                    yield sympy.Ge(symbol, bounds.lower, evaluate=False), ""
                if isinstance(bounds.upper, sympy.Integer):
                    yield sympy.Le(symbol, bounds.upper, evaluate=False), ""

    def _conditions(self, fact: Any) -> list[tuple[str, Index]]:
        """Enough for `fact` to hold. Of alternatives, the one that the example takes."""
        if fact is sympy.true:
            return []
        if isinstance(fact, sympy.And):
            return [condition for part in fact.args for condition in self._conditions(part)]
        if isinstance(fact, sympy.Or):
            for conditions in map(self._conditions, fact.args):
                if all(TESTS[test](hint(index), 0) for test, index in conditions):
                    return conditions
        if isinstance(fact, sympy.Not) and not isinstance(fact.to_nnf(), sympy.Not):
            return self._conditions(fact.to_nnf())
        if not isinstance(fact, sympy.core.relational.Relational):
            raise _Inexpressible
        gap = self._index(fact.lhs) - self._index(fact.rhs)
        margins = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
        return [(">=", margins[fact.rel_op]) if fact.rel_op in margins else (fact.rel_op, gap)]

    def _index(self, expr: Any) -> Index:
        if expr.is_Integer or expr in self._known:
            return int(expr) if expr.is_Integer else self._known[expr]
        if expr.is_Symbol and expr in self._env.replacements:
            return self._index(self._env.replacements[expr])
        if (index := as_index(expr, self._index)) is None:
            raise _Inexpressible
        return index


def _expr_of(extent: int | torch.SymInt) -> Any:
    return extent.node.expr if isinstance(extent, torch.SymInt) else sympy.Integer(extent)
