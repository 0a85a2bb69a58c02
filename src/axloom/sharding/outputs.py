"""How a graph's outputs are handed over: sharded where a DTensor can hold them so."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from axloom.ir.axes import point_of
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, External, Map
from axloom.sharding.annotations import Pin
from axloom.sharding.holdings import Holdings
from axloom.sharding.placement import REPLICATED, Placement, Role, Shard, is_chunked


@dataclass(frozen=True)
class Delivery:
    source: Tensor
    """What the output is a copy of."""
    placement: Placement
    annotations: tuple[str, ...]
    is_pinned: bool


def sources_of(
    outputs: Iterable[Tensor], nodes: Sequence[Compute | External]
) -> dict[Tensor, Tensor]:
    """Front ends copy each output. Looking through that lets it be placed as its source ends up."""
    originals: dict[Tensor, Tensor] = {}
    for node in nodes:
        if type(node) is Map and isinstance(read := node.body, Read):
            is_copy = read.tensor.shape == node.result.shape and read.at == point_of(node.axes)
            if is_copy:
                originals[node.result] = originals.get(read.tensor, read.tensor)
    return {output: originals.get(output, output) for output in outputs}


def delivery(source: Tensor, pin: Pin | None, holdings: Holdings) -> Delivery:
    if pin:
        return Delivery(source, pin.placement, pin.annotations, is_pinned=True)
    roles: list[Role] = []
    annotations = []
    for dim, devices in enumerate(holdings.mesh.shape):
        shard, annotation = holdings.expectation(source, dim)
        taken = [role.axis for role in roles if isinstance(role, Shard)]
        if shard and shard.axis not in taken and is_chunked(shard, source, devices):
            roles.append(shard)
        else:
            roles.append(REPLICATED)
        annotations.append(annotation)
    return Delivery(source, tuple(roles), tuple(annotations), is_pinned=False)
