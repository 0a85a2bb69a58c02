"""The tensors of a partition in the user's terms: where each lies, and which annotation says so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Origin
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Partition, PartitionStep, Run
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard, local_bytes, shape_of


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
