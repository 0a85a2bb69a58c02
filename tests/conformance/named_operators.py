"""The operators that the sharding cases name, as index expressions. No rule is written here."""

import math

import numpy as np

from axloom.ir.combiners import MAX, SUM
from axloom.ir.expr import call, gather, lookup, select
from axloom.ops import joining
from axloom.ops.normalisation import exponentials
from axloom.ops.rearranging import permuted, reshaped
from axloom.ops.reductions import Rows, total


def stretched(x, at):
    return x[tuple(0 if n == 1 else i for i, n in zip(at[len(at) - len(x.shape) :], x.shape))]


def unary(build, x):
    return [build.map(x.shape, lambda i: call("exp", x[i]))]


def binary(build, a, b):
    shape = np.broadcast_shapes(a.shape, b.shape)
    return [build.map(shape, lambda i: stretched(a, i) + stretched(b, i))]


def matmul(build, a, b, trans_x=False, trans_y=False):
    def matrix(x, is_transposed):
        """Its other extent, if it has one, its depth, and how to read it."""
        if len(x.shape) == 1:
            return (), x.shape[0], lambda batch, own, k: stretched(x, k)
        own, depth = x.shape[-2:][:: -1 if is_transposed else 1]
        return (
            (own,),
            depth,
            lambda batch, i, k: stretched(x, batch + (k + i if is_transposed else i + k)),
        )

    (rows, depth, left), (columns, _, right) = matrix(a, trans_x), matrix(b, not trans_y)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    middle = len(batch) + len(rows)

    def term(i, k):
        outer = i[: len(batch)]
        return left(outer, i[len(batch) : middle], k) * right(outer, i[middle:], k)

    return [total(build, (*batch, *rows, *columns), [depth], term)]


def reduction(build, x, axes, keeps, combiner=SUM):
    rows = Rows(build, x.shape, [axis % len(x.shape) for axis in axes or range(len(x.shape))])
    shape = [1 if k in rows.reduced else n for k, n in enumerate(x.shape)] if keeps else rows.outer
    return build.reduce(shape, rows.inner, combiner, lambda i, r: [x[rows.point(rows.row(i), r)]])


def softmax(build, x, axis):
    def define():
        rows = Rows(build, x.shape, [axis % len(x.shape)])
        _, terms, sums = exponentials(rows, lambda at: x[at], safe=False)
        return [build.map(x.shape, lambda i: terms[i] / sums[rows.row(i)])]

    return build.composite("softmax", define)


def layer_norm(build, x, scale, bias, begin_norm_axis, epsilon):
    def define():
        rows = Rows(build, x.shape, range(begin_norm_axis % len(x.shape), len(x.shape)))
        mean, variance = rows.moments(x)
        weight, shift = (reshaped(build, flat, rows.inner) for flat in (scale, bias))

        def element(i):
            row, within = rows.row(i), i[len(rows.outer) :]
            standard = (x[i] - mean[row]) / call("sqrt", variance[row] + epsilon)
            return standard * weight[within] + shift[within]

        return [build.map(x.shape, element), mean, variance]

    return build.composite("layer_norm", define)


def split(build, x, axis, num=None, sections=None):
    axis %= len(x.shape)
    sizes = sections or [x.shape[axis] // num] * num
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return joining.split(build, x, axis, sizes)


def concat(build, *parts, axis):
    return [joining.concatenate(build, parts, axis, parts[0].dtype)]


def embedding(build, ids, table, padding_idx, sparse):
    def element(i):
        row = gather(table, (lookup(ids[i[:-1]], table.shape[0]), i[-1]))
        return row if padding_idx < 0 else select(ids[i[:-1]].eq(padding_idx), 0, row)

    return [build.map((*ids.shape, table.shape[1]), element)]


def transpose(build, x, order):
    return [permuted(build, x, [axis % len(x.shape) for axis in order])]


def reshape(build, x, shape):
    shape = [x.shape[k] if n == 0 else n for k, n in enumerate(shape)]
    shape = [math.prod(x.shape) // -math.prod(shape) if n == -1 else n for n in shape]

    def define():
        result = reshaped(build, x, shape)
        return [build.map(shape, lambda i: result[i])]

    return build.composite("reshape", define)


OPERATORS = {
    **dict.fromkeys(("exp", "gelu", "relu", "tanh"), unary),
    **dict.fromkeys(("add", "subtract", "multiply"), binary),
    "sum": lambda build, x, axes, **keep: reduction(build, x, axes, any(keep.values())),
    "mean": lambda build, x, axes, keepdims: reduction(build, x, axes, keepdims),
    "max": lambda build, x, axes, keepdims: reduction(build, x, axes, keepdims, MAX),
    "transpose": lambda build, x, perm: transpose(build, x, perm),
    "permute_dims": lambda build, x, axes: transpose(build, x, axes),
    "split_with_num": split,
    **{
        each.__name__: each
        for each in (matmul, softmax, layer_norm, split, concat, embedding, reshape)
    },
}
