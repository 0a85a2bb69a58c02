"""Annotations that pull different ways, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from axloom.errors import ShardingError
from axloom.ir.expr import Tensor
from axloom.ir.graph import Origin
from axloom.sharding.mesh import Mesh
from axloom.sharding.propagation import Conflict
from axloom.sharding.rules import RuleConflict


class Conflicts:
    """Under `strict` the first is an error. Otherwise each line of code is reported once."""

    def __init__(self, mesh: Mesh, strict: bool) -> None:
        self._names, self._strict = mesh.names, strict
        self._counts: Counter[str] = Counter()

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(m if n == 1 else f"{m}  ({n} times)" for m, n in self._counts.items())

    def in_propagation(
        self, conflict: Conflict, names: Mapping[Tensor, str], origin: Origin | None
    ) -> None:
        subject = names.get(conflict.tensor) or (
            f"the result of {origin.operation}" if origin else "an unnamed tensor"
        )
        dims = [f'"{self._names[s.mesh_dim]}" (from {s.annotation})' for s in conflict.sources]
        if conflict.kind == "tie":
            text = f"{' and '.join(dims)} have equal claims to axis {conflict.axes[0]}"
        else:
            text = " and ".join(f"{dim} reaches axis {k}" for dim, k in zip(dims, conflict.axes))
        self._add(conflict.kind, f"{text} of {subject}", origin)

    def in_rule(self, conflict: RuleConflict, origin: Origin) -> None:
        dims = " and ".join(f'"{self._names[dim]}"' for dim in conflict.mesh_dims)
        if conflict.kind == "axis_conflict":
            self._add(conflict.kind, f"{dims} cut the same axis of {origin.operation}", origin)
        elif conflict.kind == "mesh_dim_conflict":
            self._add(conflict.kind, f"{dims} cuts two axes of {origin.operation}", origin)

    def _add(self, kind: str, text: str, origin: Origin | None) -> None:
        where = f"\n{origin.quoted}" if origin and origin.file else ""
        message = f"{kind}: {text}.{where}"
        if self._strict:
            raise ShardingError(
                f"{message}\nAnnotate that tensor with axloom.shard, or drop one annotation. "
                'Without the option "strict", what communicates least is chosen.'
            )
        self._counts[message] += 1
