"""The plan that `axloom.plan` gives. It only renders what the partitioner recorded."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from axloom.explanation.collectives import Collective, collectives_of
from axloom.explanation.report import format_bytes
from axloom.ir.expr import Tensor
from axloom.sharding.annotations import MeshDims
from axloom.sharding.ordering import Run
from axloom.sharding.partition import Partition
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard, local_bytes, shape_of


class Plan:
    """How a call is spread over a mesh. Print it."""

    def __init__(self, partition: Partition, simulate: Callable[..., Any]) -> None:
        self._partition, self._simulate = partition, simulate
        self._request = request = partition.request
        self._inputs = [tensor for tensor in request.graph.inputs if tensor in request.names]
        self._outputs = [tensor for tensor in request.graph.needed if tensor in request.names]

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """In the order in which they run."""
        return list(collectives_of(self._partition))

    @property
    def placements(self) -> dict[str, MeshDims]:
        """For each parameter, buffer and tensor argument, the mesh dim that cuts each axis."""
        return {
            self._request.names[tensor]: tuple(
                dims[0] if dims else None for dims in self._dims(tensor)
            )
            for tensor in self._inputs
        }

    @property
    def conflicts(self) -> list[str]:
        """Where annotations pulled different ways, and communication cost decided."""
        return list(self._partition.conflicts)

    def simulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run every device's program in this process, and return the whole result."""
        return self._simulate(*args, **kwargs)

    def __repr__(self) -> str:
        partition, mesh = self._partition, self._request.mesh
        kinds = Counter(collective.kind for collective in self.collectives)
        summary = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no collectives"
        sections = {
            "Memory a device": self._memory(),
            "Inputs": self._named(self._inputs),
            "Outputs": self._named(self._outputs),
            "Computed tensors": self._computed(),
            "Collectives": self._collectives(),
            "Conflicts, settled by communication cost": partition.conflicts,
            "Notes": partition.notes,
        }
        parts = [f"{mesh}: {mesh.size} device{'s' * (mesh.size > 1)}, {summary}"]
        for heading, rows in sections.items():
            if lines := [f"  {line}" for row in rows for line in row.splitlines()]:
                parts.append("\n".join([f"{heading}:", *lines]))
        return "\n\n".join(parts)

    def _memory(self) -> Iterator[str]:
        computed = [t for run in self._runs() for t in run.node.results if run.node.origins]
        for heading, tensors, total in (
            ("inputs", self._inputs, sum),
            ("outputs", self._outputs, sum),
            ("largest computed tensor, before fusion", computed, max),
        ):
            if tensors:
                held = total(local_bytes(t, self._placed(t)[0]) for t in tensors)
                whole = total(local_bytes(t, ()) for t in tensors)
                yield f"{heading}: {format_bytes(held)} of {format_bytes(whole)}"

    def _named(self, tensors: Sequence[Tensor]) -> list[str]:
        return _table((self._request.names[t], *self._describe(t)) for t in tensors)

    def _computed(self) -> list[str]:
        """A line of code that runs in every layer is listed once."""
        rows = Counter(
            (
                f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else "",
                origin.operation,
                *self._describe(tensor),
            )
            for run in self._runs()
            for origin in run.node.origins[:1]
            for tensor in run.node.results
            if origin.file
        )
        return _table((*row, f"x{count}" if count > 1 else "") for row, count in rows.items())

    def _collectives(self) -> Iterator[str]:
        for each, count in Counter(self.collectives).items():
            times, phase = f"{count} x " * (count > 1), ", in the backward pass" * each.is_backward
            yield f"{times}{each.kind} over {each.mesh_dim}, {format_bytes(each.bytes)}{phase}"
            yield from (f"  {line}" for line in (each.cause, *each.lines))

    def _runs(self) -> Iterator[Run]:
        steps = (*self._partition.forward, *self._partition.backward)
        return (step for step in steps if isinstance(step, Run))

    def _placed(self, tensor: Tensor) -> tuple[Placement, tuple[str, ...]]:
        """With the annotation behind each role."""
        if delivery := self._partition.deliveries.get(tensor):
            return delivery.placement, delivery.annotations
        return self._partition.placements[tensor], self._partition.annotations[tensor]

    def _describe(self, tensor: Tensor) -> tuple[str, str, str]:
        """Its shape, its placement, and the annotations behind that."""
        placement, annotations = self._placed(tensor)
        axes = ", ".join(" x ".join(dims) or "None" for dims in self._dims(tensor))
        partial = [n for n, role in zip(self._request.mesh.names, placement) if role is PARTIAL]
        where = f"({axes})" + (f" partial over {', '.join(partial)}" if partial else "")
        sources = dict.fromkeys(
            why for why, role in zip(annotations, placement) if role is not REPLICATED
        )
        shape = f"{tensor.dtype}{list(shape_of(tensor))}"
        return shape, where, f"from {', '.join(sources)}" if sources else "replicated"

    def _dims(self, tensor: Tensor) -> list[list[str]]:
        named = list(zip(self._request.mesh.names, self._placed(tensor)[0]))
        return [
            [name for name, role in named if isinstance(role, Shard) and role.axis == axis]
            for axis in range(len(tensor.shape))
        ]


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in listed]
