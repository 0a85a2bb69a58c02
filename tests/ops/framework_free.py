"""Builds operations as an importer of another format would, and compares them with NumPy.

`test_ops.py` runs this file in a process of its own, to show that no front end is imported.
"""

import itertools
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.interpret import interpret
from axloom.ir.verify import verify_graph
from axloom.ops import pooling
from axloom.ops.attention import Attention
from axloom.ops.convolution import Convolution, Slide

random = np.random.default_rng(0).standard_normal


def run(define, *arrays, symbolic=False):
    """With `symbolic`, axis 2 of the first array is a symbol whose example is another value."""
    build = GraphBuilder()
    shapes = [list(array.shape) for array in arrays]
    if symbolic:
        shapes[0][2] = build.symbol("n", 100, 2)
    inputs = [build.input(f"x{k}", shape, DType.FLOAT64) for k, shape in enumerate(shapes)]
    graph = build.finish([build.pin(result) for result in define(build, *inputs)])
    verify_graph(graph)
    return interpret(graph, arrays, arrays[0].shape[2:3] if symbolic else ())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12, strict=True)


def windows(x, length, stride, pad, dilation=1, fill=0.0, overhang=0):
    """As (batch, channel, row, column, row's tap, column's tap)."""
    padded = np.pad(x, [(0, 0)] * 2 + [(pad, pad + overhang)] * 2, constant_values=fill)
    span = (length - 1) * dilation + 1
    every = sliding_window_view(padded, (span, span), (2, 3))
    return every[:, :, ::stride, ::stride, ::dilation, ::dilation]


def convolved(x, weight, stride, pad, dilation, groups):
    pairs = zip(np.split(windows(x, 3, stride, pad, dilation), groups, 1), np.split(weight, groups))
    return np.concatenate([np.einsum("ncijkl,ockl->noij", *pair) for pair in pairs], 1)


def check_convolution(stride, pad, dilation, groups, symbolic):
    x, weight, bias = random((2, 4, 9, 9)), random((6, 4 // groups, 3, 3)), random(6)
    slides = [Slide(3, stride, pad, dilation)] * 2
    expected = convolved(x, weight, stride, pad, dilation, groups)

    def forward(build, x, weight, bias):
        return [Convolution(build, weight, slides, groups).forward(x, bias)]

    assert_close(*run(forward, x, weight, bias, symbolic=symbolic), expected + bias[:, None, None])

    def transposed(build, y, weight):
        unreached = (9 + 2 * pad - 2 * dilation - 1) % stride
        return [Convolution(build, weight, slides, groups).transposed(y, None, [unreached] * 2)]

    # The transpose is defined by <convolved(x), y> == <x, transposed(y)>.
    y = random(expected.shape)
    (image,) = run(transposed, y, weight, symbolic=symbolic)
    assert image.shape == x.shape
    assert_close((x * image).sum(), (expected * y).sum())


def check_pooling(length, stride, pad, ceil, symbolic):
    x = random((2, 3, 8, 7))

    def pools(build, x):
        axes = pooling.sliding(x.shape, [Slide(length, stride, pad)] * 2, ceil)
        return [*pooling.max_pool(build, x, axes), pooling.average_pool(build, x, axes)]

    taps = windows(x, length, stride, pad, fill=np.nan, overhang=(stride - 1) * ceil)
    rows, columns = (len(range(-pad, extent, stride)) for extent in x.shape[2:])
    taps = taps[:, :, :rows, :columns]  # No window starts beyond the image.
    maxima, positions, means = run(pools, x, symbolic=symbolic)
    assert_close(maxima, np.nanmax(taps, (4, 5)))
    assert_close(means, np.nanmean(taps, (4, 5)))
    found = np.take_along_axis(x.reshape(2, 3, -1), positions.reshape(2, 3, -1), 2)
    assert_close(found.reshape(maxima.shape), maxima)


def check_attention(key_heads, causal, symbolic):
    query, mask = random((2, 4, 5, 3)), random(6)
    key, value = random((2, 2, key_heads, 6, 3))
    scores = query @ key.repeat(4 // key_heads, 1).mT / np.sqrt(3) + mask
    weights = np.exp(scores) * (np.tri(5, 6) if causal else 1)

    def attend(build, *operands):
        return Attention(build, *operands, causal=causal).forward()

    result, logsumexp = run(attend, query, key, value, mask, symbolic=symbolic)
    assert_close(result, weights / weights.sum(3, keepdims=True) @ value.repeat(4 // key_heads, 1))
    assert_close(logsumexp, np.log(weights.sum(3)))


if __name__ == "__main__":
    for symbolic in (False, True):
        for settings in [(1, 1, 1, 1), (2, 0, 1, 2), (3, 2, 2, 1)]:
            check_convolution(*settings, symbolic)
        for settings, ceil in itertools.product([(2, 2, 0), (3, 2, 1), (2, 3, 1)], (False, True)):
            check_pooling(*settings, ceil, symbolic)
        for settings in [(4, False), (2, True)]:
            check_attention(*settings, symbolic)
    print(sorted(sys.modules.keys() & {"torch", "axloom.frontend.torch", "axloom.frontend.numpy"}))
