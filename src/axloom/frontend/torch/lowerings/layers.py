"""The layers of neural networks: matmul, convolution, pooling, normalisation and attention.

Convolution and pooling take their numbers of windows from PyTorch. The shape rules give the same
values, but PyTorch writes symbolic ones in another form, and loops fuse only if the forms agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.frontend.torch.lowerings.registry import NUMBERS, Site, aten, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Tensor, const
from axloom.ops import normalisation, pooling, products, require, require_shape
from axloom.ops.attention import Attention
from axloom.ops.convolution import Convolution, Slide, col2im, im2col
from axloom.ops.grid_sampling import GridSampling, affine_grid
from axloom.ops.rearranging import with_dtype
from axloom.ops.scalars import Scalar, widened

_EAGER_ATTENTION_TILE = 512
"""Eager multiplies this many values by their weights at once, future ones by zero. So only with
more keys does it keep a NaN in the future from a query, and only then must axloom."""


def _with_predicted_dtypes(site: Site, results: Sequence[Tensor]) -> list[Tensor]:
    """The dtype of a statistic that is saved for the gradient varies with the device."""
    return [with_dtype(site.build, x, own.dtype) for x, own in zip(results, site.results)]


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot, dtypes=NUMBERS)
def matmul(site: Site, a: Tensor, b: Tensor, bias: Tensor | None = None, **factors: Any) -> Tensor:
    """These operators do not broadcast their batch axes."""
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    require_shape(site.build, b.shape, (*a.shape[:-2], a.shape[-1], *columns))
    return products.matmul(site.build, a, b, bias, **factors)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv, dtypes=NUMBERS)
def add_matmul(site: Site, bias: Tensor, a: Tensor, b: Tensor, **factors: Scalar) -> Tensor:
    return matmul(site, a, b, bias, **factors)


def _per_axis(values: Shape, rank: int) -> Point:
    """A stride, padding or the like, which may be given once for all `rank` axes."""
    require(len(values) in (1, rank), f"{len(values)} values are given for {rank} axes")
    return tuple(values) * (rank // len(values))


def _slides(rank: int, *settings: Shape) -> list[Slide]:
    """From the kernel's size, the stride, the padding and perhaps the dilation."""
    return list(map(Slide, *(_per_axis(values, rank) for values in settings)))


def _convolution(site: Site, weight: Tensor, settings: Sequence[Any]) -> Convolution:
    stride, padding, dilation, _transposed, _output_padding, groups = settings[:6]
    slides = _slides(len(weight.shape) - 2, weight.shape[2:], stride, padding, dilation)
    return Convolution(site.build, weight, slides, groups, site.is_channels_last(0))


@lowers(aten.convolution, dtypes=NUMBERS)
def convolution(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    layer, (transposed, output_padding) = _convolution(site, weight, rest), rest[3:5]
    if transposed:
        return layer.transposed(x, bias, _per_axis(output_padding, len(layer.slides)))
    return layer.forward(x, bias, site.shape[2:])


@lowers(aten.convolution_backward, dtypes=NUMBERS)
def convolution_backward(
    site: Site, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: object, *rest: Any
) -> list[Tensor]:
    return _convolution(site, weight, rest).gradients(grad, x, transposed=rest[3])


@lowers(aten.im2col.default, dtypes=FLOATS | {DType.BOOL})
def unfold(
    site: Site, x: Tensor, kernel: Shape, dilation: Shape, pad: Shape, step: Shape
) -> Tensor:
    return im2col(site.build, x, _slides(2, kernel, step, pad, dilation))


@lowers(aten.col2im.default, dtypes=FLOATS | {DType.BOOL})
def fold(site: Site, x: Tensor, area: Shape, *settings: Shape) -> Tensor:
    kernel, dilation, pad, step = settings
    return col2im(site.build, x, area, _slides(2, kernel, step, pad, dilation))


def _pooled_rank(site: Site) -> int:
    return 2 if "2d" in site.name else 3


def _pool_slides(site: Site, kernel: Shape, stride: Shape, *rest: Shape) -> list[Slide]:
    return _slides(_pooled_rank(site), kernel, stride or kernel, *rest)


def _sliding(site: Site, x: Tensor, *settings: Any) -> list[pooling.PooledAxis]:
    axes = pooling.sliding(x.shape, *settings)
    return [axis._replace(windows=count) for axis, count in zip(axes, site.shape[-len(axes) :])]


def _adaptive(site: Site, x: Tensor, pooled: Shape) -> list[pooling.PooledAxis]:
    return pooling.adaptive(x.shape, pooled[-_pooled_rank(site) :])


@lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, dtypes=NUMBERS)
def max_pool(site: Site, x: Tensor, *settings: Any) -> list[Tensor]:
    *sliding, ceil = settings
    axes = _sliding(site, x, _pool_slides(site, *sliding), ceil)
    return pooling.max_pool(site.build, x, axes)


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, dtypes=NUMBERS)
def adaptive_max_pool(site: Site, x: Tensor, size: Shape) -> list[Tensor]:
    return pooling.max_pool(site.build, x, _adaptive(site, x, site.shape))


