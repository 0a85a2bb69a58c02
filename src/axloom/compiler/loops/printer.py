"""Loop nests as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from axloom.compiler.loops.ir import Barrier, Block, For, Let, LoopNest, Prefetch, SortRow, Store
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, Var
from axloom.ir.printer import Printer


def format_nest(nest: LoopNest) -> str:
    printer = _ScopedPrinter()
    groups = {"input": nest.inputs, "output": nest.outputs, "temporary": nest.temporaries}
    lines = [
        f"{'shared' if tensor in nest.shared else role} {printer.declaration(tensor)}"
        for role, group in groups.items()
        for tensor in group
    ]
    lines += (f"view {printer.declaration(v)} of {printer.name(of)}" for v, of in nest.views)
    for symbol in nest.symbols:
        printer.name(symbol)
    return "\n".join([*lines, *_lines(nest.body, printer, "")])


class _ScopedPrinter(Printer):
    """Frees a variable's name when its loop or binding ends, so that sibling loops can reuse it."""

    def name(self, named: Tensor | Var | Symbol) -> str:
        return self._names.get(named) or self.introduce(named, named.name)

    def introduce(self, named: Tensor | Var | Symbol, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}'{copy}" for copy in itertools.count(1)))
        self._names[named] = next(name for name in names if name not in self._names.values())
        return self._names[named]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outside = dict(self._names)
        yield
        self._names = outside


def _lines(block: Block, printer: _ScopedPrinter, indent: str) -> Iterator[str]:
    def holds(conditions: tuple[Index, ...]) -> str:
        return " and ".join(f"{printer.index(condition)} >= 0" for condition in conditions)

    def binding(name: Var, value: Index) -> str:
        text = printer.index(value)
        return f"{printer.introduce(name, name.name)} = {text}"

    for statement in block:
        if isinstance(statement, Store):
            action = f"{statement.combiner.name}=" if statement.combiner else "="
            targets, values = printer.exprs(statement.targets), printer.exprs(statement.values)
            yield f"{indent}{targets} {action} {values}"
        elif isinstance(statement, SortRow):
            with printer.scope():
                row = f"{printer.name(statement.var)} < {printer.index(statement.var.extent)}"
                keys, wanted = printer.exprs(statement.keys), printer.index(statement.wanted)
                yield f"{indent}sort the least {wanted} of {keys} over {row}"
        elif isinstance(statement, Prefetch):
            tensor, offset = printer.name(statement.tensor), printer.index(statement.offset)
            yield f"{indent}prefetch {tensor} + {offset}"
        elif isinstance(statement, Barrier):
            yield f"{indent}barrier"
        elif isinstance(statement, Let) and not statement.bindings:
            yield from _lines(statement.body, printer, indent)
        elif isinstance(statement, Let):
            with printer.scope():
                yield f"{indent}let {', '.join(itertools.starmap(binding, statement.bindings))}:"
                yield from _lines(statement.body, printer, indent + "  ")
        elif isinstance(statement, For):
            var, keyword = statement.var, statement.mark.value if statement.mark else "for"
            with printer.scope():
                name = printer.introduce(var, statement.label or var.name)
                guard = f" if {holds(statement.conditions)}" if statement.conditions else ""
                yield f"{indent}{keyword} {name} < {printer.index(var.extent)}{guard}:"
                yield from _lines(statement.body, printer, indent + "  ")
        else:
            yield f"{indent}if {holds(statement.conditions)}:"
            yield from _lines(statement.then, printer, indent + "  ")
            if statement.otherwise:
                yield f"{indent}else:"
                yield from _lines(statement.otherwise, printer, indent + "  ")
