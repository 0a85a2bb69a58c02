"""A call of a kernel in traced code: its nodes join those of the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from axloom.errors import KernelError
from axloom.frontend.kernels.fitting import fitted
from axloom.frontend.kernels.language import KernelTrace, described
from axloom.frontend.kernels.names import parameter_names
from axloom.frontend.kernels.values import Element, KernelTensor, refusal
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects.proxy import Proxy, subject_of
from axloom.frontend.numpy.recording.failures import Untraceable
from axloom.frontend.numpy.recording.nesting import leaves, map_leaves
from axloom.frontend.numpy.recording.origins import origin_of
from axloom.frontend.numpy.recording.trace import Trace
from axloom.ir.builder import copy_into
from axloom.ir.copying import Copier, unscheduled
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Origin, Scheduled, live_nodes, outside_inputs
from axloom.ir.steps import Step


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
        # It is the kernel's own, so no fallback helps. The caller may handle it, at these sizes.
        for symbol in trace.sizes.in_graph:
            trace.sizes.fixed(symbol)
        trace.own_errors.append(error)
        raise
    finally:
        trace.kernel = parent
    copier = Copier(kernel.arguments, rename=parent.definitions.names.unique if parent else str)
    (parent.definitions.nodes if parent else trace.build).extend(list(map(copier, nodes)))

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
    if not isinstance(value, KernelTensor | Tracer | Element):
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
    """One schedule covers the whole kernel, so those of the kernels that it calls give way."""
    flat: list[Compute] = []
    rename = kernel.definitions.names.unique
    for node in nodes:
        flat += [node] if isinstance(node, Compute) else unscheduled(node, rename)
    flat = live_nodes(flat, outputs)
    inputs, results = outside_inputs(flat), tuple(dict.fromkeys(outputs))
    return Scheduled(results, inputs, (origin,), tuple(flat), inputs, results, steps)