@lowers(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(site: Site, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    *sliding, _ceil, positions = settings
    slides = _pool_slides(site, *sliding)
    layout = len(slides), slides, site.is_channels_last(1)
    return pooling.max_pool_gradient(site.build, grad, x.shape, positions, *layout)


@lowers(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
def adaptive_max_pool_backward(site: Site, grad: Tensor, x: Tensor, positions: Tensor) -> Tensor:
    return pooling.max_pool_gradient(site.build, grad, x.shape, positions, _pooled_rank(site))


@lowers(aten.avg_pool2d, aten.avg_pool3d, dtypes=FLOATS | {DType.INT64})
def avg_pool(site: Site, x: Tensor, *settings: Any) -> Tensor:
    *sliding, ceil, counts_padding, divisor = settings
    axes = _sliding(site, x, _pool_slides(site, *sliding), ceil, counts_padding)
    return pooling.average_pool(site.build, x, axes, divisor)


@lowers(aten.avg_pool2d_backward, aten.avg_pool3d_backward, dtypes=FLOATS)
def avg_pool_backward(site: Site, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    *sliding, ceil, counts_padding, divisor = settings
    slides = _pool_slides(site, *sliding)
    axes = pooling.sliding(x.shape, slides, ceil, counts_padding)
    return pooling.average_pool_gradient(site.build, grad, x.shape, axes, slides, divisor)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d, dtypes=FLOATS)
def adaptive_avg_pool(site: Site, x: Tensor, size: Shape) -> Tensor:
    return pooling.average_pool(site.build, x, _adaptive(site, x, site.shape))


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward, dtypes=FLOATS)
def adaptive_avg_pool_backward(site: Site, grad: Tensor, x: Tensor) -> Tensor:
    return pooling.average_pool_gradient(site.build, grad, x.shape, _adaptive(site, x, grad.shape))


@lowers(aten._softmax, aten._log_softmax)
def softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Eager widens the result on a GPU, under autocast, and refuses to on a CPU."""
    may_widen = site.device.type == "cuda" and x.dtype is DType.FLOAT16
    require(not half_to_float or may_widen, "it converts its argument")
    operation = normalisation.softmax if site.name == "_softmax" else normalisation.log_softmax
    return operation(site.build, x, dim, site.dtype)


@lowers(aten._safe_softmax)
def safe_softmax(site: Site, x: Tensor, dim: int, dtype: object) -> Tensor:
    return normalisation.softmax(site.build, x, dim, site.dtype, safe=True)


@lowers(aten.native_layer_norm)
def layer_norm(site: Site, x: Tensor, shape: Shape, *rest: Any) -> list[Tensor]:
    return _with_predicted_dtypes(site, normalisation.layer_norm(site.build, x, len(shape), *rest))


@lowers(aten.native_group_norm)
def group_norm(site: Site, x: Tensor, *rest: Any) -> list[Tensor]:
    weight, bias, _batch, _channels, _area, groups, eps = rest
    results = normalisation.group_norm(site.build, x, groups, weight, bias, eps)
    return _with_predicted_dtypes(site, results)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(site: Site, x: Tensor, *rest: Any) -> list[Tensor]:
    weight, bias, mean, variance, _momentum, eps = rest
    result = normalisation.batch_norm(site.build, x, weight, bias, mean, variance, eps)
    if all(0 in saved.shape for saved in site.results[1:]):  # Only a GPU saves the statistics.
        return [result, *(site.result(lambda _: const(0, x.dtype), number) for number in (1, 2))]
    inverse = site.result(lambda c: normalisation.inverse_deviation(variance[c], eps), 2)
    return [result, site.result(lambda c: widened(mean[c]), 1), inverse]


def _attention(site: Site, *args: Any, attn_mask: Tensor | None, scale: Scalar | None) -> Attention:
    query, key, value, *_, dropout, causal = args
    require(dropout == 0, "it has dropout")
    is_short = isinstance(key.shape[2], int) and key.shape[2] <= _EAGER_ATTENTION_TILE
    hides_future = causal and not is_short
    return Attention(site.build, query, key, value, attn_mask, scale, causal, hides_future)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(site: Site, *args: Any, **options: Any) -> list[Tensor]:
    return _with_predicted_dtypes(site, _attention(site, *args, **options).forward())


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(site: Site, grad: Tensor, *args: Any, **options: Any) -> list[Tensor]:
    result, logsumexp = args[3:5]
    return _attention(site, *args, **options).gradients(grad, result, logsumexp)


@lowers(aten.affine_grid_generator.default, dtypes=FLOATS)
def affine_grid_generator(site: Site, theta: Tensor, size: Shape, corners: bool) -> Tensor:
    require_shape(site.build, theta.shape[:1], size[:1])
    return affine_grid(site.build, theta, site.shape[1:-1], corners)


def _sampling(
    site: Site, x: Tensor, grid: Tensor, mode: int, pad: int, corners: bool
) -> GridSampling:
    require(mode in range(3) and pad in range(3), "a mode is unknown")
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[pad]
    return GridSampling(site.build, x, grid, *names, corners)


lowers(aten.grid_sampler_2d.default)(lambda site, *args: _sampling(site, *args).forward())


@lowers(aten.grid_sampler_2d_backward.default)
def grid_sample_backward(site: Site, grad: Tensor, *args: Any) -> list[Tensor]:
    return _sampling(site, *args[:5]).gradients(grad)
