"""Convolutions and embeddings, forward and backward."""

import math

import pytest
import torch.nn.functional as F
from traps import randint, randn

# The function, the shapes of its image and weight, its output channels and its settings.
CASES = {
    "plain": (F.conv2d, (2, 3, 7, 6), (4, 3, 3, 3), 4, {"padding": 1}),
    "strided": (F.conv2d, (2, 4, 8, 7), (6, 2, 3, 2), 6, {"stride": (2, 3), "groups": 2}),
    "depthwise": (F.conv2d, (2, 3, 7, 6), (3, 1, 3, 3), 3, {"padding": 2, "groups": 3}),
    "dilated": (F.conv1d, (2, 3, 12), (2, 3, 3), 2, {"stride": 2, "dilation": 3, "padding": 1}),
    "doubling": (F.conv_transpose2d, (2, 4, 3, 5), (4, 3, 2, 2), 3, {"stride": 2}),
    "transposed": (
        F.conv_transpose2d,
        (2, 4, 3, 5),
        (4, 3, 3, 2),
        6,
        {"stride": (2, 3), "padding": (1, 0), "output_padding": 1, "groups": 2},
    ),
    "padded_past_a_step": (
        F.conv_transpose1d,
        (2, 2, 5),
        (2, 3, 2),
        3,
        {"dilation": 3, "output_padding": 2},
    ),
    "volume": (F.conv_transpose3d, (2, 2, 3, 2, 3), (2, 2, 2, 3, 1), 2, {"stride": 2}),
}


def arguments(name, growth=0):
    _, (batch, channels, *area), weight, outputs, _ = CASES[name]
    image = (batch + growth, channels, *(extent + growth for extent in area))
    shapes = image, weight, (outputs,)
    return [randn(*shape, seed=k).requires_grad_() for k, shape in enumerate(shapes)]


def program(name):
    function, *_, settings = CASES[name]
    return lambda x, w, b: function(x, w, b, **settings)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(compiler, name):
    compiler.check_calls(program(name), [lambda: arguments(name)], gradients=True)


@pytest.mark.parametrize(
    "name, fn",
    [
        ("plain", lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1)),
        ("doubling", lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, padding=1)),
    ],
)
def test_symbolic_sizes(compiler, name, fn):
    makers = [lambda growth=growth: arguments(name, growth) for growth in (5, 8)]
    compiler.check_calls(fn, makers, gradients=True, dynamic=True)


def test_an_infinity_reaches_only_its_own_windows_when_transposed(compiler):
    x, w = randn(1, 2, 5), randn(2, 2, 3, seed=1)
    x[0, 0, 2] = w[1, 1, 0] = math.inf
    compiler.check(lambda x, w: F.conv_transpose1d(x, w, stride=2), x, w)


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_embedding_gradients(compiler, settings):
    table, rows = randn(6, 5).requires_grad_(), randint(0, 4, 3, 7)
    compiler.check(lambda t, r: F.embedding(r, t, **settings), table, rows, gradients=True)
