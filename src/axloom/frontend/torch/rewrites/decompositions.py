"""The operators that are lowered through PyTorch's own decompositions.

Each was compared with eager before it was listed: PyTorch has more, but some of those accept what
eager refuses, or lose accuracy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table
from torch._ops import OpOverload

from axloom.frontend.torch.rewrites.fused_layers import FUSED_LAYERS

_NAMES = """
    addr affine_grid_generator alias_copy block_diag channel_shuffle diag_embed diagonal_backward
    diagonal_copy expand_copy eye linalg_cross narrow_copy
    permute_copy pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward
    split_with_sizes_copy squeeze_copy stack t_copy trace transpose_copy unbind_copy unfold_backward
    unfold_copy unsqueeze_copy view_copy

    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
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
    nll_loss_backward nll_loss2d_backward
"""
DECOMPOSED = frozenset(f"aten::{name}" for name in _NAMES.split())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    name = op._schema.name
    return decomposition_table.get(op) if name in DECOMPOSED else FUSED_LAYERS.get(name)
