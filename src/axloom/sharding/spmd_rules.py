"""The SPMD rule of one operator: from some tensors' mesh dims, those that all must have.

    ik, kj -> ij      given a = (None, 0), b = (None, 1)
                      gives a = (None, 0), b = (0, 1), out = (None, 1), partial over 0

A *mapping* gives each axis of a tensor the number of the mesh dim that cuts it, or None.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.errors import ShardingError
from axloom.ir.expr import Tensor
from axloom.sharding.labels import AxisLabels, Labelling

DimsMapping: TypeAlias = tuple[int | None, ...]


class RuleConflict(ShardingError):
    """The given mappings admit no answer without communication."""

    def __init__(self, kind: str, mesh_dims: Iterable[int]) -> None:
        super().__init__(kind)
        self.kind, self.mesh_dims = kind, tuple(mesh_dims)


@dataclass(frozen=True)
class Answer:
    mesh_dims: Mapping[int, int]
    """By label."""
    labelling: Labelling

    def mapping(self, tensor: Tensor) -> DimsMapping:
        """Of an input or an output."""
        labels = self.labelling.outputs.get(tensor) or self.labelling.inputs.get(tensor, ())
        return tuple(None if label is None else self.mesh_dims.get(label) for label in labels)

    def partial(self, output: Tensor) -> list[int]:
        """The mesh dims over which `output` must still be reduced."""
        missing = self.labelling.folded.difference(self.labelling.outputs[output])
        return sorted(dim for label, dim in self.mesh_dims.items() if label in missing)


def forward(rule: Labelling, inputs: Sequence[DimsMapping], mesh: Sequence[int]) -> Answer:
    """`inputs` follows the operator's inputs, and `mesh` is the mesh's shape."""
    wanted = _merged(rule.inputs, inputs, "input")
    rows = [dim for label, dim in wanted.items() if label in rule.looked_up]
    if rule.looked_up and len(set(wanted.values())) < len(wanted):
        raise RuleConflict("mesh_dim_conflict", _repeated(list(wanted.values())))
    if rows and not rule.is_plain_gather:
        raise RuleConflict("padding_with_sharded_rows", rows)
    if rule.is_contraction:  # Batch axes, rows, columns; a partial result is the last choice.
        kept = [label for labels in rule.outputs.values() for label in labels]
        wanted = {k: wanted[k] for k in (*kept, *wanted) if k is not None and k in wanted}
    return _settled(rule, wanted, mesh)


def reverse(rule: Labelling, outputs: Sequence[DimsMapping], mesh: Sequence[int]) -> Answer:
    return _settled(rule, _merged(rule.outputs, outputs, "output"), mesh)


def _merged(
    tensors: Mapping[Tensor, AxisLabels], mappings: Sequence[DimsMapping], role: str
) -> dict[int, int]:
    """Each label's mesh dim, in the order in which they were seen."""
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


def _settled(rule: Labelling, wanted: Mapping[int, int], mesh: Sequence[int]) -> Answer:
    winners: dict[int, int] = {}
    for label, dim in wanted.items():
        winners.setdefault(dim, label)
    mesh_dims = {
        label: dim
        for dim, label in winners.items()
        if label not in rule.whole and rule.grains.get(label, 0) % mesh[dim] == 0
    }
    return Answer(mesh_dims, rule)


def _repeated(dims: Sequence[int]) -> list[int]:
    return sorted({dim for dim in dims if dims.count(dim) > 1})
