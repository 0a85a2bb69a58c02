"""What a GPU leaves to the libraries that PyTorch calls: cuBLAS, cuDNN, flash attention and CUB."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import IR_DTYPES, OPAQUE, TORCH_DTYPES, Layout
from axloom.frontend.torch.aten.storage import NamedTarget
from axloom.frontend.torch.translation.calling import Slot, TorchCall
from axloom.frontend.torch.translation.fallback import Handover, Values
from axloom.ir import graph
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM, Combiner
from axloom.ir.contraction import tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import Index, dense_strides
from axloom.ops import LibraryCall, Unsupported, require
from axloom.ops.scalars import widened

aten = torch.ops.aten

_FEWEST_CHANNELS = 16
"""A convolution with fewer output channels keeps its layout. Estimated, not measured."""
_CONVERSIONS = ("_to_copy", "convert_element_type")
_MAKING = (*_CONVERSIONS, "full", "ones", "zeros", "scalar_tensor")
"""The operators, besides elementwise ones, that can make a number on the GPU instead of the CPU."""
_TAKING = (*_CONVERSIONS, "copy", "fill", "masked_fill", "index_fill", "index_put", "loop_kernel")
"""The operators, besides elementwise ones, that take a number from the CPU on a GPU."""
_CONVOLVES = "cuDNN convolves"
_MATMUL = "cuBLAS multiplies matrices"
_SCANS = "CUB scans in parallel"
_REASONS = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), _SCANS),
    **dict.fromkeys(("sort", "topk"), "CUB sorts"),
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "_int_mm"), _MATMUL),
    **dict.fromkeys(("convolution", "convolution_backward"), _CONVOLVES),
    **dict.fromkeys(("_native_multi_head_attention", "_transformer_encoder_layer_fwd"), _MATMUL),
}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")


class GpuBuilder(GraphBuilder):
    """Leaves only the prefix sum to PyTorch, in an operation such as `x[mask] = values`.

    PyTorch's kernels for the whole operation wait for the GPU, or abort it over a bad index.
    """

    def sort(
        self, shape: Shape, dim: int, count: Index, keys: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        raise Unsupported("it sorts")

    def scan(
        self, shape: Shape, dim: int, combiner: Combiner, element: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        require(combiner is SUM and len(shape) == 1, "it scans")
        terms = self.pin(self.map(shape, lambda i: element(i)[0]))
        options = {"dim": 0, "dtype": TORCH_DTYPES[terms.dtype]}
        call = TorchCall(NamedTarget(torch.cumsum), (Slot(0),), options, ((None, OPAQUE),))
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


def leave_if_slower(lowered: Sequence[graph.Node]) -> None:
    """Decline an operation that became a matmul, or a scatter that must be deterministic."""
    for part in graph.all_nodes(lowered):
        if isinstance(part, graph.Compute) and tiled_contraction(part):
            raise LibraryCall(_MATMUL)
        if isinstance(part, graph.Scatter):
            is_free = not torch.are_deterministic_algorithms_enabled()
            require(is_free, "threads would scatter in any order, and results must repeat")


class Convolutions:
    """Hands convolutions to cuDNN with their images laid out channels-last.

    cuDNN's tensor cores need that layout, and it transposes other images on the way in and out. The
    kernels around a convolution write and read that layout at no cost. Whatever leaves the graph
    still gets eager's strides.
    """

    def __init__(self, build: GraphBuilder, values: Values) -> None:
        self._build, self._values = build, values
        self._copies: dict[Node, Tensor] = {}

    def fits(self, node: Node) -> bool:
        if node.target is not torch.ops.aten.convolution.default:
            return False
        given = [self._values.of[each] for each in node.args[:3] if isinstance(each, Node)]
        x, weight = given[:2]
        takes_tensor_cores = x.dtype.is_half or x.dtype is DType.FLOAT32
        return (
            takes_tensor_cores
            and all(tensor.dtype is x.dtype and tensor.size != 0 for tensor in given)
            and all(bias.shape == weight.shape[:1] for bias in given[2:])
            and len(x.shape) == len(weight.shape) == 4
            and node.args[6:9:2] == (False, 1)  # Not transposed, and one group.
            and isinstance(channels := weight.shape[0], int)
            and channels >= _FEWEST_CHANNELS
        )

    def lower(self, node: Node) -> Tensor:
        values, handover = self._values, Handover(self._values, is_for_library=True)
        operands = [self._channels_last(cast(Node, operand)) for operand in node.args[:2]]
        arguments = handover.recipe((*operands, None, *node.args[3:]))
        shape, dtype = values.sizes.indices(node.meta["val"].shape), operands[0].dtype
        layout = Layout(shape, dtype, _strides(shape))
        call = TorchCall(NamedTarget(torch.convolution), arguments, {}, ((None, layout),))
        (sums,) = self._build.external(list(handover.slots), [layout], call, _CONVOLVES, True)
        if not isinstance(node.args[2], Node):
            return sums
        bias = values.of[node.args[2]]  # Eager adds it in a kernel of its own.
        return self._build.map(shape, lambda i: (widened(sums[i]) + widened(bias[i[1]])).to(dtype))

    def _channels_last(self, node: Node) -> Tensor:
        if node not in self._copies:
            tensor = self._values.of[node]
            wanted = _strides(tensor.shape)
            steps = zip(tensor.shape, wanted, tensor.layout)
            is_so = tensor.strides is not None and all(n == 1 or a == b for n, a, b in steps)
            self._copies[node] = tensor if is_so else self._build.pin(tensor, wanted)
        return self._copies[node]


def _strides(shape: Shape) -> tuple[Index, ...]:
    batch, rows, columns, channel = dense_strides([shape[0], *shape[2:], shape[1]])
    return batch, channel, rows, columns


def upload(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Fills a new tensor with the number, since a copy would wait for the stream."""
    return torch.full((), number.item(), dtype=number.dtype, device=device)


