"""Paddle's SPMD rules, derived for every operator from its index expressions.

`label` names an operator's axes as einsum does. Two axes share a label if the same loop is the
outermost factor of both indices. `forward` and `reverse` then give each label a mesh dim:

    out[i, j] = sum over k of a[i, k] * b[k, j]     =>     ik, kj -> ij

    given a = (None, 0) and b = (None, 1), `k` gets mesh dim 0 and `j` gets 1,
    so b = (0, 1), and out = (None, 1) is partial over mesh dim 0
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.errors import ShardingError
from axloom.ir.axes import links_of
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, lookups_in, walk
from axloom.ir.graph import AlongRows, Compute, External, Map, Reduce, Scatter
from axloom.ir.index import Index, Var, bounds_of, hint, is_nonnegative, is_within
from axloom.ir.regions import Composite, expanded
from axloom.ir.rewrite import Rewriter, substitute

Operator: TypeAlias = Compute | Composite
AxisLabels: TypeAlias = tuple[int | None, ...]
DimsMapping: TypeAlias = tuple[int | None, ...]
"""For each axis of a tensor, the number of the mesh dim that cuts it."""


@dataclass(frozen=True)
class Labelling:
    operator: Operator
    inputs: Mapping[Tensor, AxisLabels]
    outputs: Mapping[Tensor, AxisLabels]
    loops: Mapping[Compute, Mapping[int, Var]]
    """For each of the operator's nodes, the loop that has each label."""
    whole: set[int]
    """Labels of results that the operator cannot cut, such as the axis of a split or a softmax."""
    looked_up: set[int]
    """Labels of axes that are indexed by data, such as the rows of an embedding table."""


class RuleConflict(ShardingError):
    """The given mappings cannot all be kept without communication."""

    def __init__(self, kind: str, mesh_dims: Iterable[int]) -> None:
        super().__init__(kind)
        self.kind, self.mesh_dims = kind, tuple(mesh_dims)


def forward(rule: Labelling, inputs: Sequence[DimsMapping], mesh: Sequence[int]) -> dict[int, int]:
    """Each label's mesh dim, given a mapping for each input and the mesh's shape."""
    wanted, node = _merged(rule.inputs, inputs, "input"), rule.operator
    dims = list(wanted.values())
    if rule.looked_up and (repeated := {dim for dim in dims if dims.count(dim) > 1}):
        raise RuleConflict("mesh_dim_conflict", sorted(repeated))
    rows = [dim for label, dim in wanted.items() if label in rule.looked_up]
    if rows and not _is_plain_gather(node):
        raise RuleConflict("padding_with_sharded_rows", rows)
    if isinstance(node, Reduce) and len(node.reads) > 1:
        # A contraction prefers batch axes, rows and columns to a cut that leaves a partial sum.
        kept = [label for labels in rule.outputs.values() for label in labels]
        wanted = {k: wanted[k] for k in (*kept, *wanted) if k is not None and k in wanted}
    return _settled(rule, wanted, mesh)


def reverse(rule: Labelling, outputs: Sequence[DimsMapping], mesh: Sequence[int]) -> dict[int, int]:
    """Each label's mesh dim, given a mapping for each output and the mesh's shape."""
    return _settled(rule, _merged(rule.outputs, outputs, "output"), mesh)


def _merged(
    tensors: Mapping[Tensor, AxisLabels], mappings: Sequence[DimsMapping], role: str
) -> dict[int, int]:
    if len(mappings) != len(tensors):
        raise ShardingError(f"the operator has {len(tensors)} {role}s, not {len(mappings)}")
    wanted: dict[int, int] = {}
    for position, (labels, mapping) in enumerate(zip(tensors.values(), mappings)):
        if len(mapping) != len(labels):
            raise ShardingError(f"{role} {position} has {len(labels)} axes, not {len(mapping)}")
        for label, dim in zip(labels, mapping):
            if label is not None and dim is not None and wanted.setdefault(label, dim) != dim:
                raise RuleConflict("axis_conflict", (wanted[label], dim))
    return wanted


def _settled(rule: Labelling, wanted: Mapping[int, int], mesh: Sequence[int]) -> dict[int, int]:
    """Each mesh dim goes to the first label that wants it, provided that label can be cut.

    If a label's axes differ in extent, as in a reshape, the mesh dim must divide all of them.
    """
    extents: dict[int | None, set[int]] = defaultdict(set)
    for tensor, labels in (*rule.inputs.items(), *rule.outputs.items()):
        for label, extent in zip(labels, tensor.shape):
            extents[label].add(hint(extent))
    winners = {dim: label for label, dim in reversed(list(wanted.items()))}
    return {
        label: dim
        for dim, label in winners.items()
        if label not in rule.whole
        and (len(extents[label]) == 1 or math.gcd(*extents[label]) % mesh[dim] == 0)
    }


def _is_plain_gather(node: Operator) -> bool:
    body = node.body if isinstance(node, Map) else None
    value = body.args[0] if isinstance(body, Call) and body.op == "checking" else body
    return isinstance(value, Read)


