"""A plan that runs one loop nest at a time, with host steps around it that check its results.

Each is judged on the inputs that it really had, so the first to disagree is the one at fault.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from axloom.errors import VerificationError
from axloom.ir.dtype import DType
from axloom.ir.evaluate import Array
from axloom.ir.expr import Tensor
from axloom.ir.graph import External
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import Cluster, Kernel
from axloom.runtime.host import Host, span
from axloom.runtime.launcher import source_lines
from axloom.verification.comparison import disagreement


def with_checks(steps: Sequence[Kernel | External], host: Host) -> list[Kernel | External]:
    checked: list[Kernel | External] = []
    number = 0
    for step in steps:
        if isinstance(step, External):
            checked.append(step)
            continue
        number += 1
        for cluster in step.clusters:
            checked += _checked(cluster, number, host)
    return checked


def _checked(cluster: Cluster, number: int, host: Host) -> Iterator[Kernel | External]:
    written = {tensor.storage for tensor in cluster.outputs}
    overwritten = [tensor for tensor in cluster.inputs if tensor.storage in written]
    saved = Tensor("overwritten inputs", (), DType.OPAQUE)

    def contents(
        tensors: Sequence[Tensor], values: Sequence[Any], sizes: Mapping[Symbol, int]
    ) -> dict[Tensor, Array]:
        return {t: _view(t, host.address(value), sizes) for t, value in zip(tensors, values)}

    def save(values: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        return [{t: array.copy() for t, array in contents(overwritten, values, sizes).items()}]

    def check(values: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        inputs = contents(cluster.inputs, values, sizes) | values[-1]
        outputs = contents(cluster.outputs, values[len(cluster.inputs) :], sizes)
        if difference := disagreement(cluster, inputs, outputs, sizes):
            heading = f"kernel {number} disagrees with the reference, which is a bug in axloom:"
            raise VerificationError("\n".join([heading, *source_lines(cluster), difference]))
        return []

    yield External((saved,), tuple(t.storage for t in overwritten), save, (), "verify")
    yield Kernel((cluster,))
    yield External((), (*(t.storage for t in cluster.arguments), saved), check, (), "verify")


def _view(tensor: Tensor, address: int, sizes: Mapping[Symbol, int]) -> Array:
    """The memory that a kernel sees, whichever framework owns it."""
    shape = tuple(size_value(extent, sizes) for extent in tensor.shape)
    strides = tuple(size_value(step, sizes) * tensor.dtype.itemsize for step in tensor.layout)
    if 0 in shape:
        return np.empty(shape, tensor.dtype.numpy)
    before = -sum((extent - 1) * step for extent, step in zip(shape, strides) if step < 0)
    length = span(shape, tuple(map(abs, strides))) - 1 + tensor.dtype.itemsize
    memory = memoryview((ctypes.c_char * length).from_address(address - before))
    if tensor.dtype is DType.BFLOAT16:
        halves = np.ndarray(shape, np.uint16, memory, before, strides)
        return np.asarray(halves.astype(np.uint32) << 16).view(np.float32)
    return np.ndarray(shape, tensor.dtype.numpy, memory, before, strides)
