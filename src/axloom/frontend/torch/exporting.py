"""Tracing for `axloom.export`, by way of `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd.frontend_utils import _detect_attribute_assignment
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo

from axloom.errors import ExportError
from axloom.frontend.torch.aten.layouts import IR_DTYPES, PART_DTYPES, as_index, as_pairs
from axloom.frontend.torch.aten.nodes import calls_of, origin_of
from axloom.frontend.torch.aten.randomness import SEED
from axloom.frontend.torch.capture import (
    first_line_of,
    line_of_error,
    running_user_code,
    trace_function,
    trace_with_export,
)
from axloom.frontend.torch.translation.translate import translate
from axloom.ir.dtype import DType
from axloom.ir.index import Index, Symbol, hint
from axloom.shipping.container import Weight
from axloom.shipping.encoding import refusal
from axloom.shipping.examples import ExportTrace, TraceRequest
from axloom.shipping.formulas import TESTS
from axloom.shipping.interface import shape_at
from axloom.shipping.trees import Tree, tree_of

_ON_CONTENTS = DataDependentOutputException, DynamicOutputShapeException
_CALL_EVAL = "For a module, call eval() first."
_NOISY_LOGGERS = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def dtype_of(name: str, example: torch.Tensor) -> DType:
    dtype = _checked_dtype(name, example)
    if dtype is DType.BFLOAT16:
        raise ExportError(
            f"{name} is bfloat16, which NumPy lacks.\nTake float32, and convert inside the model."
        )
    return dtype


class _Captured(NamedTuple):
    module: GraphModule
    state: Sequence[tuple[str, Any]]
    """The values of the placeholders that come before the arguments, with their names."""


def trace(request: TraceRequest) -> ExportTrace:
    return _trace(request, _exported)


def trace_once(request: TraceRequest) -> ExportTrace:
    """Three times as quick as `torch.export`, which runs the operators thrice, but it does not
    notice a write to a buffer. A size whose minimum is 1 is traced as PyTorch does for ONNX."""
    may_be_one = any(symbol.minimum == 1 for symbol in request.symbols.values())
    with shape_config.patch(backed_size_oblivious=may_be_one):  # type: ignore[attr-defined]
        return _trace(request, _run_once)


def _trace(
    request: TraceRequest, capture: Callable[[_Flat, TraceRequest], _Captured]
) -> ExportTrace:
    results: list[Tree] = []
    flat = _Flat(request, results.append)
    names: dict[int, str] = {}
    for name, value in (*flat.named_parameters(), *flat.named_buffers()):
        _require_on_cpu(names.setdefault(id(value), name.removeprefix("model.")), value)
    try:
        with _quietly():
            module, state = capture(flat, request)
    except ExportError:
        raise
    except Exception as error:
        cause = first_line_of(error)
        if "data-dependent" in cause or isinstance(error, _ON_CONTENTS):
            cause = "a size or a branch depends on the contents of a tensor"
        raise ExportError(f"the model cannot be traced: {cause}{line_of_error(error)}") from error
    for node in calls_of(module.graph, SEED):
        raise ExportError(
            f"the model draws random numbers.\n{origin_of(node).quoted}\n"
            f"{_CALL_EVAL} Otherwise, pass the numbers in."
        )
    translation = translate(module, has_libraries=False)
    graph = translation.graph
    for external in graph.externals:
        raise refusal(external.origins[0], external.reason)
    held = [*state, *[None] * len(request.examples)]
    held += ((names.get(id(each), "constant"), each) for each in translation.constants)
    arguments, weights = {}, {}
    for tensor, position in zip(graph.inputs, translation.input_positions):
        if (named := held[position]) is None:
            arguments[tensor] = position - len(state)
        else:
            weights[tensor] = named[0], _weight(*named)
    placeholders = module.graph.find_nodes(op="placeholder")[len(state) :]
    guards = _SizeGuards(request, [node.meta["val"] for node in placeholders])
    assert translation.recipes is None, "each result is a fresh copy"
    sizes, conditions = guards.of_symbols(graph.symbols), guards.conditions()

    def replay(arrays: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            given = (torch.from_numpy(np.array(each, order="C")) for each in arrays)
            return [each.numpy() for each in module(*(t for _, t in state), *given)]

    return ExportTrace(graph, arguments, weights, sizes, conditions, results[-1], replay=replay)


class _Flat(torch.nn.Module):
    """The user's function as a module that takes and returns flat lists of tensors."""

    def __init__(self, request: TraceRequest, note_results: Callable[[Tree], None]) -> None:
        super().__init__()
        owner = getattr(request.function, "__self__", request.function)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self._request, self._note_results = request, note_results

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        request, sizes = self._request, dict[str, Any]()
        for tensor, example in zip(tensors, request.examples):
            for extent, name in zip(tensor.shape, example.shape):
                if isinstance(name, str):
                    torch._check(extent == sizes.setdefault(name, extent))
        args, kwargs = request.arguments(tensors)
        results: list[tuple[str, Any]] = []
        with running_user_code(sys._getframe()):
            returned = request.function(*args, **kwargs)
        self._note_results(tree_of(returned, "result", is_array, results))
        return [_fresh(as_pairs(tensor)) for _, tensor in results]


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    """A row-major copy. bfloat16, which NumPy lacks, becomes float32, which holds it exactly."""
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return wide.clone(memory_format=torch.contiguous_format)


