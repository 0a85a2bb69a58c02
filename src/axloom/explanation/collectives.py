"""Each collective of a sharding plan, with the annotation and the lines that cause it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom.explanation.source_lines import SourceLine, source_lines
from axloom.explanation.wording import counted
from axloom.ir.expr import Tensor
from axloom.ir.graph import Annotate, External, Origin, Reduce
from axloom.ir.index import hint
from axloom.sharding.partition import Partition
from axloom.sharding.placement import (
    ALL_REDUCE,
    HALO_EXCHANGE,
    PARTIAL,
    SLICE,
    Placement,
    Shard,
    route_of,
)
from axloom.sharding.steps import Move, PartitionStep, Run

_Sums: TypeAlias = dict[tuple[Tensor, int], tuple[Origin, ...]]
"""For a partial tensor and its mesh dim, the operations that left the sum unfinished."""


@dataclass(frozen=True)
class Collective:
    """One exchange among the devices along `mesh_dim`."""

    kind: str
    """`all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all` or `halo_exchange`."""
    mesh_dim: str
    bytes: int
    """The size of the tensor on one device: before or after, whichever is larger."""
    cause: str
    lines: tuple[SourceLine, ...]
    """Where the tensor is computed, then where it is needed."""
    is_backward: bool = False


@dataclass(frozen=True)
class Transfer:
    """A collective with the tensor that it moves."""

    collective: Collective
    tensor: Tensor
    before: Placement
    after: Placement


def transfers_of(partition: Partition) -> Iterator[Transfer]:
    made_at: dict[Tensor, tuple[Origin, ...]] = {}
    summed_at: _Sums = {}
    names = partition.request.names
    outputs = {each.source: names.get(t, "an output") for t, each in partition.deliveries.items()}

    def among(steps: Sequence[PartitionStep]) -> Iterator[Transfer]:
        for step in steps:
            if isinstance(step, Run):
                inherited = made_at.get(step.node.inputs[0], ()) if step.node.inputs else ()
                made_at.update(dict.fromkeys(step.node.results, step.node.origins or inherited))
                _note_sums(step, summed_at)
                yield from _folds(partition, step)
            elif step.reshard.kind != SLICE:
                tensor, dim = step.reshard.tensor, step.reshard.mesh_dim
                origins = summed_at.get((tensor, dim), made_at.get(tensor, ()))
                yield _moving(partition, step, origins, outputs)

    yield from among(partition.forward)
    for each in among(partition.backward):
        yield replace(each, collective=replace(each.collective, is_backward=True))


def _note_sums(run: Run, summed_at: _Sums) -> None:
    for dim, division in enumerate(run.divisions):
        if division.result is PARTIAL:
            terms = (tensor for tensor, role in division.operands.items() if role is PARTIAL)
            earlier = dict.fromkeys(o for t in terms for o in summed_at.get((t, dim), ()))
            origins = tuple(earlier) or run.node.origins
            summed_at.update({(result, dim): origins for result in run.node.results})


def _folds(partition: Partition, run: Run) -> Iterator[Transfer]:
    """The all-reduces that finish a reduction other than a sum, along a sharded axis."""
    node = run.node
    for dim, (name, division) in enumerate(zip(partition.request.mesh.names, run.divisions)):
        if division.folds and isinstance(node, Reduce):
            size = sum(partition.placements[t].local_bytes(t) for t in node.results)
            cause = (
                f"{_names(node.origins)} takes the {node.combiner} along an axis that "
                f"{division.annotation} cuts"
            )
            collective = Collective(ALL_REDUCE, name, size, cause, source_lines(node.origins))
            after = partition.placements[node.result]
            yield Transfer(collective, node.result, after.with_role(dim, PARTIAL), after)


def _moving(
    partition: Partition, move: Move, made_at: Sequence[Origin], outputs: Mapping[Tensor, str]
) -> Transfer:
    step = move.reshard
    tensor, dim = step.tensor, step.mesh_dim
    held, annotation = step.before[dim], partition.annotations[tensor][dim] or "an annotation"
    if held is PARTIAL:
        why = f"{_names(made_at)} sums along an axis that {annotation} cuts"
    else:
        assert isinstance(held, Shard)
        subject = partition.request.names.get(tensor) or f"the result of {_names(made_at)}"
        why = f"{annotation} cuts axis {held.axis} of {subject}"
    lines = source_lines([*made_at, *([move.origin] if move.origin else [])])
    cause = f"{why}, and {_need(move, outputs)}"
    collective = Collective(step.kind, partition.request.mesh.names[dim], step.bytes, cause, lines)
    return Transfer(collective, tensor, step.before, step.after)


def _need(move: Move, names: Mapping[Tensor, str]) -> str:
    step = move.reshard
    wanted = step.after[step.mesh_dim]
    form = f"cut along axis {wanted.axis}" if isinstance(wanted, Shard) else "whole"
    form = "with each row where its index says" if route_of(wanted) else form
    if step.kind == HALO_EXCHANGE:
        width = sum(hint(length) for _, length in step.shifts)
        form = f"with a halo of {counted(width, 'position')} from other devices"
    if move.reader is None:
        return f"{names[step.tensor]} is handed over {form}"
    if move.origin is None:
        return f"a copy needs it {form}"
    if isinstance(move.reader, External):
        return f"{move.origin.operation} runs uncompiled, on whole tensors"
    verb = "asks for" if isinstance(move.reader, Annotate) else "needs"
    return f"{move.origin.operation} {verb} it {form}"


def _names(origins: Sequence[Origin]) -> str:
    return " and ".join(dict.fromkeys(origin.operation for origin in origins)) or "a copy"
