"""A kernel: operations that run with no barrier between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from axloom.ir.cost import instructions, tileable_factors
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Origin, joined_origins, outside_inputs
from axloom.ir.index import Index, Symbol, Var
from axloom.ir.printer import Printer


@dataclass(frozen=True, eq=False)
class Kernel:
    nodes: tuple[Compute, ...]
    """In dependency order. Loops that are tied through a tensor use one variable."""
    outputs: tuple[Tensor, ...]
    """Every other result is a temporary."""
    shared: tuple[Var, ...]
    """Axes of every node, tied on every edge: their iterations are independent."""

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return outside_inputs(self.nodes)

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def origins(self) -> tuple[Origin, ...]:
        return joined_origins(self.nodes)

    @cached_property
    def work(self) -> Index:
        """Element-instructions in all."""
        total: Index = 0
        for node in self.nodes:
            each = 1 if tileable_factors(node) else instructions(node.expressions) + 2
            total = total + node.iterations * each
        return total

    @cached_property
    def signature(self) -> tuple[str, tuple[Symbol, ...]]:
        """Text that is equal for kernels that one piece of code can serve, and its symbols."""
        printer = Printer(anonymous=True)
        lines = [f"in {printer.declaration(tensor)}" for tensor in self.inputs]
        lines += map(printer.node, self.nodes)
        lines.append(f"out {', '.join(map(printer.name, self.outputs))}")
        lines.append(f"shared {printer.indices(self.shared)}")
        lines.append(f"sizes {[(symbol.hint, symbol.minimum) for symbol in printer.symbols]}")
        return "\n".join(lines), tuple(printer.symbols)
