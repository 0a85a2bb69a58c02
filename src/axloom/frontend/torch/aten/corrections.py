"""Changes to Dynamo's graph where AOTAutograd would trace other results than eager gives."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_for_memory_format
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.decompositions import is_row_major
from axloom.frontend.torch.aten.nodes import (
    calls_of,
    example_of,
    graphs_in,
    operation_name,
    storage_of,
)

aten = torch.ops.aten

_LEFT_ALONE = ("copy_", "requires_grad_")
_Factors = Sequence[float] | None
_MOST_BY_PIXEL = 128
"""Eager's 2-d nearest resizing uses its channels-last kernel, whatever the layout, if the result's
height plus width is at most this many pixels."""
_FUSES_MULTIPLY_ADDS = (
    torch.backends.cpu.get_cpu_capability() != "DEFAULT" or platform.machine() != "x86_64"
)
"""Whether eager's CPU kernels were compiled with fused multiply-adds."""


def correct_for_tracing(module: GraphModule) -> None:
    for each in graphs_in(module):
        _sequence_aliased_updates(each)
        for node in each.graph.nodes:
            if node.target in ("fill_diagonal_", Tensor.fill_diagonal_):
                node.op, node.target = "call_function", _fill_diagonal
            elif node.target is torch.lstm:
                node.target = _lstm_by_steps
        for target, replacement in _RESIZING.items():
            for node in calls_of(each.graph, target):
                node.target = replacement
        _keep_updated_strides(each)
        each.recompile()


def _sequence_aliased_updates(module: GraphModule) -> None:
    """Split each in-place `foreach` call in which a later step may read what an earlier one writes.

        _foreach_add_([a, b], [c, a])     =>     _foreach_add_([a], [c]); _foreach_add_([b], [a])

    Eager goes through the lists in order, whereas AOTAutograd would read them all first.
    """
    graph = module.graph
    for node in filter(_may_read_its_own_writes, list(graph.nodes)):
        written = cast(list[Node], node.args[0])
        with graph.inserting_before(node):
            for k in range(len(written)):
                args = ([arg[k]] if isinstance(arg, list | tuple) else arg for arg in node.args)
                graph.node_copy(node).args = tuple(args)
        node.target, node.args, node.kwargs = list, (written,), {}


