"""Graphs that are not compiled, and run in eager."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dynamo.exc import (
    RestartAnalysis,
    ShortenTraceback,
    SkipFrame,
    exceptions_allowed_to_be_fallback,
)
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from axloom.diagnosis.recovery import cause_of
from axloom.errors import (
    AxloomError,
    FallbackError,
    FallbackWarning,
    IndexOutOfRangeError,
    IntegerDivisionError,
)
from axloom.frontend.torch.aten.decompositions import is_row_major
from axloom.frontend.torch.aten.nodes import (
    example_of,
    graphs_in,
    operation_name,
    origin_of,
    storage_of,
)
from axloom.frontend.torch.aten.randomness import SEED
from axloom.interruptions import LIBRARIES, interruptible, is_interruption, reraise_interruption
from axloom.options import Options
from axloom.runtime.mappings import file_addresses, may_be_in_a_file
from axloom.runtime.runner import is_failure

# Dynamo answers these by tracing again, or by breaking the graph.
_FOR_DYNAMO = (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback)


class ReportedFailure(Exception):
    """Leaves AOTAutograd after a failure that has been reported."""


class _Unwrapped(ShortenTraceback):
    """Dynamo reports a back end's other errors as its failures, but raises what this one gives."""

    def __init__(self, error: Exception) -> None:
        super().__init__(cause_of(error), first_useful_frame=None)
        self._error = error

    def remove_dynamo_frames(self) -> Any:
        return self._error


def compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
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
    """The error may be the program's own, in which case eager raises it in its own words."""
    if not options.strict:
        _skip_for_a_handler(gm)
    try:
        return attempt()
    except ReportedFailure:
        return as_written(gm)
    except (*_FOR_DYNAMO, AxloomError, MemoryError, Warning):
        raise
    except Exception as error:
        reraise_interruption(error)
        reason = f"AOTAutograd failed to trace it: {cause_of(error)}"
        if options.strict:
            raise FallbackError(f"this code cannot be compiled: {reason}") from error
        warnings.warn(f"this code runs in eager PyTorch: {reason}", FallbackWarning, stacklevel=2)
        return as_written(gm)


def _skip_for_a_handler(gm: GraphModule) -> None:
    """Dynamo then runs the function in Python, and compiles those that it calls."""
    if (place := handled_line(gm)) and not InstructionTranslator.current_tx().one_graph:
        message = (
            "this function runs in eager PyTorch: it handles an error that depends on data.\n"
            "The functions that it calls are still compiled, so move the rest into one."
        )
        warnings.warn_explicit(message, FallbackWarning, *place)
        raise SkipFrame


_MOST_AXES = 64
"""As in NumPy, which the reference interpreter runs on."""
_MOST_OPERATIONS = 100_000


def is_within_limits(module: GraphModule, options: Options) -> bool:
    """If not, it warns, or under `strict` raises."""
    excess = _excess(module)
    if excess and options.strict:
        raise FallbackError(f"this code cannot be compiled: {excess}")
    if excess:
        warnings.warn(f"this code runs in eager PyTorch: {excess}", FallbackWarning, stacklevel=2)
    return excess is None


def _excess(module: GraphModule) -> str | None:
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


_FAILS_ON_INTEGERS = re.compile(
    "[gs]etitem|index|gather|scatter|take|put|embedding|one_hot|cross_entropy|nll_loss"
    "|floor_?div|^div_?$|^[if]?mod_?$|remainder"
)
_FAILS_ON_FLOATS = re.compile("cholesky|_inv$|^inverse|solve|lu_factor|multinomial")
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
_CATCHING = re.compile(r"\b((Index|Lookup|Runtime|LinAlg)Error|(Base)?Exception)\b")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def handled_line(gm: GraphModule) -> tuple[str, int] | None:
    """A line of the user's that may fail on its data, inside a `try` that would catch the error."""
    codes = TracingContext.get_traced_code() or ()
    files = {c.co_filename for c in codes if c.co_exceptiontable}
    files = {file for file in files if not file.startswith(LIBRARIES)}
    for node in filter(_may_fail, gm.graph.nodes) if files else ():
        for file, line in _FRAME.findall(node.meta.get("stack_trace") or ""):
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


# Writes through `expand` or `unfold`, whose views may repeat elements or leave some out.
#
# AOTAutograd carries such a write back to the base by the view's gradient formula. That rounds,
# turns an infinity into NaN, and zeroes what no window covers. So a graph that has one runs in
# eager.

_REPEATING = {"expand", "expand_as", "broadcast_to", "unfold"}
_AUGMENTED = "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
_ASSIGNING = {"setitem", *_AUGMENTED.split()}


def writes_through_repeating_view(module: GraphModule) -> bool:
    views: dict[Node, object] = {}  # With the storage that each lies in.
    for node in (node for each in graphs_in(module) for node in each.graph.nodes):
        bases = views.keys() & node.all_input_nodes
        if bases and not bases.isdisjoint(_written_by(node)):
            return True
        if operation_name(node) in _REPEATING:
            views[node] = storage_of(node)
        for base in bases:
            # A tuple, as from `split`, has no storage to tell by.
            if (own := storage_of(node)) is None or own in {views[base]}:
                views[node] = views[base]
    return False


def _written_by(node: Node) -> list[Node]:
    name = operation_name(node).removeprefix("__").removesuffix("__")
    is_in_place = (
        name in _ASSIGNING
        or node.kwargs.get("inplace")
        or (name.endswith("_") and name not in ("and_", "or_", "not_", "is_", "requires_grad_"))
    )
    written = node.args[:1] if is_in_place else node.kwargs.get("out")
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


