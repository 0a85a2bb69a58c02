"""Operators that are rewritten as simpler ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import is_compiled_for
from axloom.frontend.torch.aten.quantisation import QUANTISATION
from axloom.ops import require

aten = torch.ops.aten

_NAMES = """
    addr alias_copy block_diag channel_shuffle diag_embed diagonal_backward
    diagonal_copy expand_copy linalg_cross narrow_copy
    permute_copy pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward
    split_with_sizes_copy squeeze_copy t_copy trace transpose_copy unbind_copy unfold_backward
    unfold_copy unsqueeze_copy view_copy

    _unsafe_masked_index _unsafe_masked_index_put_accumulate

    count_nonzero nansum norm renorm _euclidean_dist _weight_norm_interface

    celu deg2rad rad2deg glu glu_backward hardshrink softshrink heaviside logaddexp2 logit sinc
    special_entr special_xlog1py log_sigmoid_forward log_sigmoid_backward _prelu_kernel
    _prelu_kernel_backward elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward logit_backward mish_backward softplus_backward native_dropout_backward

    _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
    native_group_norm_backward native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional _fused_rms_norm _fused_rms_norm_backward

    binary_cross_entropy_with_logits binary_cross_entropy_backward huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
"""
DECOMPOSED = frozenset(f"aten::{name}" for name in _NAMES.split())
"""The operators that are lowered through PyTorch's own decompositions. Each was compared with eager
before it was listed, since some of PyTorch's others accept what eager refuses, or lose accuracy."""


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    name = op._schema.name
    own = FUSED_LAYERS.get(name) or OWN_DECOMPOSITIONS.get(name) or QUANTISATION.get(op.name())
    return decomposition_table.get(op) if name in DECOMPOSED else own


_MEAN = 1
"""A loss's `reduction`."""


def _weight_norm_gradients(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.dim()) if axis != dim]
    require(others and dim in (0, direction.dim() - 1), "its axis is unusual")
    require(length.dim() == direction.dim(), "its lengths do not broadcast")
    wide_grad, wide, norms = grad.to(norms.dtype), direction.to(norms.dtype), norms.view_as(length)
    along = (wide_grad * wide).sum(others, keepdim=True) / norms
    across = length / norms * (wide_grad - wide * (along / norms))
    return across.to(direction.dtype), along.to(length.dtype)


