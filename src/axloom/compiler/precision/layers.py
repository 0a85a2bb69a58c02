"""Finds the contractions that have a frozen weight, and chooses a precision for each.

The weights' values are not known when compiling, and there is no calibration data, so the choice
rests on a layer's shape and on its place in the graph.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom import costs
from axloom.ir.axes import is_unguarded, is_window, offset, real_axes
from axloom.ir.combiners import ARGMAX, MAX, SUM
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, When, const
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, is_within, variables_of
from axloom.ir.work import example_step

_MOST_INTEGER_TERMS = 1 << 16
"""This many products of 255 and 127 still fit in int32."""


@dataclass(frozen=True)
class Layer:
    """`sum of data * weight`, in float32: a linear layer or a convolution."""

    node: Reduce
    weight: Read
    data: Read
    inside: tuple[Index, ...]
    """The conditions under which `data` is read. Elsewhere it is padded with zeros."""

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The axes of the data that are read through windows or past their ends."""
        return tuple(
            axis
            for axis, (index, extent) in enumerate(zip(self.data.at, self.data.tensor.shape))
            # Without a condition it is inside, even where `is_within` has no proof.
            if is_window(index, self.node) or (self.inside and not is_within(index, extent))
        )

    @cached_property
    def windowed(self) -> frozenset[Var]:
        return frozenset().union(*(variables_of(self.data.at[n]) for n in self.windows))

    @property
    def rows(self) -> tuple[Var, ...]:
        """The result's axes along which the data can have a scale of its own."""
        return tuple(a for a in self.node.axes if a in self.data.variables - self.windowed)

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


def layer_of(node: Node, constants: Container[Tensor]) -> Layer | None:
    if not is_sum_of_products(node) or node.result.dtype is not DType.FLOAT32:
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
        guarding = frozenset[Var]().union(*map(variables_of, inside))
        is_apart = all(map(layer.windowed.isdisjoint, others))
        if layer.columns and is_apart and guarding.isdisjoint(layer.channels):
            return layer
    return None


def choose_precision(layer: Layer, wanted: str, is_last: bool) -> tuple[str, str]:
    """The precision, and the reason if it is wider than `wanted`. A layer `is_last` if its result
    reaches the graph's outputs without passing through another."""
    outputs = example_count(a for a in layer.columns if a not in layer.data.variables)
    depth, channels = example_count(layer.node.over), example_count(layer.channels)
    if outputs < costs.FEWEST_ROUNDED_OUTPUTS:
        times = "once" if outputs == 1 else f"{outputs} times"
        return "float32", f"it uses each input only {times}, which would not repay rounding it"
    if depth < costs.FEWEST_GROUPED_TERMS:
        return "float32", f"its sums have only {depth} terms, too few to repay rounding them"
    if wanted == "bfloat16":
        return wanted, ""
    if channels < costs.FEWEST_INTEGER_CHANNELS:
        return "bfloat16", f"it has only {channels} input channels, which would lose too much"
    if depth > _MOST_INTEGER_TERMS:
        return "bfloat16", f"its sums of {depth} terms could overflow int32"
    if wanted == "int4" and layer.is_convolution:
        return "int8", "a convolution has few weights, which would lose too much and save little"
    if wanted == "int4" and is_last:
        return "int8", "it makes the model's output, where no later layer averages its errors"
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
