"""Apply an operator's rule to what its operands hold and its results are proposed to have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import hint
from axloom.sharding import rules
from axloom.sharding.division import Division, by_loop
from axloom.sharding.holdings import Holdings
from axloom.sharding.labels import Labelling, Labels
from axloom.sharding.placement import Cut, Shard, shape_of
from axloom.sharding.rules import Answer, DimsMapping, RuleConflict

_Given: TypeAlias = dict[tuple[Tensor, int], tuple[int, Cut, str]]
"""For an axis that is cut along its outermost factor: the mesh dim, the cut and its annotation."""


def suggest(
    rule: Labelling, holdings: Holdings, on_conflict: Callable[[RuleConflict], None]
) -> Mapping[Compute, Mapping[int, Division]]:
    """By node and mesh dim. The reverse rule speaks where the forward one is silent."""
    dims, shape = range(len(holdings.mesh.shape)), holdings.mesh.shape
    suggested: dict[Compute, dict[int, Division]] = defaultdict(dict)
    for apply, tensors, find in (
        (rules.reverse, rule.outputs, holdings.proposal),
        (rules.forward, rule.inputs, holdings.expectation),
    ):
        if given := _given(tensors, dims, find):
            try:
                answer = apply(rule, [_mapping(tensor, given) for tensor in tensors], shape)
            except RuleConflict as conflict:
                on_conflict(conflict)
            else:
                for node, dim, division in _divisions(answer, tensors, given):
                    suggested[node][dim] = division
    return suggested


def _given(
    tensors: Iterable[Tensor],
    dims: range,
    find: Callable[[Tensor, int], tuple[Shard | None, str]],
) -> _Given:
    given: _Given = {}
    for tensor in tensors:
        for dim in dims:
            shard, annotation = find(tensor, dim)
            if shard and shard.cut.period == shape_of(tensor)[shard.axis]:
                given.setdefault((tensor, shard.axis), (dim, shard.cut, annotation))
    return given


def _mapping(tensor: Tensor, given: _Given) -> DimsMapping:
    axes = ((tensor, axis) for axis in range(len(tensor.shape)))
    return tuple(given[axis][0] if axis in given else None for axis in axes)


def _divisions(
    answer: Answer, tensors: Mapping[Tensor, Labels], given: _Given
) -> Iterable[tuple[Compute, int, Division]]:
    unmet = dict(answer.mesh_dims)
    for (tensor, axis), (dim, cut, annotation) in given.items():
        label = tensors[tensor][axis]
        if label is None or unmet.pop(label, None) is None:
            continue
        for node, loops in answer.labelling.loops.items():
            if loop := loops.get(label):
                block, rest = divmod(cut.block * hint(loop.extent), cut.period)
                if not rest and (division := by_loop(node, loop, Cut(hint(loop.extent), block))):
                    yield node, dim, division.because(annotation)