class DisjointSets:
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
    """A label is a set of linked axes, as (tensor, number), and loops, as (node, variable)."""
    nodes, sets, looked_up_axes = expanded([operator]), DisjointSets(), []
    for node in nodes:
        for result, (axis, loop) in itertools.product(node.results, enumerate(node.axes)):
            sets.join((result, axis), (node, loop))
        accesses = {tensor: [read.at for read in reads] for tensor, reads in node.reads_of.items()}
        looked_up_axes += [
            (tensor, axis)
            for tensor, positions in accesses.items()
            for axis, indices in enumerate(zip(*positions))
            if all(isinstance(index, Lookup) for index in indices)
        ]
        if isinstance(node, Scatter):
            accesses[node.result] = [node.at]
        for tensor, positions in accesses.items():
            for loop, axis in set.intersection(*(_outermost(at, tensor) for at in positions)):
                sets.join((tensor, axis), (node, loop))

    given = {sets.number((t, k)) for t in operator.inputs for k in range(len(t.shape))}
    blocked: list[Hashable] = [(node, loop) for node in nodes for loop in _uncuttable(node, nodes)]
    blocked += [  # These loops index an operand, but not as the outermost factor of any axis.
        (node, loop)
        for node in nodes
        for loop in node.axes
        if sets.number((node, loop)) not in given and any(loop in r.variables for r in node.reads)
    ]
    if isinstance(operator, Composite) and operator.along is not None:
        blocked += [(result, operator.along) for result in operator.results]
    # The parts of a split share one label for the axis that was split.
    whole, first = set(map(sets.number, blocked)), dict[int, Tensor]()
    axes = [(result, axis) for result in operator.results for axis in range(len(result.shape))]
    for result, axis in [each for each in axes if sets.number(each) in whole]:
        sets.join((first.setdefault(axis, result), axis), (result, axis))
    whole = set(map(sets.number, blocked))

    def labels(tensor: Tensor) -> AxisLabels:
        return tuple(
            None if n == 1 else sets.number((tensor, k)) for k, n in enumerate(tensor.shape)
        )

    loops = {node: {sets.number((node, loop)): loop for loop in node.loops} for node in nodes}
    looked_up = set(map(sets.number, looked_up_axes))
    linked = looked_up.union(*loops.values()) - whole
    inputs = {t: tuple(k if k in linked else None for k in labels(t)) for t in operator.inputs}
    outputs = {result: labels(result) for result in operator.results}
    return Labelling(operator, inputs, outputs, loops, whole, looked_up)


def _outermost(at: Sequence[Index], tensor: Tensor) -> set[tuple[Var, int]]:
    return {(link.loop, link.axis) for link in links_of(at, tensor.shape) if link.is_outermost}


def _uncuttable(node: Compute, nodes: Sequence[Compute]) -> Sequence[Var]:
    """The loops that cannot be cut without communication in the middle of the operator."""
    if isinstance(node, AlongRows):
        return [node.axes[node.dim], *node.inner_axes]
    if isinstance(node, Scatter) and node.combiner is not SUM:
        written = {loop for loop, _ in _outermost(node.at, node.result)}
        return [loop for loop in node.over if loop not in written]
    is_read = node.inner_axes and any(r in other.reads_of for other in nodes for r in node.results)
    return node.inner_axes if is_read else ()


_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_Ranges: TypeAlias = dict[Tensor, tuple[tuple[Var, ...], Index]]
"""Tensors whose values are an index expression of their axes, as those of `arange` are."""


def with_ranges_as_loops(nodes: Iterable[Operator | External]) -> Iterator[Operator | External]:
    """Replace indexing by an `arange` with indexing by a loop, as in `x[arange(n), labels]`.

        rows[i] = i
        out[i] = x[lookup(rows[i]), lookup(labels[i])]     =>     out[i] = x[i, lookup(labels[i])]

    The value read is the same, and provably in bounds. The loop now links the first axes of `x`
    and `out`, so they can be cut together, whereas a lookup may read any row.
    """
    ranges: _Ranges = {}
    for node in nodes:
        if isinstance(node, Compute) and not ranges.keys().isdisjoint(node.inputs):
            loops: dict[Lookup, Index] = {}
            for lookup in lookups_in(i for expr in walk(node.expressions) for i in expr.indices):
                index = _as_index(lookup.value, ranges)
                if index is not None and is_within(index, lookup.extent):
                    loops[lookup] = index
            node = node.rewritten(Rewriter(loops, _without_idle_checks)) if loops else node
        if isinstance(node, Map) and (index := _as_index(node.body, ranges)) is not None:
            ranges[node.result] = node.axes, index
        yield node


def _without_idle_checks(expr: Expr) -> Expr:
    if not (isinstance(expr, Call) and expr.op == "checking"):
        return expr
    value, *checks = expr.args
    checks = [check for check in checks if any(lookups_in(check.indices))]
    return Call("checking", (value, *checks), expr.dtype) if checks else value


def _as_index(expr: Expr, ranges: _Ranges) -> Index | None:
    if expr.dtype is not DType.INT64 or any(lookups_in(expr.indices)):
        return None
    match expr:
        case Const(value):
            return int(value)
        case IndexValue(index):
            return index
        case Read(tensor, at) if tensor in ranges:
            axes, index = ranges[tensor]
            return substitute(index, dict(zip(axes, at)))
        case Call(op, (left, right)) if op in _ARITHMETIC:
            first = _as_index(left, ranges)
            second = None if first is None else _as_index(right, ranges)
            return None if second is None else _ARITHMETIC[op](first, second)
        case Call("select", (Call("lt", (position, Const(0))), _, same)) if same is position:
            # Front ends wrap negative positions so. That is a no-op if none is negative.
            found = _as_index(position, ranges)
            high = None if found is None or not is_nonnegative(found) else bounds_of(found)[1]
            return found if high is not None and hint(high) < 2**63 else None
    return None
