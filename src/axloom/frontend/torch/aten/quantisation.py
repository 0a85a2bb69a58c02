"""Decompositions of the `quantized_decomposed` operators, which PT2E puts around float ones.

Their eager kernels are Python functions of ATen operators, so most are decomposed by running that
very function. The others take a number out of a tensor, which a graph cannot do.

torchao's own operators need nothing here: they are composite, so tracing decomposes them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from axloom.ops import require

_KERNELS = "torch.ao.quantization.fx._decomposed"
"""The module that defines the operators, and so is imported wherever a graph has one."""
_TRACEABLE = """
    quantize_per_tensor dequantize_per_tensor quantize_per_channel dequantize_per_channel
    quantize_per_token dequantize_per_token choose_qparams_per_token_asymmetric
    dequantize_per_channel_group convert_element_type.no_fuse
"""


def _eager_kernel(name: str, *args: Any, **kwargs: Any) -> Any:
    kernel: Any = getattr(sys.modules.get(_KERNELS), name, None)
    require(kernel, "it is not PyTorch's own operator")
    return kernel(*args, **kwargs)


def _with_numbers_in_tensors(
    name: str, x: Tensor, scale: Tensor, zero_point: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Beside a tensor with axes, one with none is promoted as a Python number is."""
    require(x.dim(), "its argument has no axes")
    return _eager_kernel(name, x, scale.double().view(()), zero_point.view(()), *args, **kwargs)


def _choose_qparams(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that spread the range of `x`, and 0, over `low` to `high`."""
    require(dtype in (torch.uint8, torch.int8, torch.uint16, torch.int16), f"it gives {dtype}")
    require(torch.iinfo(dtype).min <= low <= 0 <= high <= torch.iinfo(dtype).max, "a bad range")
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    smallest = x.new_full((1,), eps, dtype=torch.get_default_dtype())
    if is_symmetric:
        scale = torch.maximum(torch.maximum(-least, most) / ((high - low) / 2), smallest)
        zero_point = x.new_full((1,), 128 * (dtype is torch.uint8), dtype=dtype)
    else:
        scale = torch.maximum((most - least) / (high - low), smallest)
        # The cast shows the compiler that an image can be padded with the zero point.
        zero_point = (low - (least / scale).round().int()).clamp(low, high).to(dtype)
    return scale.double(), zero_point.long()


_BY_NAME: dict[str, Callable[..., Any]] = {
    **{n: functools.partial(_eager_kernel, n.partition(".")[0]) for n in _TRACEABLE.split()},
    **{
        f"{name}.tensor": functools.partial(_with_numbers_in_tensors, name)
        for name in ("quantize_per_tensor", "dequantize_per_tensor")
    },
    "choose_qparams.tensor": functools.partial(_choose_qparams, is_symmetric=False),
    "choose_qparams_symmetric.tensor": functools.partial(_choose_qparams, is_symmetric=True),
}
QUANTISATION = {f"quantized_decomposed::{name}": rule for name, rule in _BY_NAME.items()}
"""By the name of the overload, since the operators exist only once their module is imported."""
