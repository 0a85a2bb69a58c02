"""Matrix products, einsum and their relatives."""

from __future__ import annotations

import itertools
import operator
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import fixed
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import is_row_major
from axloom.frontend.numpy.operations.operands import (
    as_array,
    axes_of,
    converted,
    delivered,
    never_scalar,
    promoted,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each
from axloom.frontend.numpy.operations.shapes import transposed, windows
from axloom.frontend.numpy.trace import Trace
from axloom.ir.builder import Shape
from axloom.ir.index import Index
from axloom.ops import products, require
from axloom.ops.products import Subscripts


def contracted(
    trace: Trace, operands: Sequence[tuple[Tracer, Subscripts]], kept: Subscripts
) -> Tracer:
    """`ops.products.einsum`, after NumPy's promotion and its check that the axes broadcast."""
    dtype = promoted(*(x for x, _ in operands))
    extents: dict[Hashable, list[Shape]] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.extents, strict=True):
            extents.setdefault(label, []).append([extent])
    for shapes in extents.values():
        trace.sizes.broadcast(shapes)
    tensors = [(converted(x, dtype).tensor, labels) for x, labels in operands]
    return Tracer.fresh(trace, products.einsum(trace.build, tensors, kept), [])


def _require_equal(trace: Trace, left: Index, right: Index) -> None:
    expect(trace.sizes.equal(left, right), "the contracted axes differ in length")


@lowers(np.matmul, np.linalg.matmul)
def matmul(trace: Trace, left: Any, right: Any, out: Any = None) -> Any:
    a, b = as_array(trace, left), as_array(trace, right)
    expect(a.ndim and b.ndim, "an operand has no axes")
    _require_equal(trace, a.extents[-1], b.extents[-min(b.ndim, 2)])
    left, right, kept = products.matmul_labels(a.ndim, b.ndim)
    result = contracted(trace, [(a, left), (b, right)], kept)
    if max(a.ndim, b.ndim) > 3:  # NumPy orders the batch axes as the operands do.
        result.memory.is_layout_certain = all(
            x.memory.is_layout_certain and is_row_major(x.extents, x.steps) for x in (a, b)
        )
    return delivered(result, out)


@lowers(np.tensordot)
def tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b, axes = as_array(trace, a), as_array(trace, b), fixed(axes)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    return never_scalar(_paired(trace, a, b, axes_of(first, a.ndim), axes_of(second, b.ndim)))


def _paired(
    trace: Trace, a: Tracer, b: Tracer, first: Sequence[int], second: Sequence[int]
) -> Tracer:
    """The product summed over the axes `first` of `a`, each paired with one of `second` of `b`."""
    shared = dict(zip(second, first, strict=True))
    for theirs, ours in shared.items():
        _require_equal(trace, a.extents[ours], b.extents[theirs])
    labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *labels) if label not in first]
    return contracted(trace, [(a, range(a.ndim)), (b, labels)], kept)


@lowers(np.dot)
def dot(trace: Trace, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(trace, a), as_array(trace, b)
    if not (a.ndim and b.ndim):
        return delivered(a * b, out)
    return delivered(_paired(trace, a, b, [a.ndim - 1], [max(b.ndim - 2, 0)]), out)


@lowers(np.inner)
def inner(trace: Trace, a: Any, b: Any) -> Any:
    a, b = as_array(trace, a), as_array(trace, b)
    return _paired(trace, a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else a * b


@lowers(np.vdot)
def vdot(trace: Trace, a: Any, b: Any) -> Any:
    return dot(trace, as_array(trace, a).flatten(), as_array(trace, b).flatten())


@lowers(np.vecdot, np.linalg.vecdot)
def vecdot(trace: Trace, left: Any, right: Any) -> Tracer:
    a, b = as_array(trace, left), as_array(trace, right)
    _require_equal(trace, a.extents[-1], b.extents[-1])
    terms = [(x, range(-x.ndim, 0)) for x in (a, b)]
    result = contracted(trace, terms, range(-max(a.ndim, b.ndim), -1))
    return Tracer.fresh(trace, result.tensor)


@lowers(np.outer)
def outer(trace: Trace, a: Any, b: Any, out: Any = None) -> Any:
    return delivered(as_array(trace, a).flatten()[:, None] * as_array(trace, b).flatten(), out)


@lowers(np.kron)
def kron(trace: Trace, left: Any, right: Any) -> Any:
    a, b = as_array(trace, left), as_array(trace, right)
    require(a.ndim == b.ndim > 0, "its operands differ in rank")
    blocks = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape)])


