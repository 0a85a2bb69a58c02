"""Tracing for `axloom.export`, by way of the NumPy tracer."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from axloom.errors import ExportError
from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer, constant_input
from axloom.frontend.numpy.arrays.views import ArrayMemory
from axloom.frontend.numpy.guards import GuardCode, History
from axloom.frontend.numpy.jitted import unjitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.objects.proxy import Proxy, assignments, subject_of
from axloom.frontend.numpy.trace import Trace, TracedInput, ir_dtype, origin_of, origin_of_error
from axloom.frontend.numpy.tracing import AbandonedTrace, trace_call
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Origin
from axloom.ir.index import Index, Symbol, dense_strides, hint, is_nonnegative, maximum, minimum
from axloom.nesting import map_leaves
from axloom.ops import Unsupported
from axloom.shipping.container import Weight
from axloom.shipping.encoding import flat_nodes
from axloom.shipping.tracing import Example, Request, Traced
from axloom.shipping.trees import Tree, tree_of

_WHOLE_NUMBERS = (
    "On free sizes, a file can hold only +, -, *, // and %. Use those, or fix the size."
)


def is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) or issubclass(type(value), np.generic)


def dtype_of(name: str, example: Any) -> DType:
    try:
        return ir_dtype(example.dtype)
    except Unsupported as problem:
        raise ExportError(f"{name} cannot be exported: {problem}") from None


def trace(request: Request) -> Traced:
    found = _Findings(request)

    class Exporting(Capture):
        guards_type = ExportGuards

        def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
            if id(real) in found.positions:
                return found.argument(self, real, code)
            # Only arrays vary, so nothing else counts as an argument.
            stand_in = super().value(real, code, label)
            if type(stand_in) is Tracer:
                found.labels.setdefault(stand_in.memory.tensor, label.rpartition(" ")[2])
            if label == "the function":
                return lambda *args, **kwargs: found.returned(self, stand_in(*args, **kwargs))
            return stand_in

    args, kwargs = request.arguments(found.copies)
    try:
        outcome = trace_call(unjitted(request.function), tuple(args), kwargs, History(), Exporting)
    except Exception as error:  # NumPy's own, for these shapes and dtypes.
        origin = origin_of_error(error, origin_of(request.function))
        raise ExportError(f"the function cannot be traced: {error}\n{origin.quoted}") from error
    if isinstance(outcome, AbandonedTrace):
        if isinstance(outcome.error, ExportError):
            raise outcome.error
        failure, origin = outcome.failure, outcome.failure.origin
        raise ExportError(
            f"the function cannot be exported: {failure.reason}\n{origin.quoted}"
        ) from outcome.error
    if outcome.has_stores:
        raise ExportError(
            "the function writes to an argument, or to something outside it, and an exported one "
            "changes nothing.\nReturn the new value."
        )
    graph, guards = (
        replace(outcome.graph, outputs=found.outputs),
        cast(ExportGuards, outcome.trace.guards),
    )
    _refuse_python_on_sizes(graph, outcome.trace, guards)
    values = guards.entry([f"return {outcome.inputs}"])(tuple(args), kwargs)
    if not isinstance(values, list):
        raise ExportError("something that the function reads changed while it was being traced")
    weights = {
        tensor: (found.labels.get(tensor, "constant"), Weight(tensor.dtype, value))
        for tensor, value in zip(outcome.trace.inputs, values)
        if tensor not in found.arguments
    }
    symbols = {*graph.symbols, *found.symbols.values()}
    sizes = {s: index for s in symbols if (index := guards.index_of(s.name)) is not None}
    return Traced(graph, found.arguments, weights, sizes, guards.conditions, found.results)


class _Findings:
    """The graph's edges, noted as the trace meets them."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # Copies are distinct, as the arguments of a loaded model are taken to be.
        self.copies = [np.array(each.value) for each in request.examples]
        self.positions = {id(copy): position for position, copy in enumerate(self.copies)}
        self.symbols: dict[str, Symbol] = {}
        self.arguments: dict[Tensor, int] = {}
        self.labels: dict[Tensor, str] = {}
        self.outputs: tuple[Tensor, ...] = ()
        self.results: Tree = {}

    def argument(self, capture: Capture, real: Any, code: str) -> Tracer:
        trace, position = capture.trace, self.positions[id(real)]
        example = self._request.examples[position]
        variable, shape = trace.guards.let(code), self._shape(trace, example)
        tensor = trace.input(TracedInput(variable), shape, real.dtype)
        self.arguments[tensor] = position
        memory = ArrayMemory(tensor, dense_strides(shape))
        memory.caller, memory.label = variable, example.name
        tracer = Tracer(trace, memory, isinstance(example.value, np.generic))
        capture._remember(real, variable, example.name, tracer)
        return tracer

    def returned(self, capture: Capture, returned: Any) -> None:
        trace, value = capture.trace, map_leaves(_as_object, returned)
        for each in capture.seen.values():
            if _is_new_object(each.stand_in):  # To fill one in changes nothing outside.
                assignments(each.stand_in).clear()
        trace.build.origin = Origin("return")
        arrays: list[tuple[str, Any]] = []
        self.results = tree_of(value, "result", _is_result, arrays)
        for name, array in arrays:
            if type(array) is Number:
                raise ExportError(f"{name} is a free size, and only arrays can vary")
        tracers = (a if type(a) is Tracer else constant_input(trace, a) for _, a in arrays)
        self.outputs = tuple(trace.build.pin(tracer.tensor) for tracer in tracers)

    def _shape(self, trace: Trace, example: Example) -> tuple[Index, ...]:
        for name, named in self._request.symbols.items():
            if name not in self.symbols:
                self.symbols[name] = Symbol(
                    cast(ExportGuards, trace.guards).size(named), named.hint, 2
                )
                trace.sizes.used(self.symbols[name])
        return tuple(n if isinstance(n, int) else self.symbols.get(n, 1) for n in example.shape)


