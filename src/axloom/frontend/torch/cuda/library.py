"""What a GPU leaves to the libraries that PyTorch calls: cuBLAS, cuDNN, flash attention and CUB."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.cuda.numbers import upload
from axloom.ir import graph
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM, Combiner
from axloom.ir.expr import Expr, Tensor
from axloom.ir.work import tileable_factors
from axloom.ops import Unsupported, require

aten = torch.ops.aten

CONVOLVES = "cuDNN convolves"
_MATMUL = "cuBLAS multiplies matrices"
_SCANS = "CUB scans in parallel"
_REASONS = {
    **dict.fromkeys(("cumsum", "cumprod"), _SCANS),
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "_int_mm"), _MATMUL),
    **dict.fromkeys(("convolution", "convolution_backward"), CONVOLVES),
    **dict.fromkeys(("_native_multi_head_attention", "_transformer_encoder_layer_fwd"), _MATMUL),
}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")

QUICKER_CALLS: dict[object, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.convolution.default: torch.convolution,
}
"""The same operators, by bindings that take microseconds less."""


class LibraryCall(Unsupported):
    """Declines an operation, but not for want of a lowering."""


class GpuBuilder(GraphBuilder):
    """Of an operation that counts on the way, as `x[mask] = values` does, only that is left to
    PyTorch. Its own kernels for those wait for the GPU, or stop it over a bad index."""

    def scan(
        self, shape: Shape, dim: int, combiner: Combiner, element: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        require(combiner is SUM and len(shape) == 1, "it scans")
        terms = self.pin(self.map(shape, lambda i: element(i)[0]))

        def call(tensors: Sequence[Any], sizes: object) -> list[Any]:
            return [tensors[0].cumsum(0, dtype=tensors[0].dtype)]

        return self.external([terms], [(shape, terms.dtype, (1,))], call, _SCANS, True)


def leave_to_library(node: Node, device: torch.device) -> None:
    if node.target is upload:
        raise LibraryCall("a number goes to the GPU")
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return
    name = node.target._opname
    reason = "PyTorch's flash kernels attend" if name.startswith(_ATTENTION) else _REASONS.get(name)
    results = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    if reason and any(result.device == device for result in results):
        raise LibraryCall(reason)


def can_be_captured(module: GraphModule) -> bool:
    """Efficient attention keeps its dropout's seed on the GPU if it is captured, and else on the
    CPU. Its backward pass looks where it would keep it, and may be captured or not by itself."""
    return not any(map(_drops_out_efficiently, module.graph.nodes))


def _drops_out_efficiently(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or "_efficient_attention" not in op._opname:
        return False
    given = dict(zip((each.name for each in op._schema.arguments), node.args), **node.kwargs)
    return bool(given.get("dropout_p"))


def leave_if_slower(lowered: Sequence[graph.Node]) -> None:
    """Judges an operation by the nodes that it has become."""
    for part in graph.expanded(lowered):
        if isinstance(part, graph.Compute) and tileable_factors(part):
            raise LibraryCall(_MATMUL)
        if isinstance(part, graph.Scatter):
            is_free = not torch.are_deterministic_algorithms_enabled()
            require(is_free, "threads would scatter in any order, and results must repeat")
