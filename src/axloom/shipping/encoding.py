"""Writes a graph as the operations of the file format (`docs/format.md`)."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from axloom.compiler.precision.rounding import LayerPrecision
from axloom.errors import ExportError
from axloom.ir.checks import with_dead_code_checked
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, When, walk
from axloom.ir.graph import (
    AlongRows,
    Compute,
    Graph,
    Origin,
    Reduce,
    Scan,
    Scatter,
    Sort,
    live_nodes,
)
from axloom.ir.index import Atom, Index, Symbol
from axloom.ir.regions import expanded, unscheduled
from axloom.shipping.formulas import Formula, formula_of
from axloom.shipping.vocabulary import COMBINER_NAMES, DTYPE_NAMES, FUNCTION_NAMES

_KINDS = {Reduce: "reduce", Scan: "scan", Sort: "sort", Scatter: "scatter"}


def flat_nodes(graph: Graph) -> list[Compute]:
    """What the outputs need, and checks. A user's schedule is left out, and is made anew."""
    for external in graph.externals:
        raise refusal(external.origins[0], external.reason)
    graph = with_dead_code_checked(replace(graph, nodes=tuple(unscheduled(expanded(graph.nodes)))))
    return live_nodes([node for node in graph.nodes if isinstance(node, Compute)], graph.outputs)


def refusal(origin: Origin, reason: str) -> ExportError:
    return ExportError(
        f"{origin.operation} cannot be exported: {reason}\n{origin.quoted}\n"
        "A file runs without its framework, so nothing can fall back. Move this out of the model."
    )


def encode(
    graph: Graph,
    nodes: Sequence[Compute],
    names: Mapping[Tensor, str],
    sizes: Mapping[Symbol, Formula],
    layers: Sequence[LayerPrecision],
) -> dict[str, Any]:
    """`names` has the inputs. Computed tensors are numbered as they appear."""
    known: dict[Tensor, str | int] = dict(names.items())
    operations, count = [], 0
    for node in nodes:
        operation = _Operation(node, known, sizes).encoded()
        if node.result in graph.barriers:
            operation["barrier"] = True
        operations.append(operation)
        known.update((result, count + k) for k, result in enumerate(node.results))
        count += len(node.results)
    made = {"operations": operations, "outputs": [known[tensor] for tensor in graph.outputs]}
    listed = [[each.precision, each.reason, _source(each.origin)] for each in layers]
    return {**made, "layers": listed} if listed else made


class _Operation:
    def __init__(
        self, node: Compute, tensors: Mapping[Tensor, str | int], sizes: Mapping[Symbol, Formula]
    ) -> None:
        self._node, self._tensors = node, tensors
        self._atoms: dict[Any, Formula] = dict(sizes.items())
        self._atoms.update((axis, f"#{k}") for k, axis in enumerate(node.loops))
        self._steps = {expr: number for number, expr in enumerate(walk(node.expressions))}

    def encoded(self) -> dict[str, Any]:
        node = self._node
        kind = _KINDS.get(type(node), "map")
        made: dict[str, Any] = {"op": kind, "shape": self._indices(node.result.shape)}
        if isinstance(node, Reduce | Sort | Scatter):
            made["over"] = self._indices([axis.extent for axis in node.over])
        if isinstance(node, Reduce | Scan | Scatter) and node.combiner:
            made["combine"] = COMBINER_NAMES[node.combiner]
        if isinstance(node, AlongRows):
            made["axis"] = node.dim
        if isinstance(node, Scatter):
            made |= {"at": self._indices(node.at), "update": self._steps[node.value]}
        made["steps"] = list(map(self._step, self._steps))
        made["values"] = [self._steps[body] for body in node.bodies]
        if node.origins:
            made["source"] = _source(node.origins[0])
        return made

    def _step(self, expr: Expr) -> list[Any]:
        operands = [self._steps[operand] for operand in expr.operands]
        if isinstance(expr, Const):
            is_special = isinstance(expr.value, float) and not math.isfinite(expr.value)
            return ["const", DTYPE_NAMES[expr.dtype], _special(expr) if is_special else expr.value]
        if isinstance(expr, Read):
            return ["read", self._tensors[expr.tensor], self._indices(expr.at)]
        if isinstance(expr, IndexValue):
            return ["index", *self._indices([expr.index])]
        if isinstance(expr, When):
            return ["when", self._indices(expr.conditions), *operands]
        assert isinstance(expr, Call)
        if expr.op in ("cast", "bitcast"):
            return [expr.op, DTYPE_NAMES[expr.dtype], *operands]
        name = expr.op if expr.op in ("select", "checking") else FUNCTION_NAMES[expr.op]
        return [name, *operands]

    def _indices(self, indices: Sequence[Index]) -> list[Formula]:
        return [formula_of(index, self._atom) for index in indices]

    def _atom(self, atom: Atom) -> Formula:
        if isinstance(atom, Lookup):
            return ("lookup", self._steps[atom.value], *self._indices([atom.extent]))
        if atom not in self._atoms:
            origin = self._node.origins[0] if self._node.origins else Origin("a result")
            raise ExportError(
                f"{origin.operation} uses a number that Python computes from a free size.\n"
                f"{origin.quoted}\n"
                "On free sizes, a file can hold only +, -, *, // and %. Use those, or fix the size."
            )
        return self._atoms[atom]


def _source(origin: Origin) -> list[Any]:
    """The author's folders and code stay with the author."""
    return [*map(_printable, (origin.operation, os.path.basename(origin.file))), origin.line]


def _special(number: Const) -> str:
    is_negative_nan = math.isnan(number.value) and math.copysign(1, number.value) < 0
    return "-nan" if is_negative_nan else repr(number.value)


def _printable(name: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in name[:200])