def with_numbers_on(device: torch.device, module: GraphModule) -> GraphModule:
    """Move to the GPU the CPU's tensors without axes, which PyTorch lets a GPU take as numbers.

        y = x * (1 - rate)     =>     y = x * (1 - upload(rate))

    Each is uploaded once, and the arithmetic that only the GPU needs is done there, where it fuses.
    A constant, as in `x[mask] = 1.0`, needs no upload.
    """
    if device.type == "cpu" or not any(map(_is_number, module.graph.nodes)):
        return module
    graph = copy.deepcopy(module.graph)
    for node in filter(_is_number, reversed(list(graph.nodes))):
        takers = [user for user in node.users if _takes_numbers(user, device)]
        if not takers:
            continue
        example = node.meta["val"]
        with example.fake_mode:
            there = torch.empty((), dtype=example.dtype, device=device)
        if len(takers) == len(node.users) and _is_arithmetic(node):
            _move(node, there, module)
            continue
        first = min(takers)
        with graph.inserting_before(first):
            uploaded = graph.call_function(upload, (node, device))
        uploaded.meta.update(stack_trace=first.stack_trace, val=there)
        for taker in takers:
            taker.replace_input_with(node, uploaded)
    return GraphModule(module, graph)


def _move(node: Node, there: torch.Tensor, module: GraphModule) -> None:
    if constant := _constant_in(node):
        with unset_fake_temporarily():
            value = operator.attrgetter(cast(str, constant.target))(module).item()
        node.target, node.args, node.kwargs = aten.full.default, ([], value), {"dtype": there.dtype}
        if not constant.users:
            node.graph.erase_node(constant)
    if any(each.name == "device" for each in cast(Any, node.target)._schema.arguments):
        node.update_kwarg("device", there.device)
    node.meta["val"] = there


def _constant_in(node: Node) -> Node | None:
    sources = node.all_input_nodes if node.target is aten.lift_fresh_copy.default else []
    return next((source for source in sources if source.op == "get_attr"), None)


def _is_number(node: Node) -> bool:
    example = node.meta.get("val")
    is_on_cpu = isinstance(example, FakeTensor) and example.is_cpu
    return is_on_cpu and not node.meta["val"].dim() and node.meta["val"].dtype in IR_DTYPES


def _is_arithmetic(node: Node) -> bool:
    tensors = (n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor))
    return bool(_constant_in(node)) or (_is_among(node, _MAKING) and all(map(_is_number, tensors)))


def _takes_numbers(node: Node, device: torch.device) -> bool:
    example = node.meta.get("val")
    result = example[0] if isinstance(example, list) and example else example
    return _is_among(node, _TAKING) and getattr(result, "device", None) == device


def _is_among(node: Node, names: tuple[str, ...]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims", "axloom"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op._opname in names or (torch.Tag.pointwise in op.tags and not is_random)
