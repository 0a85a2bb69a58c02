"""The state of one trace: its graph, guards and inputs, and the user's line that it has reached."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from axloom.errors import EscapedTracerError
from axloom.frontend.numpy.guards import GuardCode, GuardedSizes, History
from axloom.interruptions import LIBRARIES
from axloom.ir.builder import GraphBuilder, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Node, Origin
from axloom.ir.interpret import interpret_nodes
from axloom.ops import Unsupported


class TracedGlobals(dict[str, object]):
    """The globals of a function's traced copy. A stack frame that has these runs traced code."""


def origin_here(operation: str, default: Origin) -> Origin:
    """The traced line that is running: the innermost in the user's own files, or if all are in
    installed libraries, the outermost."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame:
        if isinstance(frame.f_globals, TracedGlobals):
            found = frame
            if not frame.f_code.co_filename.startswith(LIBRARIES):
                break
        frame = frame.f_back
    if found is None:
        return Origin(operation, default.file, default.line, default.code)
    return origin_at(operation, found.f_code.co_filename, found.f_lineno)


def origin_at(operation: str, file: str, line: int) -> Origin:
    return Origin(operation, file, line, linecache.getline(file, line).strip())


def origin_of(function: Any) -> Origin:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return origin_at(name, code.co_filename, code.co_firstlineno) if code else Origin(name)


def origin_of_error(error: BaseException, default: Origin) -> Origin:
    traceback, origin = error.__traceback__, default
    while traceback:
        file = traceback.tb_frame.f_code.co_filename
        is_traced = isinstance(traceback.tb_frame.f_globals, TracedGlobals)
        if is_traced and (origin is default or not file.startswith(LIBRARIES)):
            origin = origin_at(default.operation, file, traceback.tb_lineno)
        traceback = traceback.tb_next
    return origin


class Untraceable(BaseException):
    """The whole function must run in NumPy. This is not an `Exception`, so that an `except
    Exception` in the traced code does not catch it."""

    def __init__(self, origin: Origin, reason: str, way_out: str) -> None:
        super().__init__(reason)
        self.origin, self.reason, self.way_out = origin, reason, way_out

    def message(self, heading: str, with_way_out: bool = True) -> str:
        text = f"{heading}: {self.reason}\n{self.origin.quoted}"
        return f"{text}\n{self.way_out}" if with_way_out else text


def words_of(error: BaseException) -> str:
    """The error's string arguments. Any others may be stand-ins, which cannot be formatted."""
    return "".join(f": {argument}" for argument in error.args if type(argument) is str)


MOVE_OUT = "Move that line out of the jitted function."
_MOST_OPERATIONS = 25_000
_MOST_GUARDS = 10_000
_DTYPES = {
    np.dtype(dtype.label): dtype for dtype in DType if dtype not in (DType.BFLOAT16, DType.OPAQUE)
}


def ir_dtype(dtype: Any) -> DType:
    found = _DTYPES.get(np.dtype(dtype))
    if found is None:
        raise Unsupported(f"the dtype {np.dtype(dtype)} is not supported")
    return found


class TracedInput(NamedTuple):
    variable: str
    """The variable of the guard code that holds the array."""
    fix: Callable[[], NDArray[Any]] | None = None
    """Guards the contents and returns them. None for an array that is large or often changes."""
    is_computed: bool = False
    """Whether the guard code computes the array from numbers that vary."""


