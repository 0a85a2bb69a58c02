"""Eager PyTorch, rounding at random wherever the numerics contract leaves room.

An operation listed here is computed in float64, disturbed by a few last bits, and rounded to its
dtype. Every other one is eager's own, so a result that depends on none of these has no tolerance.
"""

import itertools
import math

import torch
from torch.utils._pytree import tree_map_only
from torch_undefined import Defined, name_of, tensors_in


def _names(text):
    return frozenset(text.split())


FUNCTIONS = _names(
    """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc pow hypot sqrt rsqrt sigmoid silu mish softplus elu xlogy hardswish
    hardsigmoid"""
)
"""Within a few ULP of the exact result."""
FORMULAS = _names(
    """gelu logaddexp lerp addcmul addcdiv tanh_backward sigmoid_backward gelu_backward
    silu_backward mish_backward softplus_backward elu_backward hardswish_backward
    hardsigmoid_backward"""
)
"""These may cancel, so they are only near the exact result for slightly different operands."""
SUMS = _names(
    """sum nansum mean prod var std var_mean logsumexp linalg_vector_norm cumsum cumprod trace
    _softmax _log_softmax _safe_softmax native_layer_norm native_group_norm native_batch_norm
    mm addmm bmm baddbmm mv dot convolution _scaled_dot_product_flash_attention_for_cpu
    avg_pool2d _adaptive_avg_pool2d upsample_bilinear2d index_add scatter_add scatter_reduce
    _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
    native_group_norm_backward native_batch_norm_backward convolution_backward avg_pool2d_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _adaptive_avg_pool2d_backward
    max_pool2d_with_indices_backward upsample_bilinear2d_backward upsample_nearest2d_backward
    embedding_dense_backward unfold_backward reflection_pad1d_backward
    replication_pad1d_backward"""
)
"""As `FORMULAS`, and the error grows with the number of terms."""
EITHER_ZERO = _names(
    """maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh amax amin max min aminmax
    cummax remainder max_pool2d_with_indices max_pool3d_with_indices"""
)
"""The contract leaves the sign of a zero from these open, as eager's own loops differ in it."""

_ULPS = 4
_LONGEST_CHAIN = 512
_ADDED_TO_ONE = {"logsumexp", "_log_softmax", "logaddexp"}
_SCALED_BY_FIRST = {"gelu", "gelu_backward", "silu_backward", "mish_backward"}


class Rounding(Defined):
    def __init__(self, seed):
        """Seed 0 disturbs nothing."""
        super().__init__()
        self._seed, self._generator = seed, torch.Generator().manual_seed(seed)

    def run(self, operator, args, kwargs):
        name = name_of(operator)
        accumulates = "index_put" in name and args[3:4] == (True,)
        selects = name == "scatter_reduce" and args[4] != "sum"
        # Disturbed, the greatest element would equal none, and its gradient would be NaN.
        selects |= name == "linalg_vector_norm" and args[1:2] in ((math.inf,), (-math.inf,))
        is_sum = (name in SUMS or accumulates) and not selects
        is_formula = is_sum or name in FORMULAS or kwargs.get("alpha", 1) != 1
        is_inexact = is_formula or name in FUNCTIONS
        saved = tree_map_only(torch.Tensor, torch.clone, (args, kwargs)) if is_inexact else None
        outcome = operator(*args, **kwargs)
        results = _asked_for(name, args, outcome)
        if not results or not results[0].is_floating_point():
            return outcome
        if is_inexact:
            self._recompute(operator, *saved, results, is_formula, is_sum)
        if self._seed and (is_formula or selects or name in EITHER_ZERO):
            for result in filter(torch.is_floating_point, results):
                flips = (result == 0) & (self._noise(result, torch.float32) > 0)
                result.copy_(torch.where(flips, -result, result))
        return outcome

    def _recompute(self, operator, args, kwargs, results, is_formula, is_sum):
        name, dtype = name_of(operator), results[0].dtype
        converts = not is_sum or "dtype" in kwargs or name == "logsumexp"
        if name == "pow" and isinstance(args[1], float) and self._seed % 2:
            # Eager's vector loop rounds the exponent, and its scalar loop does not.
            args = args[0], torch.tensor(args[1], dtype=_computed_as(dtype)).item()

        def widened(x, disturbs):
            if not converts and not x.is_floating_point():
                return x
            x = (x.to(dtype) if converts else x).to(torch.float64, copy=True)
            # The rounding errors of equal terms do not average out, so part of the noise is shared.
            noise = 2 * self._noise(x, dtype) + x.sign() * self._noise(torch.ones(()), dtype)
            return x * (1 + noise) if disturbs else x

        def in_float64(disturbs):
            given = tree_map_only(torch.Tensor, lambda x: widened(x, disturbs), (args, kwargs))
            wide = {"dtype": torch.float64} if "dtype" in kwargs else {}
            return _asked_for(name, args, operator(*given[0], **given[1] | wide))

        first = _finite_size(tensors_in(args)[0])
        terms = min(max(x.numel() for x in tensors_in(args)), _LONGEST_CHAIN) if is_sum else 0
        values = in_float64(disturbs=is_formula)
        if is_formula and self._seed % 4 == 3:
            # What is smaller than its error may cancel exactly, which noise would never do.
            pairs = zip(values, in_float64(disturbs=False))
            values = [x.where(~(calm.abs() < (x - calm).abs()), 0) for x, calm in pairs]
        for result, exact in zip(results, values, strict=True):
            size = _finite_size(exact).clamp_min(torch.finfo(_computed_as(dtype)).tiny)
            size = size * (exact != 0) + (name in _ADDED_TO_ONE)
            size = size + first if name in _SCALED_BY_FIRST else size
            error = size * self._noise(exact, dtype) * (_ULPS + terms / 32)
            if result.dtype.itemsize == 2:  # Eager's own 16-bit kernels often round twice.
                error += _finite_size(exact) * self._noise(exact, result.dtype, widen=False) / 2
            result.copy_(torch.where(error == 0, exact, exact + error))

    def _noise(self, like, dtype, widen=True):
        """Up to one ULP of 1, either way."""
        ulp = torch.finfo(_computed_as(dtype) if widen else dtype).eps if self._seed else 0
        uniform = torch.rand(like.shape, generator=self._generator, dtype=torch.float64)
        return (2 * uniform - 1) * ulp


def _asked_for(name, args, outcome):
    """Some of eager's convolutions also return a gradient that was not wanted."""
    wanted = itertools.compress(outcome, args[-1]) if name == "convolution_backward" else [outcome]
    return tensors_in(list(wanted))


def _computed_as(dtype):
    return torch.promote_types(dtype, torch.float32)


def _finite_size(x):
    return x.double().nan_to_num(0, 0, 0).abs()