# `as_strided` of an argument's storage, in a graph that writes to that storage.
#
# AOTAutograd replaces an updated argument by a new tensor, which has neither its place in the
# storage nor its neighbours, and would address that instead. So such a graph runs in eager.


def addresses_written_storage(module: GraphModule, facts: ViewAndMutationMeta | None) -> bool:
    inputs = facts.input_info if facts else []
    if not any(info.mutates_data for info in inputs):
        return False
    arguments = module.graph.find_nodes(op="placeholder")
    is_aligned = len(arguments) == len(inputs)
    for node in (node for each in graphs_in(module) for node in each.graph.nodes):
        if not operation_name(node).startswith("as_strided"):
            continue
        storage = storage_of(node.all_input_nodes[0])
        for position, argument in enumerate(arguments):
            if storage is not None and storage_of(argument) == storage:
                may_be_written = not is_aligned or inputs[position].mutates_data
                # What lies beyond one argument may be another.
                if may_be_written or not _stays_within(node, example_of(argument)):
                    return True
    return False


def _stays_within(node: Node, argument: Tensor | None) -> bool:
    window = example_of(node)
    has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
    if window is None or argument is None or has_offset or not is_row_major(argument):
        return False
    first = window.storage_offset() - argument.storage_offset()
    last = first + sum((extent - 1) * step for extent, step in zip(window.shape, window.stride()))
    return statically_known_true(last < argument.numel())


# Calls of a compiled graph that run in eager instead.

_Call: TypeAlias = Callable[[Sequence[Any]], Any]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def checked(
    compiled: _Call,
    eager: Callable[..., Any],
    examples: Sequence[Any],
    facts: ViewAndMutationMeta | None,
) -> Callable[..., Any]:
    """`facts` are what AOTAutograd found out about the graph, for the arguments `examples`."""
    # Under DistributedDataParallel, the examples are fake though the arguments are real.
    may_be_fake = FakeTensor in map(type, examples)
    count, inputs = len(examples), facts.input_info if facts else []
    written: Sequence[int] = [n for n, info in enumerate(inputs) if info.mutates_data]
    if written and len(inputs) < count:
        # It has merged some views into their base, and takes their places in that for granted.
        return eager
    if facts is None or (written and len(inputs) > count):
        written = range(count)

    def run(*args: Any) -> Any:
        is_fake = may_be_fake and FakeTensor in map(type, args)
        if is_fake or _is_transformed() or (written and _overlaps(args, written)):
            return eager(*args)
        return compiled(args)

    return run


def checked_backward(compiled: _Call, eager: _Call) -> _Call:
    """Gradients may also come in a batch, as for a vectorised Jacobian."""

    def run(args: Sequence[Any]) -> Any:
        is_batched = any(isinstance(arg, torch.Tensor) and _is_batched(arg) for arg in args)
        return (eager if is_batched or _is_transformed() else compiled)(args)

    return run


def _is_transformed() -> bool:
    """Native code would drop forward-mode tangents, and a tracer would not see it."""
    return forward_ad._current_level >= 0 or (
        torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACERS))
    )


def _overlaps(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an argument that is written may share memory with another.

    Addresses decide, since two storages can wrap one array. Those are quicker to measure.
    """
    with torch._C.DisableTorchFunctionSubclass():
        tensors = list(_in_memory(enumerate(args)))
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


def _shifts_into_files(
    tensors: Sequence[tuple[int, torch.Tensor]], storages: Sequence[Any], written: Sequence[int]
) -> dict[int, int]:
    """What to add to each address, if a file is mapped twice. PyTorch can resize its own memory."""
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


def _in_memory(args: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each strided tensor with its position, and for a subclass that wraps others, those."""
    for position, arg in args:
        if type(arg) not in _PLAIN and is_traceable_wrapper_subclass(arg):
            names = arg.__tensor_flatten__()[0]
            yield from _in_memory((position, getattr(arg, name)) for name in names)
        elif isinstance(arg, torch.Tensor) and arg.layout is torch.strided:
            yield position, arg


def _span(tensor: torch.Tensor, shift: int) -> tuple[int, int]:
    last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride()))
    start = tensor.data_ptr() + shift
    return start, start + (last + 1) * tensor.element_size()


# Running Dynamo's graph in eager, so that a call that fails leaves what eager would.
#
# Compiled code that fails has written nothing, so eager runs the call again, up to the same error.

_KNOWN = ("aten", "prims", "higher_order", "axloom")


def can_be_repeated(aten: GraphModule) -> bool:
    """A custom operator may have effects of its own, and a GPU's writes are not undone."""
    for node in (node for each in graphs_in(aten) for node in each.graph.nodes):
        for op in (node.target, *node.args):
            if isinstance(op, OpOverload | HigherOrderOperator) and (
                op.namespace not in _KNOWN or "print" in str(op)
            ):
                return False
        if isinstance(example := node.meta.get("val"), torch.Tensor) and not example.is_cpu:
            return False
    return True


def draws_numbers(aten: GraphModule) -> bool:
    targets = (node.target for each in graphs_in(aten) for node in each.graph.nodes)
    return any(
        target is SEED or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        for target in targets
    )


def repeating_failures(
    compiled: Callable[[Sequence[Any]], Any], eager: Callable[..., Any], is_random: bool
) -> Callable[[Sequence[Any]], Any]:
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
    """Dynamo's graph in eager. It has a `with` block as two calls, so an error skips the second."""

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