class _Builder(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.producers: dict[Tensor, tuple[int, Node]] = {}

    def _add(self, node: Node) -> tuple[Tensor, ...]:
        self.producers.update(dict.fromkeys(node.results, (self.mark(), node)))
        return super()._add(node)


class Trace:
    def __init__(
        self, history: History, guards: GuardCode, start: Origin, dispatch: Callable[..., Any]
    ) -> None:
        self.build, self.guards, self.history = _Builder(), guards, history
        self.sizes = GuardedSizes(self.build, self.guards)
        self.build.at_most = self.sizes.at_most
        self.inputs: dict[Tensor, TracedInput] = {}
        self.failure: Untraceable | None = None
        """Why tracing gave up. It is recorded because a bare `except` can swallow the exception."""
        self.own_errors: list[BaseException] = []
        """Errors that NumPy itself, or a kernel, gave for the traced shapes and dtypes."""
        self.opaque_guards: list[str] = []
        """Describes each guard on a varying number that `sizes.conditions` cannot express."""
        self.draws: list[str] = []
        """The guard code's variable for each method of a random generator that the graph calls."""
        self.error_modes: dict[str, Any] = dict(np.geterr())
        """The caller's floating-point error modes. The traced code may override them."""
        self.finished = False
        self.start = self.build.origin = start
        self.kernel: Callable[..., Any] | None = None
        """The loop kernel being defined, if any. It handles NumPy calls in place of `dispatch`."""
        self._dispatch = dispatch
        self._depth = self._operations = 0

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Traces a call of a NumPy function, and returns stand-ins for its results."""
        if self.kernel:
            return self.kernel(function, args, kwargs)
        return self._dispatch(self, function, args, kwargs)

    @property
    def is_nested(self) -> bool:
        """Whether the current operation is called by the lowering of another operation."""
        return self._depth > 1

    @contextlib.contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Attributes new nodes to the user's current line and to the outermost operation."""
        self.require_open()
        if not self._depth:
            self.build.origin = origin_here(name, self.start)
            self._operations += 1
            self.limit_length()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def require_open(self) -> None:
        if self.finished:
            raise EscapedTracerError(
                f"a stand-in from tracing {self.start.operation} ({self.start.location}) was used "
                "after the trace ended. It holds no data: return the value from the function."
            )

    def limit_length(self) -> None:
        if self._operations > _MOST_OPERATIONS or len(self.guards) > _MOST_GUARDS:
            self.give_up(
                f"it unrolls into more than {_MOST_OPERATIONS:,} operations, "
                f"or depends on more than {_MOST_GUARDS:,} Python values",
                "Keep a long loop in Python and jit its step; hold many numbers in one array.",
            )

    def give_up(self, reason: str, way_out: str) -> NoReturn:
        self.require_open()
        name = self.build.origin.operation if self._depth else self.start.operation
        self.failure = self.failure or Untraceable(origin_here(name, self.start), reason, way_out)
        raise self.failure

    def input(
        self, source: TracedInput, shape: Shape, dtype: Any, strides: Shape | None = None
    ) -> Tensor:
        tensor = self.build.input(f"x{len(self.inputs)}", shape, ir_dtype(dtype), strides)
        self.inputs[tensor] = source
        return tensor

    def contents(self, tensor: Tensor) -> NDArray[Any] | None:
        """The value of `tensor` if it depends only on sizes and constants, and otherwise None.
        Those sizes and constants are then guarded to stay the same."""
        nodes: dict[int, Node] = {}
        fixes: dict[Tensor, Callable[[], NDArray[Any]]] = {}
        waiting = [tensor]
        while waiting:
            wanted = waiting.pop()
            if wanted in self.inputs:
                if (fix := self.inputs[wanted].fix) is None:
                    return None
                fixes[wanted] = fix
                continue
            position, node = self.build.producers[wanted]
            if node.has_effects:
                return None
            if position not in nodes:
                nodes[position] = node
                waiting += node.inputs
        values = {wanted: fix() for wanted, fix in fixes.items()}
        sizes = _FixedOnUse(self.sizes)
        interpret_nodes([nodes[position] for position in sorted(nodes)], values, sizes)
        return np.array(values[tensor])

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        return replace(self.build.finish(outputs), symbols=tuple(self.sizes.in_graph))


class _FixedOnUse(dict[Any, int]):
    def __init__(self, sizes: GuardedSizes) -> None:
        self._sizes = sizes

    def __missing__(self, symbol: Any) -> int:
        return self._sizes.fixed(symbol)
