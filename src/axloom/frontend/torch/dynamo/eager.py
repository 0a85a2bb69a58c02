"""Running Dynamo's graph in eager: for good if it cannot be compiled, or for one unusual call."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.exc import (
    RestartAnalysis,
    ShortenTraceback,
    SkipFrame,
    exceptions_allowed_to_be_fallback,
)
from torch._dynamo.symbolic_convert import tls
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_arg

from axloom.diagnosis.recovery import cause_of
from axloom.errors import (
    AxloomError,
    FallbackError,
    FallbackWarning,
    IndexOutOfRangeError,
    IntegerDivisionError,
)
from axloom.frontend.torch.aten.nodes import PLAIN_TYPES, STACK_FRAME, origin_of, tensors_in_memory
from axloom.frontend.torch.dynamo.shortcuts import (
    call_backward_directly,
    is_batched,
    is_transformed,
)
from axloom.frontend.torch.translation.calling import BoxedCall, GraphCall, Translation
from axloom.interruptions import LIBRARIES, interruptible, is_interruption, reraise_interruption
from axloom.options import Options
from axloom.runtime.mappings import file_addresses, may_be_in_a_file
from axloom.runtime.runner import is_failure, picker

# Dynamo answers these by tracing again, or by breaking the graph.
_FOR_DYNAMO = (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback)


_MOST_AXES = 64
"""NumPy's limit, since the reference interpreter runs on NumPy."""
_MOST_OPERATIONS = 100_000

_FAILS_ON_INTEGERS = re.compile(
    "[gs]etitem|index|gather|scatter|take|put|embedding|one_hot|cross_entropy|nll_loss"
    "|floor_?div|^div_?$|^[if]?mod_?$|remainder"
)
_FAILS_ON_FLOATS = re.compile("cholesky|_inv$|^inverse|solve|lu_factor|multinomial")
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
_CATCHING = re.compile(r"\b((Index|Lookup|Runtime|LinAlg)Error|(Base)?Exception)\b")

_PLAIN_ARGUMENTS = frozenset((*PLAIN_TYPES, int))
_is_tensor = functools.partial(type.__instancecheck__, torch.Tensor)
_is_resizable = torch.UntypedStorage.resizable


class ReportedFailure(Exception):
    """Unwinds AOTAutograd after a failure of which the user has already been warned."""


class _Unwrapped(ShortenTraceback):
    """Makes Dynamo raise `error` as it is. It would wrap any other in `BackendCompilerFailed`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(cause_of(error), first_useful_frame=None)
        self._error = error

    def remove_dynamo_frames(self) -> Any:
        return self._error


def compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
    """What `attempt` gives. If the graph cannot be compiled, this warns and gives it in eager."""
    try:
        return _compiled_or_eager(attempt, gm, options)
    except Exception as error:
        if is_interruption(error):
            raise _Unwrapped(error) from None
        raise


@interruptible
def _compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
    if reason := _excess(gm):
        return _give_up(gm, options, reason)
    if not options.strict:
        _skip_for_a_handler(gm)
    sizes = getattr(detect_fake_mode(), "shape_env", None)
    guard_count = len(sizes.guards) if sizes else 0
    try:
        run = attempt()
    except ReportedFailure:
        run = as_written(gm)
    except (*_FOR_DYNAMO, AxloomError, MemoryError, Warning):
        raise
    except Exception as error:
        reraise_interruption(error)
        # If the error is the program's own, eager will raise it in its own words.
        run = _give_up(gm, options, f"AOTAutograd failed to trace it: {cause_of(error)}")
    return as_written(gm) if sizes and _drop_guards_on_bases(sizes, guard_count) else run


def _drop_guards_on_bases(sizes: Any, first: int) -> bool:
    """If tracing has guarded a size of a view's base, drop its guards. The graph must run in eager.

    Dynamo raises an error when it comes to write such a guard. The graphs that
    `DistributedDataParallel` has split rely on each other's guards, so theirs stay.
    """
    symbols = {symbol for guard in sizes.guards[first:] for symbol in guard.expr.free_symbols}
    sources = (sizes.var_to_sources.get(symbol) for symbol in symbols)
    is_split = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    of_bases = (each and all("._base." in str(s.name) for s in each) for each in sources)
    if is_split or not any(of_bases):
        return False
    del sizes.guards[first:]
    return True


def _give_up(gm: GraphModule, options: Options, reason: str) -> Callable[..., Any]:
    if options.strict:
        raise FallbackError(f"this code cannot be compiled: {reason}")
    warnings.warn(f"this code runs in eager PyTorch: {reason}", FallbackWarning, stacklevel=2)
    return as_written(gm)


def _skip_for_a_handler(gm: GraphModule) -> None:
    """Skip a function that catches an error which depends on data, since no graph can.

    Dynamo then runs the function in Python, and compiles those that it calls.
    """
    tracer = getattr(tls, "current_tx", None)  # There is none under `aot_compile`.
    if tracer and not tracer.one_graph and (place := _handled_line(gm)):
        message = (
            "this function runs in eager PyTorch: it handles an error that depends on data.\n"
            "The functions that it calls are still compiled, so move the rest into one."
        )
        warnings.warn_explicit(message, FallbackWarning, *place)
        raise SkipFrame


def _excess(module: GraphModule) -> str | None:
    """Which of axloom's limits the graph exceeds, if any."""
    count = sum(node.op.startswith("call") for node in module.graph.nodes)
    if count > _MOST_OPERATIONS:
        return (
            f"it has {count:,} operations, and axloom's limit is {_MOST_OPERATIONS:,}\n"
            "Keep a long loop in Python, and compile its step."
        )
    for node in reversed(module.graph.nodes):  # An operation has a line, and an argument has none.
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.dim() > _MOST_AXES:
            origin = origin_of(node)
            return (
                f"a tensor has {example.dim()} axes, and axloom's limit is {_MOST_AXES}\n"
                f"{origin.quoted}\n"
                "Merge some axes with reshape, outside the compiled code."
            )
    return None


