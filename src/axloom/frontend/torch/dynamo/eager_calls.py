"""Calls of a compiled graph that run in eager instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.frontend.torch.aten.nodes import graphs_in
from axloom.frontend.torch.operators import SEED
from axloom.interruptions import reraise_interruption
from axloom.runtime.mappings import file_addresses, may_be_in_a_file
from axloom.runtime.runner import is_failure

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
