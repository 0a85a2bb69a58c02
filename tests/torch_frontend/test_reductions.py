import pytest
import torch
import torch.nn.functional as F
from traps import NAN, randint, randn
from whole_programs import check

import axloom

REDUCTIONS = {
    "sums": lambda x: (x.sum(), x.sum((0, 2), True), x.mean(1), x.prod(-1), x.sum(0, dtype=float)),
    "extremes": lambda x: (x.max(), x.amin((0, 1)), x.min(1, True), x.argmax(), x.aminmax(dim=0)),
    "truth": lambda x: ((x > 1).any(), (x > -1).all(2), x.any((0, 1)), x.count_nonzero(1)),
    "spread": lambda x: (x.var(), x.std((0, 2), keepdim=True), torch.std_mean(x, 1, correction=2)),
    "norms": lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, float("inf"))],
    "scans": lambda x: (x.cumsum(0), x.cumprod(-1), x.logsumexp((0, 1))),
    "softmax": lambda x: (x.softmax(0), x.softmax(-1), x.log_softmax(1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(compiler, name, dtype):
    compiler.check(REDUCTIONS[name], randn(3, 5, 19).to(dtype))


def test_16_bit_floats_accumulate_in_float32(compiler):
    def fn(x):
        return x.sum(1), x.mean(1), x.softmax(1), x @ x.T, F.layer_norm(x, [700])

    compiler.check(fn, (randn(3, 700) + 1).bfloat16())


def test_normalisation(compiler):
    def fn(x, w, b):
        layer = (
            F.layer_norm(x, (3, 5)),
            F.layer_norm(x.movedim(1, -1), [6], w, b),
            F.rms_norm(x, [5]),
        )
        group = F.group_norm(x, 2, w, b), F.group_norm(x[:, :, 0], 3), F.instance_norm(x)
        return layer, group, F.batch_norm(x, b, w.abs(), w, b), F.batch_norm(x, b, w.abs())

    compiler.check(fn, randn(2, 6, 3, 5), randn(6, seed=1), randn(6, seed=2))


def test_batch_norm_updates_its_statistics(compiler):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    compiler.check(fn, randn(4, 3, 5), torch.zeros(3), torch.ones(3))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(compiler, reduction):
    def fn(x, target, weight):
        return [
            F.cross_entropy(logits, labels, w, ignore_index=2, reduction=reduction)
            for logits, labels in ((x, target), (x[..., 0], target[:, 0]))
            for w in (None, weight)
        ]

    compiler.check(fn, randn(9, 5, 3), randint(0, 5, 9, 3), randn(5).abs())


def test_matrix_products(compiler):
    def fn(a, b, bias):
        plain = a @ b, a[0] @ b[0], a[0] @ b[0, :, 0], bias @ bias, F.linear(a, b[0].T, bias)
        ignored = torch.addmm(bias * NAN, a[0], b[0], beta=0)
        return plain, ignored, torch.baddbmm(bias, a, b, beta=2, alpha=0.5), a.int() @ b.int()

    compiler.check(fn, randn(2, 5, 7) * 2, randn(2, 7, 19, seed=1) * 2, randn(19, seed=2))


@pytest.mark.parametrize(
    "image, kernel, settings",
    [
        ((2, 3, 11), (4, 3, 3), {"stride": 2, "padding": 2}),
        ((1, 3, 8, 9), (5, 3, 3, 2), {"padding": (1, 0), "dilation": (1, 2)}),
        ((2, 4, 7, 7), (6, 2, 3, 3), {"groups": 2, "stride": (2, 1), "padding": 1}),
        ((1, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "padding": "same"}),
        ((1, 2, 4, 5, 4), (3, 2, 2, 3, 1), {"padding": 1}),
    ],
)
def test_convolution(compiler, image, kernel, settings):
    convolve = getattr(F, f"conv{len(image) - 2}d")

    def fn(x, w, b):
        return convolve(x, w, b, **settings), convolve(x, w, **settings)

    compiler.check(fn, randn(*image), randn(*kernel, seed=1), randn(kernel[0], seed=2))


POOLS = {
    "max": lambda x: (
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, 2, dilation=2, ceil_mode=True),
        F.max_pool3d(x.contiguous(), 2),
    ),
    "average": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.avg_pool2d(x, 2, divisor_override=3),
    ),
    "adaptive": lambda x: (
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
    ),
}


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", POOLS)
def test_pooling(compiler, name, order):
    x = randn(2, 3, 7, 8)
    x[0, 0, 2, 2:4] = NAN
    compiler.check(POOLS[name], x.contiguous(memory_format=order))


ATTENTION = {
    "plain": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, scale=0.3),
    "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "masked": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
    "boolean": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask[0, 0] > 0),
    "grouped": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], enable_gqa=True
    ),
    "unfused": lambda q, k, v, mask: F.scaled_dot_product_attention(q[0], k[0], v[0, ..., :3]),
    "logsumexp": lambda q, k, v, mask: torch._scaled_dot_product_flash_attention_for_cpu(q, k, v),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(compiler, name):
    q, k, v = (randn(2, n, 4, 8, seed=seed).transpose(1, 2) for seed, n in enumerate((5, 19, 19)))
    compiler.check(ATTENTION[name], q, k, v, randn(2, 1, 1, 19, seed=3))


def test_bool_min_indices():
    """min and max of booleans along an axis give eager's indices."""
    check(lambda x: (*x.min(0), *x.max(0), *x.min(1)), (torch.rand(5, 37) > 0.4,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scan_down_columns_stores_its_rounded_result_at_once(dtype, dynamic):
    x = (1 + torch.randn(3000, 37) / 100).to(dtype)
    found = torch.compile(lambda x: x.cumsum(0), backend="axloom", dynamic=dynamic)(x)
    assert torch.equal(found, x.cumsum(0))
    assert len(axloom.explain(lambda x: x.cumsum(0), x).kernels) == 1
