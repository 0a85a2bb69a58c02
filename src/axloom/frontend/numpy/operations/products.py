"""Contractions. Each is one sum of the product of two reads, which is what the tiler looks for."""

from __future__ import annotations

import itertools
import math
import operator
import string
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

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
)
from axloom.frontend.numpy.operations.reductions import combiner_of
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.operations.shapes import transposed
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.expr import Expr
from axloom.ir.index import Index, hint
from axloom.ops import require
from axloom.ops.reductions import fold
from axloom.ops.scalars import mul, widened

Labels: TypeAlias = Sequence[Hashable]
Term: TypeAlias = tuple[Tracer, Labels]
"""An operand, and a label for each of its axes."""


def _extents(trace: Trace, terms: Sequence[Term]) -> dict[Hashable, Index]:
    extents: dict[Hashable, Index] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.extents, strict=True):
            (extents[label],) = trace.sizes.broadcast([[extents.get(label, 1)], [extent]])
    return extents


def contracted(trace: Trace, terms: Sequence[Term], kept: Labels, dtype: Any = None) -> Tracer:
    """The product of one or two terms, summed over every label that is not `kept`."""
    dtype = np.result_type(*(x.dtype for x, _ in terms)) if dtype is None else dtype
    extents, target = _extents(trace, terms), ir_dtype(dtype)
    summed = [label for label in extents if label not in kept]
    tensors = [(converted(x, dtype).tensor, labels) for x, labels in terms]

    def product(i: Point, r: Point) -> list[Expr]:
        at = dict(zip((*kept, *summed), (*i, *r)))
        factors = [
            widened(tensor[tuple(0 if n == 1 else at[k] for k, n in zip(labels, tensor.shape))])
            for tensor, labels in tensors
        ]
        return [mul(*factors) if len(factors) == 2 else factors[0]]

    shape, over = ([extents[label] for label in labels] for labels in (kept, summed))
    (sums,) = fold(trace.build, shape, over, combiner_of(np.add, dtype), product)
    rounded = sums if sums.dtype is target else trace.build.map(shape, lambda i: sums[i].to(target))
    return Tracer.fresh(trace, rounded, [])


def _require_equal(trace: Trace, left: Index, right: Index) -> None:
    if not trace.sizes.equal(left, right):
        raise ValueError("the contracted axes differ in length")


@lowers(np.matmul, np.linalg.matmul)
def matmul(trace: Trace, left: Any, right: Any, out: Any = None) -> Tracer:
    a, b = as_array(trace, left), as_array(trace, right)
    if not (a.ndim and b.ndim):
        raise ValueError("an operand has no axes")
    _require_equal(trace, a.extents[-1], b.extents[-min(b.ndim, 2)])
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    batch = range(2 - max(a.ndim, b.ndim), 0)
    terms: list[Term] = [
        (a, [*range(2 - a.ndim, 0), *rows, "k"]),
        (b, [*range(2 - b.ndim, 0), "k", *columns]),
    ]
    result = contracted(trace, terms, [*batch, *rows, *columns])
    if len(batch) > 1:  # NumPy orders the batch axes as the operands do.
        result.memory.is_layout_certain = all(
            x.memory.is_layout_certain and is_row_major(x.extents, x.steps) for x in (a, b)
        )
    return delivered(result, out)


@lowers(np.tensordot)
def tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b, axes = as_array(trace, a), as_array(trace, b), fixed(axes)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    result = _paired(trace, a, b, axes_of(first, a.ndim), axes_of(second, b.ndim))
    return never_scalar(result)


def _paired(
    trace: Trace, a: Tracer, b: Tracer, first: Sequence[int], second: Sequence[int]
) -> Tracer:
    shared = dict(zip(second, first, strict=True))
    for theirs, ours in shared.items():
        _require_equal(trace, a.extents[ours], b.extents[theirs])
    labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *labels) if label not in first]
    return contracted(trace, [(a, range(a.ndim)), (b, labels)], kept)


@lowers(np.dot)
def dot(trace: Trace, a: Any, b: Any, out: Any = None) -> Tracer:
    a, b = as_array(trace, a), as_array(trace, b)
    if not (a.ndim and b.ndim):
        return delivered(a * b, out)
    return delivered(_paired(trace, a, b, [a.ndim - 1], [max(b.ndim - 2, 0)]), out)


