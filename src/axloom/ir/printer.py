"""Graphs as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Any

from axloom.ir.expr import Call, Const, Expr, FiniteOr, IndexValue, Lookup, Read, Tensor, When, walk
from axloom.ir.graph import Compute, Graph, Node, Reduce, Region, Scan, Scatter, Sort
from axloom.ir.index import Atom, Index, Symbol, Var, format_index

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip


class Printer:
    """Prints parts of the IR, and gives distinct tensors and variables distinct names.

    With `anonymous`, names depend only on the order of appearance, so that two copies of one
    computation print alike. The kernel cache uses that text as its key.
    """

    def __init__(self, anonymous: bool = False) -> None:
        self._anonymous = anonymous
        self._names: dict[Tensor | Var | Symbol, str] = {}
        self._taken: Counter[str] = Counter()
        self._shared: dict[Expr, str] = {}

    @property
    def symbols(self) -> list[Symbol]:
        """The symbols printed so far, in order of appearance."""
        return [named for named in self._names if isinstance(named, Symbol)]

    def name(self, named: Tensor | Var | Symbol) -> str:
        if named not in self._names:
            stem = type(named).__name__[0].lower() if self._anonymous else named.name
            copies = self._taken[stem]
            self._taken[stem] += 1
            self._names[named] = f"{stem}'{copies}" if copies else stem
        return self._names[named]

    def forget(self, variables: Iterable[Var]) -> None:
        """Let the names of loop variables that have gone out of scope be used again."""
        for variable in variables:
            if not self._anonymous and variable in self._names:
                del self._names[variable]
                self._taken[variable.name] -= 1

    def index(self, index: Index) -> str:
        return format_index(index, self._atom)

    def indices(self, indices: Iterable[Index]) -> str:
        return ", ".join(map(self.index, indices))

    def declaration(self, tensor: Tensor) -> str:
        text = f"{self.name(tensor)}: {tensor.dtype}[{self.indices(tensor.shape)}]"
        text += "" if tensor.strides is None else f" strides({self.indices(tensor.strides)})"
        return f"{text} from {tensor.start}" if tensor.start else text

    def exprs(self, roots: Sequence[Expr]) -> str:
        """A subexpression that is used twice is written once, after `where`."""
        order = walk(roots)
        uses = Counter(child for expr in order for child in expr.children)
        definitions: list[str] = []
        for expr in order:
            if uses[expr] > 1 and expr.children:
                definitions.append(f"${len(definitions)} = {self._expr(expr)}")
                self._shared[expr] = f"${len(definitions) - 1}"
        text = ", ".join(map(self._expr, roots))
        self._shared = {}
        return f"{text} where {'; '.join(definitions)}" if definitions else text

    def node(self, node: Node) -> str:
        results = ", ".join(map(self.declaration, node.results))
        if not isinstance(node, Compute):
            call = f"{results} = {node.label}({self._names_of(node.inputs)})"
            return "\n".join([call, *(indent(self.region(each), "  ") for each in node.regions)])
        head = f"{results} at ({self.indices(node.axes)}) ="
        over = self._ranges(node.inner_axes)
        if isinstance(node, Reduce):
            head += f" {node.combiner.name} over ({over})"
            head += " in panels" if node.has_panels else ""
            head += ", with subnormals, of" if node.keeps_subnormals else " of"
        elif isinstance(node, Scan):
            head += f" running {node.combiner.name} along {self.name(node.axes[node.dim])} of"
        elif isinstance(node, Sort):
            head += f" least along {self.name(node.axes[node.dim])} over ({over})"
            head += f", in runs of {node.run}, of" if node.run > 1 else " of"
        text = f"{head} {self.exprs(node.bodies)}"
        if isinstance(node, Scatter):
            action = node.combiner.name if node.combiner else "set"
            text += " in place," if node.in_place else ""
            text += f" then for ({over}) {action} [{self.indices(node.at)}]"
            text += f" with {self.exprs([node.value])}"
        self.forget(node.loops)
        return text

    def region(self, region: Region[Any]) -> str:
        head = f"region ({self._names_of(region.parameters)}):"
        lines = [*map(self.node, region.nodes), f"yield {self._names_of(region.results)}"]
        return "\n".join([head, *(indent(line, "  ") for line in lines)])

    def _names_of(self, tensors: Iterable[Tensor]) -> str:
        return ", ".join(map(self.name, tensors))

    def _ranges(self, loops: Iterable[Var]) -> str:
        return ", ".join(f"{self.name(loop)} < {self.index(loop.extent)}" for loop in loops)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Lookup):
            return f"lookup({self._expr(atom.value)} < {self.index(atom.extent)})"
        assert isinstance(atom, Var | Symbol)
        return self.name(atom)

    def _expr(self, expr: Expr) -> str:
        if expr in self._shared:
            return self._shared[expr]
        if isinstance(expr, Const):
            shown = f"{expr.value:.9g}" if expr.dtype.is_float else str(int(expr.value))
            return f"{expr.dtype}({expr.value})" if self._anonymous else shown
        if isinstance(expr, Read):
            return f"{self.name(expr.tensor)}[{self.indices(expr.at)}]"
        if isinstance(expr, IndexValue):
            return f"index({self.index(expr.index)})"
        if isinstance(expr, FiniteOr):
            total = f"sum over ({self._ranges(expr.over)}) of {self._expr(expr.term)}"
            return f"finite_or({self._expr(expr.value)}, {total})"
        args = [self._expr(operand) for operand in expr.operands]
        if isinstance(expr, When):
            holds = " and ".join(f"{self.index(c)} >= 0" for c in expr.conditions)
            return f"({args[0]} if {holds} else {args[1]})"
        assert isinstance(expr, Call)
        if expr.op in _INFIX:
            return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
        name = {"cast": str(expr.dtype), "bitcast": f"bits_as_{expr.dtype}"}.get(expr.op, expr.op)
        return f"{name}({', '.join(args)})"


def format_graph(graph: Graph) -> str:
    printer = Printer()
    lines = [f"input {printer.declaration(tensor)}" for tensor in graph.inputs]
    lines += map(printer.node, graph.nodes)
    lines += (f"update {printer.name(old)} = {printer.name(new)}" for old, new in graph.updates)
    lines.append(f"return {', '.join(map(printer.name, graph.outputs))}")
    return "\n".join(lines)
