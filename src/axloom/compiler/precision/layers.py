"""Finds the contractions that have a frozen weight, and chooses a precision for each.

The weights' values are not known when compiling, and there is no calibration data, so the choice
rests on a layer's shape and on its place in the graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

from axloom import costs
from axloom.compiler.precision.levels import GROUP
from axloom.ir.axes import is_unguarded, is_window, offset, real_axes
from axloom.ir.combiners import ARGMAX, MAX, SUM
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, When, const, is_size, lookups_in
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import (
    Index,
    Var,
    bounds_of,
    hint,
    is_nonnegative,
    is_within,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_step

_MOST_INTEGER_TERMS = 1 << 16
"""This many products of 255 and 127 still fit in int32."""
_LAST = "it makes the model's output, where no later layer averages its errors"


class Pick(NamedTuple):
    """Data picks one of a weight's matrices in this read, which the node makes."""

    node: Node
    read: Read


class Place(NamedTuple):
    """Along one axis of the data, an image lies in `range(start, start + extent)`."""

    start: Index
    extent: Index
    pixel: Index
    """What a term reads, from the start."""


@dataclass(frozen=True)
class Layer:
    """`sum of data * weight`, in float32: a linear layer or a convolution."""

    node: Reduce
    weight: Read
    data: Read
    inside: tuple[Index, ...]
    """The conditions under which `data` is read. Elsewhere it is padded with zeros."""

    @cached_property
    def guarding(self) -> frozenset[Var]:
        return frozenset().union(*map(variables_of, self.inside))

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The axes of the data that are padded, or read through windows. If that would leave no
        channels, windows that lie side by side count as channels, as a convolution's groups do."""
        node, at = self.node, dict(enumerate(self.data.at))
        padded = {n for n, index in at.items() if self.guarding & variables_of(index)}
        found = padded.union(n for n, index in at.items() if is_window(index, node))
        if all(any(loop in variables_of(at[n]) for n in found) for loop in real_axes(node.over)):
            found = padded.union(n for n in found if _may_overlap(at[n], node))
        return tuple(sorted(found))

    @cached_property
    def places(self) -> dict[int, Place]:
        return {axis: self._place(axis) for axis in self.windows}

    def _place(self, axis: int) -> Place:
        """A linear layer's result has the images of a batch one after another, along one axis."""
        index, extent = self.data.at[axis], self.data.tensor.shape[axis]
        for image in (a for a in self.node.axes if a not in self.guarding):
            if size := stride_along(index, image):
                pixel = index - image * size
                is_inside = is_within(_where_inside(pixel, self.inside), size)
                is_padded = not self.guarding.isdisjoint(variables_of(pixel))
                fits = is_nonnegative(extent - image.extent * size)
                if is_inside and fits and (is_padded or is_window(pixel, self.node)):
                    return Place(image * size, size, pixel)
        return Place(0, extent, index)

    @cached_property
    def windowed(self) -> frozenset[Var]:
        return frozenset().union(*(variables_of(each.pixel) for each in self.places.values()))

    @property
    def rows(self) -> tuple[Var, ...]:
        """The result's axes along which the data can have a scale of its own."""
        return tuple(a for a in self.node.axes if a in self.data.variables - self.windowed)

    @property
    def pixel(self) -> tuple[Index, ...]:
        """The row and the place within it, whose channels a term reads."""
        return *self.rows, *(each.pixel for each in self.places.values())

    @property
    def columns(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.node.axes if axis in self.weight.variables)

    @property
    def taps(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.node.over if axis in self.windowed)

    @property
    def channels(self) -> tuple[Var, ...]:
        """The other summed loops, in the order of the data's axes."""
        own = (axis for axis in real_axes(self.node.over) if axis not in self.windowed)
        return tuple(sorted(own, key=lambda axis: -example_step(offset(self.data), axis)))

    @property
    def is_convolution(self) -> bool:
        return bool(self.windows) or real_axes(self.node.axes)[-1] not in self.columns

    @property
    def reads_every_pixel(self) -> bool:
        """True only if that is proved. It is not so where the image is a slice of its tensor."""
        axes = [(each.pixel, each.extent) for each in self.places.values()]
        edges = {edge for index, extent in axes for edge in (index, extent - 1 - index)}
        are_apart = sum(len(variables_of(index)) for index, _ in axes) == len(self.windowed)
        return are_apart and edges.issuperset(self.inside) and all(_covers(*each) for each in axes)