def _may_read_its_own_writes(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if not (name.startswith("_foreach_") and name.endswith("_") and node.args):
        return False
    lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
    others: list[Any] = [
        arg for arg in (*tree_leaves(node.kwargs), *node.args) if example_of(arg) is not None
    ]
    if len(set(map(len, lists))) != 1 or any(arg.meta["example_value"].dim() for arg in others):
        return False
    written: set[object] = set()
    for step in zip(*lists):
        if (written - {None}).intersection(map(storage_of, (*step, *others))):
            return True
        written.add(storage_of(step[0]))
    return False


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Writes to a view, where PyTorch would address the storage at an unguarded offset."""
    diagonal = x
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    if wrap and x.dim() == 2:
        # A tall matrix has further diagonals, with one row left out after each.
        for first in range(x.shape[1] + 1, x.shape[0], x.shape[1] + 1):
            x[first:].diagonal().fill_(fill_value)
    return x


def _lstm_by_steps(x: Tensor, *args: Any) -> Any:
    """Traces as matmuls and gates, as a GRU does. oneDNN's single operator would fall back, and
    hands its backward pass a workspace of a size that tracing cannot know."""
    with without_onednn() if is_fake(x) else contextlib.nullcontext():
        return torch.lstm(x, *args)


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _keep_updated_strides(module: GraphModule) -> None:
    """Keep the strides of a tensor that the graph makes and then updates in place.

        y.masked_fill_(mask, 0)     =>     y.copy_(y.clone().masked_fill_(mask, 0))

    AOTAutograd would go on with the result of `masked_fill`, which is row-major whatever `y` was.
    That would show in the strides of results and in what `as_strided` reads. The copies fold away.
    """
    graph = module.graph
    arguments = {None, *map(storage_of, graph.find_nodes(op="placeholder"))}
    reorders_an_argument = False
    for node in graph.nodes:
        if "out" in node.kwargs:
            written, wrap = node.kwargs["out"], _filling_a_copy
        elif node.args and _may_change_strides(node):
            written, wrap = node.args[0], _updating_a_copy
        else:
            continue
        if type(example := example_of(written)) is not FakeTensor:
            continue
        if storage_of(written) in arguments:
            # A copy would write the whole argument, so the results' strides are corrected instead.
            reorders_an_argument |= not is_row_major(example)
            continue
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        with graph.inserting_before(node):
            wrapped = graph.call_function(wrap(function), node.args, node.kwargs)
        node.replace_all_uses_with(wrapped, propagate_meta=True)
        graph.erase_node(node)
    if reorders_an_argument:
        _lay_out_results(module, arguments)


def _lay_out_results(module: GraphModule, arguments: Container[object]) -> None:
    """Give eager's order of axes to each result that shares its memory with nothing."""
    output = module.graph.output_node()
    storages = list(map(storage_of, output.all_input_nodes))
    for result, storage in zip(output.all_input_nodes, storages):
        example = example_of(result)
        is_own = storage not in arguments and storages.count(storage) == 1
        if is_own and type(example) is FakeTensor and example._base is None:
            order = sorted(range(example.dim()), key=example.stride, reverse=True)
            with module.graph.inserting_before(output):
                ordered = module.graph.call_function(_in_order, (result, order))
            ordered.meta.update(result.meta)
            output.replace_input_with(result, ordered)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    if is_row_major(x.permute(*order) if order else x):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _may_change_strides(node: Node) -> bool:
    name, x = operation_name(node), example_of(node.args[0])
    if x is None or not name.endswith("_") or name.startswith("_") or name in _LEFT_ALONE:
        return False
    packet = getattr(torch.ops.aten, name, None)
    tags = packet and getattr(packet, packet.overloads()[0]).tags
    if not tags or torch.Tag.inplace_view in tags or storage_of(node.args[0]) is None:
        return False
    follows_operand = torch.Tag.pointwise in tags and name != "masked_fill_"
    # A write to part of a storage is scattered into the whole, which keeps its strides.
    is_whole = statically_known_true(x.numel() * x.itemsize == x.untyped_storage().nbytes())
    return is_whole and not follows_operand


def _updating_a_copy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def update(x: Tensor, *args: Any, **options: Any) -> Any:
        if is_row_major(x):
            return function(x, *args, **options)
        return x.copy_(function(x.clone(), *args, **options))

    return update


def _filling_a_copy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def fill(*args: Any, out: Tensor, **options: Any) -> Tensor:
        copy = function(*args, out=out.clone(), **options)
        return out.resize_(copy.shape).copy_(copy) if copy.shape != out.shape else out.copy_(copy)

    return fill


class ResizingAsEager(TorchFunctionMode):
    """Makes resizing pick eager's pixels, in code that is traced without Dynamo.

    PyTorch traces `interpolate` as gathers, at positions that follow from the scale factor alone.
    Eager's kernels ignore the factor where it leaves an axis as long as it was or exactly doubles
    it, and they differ from one another in when they do.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _RESIZING.get(func, func)(*args, **(kwargs or {}))


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    def resize(factors: Any) -> Any:
        options = mode, align_corners, recompute_scale_factor, antialias
        return functional.interpolate(input, size, factors, *options)

    if align_corners or antialias or mode == "area":
        return resize(scale_factor)
    if recompute_scale_factor:
        return _resized(input, mode, None, lambda _: resize(scale_factor))
    if not (scale_factor is None or isinstance(scale_factor, list | tuple)):
        scale_factor = [scale_factor] * (input.dim() - 2)
    return _resized(input, mode, scale_factor, resize)


def _operator(op: Callable[..., Tensor], mode: str) -> Callable[..., Tensor]:
    """Corrects one of the ATen operators, which a graph made by `torch.export` calls directly."""

    def upsample(x: Tensor, size: Any, *options: Any) -> Tensor:
        *aligns, factors = options
        resize = functools.partial(op, x, size, *aligns)
        return resize(factors) if any(aligns) else _resized(x, mode, factors, resize)

    return upsample


def _resized(
    x: Tensor, mode: str, factors: _Factors, resize: Callable[[_Factors], Tensor]
) -> Tensor:
    if not is_fake(x):  # The graph is being run in eager after all.
        return resize(factors)
    whole = factors and _whole_factors(x, mode, factors)
    is_finer = mode == "nearest-exact" or (mode == "nearest" and x.dtype is torch.float64)
    result = resize(whole)
    size = result.shape[2:]
    if (whole != factors or is_finer) and x.is_cpu and not _ignores_factors(x, mode, size):
        # Only the values change: the backward kernel still goes by the whole factors.
        values = _nearest(x, mode, factors, size) if is_finer else resize(factors)
        result.detach().copy_(values.detach())
    return result


def _whole_factors(x: Tensor, mode: str, factors: Sequence[float]) -> Sequence[float]:
    """`factors`, with those that eager's backward kernel treats as 1 or 2 replaced by that."""

    def rounded(length: int, factor: float, most: int) -> float:
        is_near = 1 < factor < most + 1 and factor != int(factor)
        if is_near and torch.sym_int(length * factor) == length * int(factor):
            return float(int(factor))
        return factor

    is_nearest = mode.startswith("nearest")
    if mode == "nearest-exact" or (is_nearest and not x.is_cpu):
        return factors
    whole = [rounded(n, factor, 1 + is_nearest) for n, factor in zip(x.shape[2:], factors)]
    is_by_axis = x.is_cpu and (mode != "bicubic" or x.dtype is torch.uint8)
    applies = is_by_axis or all(factor == 1 for factor in whole)
    return whole if applies and whole != list(factors) else factors


def _ignores_factors(x: Tensor, mode: str, size: Sequence[int]) -> bool:
    """Whether eager's forward kernel on the CPU takes the same positions as its backward one."""
    if not mode.startswith("nearest"):
        return mode != "bicubic" or x.dtype is torch.uint8
    if len(size) == 1:
        return False
    layout = torch.channels_last if len(size) == 2 else torch.channels_last_3d
    is_channels_last = is_contiguous_for_memory_format(x, memory_format=layout) and x.shape[1] > 3
    return is_channels_last or (len(size) == 2 and sum(size) <= _MOST_BY_PIXEL)


def _nearest(x: Tensor, mode: str, factors: _Factors, size: Sequence[int]) -> Tensor:
    """Nearest resizing, with ties between positions rounded as in eager's general kernel."""
    result, offset = x, (mode != "nearest") / 2
    for axis, (old, new) in enumerate(zip(x.shape[2:], size)):
        centres = torch.arange(new, dtype=torch.float64, device=x.device) + offset
        scale = 1 / factors[axis] if factors else old / new
        if x.dtype is torch.float64:
            positions = centres * scale
        else:
            positions = centres * (centres.new_ones(()) * scale).float()
            if _FUSES_MULTIPLY_ADDS:
                positions = (positions - offset).float().double() + offset
        result = result.index_select(2 + axis, positions.float().long().clamp_max(old - 1))
    return result


_MODES = {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": " ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "bicubic": "upsample_bicubic2d",
}
_RESIZING: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    **{
        getattr(aten, name).vec: _operator(getattr(aten, name).vec, mode)
        for mode, names in _MODES.items()
        for name in names.split()
    },
}
