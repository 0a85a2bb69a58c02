"""Convolutions and embeddings, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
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


# The image, the weight, the groups and the stride. Each takes a path of its own through the passes.
LARGER = {
    "narrow groups": ((2, 32, 9, 10), (32, 4, 3, 3), 8, 1),
    "widening groups": ((2, 16, 9, 10), (64, 2, 3, 3), 8, 2),
    "ragged groups": ((2, 30, 24, 23), (27, 10, 3, 3), 3, 1),
    "wide depthwise": ((2, 40, 13, 37), (40, 1, 7, 7), 40, 1),
    "strided depthwise": ((3, 24, 19, 21), (24, 1, 3, 3), 24, 2),
    "strided": ((2, 16, 41, 38), (24, 16, 3, 3), 1, 2),
    "strided, to an odd width": ((4, 32, 30, 37), (16, 32, 4, 4), 1, 2),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LARGER)
@torch.enable_grad()
def test_layers_that_fill_vectors(name, layout, fresh_torch):
    image, weight, groups, stride = LARGER[name]
    x, w = (randn(*s).to(memory_format=layout).requires_grad_() for s in (image, weight))

    def convolve(x, w):
        return F.conv2d(x, w, None, stride, weight[-1] // 2, 1, groups)

    actual, expected = (f(x, w) for f in (torch.compile(convolve, backend="axloom"), convolve))
    results = ((y, *torch.autograd.grad(y, (x, w), randn(*y.shape))) for y in (actual, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_a_weights_shape_is_fixed_only_until_it_keeps_changing(fresh_torch):
    backend = CompileCounterWithBackend("axloom")
    compiled = torch.compile(lambda x, w: F.conv2d(x, w), backend=backend, dynamic=True)
    for side, outputs, count in (9, 4, 1), (11, 4, 1), (11, 6, 2), (12, 7, 3), (13, 8, 3):
        x, w = randn(2, 5, side, side), randn(outputs, 5, 3, 3)
        torch.testing.assert_close(compiled(x, w), F.conv2d(x, w), rtol=1e-4, atol=1e-4)
        assert backend.frame_count == count


def test_a_cached_graph_fixes_no_weight_that_must_stay_symbolic(fresh_torch):
    backend = CompileCounterWithBackend("axloom")
    compiled, x = torch.compile(lambda x, w: F.conv1d(x, w), backend=backend), randn(2, 5, 19)

    def check(outputs, mark=torch._dynamo.maybe_mark_dynamic):
        mark(w := randn(outputs, 5, 3), 0)
        torch.testing.assert_close(compiled(x, w), F.conv1d(x, w), rtol=1e-4, atol=1e-4)

    for outputs in 8, 9, 10:  # Each leaves a graph for its own shape in the cache.
        check(outputs)
        torch.compiler.reset()
    check(8, torch._dynamo.mark_dynamic)
    torch.compiler.reset()
    backend.frame_count = 0
    for outputs in 8, 9, 10, 11:
        check(outputs)
    assert backend.frame_count == 3


@torch.enable_grad()
def test_saved_images_have_their_channels_last(fresh_torch):
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)
    model, x, saved = nn.Sequential(*layers), randn(2, 3, 9, 8), []

    def median_of(y):  # Its gradient falls back, and needs eager's layout.
        return model[3](y).sum() + y.view(2, -1).median(1).values.sum()

    def loss(x):
        return median_of(model[:3](x))

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = torch.compile(loss, backend="axloom")(x)
    images = [tensor for tensor in saved if tensor.shape == (2, 16, 7, 6)]
    assert images and all(t.is_contiguous(memory_format=torch.channels_last) for t in images)
    gradients = (torch.autograd.grad(y, [*model.parameters()]) for y in (actual, loss(x)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_infinity_reaches_only_its_own_windows_when_transposed(compiler, stride):
    x, w = randn(1, 2, 9), randn(2, 5, 3, seed=1)
    x[0, 0, 2] = w[1, 1, 0] = math.inf
    compiler.check(lambda x, w: F.conv_transpose1d(x, w, stride=stride), x, w)


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_embedding_gradients(compiler, settings):
    table, rows = randn(6, 5).requires_grad_(), randint(0, 4, 3, 7)
    compiler.check(lambda t, r: F.embedding(r, t, **settings), table, rows, gradients=True)


# The image, the weight and the settings. Only some leave pixels that meet no tap.
IN_PHASES = {
    "odd": ((2, 8, 9, 10), (8, 16, 3, 3), {"stride": 2}),
    "even": ((2, 8, 9, 10), (8, 8, 4, 4), {"stride": 2, "padding": 1}),
    "gaps": ((2, 16, 12, 11), (16, 8, 3, 2), {"stride": (2, 3), "output_padding": 1, "groups": 2}),
    "volume": ((1, 8, 5, 6, 5), (8, 8, 3, 1, 3), {"stride": (2, 1, 2), "padding": (1, 0, 2)}),
}


@pytest.mark.parametrize("name", IN_PHASES)
def test_a_channels_last_transposed_convolution_in_phases(compiler, name):
    image, weight, settings = IN_PHASES[name]
    x = randn(image[0], *image[2:], image[1]).movedim(-1, 1)
    w, b = randn(*weight, seed=1), randn(weight[1] * settings.get("groups", 1), seed=2)
    function = F.conv_transpose2d if len(image) == 4 else F.conv_transpose3d
    compiler.check(lambda x, w, b: function(x, w, b, **settings), x, w, b)


def test_a_strided_gradient_in_phases_skips_the_padding(compiler):
    """In float32, eager's library multiplies the padding."""
    x = randn(2, 20, 21, 8).double().movedim(-1, 1).requires_grad_()
    w = randn(8, 8, 3, 3, seed=1).double()
    w[3, 2, 0, 0] = math.inf
    compiler.check(lambda x, w: F.conv2d(x, w, stride=2), x, w, gradients=True)