def _is_new_object(value: Any) -> bool:
    return type(value) is Proxy and subject_of(value).is_new


def _as_object(value: Any) -> Any:
    """An object that the function made, with stand-ins for attributes."""
    if not _is_new_object(value):
        return value
    made = object.__new__(type(subject_of(value).real))
    for name, attribute in assignments(value).items():
        object.__setattr__(made, name, map_leaves(_as_object, attribute))
    return made


def _is_result(value: Any) -> bool:
    return type(value) in (Tracer, Number) or is_array(value)


def _refuse_python_on_sizes(graph: Graph, trace: Trace, guards: ExportGuards) -> None:
    for node in flat_nodes(graph):
        for tensor in node.inputs:
            if tensor in trace.inputs and trace.inputs[tensor].variable in guards.from_sizes:
                origin = node.origins[0] if node.origins else trace.start
                raise ExportError(
                    f"{origin.operation} uses a value that Python computes from a free size.\n"
                    f"{origin.quoted}\n"
                    "Use the size itself in an array operation, as in x / len(x), or fix the size."
                )
    for change in guards.inexpressible:
        raise ExportError(
            f"the trace would be wrong once {change}, and a file cannot say when.\n{_WHOLE_NUMBERS}"
        )


_VARIABLE = re.compile(r"\bv\d+\b")
_TYPE_CHECK = re.compile(r"type\(v\d+\) is c\d+")
_ARITHMETIC: dict[type, Callable[[Any, Any], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


class _Inexpressible(Exception):
    """It needs more than whole-number arithmetic on the named sizes."""


class ExportGuards(GuardCode):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[tuple[str, Index], str] = {}
        self.inexpressible: list[str] = []
        """What each guard that is no condition is there for."""
        self.from_sizes: dict[str, Symbol | ast.expr] = {}
        """The variables that follow from the sizes, each with its definition."""

    def size(self, named: Symbol) -> str:
        """A variable for it."""
        variable = super().let(f"({named.hint}, {named.name!r})[0]")
        self.from_sizes[variable] = named
        return variable

    def index_of(self, variable: str) -> Index | None:
        try:
            return self._index(ast.Name(variable))
        except _Inexpressible:
            return None

    def let(self, code: str, change: str = "") -> str:
        variable = super().let(code, change)
        if self._involves_sizes(code):
            self.from_sizes[variable] = ast.parse(code, mode="eval").body
        return variable

    def require(self, condition: str, change: str = "") -> None:
        super().require(condition, change)
        if self._involves_sizes(condition) and not _TYPE_CHECK.fullmatch(condition):
            try:
                self._note(ast.parse(condition, mode="eval").body, change)
            except _Inexpressible:
                self.inexpressible.append(change)

    def require_same(self, variable: str, value: object, change: str = "") -> None:
        if type(value) is int and variable in self.from_sizes:
            self.require(f"{variable} == {value}", change)
        else:
            super().require_same(variable, value, change)

    def _involves_sizes(self, code: str) -> bool:
        return not self.from_sizes.keys().isdisjoint(_VARIABLE.findall(code))

    def _note(self, test: ast.expr | Symbol, change: str) -> None:
        """The guard holds for the example, which therefore says which way each test goes."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._note(operand, change)
            case ast.Name(variable) if variable in self.from_sizes:
                return self._note(self.from_sizes[variable], change)
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                gap = self._index(left) - self._index(right)
                condition = "!=" if hint(gap) else "==", gap
            case ast.Compare(left, [ast.Lt() | ast.GtE() | ast.Gt() | ast.LtE() as sign], [right]):
                gap = self._index(left) - self._index(right)
                margin = gap if isinstance(sign, ast.Lt | ast.GtE) else -gap
                condition = ">=", margin if hint(margin) >= 0 else -1 - margin
            case _:
                raise _Inexpressible
        self.conditions.setdefault(condition, f"\n  (otherwise {change})")

    def _index(self, code: ast.expr | Symbol) -> Index:
        match code:
            case Symbol():
                return code
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name) if name in self.from_sizes:
                return self._index(self.from_sizes[name])
            case ast.Name(name) if type(self._namespace.get(name)) is int:
                return int(self._namespace[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._index(operand)
            case ast.Call(ast.Name("min"), [left, right]):
                return minimum(self._index(left), self._index(right))
            case ast.Call(ast.Name(name), [operand]) if self._namespace.get(name) is abs:
                return maximum(self._index(operand), -self._index(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                operands = self._index(left), self._index(right)
                divides = isinstance(sign, ast.FloorDiv | ast.Mod)
                if not divides or is_nonnegative(operands[1] - 1):
                    return _ARITHMETIC[type(sign)](*operands)
        raise _Inexpressible
