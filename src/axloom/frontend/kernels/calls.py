"""Tracing a call of a kernel: its nodes are added to those of the caller."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from axloom import costs
from axloom.compiler.schedule.phases import checked_phases, float32_chains
from axloom.errors import KernelError, ScheduleError
from axloom.frontend.kernels.language import KernelTrace, described
from axloom.frontend.kernels.values import KernelElement, KernelTensor, parameter_names, refusal
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.guards import GuardedCall, GuardedSizes, History
from axloom.frontend.numpy.jitted import MOST_VARIANTS, Jitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.objects.proxy import Proxy, subject_of
from axloom.frontend.numpy.trace import Trace, Untraceable, origin_of
from axloom.frontend.numpy.tracing import AbandonedTrace, FinishedTrace, trace_call
from axloom.ir.builder import copy_into
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Origin, Region, live_nodes, outside_inputs
from axloom.ir.kernel import cluster_of
from axloom.ir.regions import Scheduled, Step, unscheduled
from axloom.ir.rewrite import Copier
from axloom.nesting import leaves, map_leaves
from axloom.options import Options
from axloom.runtime.cpu.machines import host_target


def call_kernel(
    trace: Trace,
    function: Callable[..., Any],
    steps: tuple[Step, ...] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`function` is the traced copy of the kernel's. The caller may be another kernel."""
    trace.require_open()
    for subject in (subject_of(leaf) for leaf in leaves((args, kwargs)) if type(leaf) is Proxy):
        if hasattr(subject.real, "__torch_function__"):
            subject.refuse("gives a kernel the tensor in")
    parent, origin = trace.kernel, origin_of(function)
    assert parent is None or isinstance(parent, KernelTrace)
    trace.kernel = kernel = KernelTrace(trace, parent, origin)
    try:
        returned = _run(kernel, function, args, kwargs)
        values = returned if type(returned) is tuple and returned else (returned,)
        outputs = [_output(kernel, value, origin) for value in values]
        nodes = live_nodes(kernel.definitions.nodes, outputs)
        if steps is not None:
            scheduled = fitted(_scheduled(kernel, nodes, outputs, steps, origin), trace.sizes)
            nodes = [scheduled] if scheduled else nodes
    except Exception as error:
        # A fallback would raise this too. The caller may catch it, so the trace needs these sizes.
        for symbol in trace.sizes.in_graph:
            trace.sizes.fixed(symbol)
        trace.own_errors.append(error)
        raise
    finally:
        trace.kernel = parent
    copier = Copier(kernel.arguments, rename=parent.definitions.names.unique if parent else str)
    (parent.definitions.nodes if parent else trace.build).extend([n.copied(copier) for n in nodes])

    def for_caller(tensor: Tensor) -> KernelTensor | Tracer:
        return KernelTensor(trace, parent, tensor) if parent else Tracer.fresh(trace, tensor, [])

    results = {output: for_caller(copier.tensors[output]) for output in outputs}
    return tuple(map(results.get, outputs)) if values is returned else results[outputs[0]]


def untraceable(failure: Untraceable) -> KernelError:
    way_out = failure.way_out.replace("jitted function", "kernel")
    return refusal(f"a kernel cannot be traced: {failure.reason}\n{way_out}", failure.origin)


