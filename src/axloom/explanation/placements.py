"""The tensors of a partition in the user's terms: where each lies, and which annotation says so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from axloom.explanation.source_lines import SourceLine, source_lines
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Annotate, External, Origin, Reduce
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Move, Partition, PartitionStep, Run
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Placement,
    Shard,
    local_bytes,
    shape_of,
    with_role,
)
from axloom.sharding.reshards import ALL_REDUCE, SLICE


@dataclass(frozen=True)
class PlacedTensor:
    """Equal for the same tensor of two layers."""

    dtype: DType
    shape: tuple[int, ...]
    mesh: Mesh
    placement: Placement
    annotations: tuple[str, ...]
    """Those behind its cuts and partial sums."""
    local_bytes: int
    whole_bytes: int

    @property
    def mesh_dims(self) -> list[list[str]]:
        """Those that cut each axis."""
        named = list(zip(self.mesh.names, self.placement))
        return [
            [name for name, role in named if isinstance(role, Shard) and role.axis == axis]
            for axis in range(len(self.shape))
        ]

    @property
    def type_text(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def placement_text(self) -> str:
        axes = ", ".join(" x ".join(dims) or "None" for dims in self.mesh_dims)
        partial = [name for name, role in zip(self.mesh.names, self.placement) if role is PARTIAL]
        return f"({axes})" + (f" partial over {', '.join(partial)}" if partial else "")


@dataclass(frozen=True)
class PlacedTensors:
    inputs: list[tuple[str, PlacedTensor]]
    outputs: list[tuple[str, PlacedTensor]]
    forward: list[tuple[Origin, PlacedTensor]]
    backward: list[tuple[Origin, PlacedTensor]]

    @property
    def computed(self) -> list[tuple[Origin, PlacedTensor]]:
        return self.forward + self.backward

    def memory(self) -> Iterator[tuple[str, int, int]]:
        """Of what, the bytes on a device, and the bytes if nothing were cut."""
        for heading, tensors, total in (
            ("inputs", [tensor for _, tensor in self.inputs], sum),
            ("outputs", [tensor for _, tensor in self.outputs], sum),
            ("largest computed tensor, before fusion", [t for _, t in self.computed], max),
        ):
            if tensors:
                held = total(tensor.local_bytes for tensor in tensors)
                yield heading, held, total(tensor.whole_bytes for tensor in tensors)


def placed_tensors(partition: Partition) -> PlacedTensors:
    graph, names = partition.request.graph, partition.request.names

    def computed(steps: Sequence[PartitionStep]) -> list[tuple[Origin, PlacedTensor]]:
        nodes = (step.node for step in steps if isinstance(step, Run) and step.node.origins)
        return [(node.origins[0], _as_held(partition, t)) for node in nodes for t in node.results]

    return PlacedTensors(
        [(names[t], _as_held(partition, t)) for t in graph.inputs if t in names],
        [(names[t], _as_held(partition, t)) for t in graph.needed if t in names],
        computed(partition.forward),
        computed(partition.backward),
    )


def placed(
    tensor: Tensor, mesh: Mesh, placement: Placement, annotations: tuple[str, ...] = ()
) -> PlacedTensor:
    """`annotations` has one for each mesh dim."""
    behind = (why for why, role in zip(annotations, placement) if role is not REPLICATED)
    sizes = local_bytes(tensor, placement), local_bytes(tensor, ())
    distinct = tuple(dict.fromkeys(behind))
    return PlacedTensor(tensor.dtype, shape_of(tensor), mesh, placement, distinct, *sizes)


def _as_held(partition: Partition, tensor: Tensor) -> PlacedTensor:
    mesh = partition.request.mesh
    if delivery := partition.deliveries.get(tensor):
        return placed(tensor, mesh, delivery.placement, delivery.annotations)
    return placed(tensor, mesh, partition.placements[tensor], partition.annotations[tensor])


@dataclass(frozen=True)
class Collective:
    """One exchange among the devices along `mesh_dim`."""

    kind: str
    """`all_reduce`, `all_gather`, `reduce_scatter` or `all_to_all`."""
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
    names = partition.request.names
    outputs = {each.source: names.get(t, "an output") for t, each in partition.deliveries.items()}

    def among(steps: Sequence[PartitionStep]) -> Iterator[Transfer]:
        for step in steps:
            if isinstance(step, Run):
                inherited = made_at.get(step.node.inputs[0], ()) if step.node.inputs else ()
                made_at.update(dict.fromkeys(step.node.results, step.node.origins or inherited))
                yield from _folds(partition, step)
            elif step.reshard.kind != SLICE:
                yield _moving(partition, step, made_at.get(step.reshard.tensor, ()), outputs)

    yield from among(partition.forward)
    for each in among(partition.backward):
        yield replace(each, collective=replace(each.collective, is_backward=True))


def _folds(partition: Partition, run: Run) -> Iterator[Transfer]:
    node = run.node
    for dim, (name, division) in enumerate(zip(partition.request.mesh.names, run.divisions)):
        if division.folds and isinstance(node, Reduce):
            size = sum(local_bytes(t, partition.placements[t]) for t in node.results)
            cause = (
                f"{_names(node.origins)} takes the {node.combiner} along an axis that "
                f"{division.annotation} cuts"
            )
            collective = Collective(ALL_REDUCE, name, size, cause, source_lines(node.origins))
            after = partition.placements[node.result]
            yield Transfer(collective, node.result, with_role(after, dim, PARTIAL), after)


def _moving(
    partition: Partition, move: Move, made_at: Sequence[Origin], outputs: Mapping[Tensor, str]
) -> Transfer:
    step = move.reshard
    tensor, dim = step.tensor, step.mesh_dim
    held, annotation = step.before[dim], partition.annotations[tensor][dim] or "an annotation"
    if held is PARTIAL:
        made_at = partition.summed_at[tensor, dim]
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
    if move.origin is None:
        return f"{names[step.tensor]} is handed over {form}"
    if isinstance(move.reader, External):
        return f"{move.origin.operation} runs uncompiled, on whole tensors"
    verb = "asks for" if isinstance(move.reader, Annotate) else "needs"
    return f"{move.origin.operation} {verb} it {form}"


def _names(origins: Sequence[Origin]) -> str:
    return " and ".join(dict.fromkeys(origin.operation for origin in origins)) or "a copy"