@lowers(np.inner)
def inner(trace: Trace, left: Any, right: Any) -> Any:
    a: Any = as_array(trace, left)
    b = as_array(trace, right)
    return _paired(trace, a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else a * b


@lowers(np.vdot)
def vdot(trace: Trace, a: Any, b: Any) -> Tracer:
    return dot(trace, as_array(trace, a).flatten(), as_array(trace, b).flatten())


@lowers(np.vecdot, np.linalg.vecdot)
def vecdot(trace: Trace, left: Any, right: Any) -> Tracer:
    a, b = as_array(trace, left), as_array(trace, right)
    _require_equal(trace, a.extents[-1], b.extents[-1])
    terms = [(x, range(-x.ndim, 0)) for x in (a, b)]
    result = contracted(trace, terms, range(-max(a.ndim, b.ndim), -1))
    return Tracer.fresh(trace, result.tensor)


@lowers(np.outer)
def outer(trace: Trace, a: Any, b: Any, out: Any = None) -> Tracer:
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
def matrix_power(trace: Trace, a: Tracer, n: int) -> Tracer:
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
    """Each matrix is labelled by its place in the chain, and `einsum`'s order serves."""
    factors = [as_array(trace, array) for array in arrays]
    require(len(factors) > 1 and all(x.ndim == 2 for x in factors), "it is given a vector")
    for left, right in itertools.pairwise(factors):
        _require_equal(trace, left.extents[1], right.extents[0])
    terms: list[Term] = [(x, (k, k + 1)) for k, x in enumerate(factors)]
    kept, dtype = (0, len(factors)), np.result_type(*(x.dtype for x in factors))
    while len(terms) > 2:
        terms = _after_cheapest_pair(trace, terms, kept, dtype)
    return contracted(trace, terms, kept, dtype)


@lowers(np.einsum)
def einsum(
    trace: Trace, subscripts: Any, *operands: Any, out: Any = None, optimize: Any = False
) -> Tracer:
    if not isinstance(subscripts, str):
        subscripts, operands = _as_text((subscripts, *operands))
    arrays = [as_array(trace, operand) for operand in operands]
    # On tiny arrays, NumPy checks the text and the ranks, and shows whether it gives a scalar.
    tiny = (np.ones([1 if extent == 1 else 2 for extent in x.extents]) for x in arrays)
    sample = np.einsum(subscripts, *tiny, optimize=optimize)
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms: list[Term] = [(x, _labels(text, x.ndim)) for x, text in zip(arrays, inputs.split(","))]
    for x, labels in terms:
        for label, extent in zip(labels, x.extents):
            _require_equal(trace, extent, x.extents[list(labels).index(label)])
    everything = [label for _, labels in terms for label in labels]
    unnamed = len({label for label in everything if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(sorted(k for k in inputs if k.isalpha() and inputs.count(k) == 1))
    kept = _labels(output, sum(map(str.isalpha, output)) + unnamed)
    if len(arrays) == 1 and len(everything) == len(kept) > 0:
        return delivered(transposed(arrays[0], [everything.index(label) for label in kept]), out)
    dtype = np.result_type(*(x.dtype for x in arrays))
    while len(terms) > 2:
        terms = _after_cheapest_pair(trace, terms, kept, dtype)
    if len(terms) == 2 and dtype.kind == "f":
        terms = [_without_own_sums(trace, terms, k, kept, dtype) for k in range(2)]
    result = Tracer.fresh(trace, contracted(trace, terms, kept, dtype).tensor)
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
    before, dots, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]


def _without_own_sums(
    trace: Trace, terms: Sequence[Term], k: int, kept: Labels, dtype: Any
) -> Term:
    """Labels that the other term lacks are summed first, not once for each of its elements."""
    labels = terms[k][1]
    needed = [label for label in dict.fromkeys(labels) if label in (*kept, *terms[1 - k][1])]
    if len(needed) == len(set(labels)):
        return terms[k]
    return contracted(trace, [terms[k]], needed, dtype), needed


def _after_cheapest_pair(trace: Trace, terms: list[Term], kept: Labels, dtype: Any) -> list[Term]:
    extents = _extents(trace, terms)

    def plan(pair: tuple[int, int]) -> tuple[int, int, list[Hashable]]:
        own = dict.fromkeys(label for k in pair for label in terms[k][1])
        others = {label for k, term in enumerate(terms) if k not in pair for label in term[1]}
        needed = [label for label in own if label in others or label in kept]
        work, size = (math.prod(hint(extents[k]) for k in labels) for labels in (own, needed))
        return size, work, needed

    pair = min(itertools.combinations(range(len(terms)), 2), key=lambda pair: plan(pair)[:2])
    needed = plan(pair)[2]
    merged = contracted(trace, [terms[k] for k in pair], needed, dtype)
    return [*(term for k, term in enumerate(terms) if k not in pair), (merged, needed)]


def _sliding_dot(trace: Trace, signal: Any, taps: Any, mode: str) -> Any:
    require(
        signal.ndim == taps.ndim == 1 and 0 < taps.shape[0] <= signal.shape[0],
        "its kernel is the longer",
    )
    require(mode in ("valid", "same", "full"), f"its mode is {mode}")
    length = taps.shape[0]
    if mode != "valid":
        margins = (length - 1,) * 2 if mode == "full" else (length // 2, (length - 1) // 2)
        # Padding would multiply its zeros by taps that NumPy skips, which may be infinite.
        real = np.lib.stride_tricks.sliding_window_view(
            np.pad(np.ones_like(signal, bool), margins), length
        )
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(signal, margins), length)
        terms = windows * taps
        return np.where(real, terms, terms.dtype.type(0)).sum(1, terms.dtype)
    return np.lib.stride_tricks.sliding_window_view(signal, length) @ taps


@lowers(np.correlate)
def correlate(trace: Trace, a: Any, v: Any, mode: str = "valid") -> Any:
    return _sliding_dot(trace, as_array(trace, a), as_array(trace, v), mode)


@lowers(np.convolve)
def convolve(trace: Trace, a: Any, v: Any, mode: str = "full") -> Any:
    return _sliding_dot(trace, as_array(trace, a), as_array(trace, v)[::-1], mode)