def _where_inside(index: Index, conditions: Sequence[Index]) -> Index:
    """`index` over new loops, whose bounds include the conditions. If those keep `i + k - 1` in
    `range(9)`, it becomes one loop of that extent."""
    for low, high in itertools.permutations(conditions, 2):
        rising = (loop for loop in variables_of(low) if stride_along(low, loop) == 1)
        if (loop := min(rising, key=str, default=None)) and is_size(low + high):
            index = substitute(index, {loop: loop - low + Var("inside", low + high + 1)})
    return index


def _may_overlap(window: Index, node: Reduce) -> bool:
    """Those at `i + k` may. Those at `64 * i + k` do not, if k is less than 64."""
    axes = set(node.axes)
    steps = (step for atoms, step in terms_of(window) if any(a.variables & axes for a in atoms))
    return is_window(window // (math.gcd(*steps) or 1), node)


def _covers(index: Index, extent: Index) -> bool:
    """Whether `index` is proved to take every value in `range(extent)`."""
    steps = [(stride_along(index, loop), loop) for loop in variables_of(index)]
    rising = [(step, loop) for step, loop in steps if isinstance(step, int) and step > 0]
    first = last = bounds_of(index)[0]
    if first is None or last is None or len(rising) < len(steps):
        return False
    for step, loop in sorted(rising, key=lambda each: each[0]):
        if not is_nonnegative(last + 1 - first - step):  # It would leave gaps.
            return False
        last += step * (loop.extent - 1)
    return is_nonnegative(-first) and is_nonnegative(last + 1 - extent)


def layer_of(node: Node, constants: Container[Tensor]) -> Layer | None:
    if not _is_float32_product(node):
        return None
    sides = [narrowed(side) for side in node.bodies[0].operands]
    for weight, data in (sides, sides[::-1]):
        inside: tuple[Index, ...] = ()
        if isinstance(data, When) and data.otherwise is const(0, data.dtype):
            inside, data = data.conditions, data.then
        if not (isinstance(weight, Read) and isinstance(data, Read)) or data.children:
            continue
        is_weight = weight.tensor in constants and data.tensor not in constants
        are_summed = set(real_axes(node.over)) <= weight.variables & data.variables
        is_fixed = all(isinstance(axis.extent, int) for axis in weight.variables)
        if not (is_weight and are_summed and is_fixed and is_unguarded(weight)):
            continue
        layer = Layer(node, weight, data, inside)
        others = (variables_of(i) for n, i in enumerate(data.at) if n not in layer.windows)
        is_apart = all(map(layer.windowed.isdisjoint, others))
        if is_apart:
            return layer
    return None


def irregular_layers(
    nodes: Iterable[Node], constants: Container[Tensor]
) -> Iterator[tuple[Node, Pick | None]]:
    """Among `nodes`, none of which is a `Layer`, the products with a frozen weight. Each has the
    read that picks its matrix, if data does so, as in a mixture of experts."""
    copies: dict[Tensor, Pick] = {}
    for node in nodes:
        reads = node.reads if isinstance(node, Compute) else ()
        pick = next((Pick(node, read) for read in reads if _picks_a_matrix(read, constants)), None)
        if isinstance(node, Map) and pick:
            copies[node.result] = pick
        elif _is_float32_product(node):
            pick = pick or next((copies[t] for t in node.inputs if t in copies), None)
            if pick or any(tensor in constants for tensor in node.inputs):
                yield node, pick


def _picks_a_matrix(read: Read, constants: Container[Tensor]) -> bool:
    """A picked row, such as an embedding, is data."""
    is_whole = lookups_in(read.at[:-2]) and not lookups_in(read.at[-2:])
    return read.tensor in constants and bool(is_whole) and read.dtype.computed_as is DType.FLOAT32


def choose_for_irregular(pick: Pick | None, wanted: str, is_last: bool) -> tuple[str, str]:
    """Like `choose_precision`. Of a picked matrix, only the weights are rounded."""
    if pick is None:
        return "float32", "its weight or its data is broadcast or rearranged too irregularly"
    *_, rows, length = map(hint, pick.read.tensor.shape)
    if min(rows, length) < costs.FEWEST_ROUNDED_OUTPUTS:
        return "float32", f"its matrices of {rows} by {length} would not repay rounding them"
    if wanted == "int4" and length % GROUP:
        return "int8", f"it is picked by data, and rows of {length} are no whole groups of {GROUP}"
    return ("int8", _LAST) if wanted == "int4" and is_last else (wanted, "")


def _is_float32_product(node: Node) -> TypeGuard[Reduce]:
    return is_sum_of_products(node) and node.result.dtype is DType.FLOAT32


def why_unrounded(layer: Layer) -> str:
    """The reason if the layer stays in float32 under every precision."""
    outputs = example_count(a for a in layer.columns if a not in layer.data.variables)
    if outputs < costs.FEWEST_ROUNDED_OUTPUTS:
        times = "once" if outputs == 1 else f"{outputs} times"
        return f"it uses each input only {times}, which would not repay rounding it"
    if (depth := example_count(layer.node.over)) < costs.FEWEST_GROUPED_TERMS:
        return f"its sums have only {depth} terms, too few to repay rounding them"
    return ""


def choose_precision(layer: Layer, wanted: str, is_last: bool) -> tuple[str, str]:
    """The precision, and the reason if it is wider than `wanted`. A layer `is_last` if its result
    reaches the graph's outputs without passing through another."""
    depth, channels = example_count(layer.node.over), example_count(layer.channels)
    if reason := why_unrounded(layer):
        return "float32", reason
    if wanted == "bfloat16":
        return wanted, ""
    if channels < costs.FEWEST_INTEGER_CHANNELS:
        few = "one input channel" if channels == 1 else f"{channels} input channels"
        return "bfloat16", f"it has only {few}, which would lose too much"
    if depth > _MOST_INTEGER_TERMS:
        return "bfloat16", f"its sums of {depth} terms could overflow int32"
    if wanted == "int4" and layer.is_convolution:
        return "int8", "a convolution has few weights, which would lose too much and save little"
    if wanted == "int4" and is_last:
        return "int8", _LAST
    return wanted, ""


def last_layers(graph: Graph, layers: Container[Node]) -> set[Node]:
    """The layers that no other layer depends on."""
    feeding: set[Tensor] = set()
    last = set()
    for node in reversed(graph.nodes):
        is_feeding = not feeding.isdisjoint(node.results)
        if node in layers and not is_feeding:
            last.add(node)
        if is_feeding or node in layers:
            feeding.update(node.inputs)
    return last


def nonnegative_tensors(nodes: Iterable[Node]) -> set[Tensor]:
    """Those in which every finite element is proved to be at least 0, as after a ReLU."""
    known: set[Tensor] = set()
    for node in nodes:
        folds = isinstance(node, Reduce) and node.combiner in (SUM, MAX, ARGMAX)
        if isinstance(node, Compute) and (folds or isinstance(node, Map)):
            body = node.bodies[0]
            # A pooling is padded with -inf, which is not finite.
            while folds and isinstance(body, When) and _is_constant(body.otherwise, -math.inf):
                body = body.then
            if body.dtype.is_float and _is_nonnegative(body, known, costs.SIGN_SEARCH_DEPTH):
                known.add(node.result)
    return known


def _is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def _is_nonnegative(expr: Expr, known: Container[Tensor], depth: int) -> bool:
    def each(operands: Sequence[Expr]) -> Iterable[bool]:
        return (depth > 0 and _is_nonnegative(operand, known, depth - 1) for operand in operands)

    match expr:
        case Const(value):
            return value >= 0
        case Read(tensor):
            return tensor in known
        case Call("max", args):
            return any(each(args))
        case Call("select", (Call("lt" | "le", (x, Const(0))), Const(0), other)) if other is x:
            return True
        case Call("select", (_, *sides)):
            return all(each(sides))
        case Call("min" | "add" | "mul" | "div" | "cast") | When():
            return expr.operands[0].dtype.is_float and all(each(expr.operands))
    return False
