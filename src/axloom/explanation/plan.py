"""The plan that `axloom.plan` gives. It only renders what the partitioner recorded."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from axloom.explanation.page import Data, Sources, framed, html_page, save_page
from axloom.explanation.placements import (
    Collective,
    PlacedTensor,
    PlacedTensors,
    placed,
    placed_tensors,
    transfers_of,
)
from axloom.explanation.source_lines import source_lines
from axloom.explanation.wording import counted, format_bytes, short_name
from axloom.sharding.annotations import MeshDims
from axloom.sharding.partition import Partition
from axloom.sharding.placement import Role, Shard


class Plan:
    """How a call is spread over a mesh. Print it, `save` it as a page, or show it in Jupyter.

    >>> import axloom, numpy as np
    >>> def totals(x):
    ...     return x.sum(axis=0)
    >>> mesh, rows = axloom.Mesh(data=4), {"x": ("data", None)}
    >>> plan = axloom.plan(totals, np.ones((8, 2)), mesh=mesh, shardings=rows)
    >>> str(plan).splitlines()[0]
    'Mesh(data=4): 4 devices, 1 all_reduce'
    """

    def __init__(self, partition: Partition, simulate: Callable[..., Any]) -> None:
        self._partition, self._simulate = partition, simulate

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """In the order in which they run.

        >>> [(collective.kind, collective.mesh_dim) for collective in plan.collectives]
        [('all_reduce', 'data')]
        """
        return [transfer.collective for transfer in transfers_of(self._partition)]

    @property
    def placements(self) -> dict[str, MeshDims]:
        """For each parameter, buffer and tensor argument, the mesh dim that cuts each axis.

        >>> plan.placements
        {'x': ('data', None)}
        """
        return {
            name: tuple(dims[0] if dims else None for dims in tensor.mesh_dims)
            for name, tensor in self._tensors.inputs
        }

    @property
    def conflicts(self) -> list[str]:
        """Where annotations pulled different ways, and communication cost decided.

        >>> crossed, squares = {"a": ("data", None), "b": (None, "data")}, np.ones((2, 8, 8))
        >>> added = axloom.plan(lambda a, b: a + b, *squares, mesh=mesh, shardings=crossed)
        >>> print(added.conflicts[0])
        mesh_dim_reused: "data" (from "a") reaches axis 0 and "data" (from "b") reaches axis 1 ...
        """
        return list(self._partition.conflicts)

    def simulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run every device's program in this process, and return the whole result.

        >>> plan.simulate(np.ones((8, 2)))
        array([8., 8.])
        """
        return self._simulate(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one HTML page, which holds the source that it shows and needs no network.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     plan.save(f"{folder}/plan.html")
        """
        save_page(self._page, path)

    def _repr_html_(self) -> str:
        return framed(self._page)

    @functools.cached_property
    def _page(self) -> str:
        return html_page("plan", plan_data(self._partition, self._tensors))

    @functools.cached_property
    def _tensors(self) -> PlacedTensors:
        return placed_tensors(self._partition)

    def __repr__(self) -> str:
        partition, tensors, mesh = self._partition, self._tensors, self._partition.request.mesh
        kinds = Counter(collective.kind for collective in self.collectives)
        summary = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no collectives"
        sections = {
            "Memory a device": (
                f"{heading}: {format_bytes(held)} of {format_bytes(whole)}"
                for heading, held, whole in tensors.memory()
            ),
            "Inputs": _table((name, *_columns(tensor)) for name, tensor in tensors.inputs),
            "Outputs": _table((name, *_columns(tensor)) for name, tensor in tensors.outputs),
            "Computed tensors": self._computed(),
            "Collectives": self._collectives(),
            "Conflicts, settled by communication cost": partition.conflicts,
            "Notes": partition.notes,
        }
        parts = [f"{mesh}: {counted(mesh.size, 'device')}, {summary}"]
        for heading, rows in sections.items():
            if lines := [f"  {line}" for row in rows for line in row.splitlines()]:
                parts.append("\n".join([f"{heading}:", *lines]))
        return "\n\n".join(parts)

    def _computed(self) -> list[str]:
        """A line of code that runs in every layer is listed once."""
        rows = Counter(
            (
                f"{os.path.basename(origin.file)}:{origin.line}",
                short_name(origin.operation),
                *_columns(tensor),
            )
            for origin, tensor in self._tensors.computed
            if origin.file
        )
        return _table((*row, f"x{count}" if count > 1 else "") for row, count in rows.items())

    def _collectives(self) -> Iterator[str]:
        for each, count in Counter(self.collectives).items():
            times, phase = f"{count} x " * (count > 1), ", in the backward pass" * each.is_backward
            yield f"{times}{each.kind} over {each.mesh_dim}, {format_bytes(each.bytes)}{phase}"
            yield from (f"  {line}" for line in (each.cause, *each.lines))


def _columns(tensor: PlacedTensor) -> tuple[str, str, str]:
    why = f"from {', '.join(tensor.annotations)}" if tensor.annotations else "replicated"
    return tensor.type_text, tensor.placement_text, why


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in listed]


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