def _handled_line(gm: GraphModule) -> tuple[str, int] | None:
    """A line of the user's that may fail on its data, inside a `try` that would catch the error."""
    codes = TracingContext.get_traced_code() or ()
    files = {c.co_filename for c in codes if c.co_exceptiontable}
    files = {file for file in files if not file.startswith(LIBRARIES)}
    for node in filter(_may_fail, gm.graph.nodes) if files else ():
        for file, line, _ in STACK_FRAME.findall(node.meta.get("stack_trace") or ""):
            if file in files and int(line) in _handled_lines("".join(linecache.getlines(file))):
                return file, int(line)
    return None


def _may_fail(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    if not node.op.startswith("call"):
        return False
    if not _FAILS_ON_INTEGERS.search(name):
        return bool(_FAILS_ON_FLOATS.search(name))
    operands: list[object] = []
    deciding = node.args[1:2] if name.endswith("etitem") else (node.args, node.kwargs)
    map_arg(deciding, lambda operand: operands.append(operand.meta.get("example_value")))
    return any(isinstance(x, torch.Tensor) and x.dtype in _INTEGERS for x in operands)


@functools.lru_cache(maxsize=16)
def _handled_lines(source: str) -> set[int]:
    try:
        statements = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return set()
    return {
        line
        for each in statements
        if isinstance(each, ast.Try | ast.With) and any(map(_CATCHING.search, _caught(each)))
        for line in range(each.body[0].lineno, (each.body[-1].end_lineno or 0) + 1)
    }


def _caught(statement: ast.Try | ast.With) -> Iterator[str]:
    if isinstance(statement, ast.With):
        yield from (text for text in map(ast.unparse, statement.items) if "suppress(" in text)
    else:
        yield from (ast.unparse(h.type) if h.type else "Exception" for h in statement.handlers)


@dataclass(frozen=True)
class CallChecks:
    """What must be done around each call of a compiled graph."""

    written: tuple[int, ...]
    """The arguments that it may write. If one overlaps another, the call runs in eager."""
    counted: tuple[int, ...] | None
    """None if the graph runs inside AOTAutograd's wrappers. Otherwise, the arguments whose version
    counters must be advanced, so that autograd notices a write to a saved tensor."""
    repeats_failures: bool
    """Whether a call that fails is run again in eager."""
    is_random: bool


def checked(
    compiled: BoxedCall, eager: Callable[..., Any], checks: CallChecks, may_be_fake: bool = False
) -> Callable[..., Any]:
    """The function that Dynamo calls. It uses `eager` for the calls that `compiled` cannot take."""
    written = checks.written
    if checks.counted:
        compiled = _counting_writes(compiled, checks.counted)
    if checks.repeats_failures:
        compiled = _repeating_failures(compiled, eager, checks.is_random)

    def run(*args: Any) -> Any:
        is_fake = may_be_fake and FakeTensor in map(type, args)
        if is_fake or is_transformed() or (written and _overlaps(args, written)):
            return eager(*args)
        return compiled(args)

    return run


def checked_backward(
    translation: Translation, make: Callable[[], GraphCall | None], eager: BoxedCall
) -> BoxedCall:
    """The backward pass. It is compiled by `make` at its first call, since that may never come."""

    @functools.cache
    def compiled() -> BoxedCall:
        if (executable := make()) is None:
            return eager
        # No guard covers these inputs, and a saved-tensor hook may hand back any strides.
        call = translation.bind(translation.conforming(executable), consuming=True)
        if translation.conforms_all:
            call_backward_directly(wrapper, call)
        return call

    def run(args: Sequence[Any]) -> Any:
        # Gradients come in a batch for a vectorised Jacobian.
        has_batch = any(map(is_batched, filter(_is_tensor, args)))
        return (eager if has_batch or is_transformed() else compiled())(args)

    wrapper: BoxedCall = torch.compiler.disable(run)
    return wrapper


def _counting_writes(run: BoxedCall, positions: tuple[int, ...]) -> BoxedCall:
    pick = picker(positions)

    def counting(args: Sequence[Any]) -> Sequence[Any]:
        torch._C._increment_version(pick(args))
        return run(args)

    return counting


def _overlaps(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an argument that is written may share memory with another.

    Addresses are compared, since two storages can wrap one array. Whole storages are compared
    first, because that is quicker and usually enough.
    """
    if _own_their_memory(args):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [(n, tensor) for n, arg in enumerate(args) for tensor in tensors_in_memory(arg)]
        storages = [tensor.untyped_storage() for _, tensor in tensors]
        extents = sorted([(storage.data_ptr(), storage.nbytes()) for storage in storages])
        shifts = _shifts_into_files(tensors, storages, written)
        if not shifts and all(at + size <= after for (at, size), (after, _) in pairwise(extents)):
            return False
        positions = set(written)
        spans = sorted(
            (*_span(tensor, shifts.get(k, 0)), n in positions)
            for k, (n, tensor) in enumerate(tensors)
            if tensor.numel()
        )
    any_end = written_end = 0
    for start, end, is_written in spans:
        if start < (any_end if is_written else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False


def _own_their_memory(args: Sequence[Any]) -> bool:
    """Whether each tensor has a storage of its own that PyTorch allocated, and so is resizable.

    This takes no sorting and no Python frame for a tensor, of which an optimiser has thousands.
    """
    if not (kinds := set(map(type, args))) <= _PLAIN_ARGUMENTS:
        return False
    tensors = list(filter(_is_tensor, args)) if int in kinds else args
    try:
        storages = set(map(torch.Tensor.untyped_storage, tensors))  # One object for each storage.
    except NotImplementedError:  # A sparse tensor has none.
        return False
    return len(storages) == len(tensors) and all(map(_is_resizable, storages))


def _shifts_into_files(
    tensors: Sequence[tuple[int, torch.Tensor]], storages: Sequence[Any], written: Sequence[int]
) -> dict[int, int]:
    """What to add to each tensor's address, so that two mappings of one file compare as equal.

    A resizable storage is memory that PyTorch has allocated, and so is in no file.
    """
    positions = set(written)
    if all(each.resizable() for (n, _), each in zip(tensors, storages) if n in positions):
        return {}
    memories = {
        k: (storage, address, address)
        for k, storage in enumerate(storages)
        if not storage.resizable() and tensors[k][1].is_cpu and (address := storage.data_ptr())
    }
    updated = (each for k, each in memories.items() if tensors[k][0] in positions)
    if len(memories) < 2 or not any(map(may_be_in_a_file, updated)):
        return {}
    return {k: address - memories[k][2] for k, address in file_addresses(memories).items()}


def _span(tensor: torch.Tensor, shift: int) -> tuple[int, int]:
    last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride()))
    start = tensor.data_ptr() + shift
    return start, start + (last + 1) * tensor.element_size()


def _repeating_failures(
    compiled: BoxedCall, eager: Callable[..., Any], is_random: bool
) -> BoxedCall:
    """Makes a call that fails leave its arguments as eager would.

    Compiled code that fails has written nothing. So eager runs the call again, and makes the writes
    that precede the error.
    """

    def run(args: Sequence[Any]) -> Any:
        drawn = torch.get_rng_state() if is_random else None
        try:
            return compiled(args)
        except Exception as failure:
            if not is_failure(failure):
                raise
            if drawn is not None:
                torch.set_rng_state(drawn)
            try:
                return eager(*args)
            except (IndexError, RuntimeError) as error:
                reraise_interruption(error)
                # A kernel's error names the user's lines, and is of both of eager's classes.
                if isinstance(failure, IndexOutOfRangeError | IntegerDivisionError):
                    raise failure from error
                raise error from None

    return run


def as_written(module: GraphModule) -> Callable[..., Any]:
    """A function that runs Dynamo's graph in eager.

    The graph enters and leaves a `with` block by two calls, and an error would skip the second. So
    after an error this restores the gradient mode and autocast.
    """

    def run(*args: Any) -> Any:
        # A lazy module's `forward` would print every error that passes through it.
        _LazyGraphModule.force_recompile(module)
        restore_modes = _saved_modes()
        try:
            return module.forward(*args)
        except BaseException:
            restore_modes()
            raise

    return run


def _saved_modes() -> Callable[[], None]:
    has_gradients, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    casts = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]

    def restore() -> None:
        torch.set_grad_enabled(has_gradients)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(torch.autocast_increment_nesting() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()

    return restore