@lowers(np.cross)
def cross(trace: Trace, left: Any, right: Any) -> Any:
    a, b = as_array(trace, left), as_array(trace, right)
    require(a.shape[-1:] == b.shape[-1:] == (3,), "its vectors are not of length 3")
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., p] * b[..., q] - a[..., q] * b[..., p] for p, q in pairs], -1)


@lowers(np.linalg.matrix_power)
def matrix_power(trace: Trace, a: Tracer, n: int) -> Any:
    n = int(n)
    require(n >= 1 and a.ndim > 1, "it needs an inverse or an identity")
    _require_equal(trace, *a.extents[-2:])
    if n == 1:
        return a
    root = matrix_power(trace, a, n // 2)
    square = matmul(trace, root, root)
    return matmul(trace, square, a) if n % 2 else square


@lowers(np.linalg.multi_dot)
def multi_dot(trace: Trace, arrays: Any) -> Tracer:
    factors = [as_array(trace, array) for array in arrays]
    require(len(factors) > 1 and all(x.ndim == 2 for x in factors), "it is given a vector")
    for left, right in itertools.pairwise(factors):
        _require_equal(trace, left.extents[1], right.extents[0])
    return contracted(trace, [(x, (k, k + 1)) for k, x in enumerate(factors)], (0, len(factors)))


@lowers(np.einsum)
def einsum(
    trace: Trace, subscripts: Any, *operands: Any, out: Any = None, optimize: Any = False
) -> Any:
    if not isinstance(subscripts, str):
        subscripts, operands = _as_text((subscripts, *operands))
    arrays = [as_array(trace, operand) for operand in operands]
    # On tiny arrays, NumPy checks the text and the ranks, and shows whether it gives a scalar.
    tiny = (np.ones([1 if extent == 1 else 2 for extent in x.extents]) for x in arrays)
    sample = np.einsum(subscripts, *tiny, optimize=optimize)
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [(x, _labels(text, x.ndim)) for x, text in zip(arrays, inputs.split(","))]
    for x, labels in terms:
        for label, extent in zip(labels, x.extents):
            _require_equal(trace, extent, x.extents[labels.index(label)])
    everything = [label for _, labels in terms for label in labels]
    unnamed = len({label for label in everything if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(sorted(k for k in inputs if k.isalpha() and inputs.count(k) == 1))
    kept = _labels(output, sum(map(str.isalpha, output)) + unnamed)
    if len(arrays) == 1 and len(everything) == len(kept) > 0:
        return delivered(transposed(arrays[0], [everything.index(label) for label in kept]), out)
    result = Tracer.fresh(trace, contracted(trace, terms, kept).tensor)
    if len(arrays) == 1 and set(everything) == set(kept) and kept:
        arrays[0].memory.entangle(result.memory)  # NumPy gives a view of the diagonal.
    return delivered(never_scalar(result) if isinstance(sample, np.ndarray) else result, out)


def _as_text(given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The form `einsum(a, [0, 1], b, [1], [0])`, as subscripts and operands."""
    letters = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))

    def text(labels: Any) -> str:
        return "".join("..." if k is ... else letters.get(operator.index(k), "?") for k in labels)

    inputs = ",".join(map(text, given[1::2]))
    return f"{inputs}->{text(given[-1])}" if len(given) % 2 else inputs, given[:-1:2]


def _labels(text: str, rank: int) -> list[Hashable]:
    """The axes under "..." are labelled by negative numbers, so that they align at the end."""
    before, dots, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]


@lowers_each({np.correlate: False, np.convolve: True})
def sliding_dot(flips: bool, trace: Trace, a: Any, v: Any, mode: str | None = None) -> Any:
    signal: Any = as_array(trace, a)
    taps = as_array(trace, v)[:: -1 if flips else 1]
    mode = ("full" if flips else "valid") if mode is None else mode
    fits = signal.ndim == taps.ndim == 1 and 0 < taps.shape[0] <= signal.shape[0]
    require(fits, "its kernel is the longer")
    require(mode in ("valid", "same", "full"), f"its mode is {mode}")
    length = taps.shape[0]
    if mode == "valid":
        return windows(trace, signal, length) @ taps
    margins = (length - 1,) * 2 if mode == "full" else (length // 2, (length - 1) // 2)
    # NumPy skips the taps that lie in the padding. An infinite one times zero would give NaN.
    is_inside = windows(trace, np.pad(np.ones_like(signal, bool), margins), length)
    terms = windows(trace, np.pad(signal, margins), length) * taps
    return np.where(is_inside, terms, terms.dtype.type(0)).sum(1, terms.dtype)
