"""The CPU's matmuls with integer weights. On a GPU they are left to PyTorch's kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from axloom.frontend.torch.aten.decompositions import is_row_major
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Tensor
from axloom.ir.interpret import interpret
from axloom.ops import Unsupported, quantised, require, require_one_dtype, require_shape
from axloom.ops.quantised import NibbleLayout

_ACTIVATIONS = FLOATS - {DType.FLOAT64}
_GROUPS = 32, 64, 128, 256
_NIBBLE_LAYOUTS = (
    *(NibbleLayout(block, pairs_halves=True) for block in (64, 32)),  # AVX-512 and AVX2.
    *(NibbleLayout(block, pairs_halves=False) for block in (64, 32, 16)),
)


def _require_row_major(*examples: Any) -> None:
    require(all(each.is_cpu for each in examples), "it is not on the CPU")
    require(all(map(is_row_major, examples)), "an operand may not be row-major")


@lowers(aten._int_mm.default, dtypes=(DType.INT8, DType.UINT8))
def integer_matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    require(site.device.type == "cpu", "it is not on the CPU")
    require_shape(site.build, b.shape[:1], a.shape[1:])
    return quantised.integer_matmul(site.build, a, b)


@lowers(aten._weight_int8pack_mm.default, dtypes=_ACTIVATIONS)
def int8_linear(site: Site, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    _require_row_major(*site.examples)
    require_one_dtype(x, scales)
    require_shape(site.build, weight.shape, (*scales.shape, x.shape[1]))
    return quantised.int8_linear(site.build, x, weight, scales)


@lowers(aten._weight_int4pack_mm_for_cpu.default, dtypes=_ACTIVATIONS)
def int4_linear(site: Site, x: Tensor, packed: Tensor, group: int, affine: Tensor) -> Tensor:
    _require_row_major(*site.examples[:2], site.examples[3])
    require_one_dtype(x, affine)
    rows, depth = packed.shape[0], 2 * packed.shape[1]
    if not (isinstance(rows, int) and isinstance(depth, int) and group in _GROUPS):
        raise Unsupported("its weight's size is symbolic, or its groups are of an unknown size")
    require(depth and rows % 16 == depth % group == 0, "its weight has an odd shape")
    require_shape(site.build, (*x.shape[1:], *affine.shape), (depth, depth // group, rows, 2))
    return quantised.int4_linear(site.build, x, packed, affine, _nibble_layout(rows % 64, x.dtype))


@functools.cache
def _nibble_layout(last_rows: int, dtype: DType) -> NibbleLayout:
    """How eager's kernel reads its weight, which depends on the CPU and on PyTorch's build.

    The kernel decodes random bytes, and the layout is the one that gives the same numbers.
    """
    depth, rows = _GROUPS[0], 128 + last_rows
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        packed = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, generator=generator)
        x = torch.eye(depth, dtype=TORCH_DTYPES[dtype])
        affine = x[0, :2].repeat(1, rows, 1)  # Each scale is 1, and each offset 0.
        wanted = aten._weight_int4pack_mm_for_cpu(x, packed, depth, affine).float().numpy()
        arrays = x.float().numpy(), packed.numpy(), affine.float().numpy()
    for layout in _NIBBLE_LAYOUTS:
        build = GraphBuilder()
        a, b, c = (build.input("x", each.shape, DType[each.dtype.name.upper()]) for each in arrays)
        graph = build.finish([build.pin(quantised.int4_linear(build, a, b, c, layout))])
        if (interpret(graph, arrays)[0] == wanted).all():
            return layout
    raise Unsupported("PyTorch packs int4 weights in an unknown way on this CPU")
