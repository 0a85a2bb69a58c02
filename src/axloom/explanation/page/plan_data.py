"""A plan as the page's data. What every layer has is listed once, with a count."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from axloom.explanation.collectives import Collective, transfers_of
from axloom.explanation.page.document import Data
from axloom.explanation.page.sources import Sources
from axloom.explanation.placed_tensors import PlacedTensor, PlacedTensors, placed
from axloom.explanation.short_names import short_name
from axloom.explanation.source_lines import source_lines
from axloom.sharding.partition import Partition
from axloom.sharding.placement import Role, Shard

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)|(?<=^output )\d+$")
"""In a parameter's name; or in an output's, since each layer may return its keys and values."""


def plan_data(partition: Partition, tensors: PlacedTensors) -> Data:
    sources, mesh = Sources(), partition.request.mesh
    computed = [
        {
            "name": short_name(origin.operation),
            "count": count,
            "lines": sources.numbers(source_lines([origin])),
            "tensor": _tensor(tensor),
            "isBackward": is_backward,
        }
        for is_backward, made in ((False, tensors.forward), (True, tensors.backward))
        for (origin, tensor), count in Counter(made).items()
        if origin.file
    ]
    return {
        "name": repr(mesh),
        "mesh": [{"name": name, "size": size} for name, size in zip(mesh.names, mesh.shape)],
        "memory": [
            {"of": of, "held": held, "whole": whole} for of, held, whole in tensors.memory()
        ],
        "inputs": list(_named(tensors.inputs)),
        "outputs": list(_named(tensors.outputs)),
        "computed": computed,
        "collectives": list(_collectives(partition, sources)),
        "conflicts": partition.conflicts,
        "notes": partition.notes,
        "source": sources.data(),
    }


def _collectives(partition: Partition, sources: Sources) -> Iterator[Data]:
    mesh = partition.request.mesh
    alike: dict[tuple[Collective, PlacedTensor, PlacedTensor], list[str]] = defaultdict(list)
    for each in transfers_of(partition):
        cause = each.collective.cause
        in_any_layer = replace(each.collective, cause=_LAYER_NUMBER.sub("*", cause))
        before, after = (placed(each.tensor, mesh, form) for form in (each.before, each.after))
        alike[in_any_layer, before, after].append(cause)
    for (collective, before, after), causes in alike.items():
        yield {
            "kind": collective.kind,
            "dim": mesh.names.index(collective.mesh_dim),
            "bytes": collective.bytes,
            "cause": collective.cause if len(set(causes)) > 1 else causes[0],
            "isBackward": collective.is_backward,
            "count": len(causes),
            "lines": sources.numbers(collective.lines),
            "before": _tensor(before),
            "after": _tensor(after),
        }


def _named(tensors: Sequence[tuple[str, PlacedTensor]]) -> Iterator[Data]:
    """`layers.0.weight` and `layers.1.weight` are one `layers.*.weight`, if they lie alike."""
    alike: dict[tuple[str, PlacedTensor], list[str]] = defaultdict(list)
    for name, tensor in tensors:
        alike[_LAYER_NUMBER.sub("*", name), tensor].append(name)
    for (glob, tensor), names in alike.items():
        name = glob if len(names) > 1 else names[0]
        yield {
            "name": name,
            "count": len(names),
            "names": names,
            "lines": [],
            "tensor": _tensor(tensor),
        }


def _tensor(tensor: PlacedTensor) -> Data:
    return {
        "type": tensor.type_text,
        "shape": tensor.shape,
        "itemBytes": tensor.dtype.itemsize,
        "placement": tensor.placement_text,
        "roles": list(map(_role, tensor.placement)),
        "annotations": tensor.annotations,
        "held": tensor.local_bytes,
        "whole": tensor.whole_bytes,
    }


def _role(role: Role) -> Data:
    if not isinstance(role, Shard):
        return {"kind": role.name.lower()}
    return {"kind": "cut", "axis": role.axis, "period": role.cut.period, "block": role.cut.block}
