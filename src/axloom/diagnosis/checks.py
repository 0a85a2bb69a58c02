"""The `verify` option: each loop nest runs alone, between host calls that check its results.

A nest is judged on the inputs that it really had, so the first to disagree is the one at fault.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axloom.diagnosis.rounding import disagreement
from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, VerificationError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Graph, live_nodes, outside_inputs
from axloom.ir.index import Symbol, size_value
from axloom.ir.interpret import Array
from axloom.ir.kernel import Kernel
from axloom.ir.regions import expanded, unscheduled
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.host import Host, span


def with_checks(
    graph: Graph | None, steps: Sequence[Kernel | External], host: Host
) -> list[Kernel | External]:
    """`graph` is None if the steps are meant to differ from it, as under `precision`."""
    checked: list[Kernel | External] = []
    number = 0
    phases: list[Kernel] = []
    for step, following in zip(steps, [*steps[1:], None]):
        if isinstance(step, External):
            checked.append(step)
            continue
        number += 1
        if _is_a_later_phase(following):
            phases.append(step)  # A phase's partial results have no reference.
            continue
        for part in step.clusters:
            cluster = part.phase_of[0] if part.phase_of else part
            outputs = {tensor: tensor for tensor in cluster.outputs}
            blame = f"kernel {number} disagrees with the reference\n{cluster.source_lines()}"
            before, after = _checking(cluster.all_nodes, outputs, host, blame.rstrip())
            checked += [before, *phases, Kernel((part,)), after]
        phases.clear()
    if graph is None:
        return checked
    before, after = _checking_whole(graph, host)
    return [before, *checked, after]


def _is_a_later_phase(step: Kernel | External | None) -> bool:
    phase_of = step.clusters[0].phase_of if isinstance(step, Kernel) else None
    return phase_of is not None and phase_of[1] > 0


def _checking_whole(graph: Graph, host: Host) -> tuple[External, External]:
    """Checks against the graph as traced, since each nest's own reference has been fused too."""
    computed = [node for node in unscheduled(expanded(graph.nodes)) if isinstance(node, Compute)]
    handed_over = [*graph.outputs, *(t for node in graph.externals for t in node.inputs)]
    results = {result for node in computed for result in node.results}
    outputs = {tensor: tensor for tensor in handed_over if tensor in results}
    outputs |= {value: target for target, value in graph.updates}
    blame = "the kernels agree with their references, but simplifying or fusing changed a result"
    return _checking(live_nodes(computed, outputs), outputs, host, blame)


def _checking(
    nodes: Sequence[Compute], outputs: Mapping[Tensor, Tensor], host: Host, blame: str
) -> tuple[External, External]:
    """Steps for before and after `nodes` run. `outputs` says where each result then lies."""
    inputs, homes = outside_inputs(nodes), tuple(outputs.values())
    written = {tensor.storage for tensor in homes}
    overwritten = [tensor for tensor in inputs if tensor.storage in written]
    saved = Tensor("overwritten inputs", (), DType.OPAQUE)

    def contents(
        tensors: Sequence[Tensor], values: Sequence[Any], sizes: Mapping[Symbol, int]
    ) -> list[Array]:
        if isinstance(host, GpuHost):
            pairs = zip(tensors, map(host.on_cpu, values))
            return [_view(t, host.address(copy), sizes).copy() for t, copy in pairs]
        return [_view(t, host.address(value), sizes) for t, value in zip(tensors, values)]

    def save(values: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        return [dict(zip(overwritten, map(np.copy, contents(overwritten, values, sizes))))]

    def check(values: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        given = dict(zip(inputs, contents(inputs, values, sizes))) | values[-1]
        actual = dict(zip(outputs, contents(homes, values[len(inputs) :], sizes)))
        # The reference also computes elements that nothing uses, and one of those may be a fault.
        with contextlib.suppress(IndexOutOfRangeError, IntegerDivisionError):
            if difference := disagreement(nodes, given, actual, sizes):
                raise VerificationError(f"{blame}\n{difference}\nThis is a bug in axloom.")
        return []

    return (
        External((saved,), tuple(t.storage for t in overwritten), save, (), "verify"),
        External((), (*(t.storage for t in (*inputs, *homes)), saved), check, (), "verify"),
    )


def _view(tensor: Tensor, address: int, sizes: Mapping[Symbol, int]) -> Array:
    """The memory that a kernel sees, whichever framework owns it."""
    shape = tuple(size_value(extent, sizes) for extent in tensor.shape)
    strides = tuple(size_value(step, sizes) * tensor.dtype.itemsize for step in tensor.layout)
    if 0 in shape:
        return np.empty(shape, tensor.dtype.numpy)
    address += tensor.start * tensor.dtype.itemsize
    before = -sum((extent - 1) * step for extent, step in zip(shape, strides) if step < 0)
    length = span(shape, tuple(map(abs, strides))) - 1 + tensor.dtype.itemsize
    memory = memoryview((ctypes.c_char * length).from_address(address - before))
    if tensor.dtype is DType.BFLOAT16:
        halves = np.ndarray(shape, np.uint16, memory, before, strides)
        return np.asarray(halves.astype(np.uint32) << 16).view(np.float32)
    return np.ndarray(shape, tensor.dtype.numpy, memory, before, strides)