def _exported(flat: _Flat, request: TraceRequest) -> _Captured:
    # Copies are row-major and distinct, as the arguments of a loaded model are taken to be.
    examples = tuple(_fresh(each.value.detach()) for each in request.examples)
    axes = tuple(
        {axis: Dim.AUTO for axis, name in enumerate(each.shape) if name in request.symbols}
        for each in request.examples
    )
    program = trace_with_export(flat, examples, (axes,) if request.symbols else None)
    _refuse_writes(program, request)
    return _Captured(program.graph_module, _state(program))


def _run_once(flat: _Flat, request: TraceRequest) -> _Captured:
    env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    sizes: dict[str, Any] = dict(request.sizes)
    for name, symbol in request.symbols.items():
        source, kind = ConstantSource(name), DimDynamic.DYNAMIC
        made = env.create_symbol(symbol.hint, source, kind, do_not_specialize_zero_one=True)
        env.constrain_symbol_range(made, symbol.minimum or 1, int_oo)
        sizes[name] = env.create_symintnode(made, hint=symbol.hint)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=env) as mode:
        mode.cache_enabled = False  # With symbols, it costs more than it saves.
        fakes = [
            torch.empty(shape_at(shape, sizes), dtype=value.dtype)
            for _, value, shape in request.examples
        ]
    with (
        _detect_attribute_assignment(flat),  # It also takes fake tensors back out.
        torch.backends.nnpack.flags(enabled=False),  # It would be chosen by the batch's size.
        mock.patch.object(torch.compiler, "_is_exporting_flag", True),
    ):
        return _Captured(trace_function(lambda *tensors: flat(*tensors), fakes, False, {}), ())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the traceback and the graph that PyTorch prints for an error before it raises that."""
    printed, loggers = io.StringIO(), list(map(logging.getLogger, _NOISY_LOGGERS))

    def is_no_complaint(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    for logger in loggers:
        logger.addFilter(is_no_complaint)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(printed):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("error", "The tensor attribute.* assigned during export")
            # A recurrent module lists its own parameters anew.
            warnings.filterwarnings("ignore", r"The tensor \w+ (\S+\._flat_weights\S+ )+w\w+ assig")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_no_complaint)
    print(printed.getvalue(), end="", file=sys.stderr)


def _refuse_writes(program: ExportedProgram, request: TraceRequest) -> None:
    arguments = [s.arg.name for s in program.graph_signature.input_specs][-len(request.examples) :]
    names = dict(zip(arguments, (each.name for each in request.examples)))
    for spec in program.graph_signature.output_specs:
        if spec.kind is OutputKind.TOKEN:
            raise ExportError(
                "the model has an effect, such as a check or a print, to run in order"
            )
        if spec.kind is not OutputKind.USER_OUTPUT:
            name = names.get(spec.target or "", str(spec.target).removeprefix("model."))
            raise ExportError(
                f"the model writes to {name}, and an exported one changes nothing.\n"
                f"{_CALL_EVAL} Otherwise, return the new value."
            )


def _state(program: ExportedProgram) -> Sequence[tuple[str, Any]]:
    stored = {**program.constants, **program.state_dict}
    return [
        (str(spec.target).removeprefix("model."), stored.get(spec.target or ""))
        for spec in program.graph_signature.input_specs
        if spec.kind is not InputKind.USER_INPUT
    ]


def _weight(name: str, tensor: Any) -> Weight:
    if not isinstance(tensor, torch.Tensor):
        raise ExportError("the model reads the storage behind a tensor, as with as_strided")
    dtype, plain = _checked_dtype(name, tensor), as_pairs(tensor.detach()).resolve_neg()
    return Weight(dtype, (plain.view(torch.uint16) if dtype is DType.BFLOAT16 else plain).numpy())


def _checked_dtype(name: str, tensor: torch.Tensor) -> DType:
    _require_on_cpu(name, tensor)
    dtype = IR_DTYPES.get(tensor.dtype) or PART_DTYPES.get(tensor.dtype)
    if dtype is None or tensor.layout is not torch.strided:
        raise ExportError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}, which cannot run")
    return dtype


def _require_on_cpu(name: str, tensor: torch.Tensor) -> None:
    if hasattr(tensor, "full_tensor"):
        raise ExportError(
            f"{name} is a DTensor, and an exported model runs in one process.\n"
            "Export a model that is not sharded; .full_tensor() gathers each weight for it."
        )
    if tensor.device.type != "cpu":
        raise ExportError(
            f"{name} is on the {tensor.device.type} device, and exported models run on the CPU.\n"
            'Move the model and its example arguments there with .to("cpu").'
        )


class _Inexpressible(Exception):
    """A guard needs more than integer arithmetic on the named sizes."""


class _SizeGuards:
    """Restates PyTorch's guards as conditions on the sizes that the user has named."""

    def __init__(self, request: TraceRequest, fakes: Sequence[torch.Tensor]) -> None:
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
        """Conditions that imply `fact`. Of alternatives, they state the one the example takes."""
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
        # The loader makes it a condition that each divisor is positive.
        if (index := as_index(expr, self._index, lambda divisor: hint(divisor) > 0)) is None:
            raise _Inexpressible
        return index


def _expr_of(extent: int | torch.SymInt) -> Any:
    return extent.node.expr if isinstance(extent, torch.SymInt) else sympy.Integer(extent)
