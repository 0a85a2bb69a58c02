"""Matmul, convolution and attention, in the shapes that strain a scheduler."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randn


def matmul(m, k, n, batch=(), left_transposed=False):
    def f(a, b):
        return (a.mT if left_transposed else a) @ b

    return f, (randn(*batch, *((k, m) if left_transposed else (m, k))), randn(*batch, k, n))


def linear(rows, inputs, outputs):
    return nn.Linear(inputs, outputs), (randn(rows, inputs),)


def convolution(batch, inputs, outputs, side, window, layout=torch.contiguous_format, **settings):
    layer = nn.Conv2d(inputs, outputs, window, padding=window // 2, **settings)
    image = randn(batch, inputs, side, side)
    return layer.to(memory_format=layout), (image.to(memory_format=layout),)


def attention(heads, length, width, is_causal=False):
    def f(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    return f, tuple(randn(1, heads, length, width) for _ in range(3))


CONTRACTIONS = {
    "one_row": partial(linear, 1, 4096, 4096),
    "one_row_untransposed": partial(matmul, 1, 4096, 4096),
    "three_rows": partial(linear, 3, 4096, 4096),
    "eight_rows": partial(linear, 8, 4096, 4096),
    "eight_rows_untransposed": partial(matmul, 8, 4096, 4096),
    "linear": partial(linear, 512, 1024, 4096),
    "large": partial(matmul, 2048, 2048, 2048),
    "ragged": partial(matmul, 509, 1021, 773),
    "batched": partial(matmul, 128, 64, 128, batch=(96,)),
    "batched_tiny": partial(matmul, 8, 8, 8, batch=(20_000,)),
    "transposed": partial(matmul, 1024, 2048, 1024, left_transposed=True),
    "long_sum": partial(matmul, 32, 200_000, 32, left_transposed=True),
    "conv_3x3": partial(convolution, 1, 128, 128, 28, 3),
    "conv_3x3_small_image": partial(convolution, 1, 512, 512, 7, 3),
    "conv_3x3_batched": partial(convolution, 16, 64, 64, 32, 3),
    "conv_3x3_channels_last": partial(convolution, 4, 128, 128, 28, 3, torch.channels_last),
    "conv_7x7_strided": partial(convolution, 1, 3, 64, 224, 7, stride=2),
    "conv_pointwise": partial(convolution, 4, 256, 1024, 14, 1),
    "conv_depthwise": partial(convolution, 4, 144, 144, 56, 3, groups=144),
    "conv_depthwise_strided": partial(convolution, 4, 144, 144, 56, 3, groups=144, stride=2),
    "conv_depthwise_7x7": partial(convolution, 4, 384, 384, 14, 7, groups=384),
    "conv_depthwise_last": partial(
        convolution, 4, 144, 144, 56, 3, torch.channels_last, groups=144
    ),
    "attention": partial(attention, 12, 1024, 64),
    "attention_causal": partial(attention, 12, 1024, 64, is_causal=True),
}
