"""Normalisations whose reduced axes lie on both sides of the kept one, in both layouts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusion_harness import arrays, checked, explained, nests

AXES = {"axis": (0, 2, 3), "keepdims": True}


def forward(x, _):
    centred = x - x.mean(**AXES)
    return centred / np.sqrt((centred * centred).mean(**AXES) + 1e-5)


def backward(x, grad):
    grad = np.where(x > 0, grad, 0)
    return grad - grad.mean(**AXES) - x * (grad * x).mean(**AXES), grad.sum((0, 2, 3))


@pytest.mark.parametrize("fn", [forward, backward])
@pytest.mark.parametrize(
    ("shape", "cores"),
    [((128, 64, 32, 32), 2), ((32, 3, 32, 32), 2), ((32, 256, 14, 14), 64), ((8, 32, 56, 56), 64)],
)
def test_a_channel_that_fits_the_cache_takes_one_kernel(fn, shape, cores):
    x = np.empty(shape, np.float32)
    assert nests(explained(fn, x, x.copy(), cores=cores)) == [1]


@pytest.mark.parametrize("fn", [forward, backward])
@pytest.mark.parametrize("shape", [(16, 3, 30, 31), (4096, 8, 2, 3)])
def test_the_values_of_whole_and_of_chunked_channels(fn, shape):
    checked(fn, *arrays(shape, shape))


def test_channels_last_intermediates_are_cut_into_chunks_of_pixels():
    x, grad = (a.transpose(0, 3, 1, 2) for a in arrays(*[(4, 64, 64, 16)] * 2))
    assert len(checked(backward, x, grad).kernels) == 2


@pytest.mark.usefixtures("fresh_torch")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_with_a_relu_and_a_residual(layout):
    def step(x, weight, mean, variance):
        return (F.batch_norm(x, mean, variance, weight, training=True) + x).relu()

    @torch.enable_grad()
    def run(fn, dtype):
        torch.manual_seed(0)
        x, grad = (torch.randn(4, 24, 33, 35).to(dtype, memory_format=layout) for _ in range(2))
        weight, *statistics = (torch.rand(24).to(dtype) for _ in range(3))
        y = fn(x.requires_grad_(), weight.requires_grad_(), *statistics)
        return y, *statistics, *torch.autograd.grad(y, (x, weight), grad)

    actual = run(torch.compile(step, backend="axloom"), torch.float32)
    for ours, exact in zip(actual, run(step, torch.float64), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-4, atol=1e-4)
        assert ours.stride() == exact.stride()


def test_a_cheap_value_that_columns_sum_is_recomputed_rather_than_kept_for_a_chunk():
    def gradients(x, grad):
        standard = (x - 3) * 2
        return grad - standard * (grad * standard).mean(1, keepdims=True), (grad * standard).sum(0)

    (kernel,) = checked(gradients, *arrays((2048, 768), (2048, 768))).kernels
    assert kernel.scratch_bytes < 2 * 4 * 768 * 4


def test_narrow_groups_that_fit_the_cache_are_still_summed_side_by_side():
    def group_norm(x):
        centred = x - x.mean((1, 3), keepdims=True)
        return centred / np.sqrt((centred * centred).mean((1, 3), keepdims=True))

    assert len(checked(group_norm, *arrays((8, 1100, 8, 4))).kernels) == 2


@pytest.mark.parametrize("channels", [5, 32, 44])
def test_columns_that_are_normalised_into_rows(channels):
    def instance_norm(x):
        return np.ascontiguousarray((x / x.max(1, keepdims=True)).transpose(0, 2, 1))

    checked(instance_norm, *arrays((9, 403, channels)))


@pytest.mark.parametrize("axes", [(0, 1), (0, 1, 2)])
def test_a_last_chunk_of_short_rows_counts_each_term_once(axes):
    (x,) = arrays((20011, 5, 3))
    checked(lambda x: (x.var(axes), (x + 1).sum(axes), (x - 9).max(axes)), x, tolerance=1e-5)