def _run(kernel: KernelTrace, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def parameter(value: Any, name: str) -> Any:
        return map_leaves(lambda leaf: kernel.parameter(leaf, name), value)

    args = list(map(parameter, args, parameter_names(function, len(args), "argument")))
    kwargs = {name: parameter(value, name) for name, value in kwargs.items()}
    try:
        return function(*args, **kwargs)
    except Untraceable as failure:
        kernel.trace.failure = None
        raise untraceable(failure) from None


def _output(kernel: KernelTrace, value: Any, origin: Origin) -> Tensor:
    if not isinstance(value, KernelTensor | Tracer | KernelElement):
        raise refusal(
            f"the kernel {origin.operation} returns {described(value)}\n"
            "Return a tensor from axloom.compute, or a tuple of them.",
            origin,
        )
    tensor = kernel.tensor_of(value)
    if tensor not in kernel.arguments:
        return tensor
    copy = replace(tensor, name=kernel.definitions.names.unique(f"{tensor.name}_copy"))
    kernel.definitions.nodes.append(copy_into(copy, tensor, (origin,)))
    return copy


def _scheduled(
    kernel: KernelTrace,
    nodes: Sequence[Compute | Scheduled],
    outputs: Sequence[Tensor],
    steps: tuple[Step, ...],
    origin: Origin,
) -> Scheduled:
    """One schedule covers the whole kernel, and replaces those of the kernels that it calls."""
    flat = live_nodes(unscheduled(nodes, kernel.definitions.names.unique), outputs)
    body = Region(outside_inputs(flat), tuple(flat), tuple(dict.fromkeys(outputs)))
    return Scheduled(body.results, body.parameters, (origin,), (body,), steps)


def fitted(node: Scheduled, sizes: GuardedSizes) -> Scheduled | None:
    """`node` for the current sizes, which stay symbolic if its steps allow. Returns None if the
    steps cannot apply because an axis has extent 0 or 1."""
    if any(part.iterations == 0 for part in node.region.nodes):
        return None
    if symbols := cluster_of(node).signature[1]:
        with contextlib.suppress(ScheduleError):
            return _with_accurate_sums(node, sizes)
        constant = Copier({}, {symbol: sizes.fixed(symbol) for symbol in symbols})
        node = replace(node, at_fixed_sizes=node.region.copied(constant))
    try:
        return _with_accurate_sums(node, sizes)
    except ScheduleError:
        if any(loop.extent == 1 for part in node.region.nodes for loop in part.loops):
            return None
        raise


def _with_accurate_sums(node: Scheduled, sizes: GuardedSizes) -> Scheduled:
    """Check the steps, and add one that widens each float32 sum that would take too many terms."""
    target = host_target(1)
    chains = float32_chains(checked_phases(cluster_of(node), target))
    widening = [
        Step((name,), "cache_write", (), (("dtype", "float64"),))
        for name, terms in chains.items()
        if not sizes.at_most(terms, costs.FLOAT32_CHAIN_IN_SCHEDULES)
    ]
    if widening:
        node = replace(node, steps=(*node.steps, *widening))
        checked_phases(cluster_of(node), target)
    return node


KERNELS: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Variants(Jitted):
    """The compiled variants of a kernel. Unlike a jitted function, a kernel never falls back."""

    is_numpy_code = False

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, replace(options, strict=True))

    def _add_variant(self, args: Any, kwargs: Any) -> GuardedCall:
        """Where `jit` would stop compiling, drop the oldest variant instead."""
        self._variants = self._variants[1 - MOST_VARIANTS :]
        del self.recompilations[:-MOST_VARIANTS]
        return super()._add_variant(args, kwargs)


class Definition(Variants):
    """A user's kernel. Dynamo's graphs refer to it by its token, which is its key in `KERNELS`."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self.on_tensors: Variants | None = None
        self.token = f"{self.origin.operation} {next(_serials)}"
        KERNELS[self.token] = self


def trace_kernel(
    kernel: Callable[..., Any],
    args: Any,
    kwargs: Any,
    history: History,
    capture_type: type[Capture] = Capture,
) -> FinishedTrace:
    outcome = trace_call(kernel, args, kwargs, history, capture_type)
    if isinstance(outcome, AbandonedTrace):
        raise outcome.error or untraceable(outcome.failure)
    for node in outcome.graph.externals:
        problem = f"a kernel calls {node.origins[0].operation}, which cannot be compiled"
        raise refusal(f"{problem}\nDo that outside, and pass the result in.", node.origins[0])
    return outcome
