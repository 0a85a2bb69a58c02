"""Loop nests as text."""

from __future__ import annotations

from collections.abc import Iterator

from axloom.ir.index import Index
from axloom.ir.printer import Printer
from axloom.loops.ir import Block, For, LoopNest, Prefetch, Store


def format_nest(nest: LoopNest) -> str:
    printer = Printer()
    groups = {"input": nest.inputs, "output": nest.outputs, "temporary": nest.temporaries}
    lines = [f"{role} {printer.declaration(t)}" for role, group in groups.items() for t in group]
    return "\n".join([*lines, *_lines(nest.body, printer, "")])


def _lines(block: Block, printer: Printer, indent: str) -> Iterator[str]:
    def holds(conditions: tuple[Index, ...]) -> str:
        return " and ".join(f"{printer.index(condition)} >= 0" for condition in conditions)

    for statement in block:
        if isinstance(statement, Store):
            action = f"{statement.combiner.name}=" if statement.combiner else "="
            targets, values = printer.exprs(statement.targets), printer.exprs(statement.values)
            yield f"{indent}{targets} {action} {values}"
        elif isinstance(statement, Prefetch):
            tensor, offset = printer.name(statement.tensor), printer.index(statement.offset)
            yield f"{indent}prefetch {tensor} + {offset}"
        elif isinstance(statement, For):
            keyword = statement.mark.value if statement.mark else "for"
            head = f"{printer.name(statement.var)} < {printer.index(statement.var.extent)}"
            guard = f" if {holds(statement.conditions)}" if statement.conditions else ""
            yield f"{indent}{keyword} {head}{guard}:"
            yield from _lines(statement.body, printer, indent + "  ")
        else:
            yield f"{indent}if {holds(statement.conditions)}:"
            yield from _lines(statement.then, printer, indent + "  ")
            if statement.otherwise:
                yield f"{indent}else:"
                yield from _lines(statement.otherwise, printer, indent + "  ")
