"""An operator's axes labelled as in einsum, from its index expressions alone.

    out[i, j] = sum over k of a[i, k] * b[k, j]     =>     ik, kj -> ij

Two axes share a label where one loop is the outermost factor of both.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.axes import links_of
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, lookups_in, walk
from axloom.ir.graph import Compute, External, Map, Reduce, Scan, Scatter
from axloom.ir.index import Index, Var, hint, is_within
from axloom.ir.regions import Composite, expanded
from axloom.ir.rewrite import Rewriter, substitute

Operator: TypeAlias = Compute | Composite
AxisLabels: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Labelling:
    inputs: Mapping[Tensor, AxisLabels]
    outputs: Mapping[Tensor, AxisLabels]
    loops: Mapping[Compute, Mapping[int, Var]]
    """For each of the operator's nodes, the loop that has each label."""
    whole: frozenset[int]
    """Labels of results that the operator cannot cut, such as the axis of a split or a softmax."""
    folded: frozenset[int]
    """Labels that are reduced or looked up: cutting one leaves partial results."""
    looked_up: frozenset[int]
    grains: Mapping[int, int]
    """Where a label's axes differ in extent, as in a reshape: what divides them all."""
    is_contraction: bool
    is_plain_gather: bool


class Components:
    """Sets of things, joined in pairs."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}

    def join(self, a: Hashable, b: Hashable) -> None:
        a, b = self._root(a), self._root(b)
        if a != b:
            self._parents[a] = b

    def number(self, member: Hashable) -> int:
        """The same for all members of a set, until the next `join`."""
        return self._numbers.setdefault(self._root(member), len(self._numbers))

    def _root(self, member: Hashable) -> Hashable:
        parents = self._parents
        while member in parents:
            parents[member] = parents.get(parents[member], parents[member])
            member = parents[member]
        return member


def label(operator: Operator) -> Labelling:
    nodes, sets = expanded([operator]), Components()
    for node in nodes:
        _join_axes(node, sets)
    given = {sets.number((t, k)) for t in operator.inputs for k in range(len(t.shape))}
    blocked: list[Hashable] = [(node, loop) for node in nodes for loop in _uncuttable(node, nodes)]
    blocked += [
        (node, loop)
        for node in nodes
        for loop in node.axes
        if sets.number((node, loop)) not in given and any(loop in r.variables for r in node.reads)
    ]
    if isinstance(operator, Composite) and operator.along is not None:
        blocked += [(result, operator.along) for result in operator.results]
    _join_siblings(operator.results, set(map(sets.number, blocked)), sets)
    whole = set(map(sets.number, blocked))

    def labels_of(tensors: Iterable[Tensor], ignored: Iterable[int]) -> dict[Tensor, AxisLabels]:
        def one(tensor: Tensor, axis: int) -> int | None:
            number = sets.number((tensor, axis))
            return None if tensor.shape[axis] == 1 or number in ignored else number

        return {t: tuple(one(t, axis) for axis in range(len(t.shape))) for t in tensors}

    loops = {node: {sets.number((node, loop)): loop for loop in node.loops} for node in nodes}
    looked_up = {sets.number(axis) for node in nodes for axis in _looked_up_axes(node)}
    linked = looked_up.union(*loops.values()) - whole
    unlinked = {sets.number((t, k)) for t in operator.inputs for k in range(len(t.shape))} - linked
    inputs, outputs = labels_of(operator.inputs, unlinked), labels_of(operator.results, ())
    inner = {sets.number((node, loop)) for node in nodes for loop in node.inner_axes}
    return Labelling(
        inputs,
        outputs,
        loops,
        frozenset(whole),
        frozenset(inner | looked_up),
        frozenset(looked_up),
        _grains({**inputs, **outputs}),
        is_contraction=isinstance(operator, Reduce) and len(operator.reads) > 1,
        is_plain_gather=_is_plain_gather(operator),
    )


def _join_axes(node: Compute, sets: Components) -> None:
    for result in node.results:
        for axis, loop in enumerate(node.axes):
            sets.join((result, axis), (node, loop))
    accesses = {tensor: [read.at for read in reads] for tensor, reads in node.reads_of.items()}
    if isinstance(node, Scatter):
        accesses[node.result] = [node.at]
    for tensor, positions in accesses.items():
        for loop, axis in set.intersection(*(_outermost(at, tensor) for at in positions)):
            sets.join((tensor, axis), (node, loop))


def _outermost(at: Sequence[Index], tensor: Tensor) -> set[tuple[Var, int]]:
    return {(link.loop, link.axis) for link in links_of(at, tensor.shape) if link.is_outermost}


def _uncuttable(node: Compute, nodes: Sequence[Compute]) -> Sequence[Var]:
    """Loops whose cutting would need communication before the operator is done."""
    if isinstance(node, Scan):
        return [node.axes[node.dim]]
    if isinstance(node, Scatter) and node.combiner is not SUM:
        written = {loop for loop, _ in _outermost(node.at, node.result)}
        return [loop for loop in node.over if loop not in written]
    is_read = node.inner_axes and any(r in other.reads_of for other in nodes for r in node.results)
    return node.inner_axes if is_read else ()


def _join_siblings(results: Sequence[Tensor], whole: set[int], sets: Components) -> None:
    """The parts of a split have one label for the axis that was split."""
    by_position: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
    for result in results:
        for axis in range(len(result.shape)):
            if sets.number((result, axis)) in whole:
                by_position[axis].append((result, axis))
    for first, *others in by_position.values():
        for other in others:
            sets.join(first, other)


def _looked_up_axes(node: Compute) -> list[tuple[Tensor, int]]:
    return [
        (tensor, axis)
        for tensor, reads in node.reads_of.items()
        for axis in range(len(tensor.shape))
        if all(isinstance(read.at[axis], Lookup) for read in reads)
    ]


def _is_plain_gather(operator: Operator) -> bool:
    if not isinstance(operator, Map):
        return False
    body = operator.body
    return isinstance(
        body.args[0] if isinstance(body, Call) and body.op == "checking" else body, Read
    )


def _grains(labelled: Mapping[Tensor, AxisLabels]) -> dict[int, int]:
    extents: dict[int, set[int]] = defaultdict(set)
    for tensor, labels in labelled.items():
        for number, extent in zip(labels, tensor.shape):
            if number is not None:
                extents[number].add(hint(extent))
    return {number: math.gcd(*each) for number, each in extents.items() if len(each) > 1}


# Indexing by a tensor that only counts is indexing by a loop.
#
#     rows[i] = i
#     out[i] = x[lookup(rows[i]), lookup(labels[i])]     =>     out[i] = x[i, lookup(labels[i])]
#
# That is `x[arange(n), labels]`. A lookup may read any row, but the loop links the two first axes.
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

_Counters: TypeAlias = Mapping[Tensor, tuple[tuple[Var, ...], Index]]
"""Tensors whose values are an index expression of their axes."""


def without_counting(operators: Iterable[Operator | External]) -> Iterator[Operator | External]:
    counters: dict[Tensor, tuple[tuple[Var, ...], Index]] = {}
    for node in operators:
        if isinstance(node, Compute) and not counters.keys().isdisjoint(node.inputs):
            node = _resolved(node, counters)
        if isinstance(node, Map) and (index := _as_index(node.body, counters)) is not None:
            counters[node.result] = node.axes, index
        yield node


def _resolved(node: Compute, counters: _Counters) -> Compute:
    loops: dict[Lookup, Index] = {}
    for lookup in lookups_in(i for expr in walk(node.expressions) for i in expr.indices):
        index = _as_index(lookup.value, counters)
        if index is not None and is_within(index, lookup.extent):
            loops[lookup] = index
    return node.rewritten(Rewriter(loops, _without_idle_checks)) if loops else node


def _without_idle_checks(expr: Expr) -> Expr:
    if not (isinstance(expr, Call) and expr.op == "checking"):
        return expr
    value, *checks = expr.args
    checks = [check for check in checks if any(lookups_in(check.indices))]
    return Call("checking", (value, *checks), expr.dtype) if checks else value


def _as_index(expr: Expr, counters: _Counters) -> Index | None:
    if expr.dtype is not DType.INT64 or any(lookups_in(expr.indices)):
        return None
    match expr:
        case Const(value):
            return int(value)
        case IndexValue(index):
            return index
        case Read(tensor, at) if tensor in counters:
            axes, index = counters[tensor]
            return substitute(index, dict(zip(axes, at)))
        case Call(op, (left, right)) if op in _ARITHMETIC:
            first = _as_index(left, counters)
            second = None if first is None else _as_index(right, counters)
            return None if second is None else _ARITHMETIC[op](first, second)
        case Call("select", (Call("lt", (position, Const(0))), _, same)) if same is position:
            # A negative position would count from the end.
            found = _as_index(position, counters)
            return found if found is not None and is_within(found, 2**63) else None
    return None
