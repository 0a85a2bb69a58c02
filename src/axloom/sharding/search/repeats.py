"""Find the nodes that repeat from layer to layer, so that one decision serves them all.

Two nodes are *twins* if they are the same but for the names of their tensors and loops, and so are
the nodes for some way before and after them. The first and last layers thus keep some freedom.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from axloom import costs
from axloom.ir.expr import Call, Const, Expr, Lookup, Read, walk
from axloom.ir.graph import Compute, External
from axloom.ir.index import Atom, Index, terms_of
from axloom.sharding.division import UNDIVIDED, Division


def numbered(keys: Iterable[Hashable]) -> list[int]:
    """Equal keys get the same number. Numbers count up in the order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def twin_numbers(forms: Sequence[Hashable]) -> list[int]:
    """A number for each node, in program order, which it shares with its twins."""
    numbers, reach = numbered(forms), 1
    while reach <= costs.TWIN_CONTEXT:
        padded = [-1] * reach + numbers + [-1] * reach
        numbers, reach = numbered(zip(padded, numbers, padded[2 * reach :])), 3 * reach
    if 2 * len(set(numbers)) > costs.FEW_DECISIONS:
        return numbers
    # Short layers may do best to alternate, as linear layers do between columns and rows.
    seen, turns = Counter[int](), []
    for number in numbers:
        seen[number] += 1
        turns.append(seen[number] % 2)
    return numbered(zip(numbers, turns))


def form_of(node: Compute | External) -> Hashable:
    """All that a node's divisions depend on. Nodes of one form can take each other's."""
    tensors = tuple((t.shape, t.dtype) for t in (*node.results, *node.inputs))
    if isinstance(node, External):
        return len(node.results), tensors
    places: dict[object, Hashable] = {each: k for k, each in enumerate((*node.loops, *node.inputs))}

    def index(value: Index) -> Hashable:
        if isinstance(value, int):
            return (value,)
        if value in places:
            return places[value]
        return tuple((factor, *map(atom, atoms)) for atoms, factor in terms_of(value))

    def atom(value: Atom) -> Hashable:
        if isinstance(value, Lookup):
            return Lookup, places[value.value], value.extent
        if not value.variables and not value.operands:
            return value
        return (type(value), *map(index, value.operands)) if value.operands else places[value]

    parts = []
    for expr in walk(node.expressions):
        places[expr] = len(places)
        own = type(expr), expr.dtype, _detail(expr, places)
        parts.append((*own, *map(places.get, expr.operands), *map(index, expr.indices)))
    loops = tuple((type(loop), loop.extent, getattr(loop, "lengths", ())) for loop in node.loops)
    kind = type(node), getattr(node, "combiner", None), getattr(node, "dim", None), len(node.axes)
    return kind, tensors, loops, tuple(parts), tuple(map(places.get, node.expressions))


def _detail(expr: Expr, places: Mapping[object, Hashable]) -> Hashable:
    match expr:
        case Read(tensor):
            return places[tensor]
        case Call(op):
            return op
        case Const(value) if expr.dtype.is_float:  # A scale may differ from layer to layer.
            return math.isfinite(value), value == 0
        case Const(value):
            return value
    return None


def for_twin(division: Division, node: Compute, twin: Compute) -> Division:
    """A division of `node`, as one of another node of the same form."""
    if division is UNDIVIDED or node is twin:
        return division
    loops, tensors = dict(zip(node.loops, twin.loops)), dict(zip(node.inputs, twin.inputs))
    return replace(
        division,
        loops={loops[loop]: cut for loop, cut in division.loops.items()},
        operands={tensors[tensor]: role for tensor, role in division.operands.items()},
        summands=tuple(tensors[tensor] for tensor in division.summands),
    )