def _likelihood_gradient(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison with each class. PyTorch's scatter would not fuse with a softmax's gradient."""
    require(target.dtype is torch.int64, f"its target is of {target.dtype}")
    require(grad.dtype == x.dtype, "its arguments differ in dtype")
    axis = min(x.dim() - 1, 1)
    target, count = target.unsqueeze(axis), x.shape[axis]
    dtype = torch.int32 if statically_known_true(count < 2**31) else torch.int64
    classes, counts = torch.arange(count, dtype=dtype, device=x.device), target != ignored

    def at_target(table: Tensor) -> Tensor:
        """It fails for a target that is out of range."""
        return functional.embedding(torch.where(counts, target, 0), table[:, None]).squeeze(-1)

    slope = -(grad / total_weight if reduction == _MEAN else grad)
    slope = slope.unsqueeze(axis) if slope.dim() == x.dim() - 1 else slope
    slope = slope if weight is None else slope * at_target(weight)
    chosen = torch.where(counts, at_target(classes), -1)
    return torch.where(classes.view(-1, *[1] * (x.dim() - axis - 1)) == chosen, slope, 0)


OWN_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten::_weight_norm_interface_backward": _weight_norm_gradients,
    "aten::nll_loss_backward": _likelihood_gradient,
    "aten::nll_loss2d_backward": _likelihood_gradient,
}
"""For operators that PyTorch does not decompose, or decomposes into slower code."""

_PADDING_MASK = 1
"""The `mask_type` of a (batch, key) mask. The others broadcast against the scores as they are."""


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    require(query.dim() == 3 and query.shape == key.shape == value.shape, "its shapes differ")
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    scores = (q * (1 / math.sqrt(width // heads))) @ k.mT
    if mask is not None:
        require(mask_type is not None, "its mask has no type")
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden != 0, -math.inf)  # Eager does so for a float mask too.
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, result.new_zeros(0)
    return result, weights.mean(1) if average_weights else weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, up_weight, up_bias)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(hidden, down_weight, down_bias)

    blocks = (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(torch.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = torch.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


FUSED_LAYERS: dict[str, Callable[..., Any]] = {
    "aten::_native_multi_head_attention": multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": encoder_layer,
}
"""The inference kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""


def is_row_major(x: torch.Tensor) -> bool:
    """Whether `x` is known to be row-major. Unlike `is_contiguous`, this adds no guard."""
    dense = (math.prod(x.shape[axis + 1 :]) for axis in range(x.dim()))
    return all(statically_known_true(own == wanted) for own, wanted in zip(x.stride(), dense))


def _row_major_copy(x: torch.Tensor) -> torch.Tensor | None:
    """None if `x` needs none. The copy must pass this test too, so the test uses PyTorch's own
    strides, which an empty or a symbolic extent makes differ from plain products."""
    if not x.dim():  # As an optimiser's many step counts are. Tracing `new_empty` is slow.
        return None
    dense = x.new_empty(x.shape)
    is_dense = all(statically_known_true(a == b) for a, b in zip(x.stride(), dense.stride()))
    return None if is_dense else aten.copy(dense, x)


def _like_its_operand(op: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    dense = _row_major_copy(x)
    return NotImplemented if dense is None else aten.copy(torch.empty_like(x), op(dense, *args))


def _like_the_image(op: OpOverload, grad: Tensor, x: Tensor, amounts: Any) -> Any:
    """The gradient of padding reads only the shape of `x`. A stand-in that was made from `x` would
    be filled and saved by the forward pass."""
    if (layout := suggest_memory_format(x)) == torch.contiguous_format:
        return NotImplemented
    return op(grad, grad.new_empty(x.shape), amounts).contiguous(memory_format=layout)


def _row_major_power(base: Any, x: torch.Tensor) -> Any:
    dense = _row_major_copy(x)
    return NotImplemented if dense is None else aten.pow.Scalar(base, dense)


def _padded_like_its_operand(op: OpOverload, x: torch.Tensor, amounts: Any) -> Any:
    layout = suggest_memory_format(x)
    dense = _row_major_copy(x) if layout is torch.channels_last_3d else None
    return NotImplemented if dense is None else op(dense, amounts).contiguous(memory_format=layout)


_PADDING_GRADIENTS = [
    getattr(aten, f"{mode}_pad{rank}d_backward").default
    for mode in ("reflection", "replication")
    for rank in (2, 3)
]
EAGER_STRIDES: dict[OpOverload, Callable[..., Any]] = {
    **{op: functools.partial(_like_the_image, op) for op in _PADDING_GRADIENTS},
    aten.index_fill.int_Scalar: functools.partial(_like_its_operand, aten.index_fill.int_Scalar),
    aten.index_fill.int_Tensor: functools.partial(_like_its_operand, aten.index_fill.int_Tensor),
    aten.pow.Scalar: _row_major_power,
    **{
        op: functools.partial(_padded_like_its_operand, op)
        for op in (aten.reflection_pad3d.default, aten.replication_pad3d.default)
    },
}
"""Operators whose results PyTorch traces with other strides than eager gives them."""


_LIKE_TORCH = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mul neg reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""
_ON_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _LIKE_TORCH.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": lambda a, b: torch.pow(a, b) if isinstance(a, Tensor) else torch.pow(a, b).contiguous(),
    "zero": torch.zeros_like,
}


def _one_by_one(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Declines on other devices, which keep their fused kernels, and for arguments that do not
    match, so that eager raises its own error."""
    counts = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    if (
        len(counts) != 1
        or not tensors
        or not all(is_compiled_for(tensor.device) for tensor in tensors)
        or any(isinstance(arg, Tensor) and arg.dim() for arg in args)
    ):
        return NotImplemented
    return [
        function(*(arg[k] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
        for k in range(counts.pop())
    ]


def _functional_overloads(name: str) -> list[OpOverload]:
    packet = getattr(aten, f"_foreach_{name}", None)  # Some are new in PyTorch 2.13.
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return [op for op in overloads if not op._schema.is_mutable]


FOREACH: dict[OpOverload, Callable[..., Any]] = {
    op: functools.partial(_one_by_one, function)
    for name, function in _ON_ONE_TENSOR.items()
    for op in _functional_overloads(name)
}
"""The operators on lists of tensors that optimisers use, as one operation for each tensor, which is
how PyTorch runs them on the CPU. Each tensor's whole update can then fuse into one loop nest."""
