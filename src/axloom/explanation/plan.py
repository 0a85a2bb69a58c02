"""The `Plan` that `axloom.plan` returns. It presents where each tensor lies, as the partitioner
recorded it, and which of the user's annotations put it there."""

from __future__ import annotations

import functools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from axloom.explanation.collectives import Collective, transfers_of
from axloom.explanation.page import Data, Sources, framed, html_page
from axloom.explanation.source_lines import source_lines
from axloom.explanation.wording import counted, format_bytes, format_seconds, short_name
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Origin
from axloom.ir.index import hint
from axloom.sharding.annotations import MeshDims
from axloom.sharding.cuts import AnyCut, Halo, Routed, Segments
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Partition
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Role, Shard, shape_of
from axloom.sharding.prediction import Prediction, predict
from axloom.sharding.search.recipes import Recipe, Recipes, recipes_for
from axloom.sharding.steps import PartitionStep, Run


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor's type and placement. The same tensor of two identical layers compares equal."""

    dtype: DType
    shape: tuple[int, ...]
    mesh: Mesh
    placement: Placement
    annotations: tuple[str, ...]
    """The user's annotations that cause it to be sharded or partial."""
    local_bytes: int
    whole_bytes: int

    @property
    def mesh_dims(self) -> list[list[str]]:
        """For each axis, the mesh dims that shard it."""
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
        manners = {
            name: name + _manner(role.cut, self.shape[role.axis])
            for name, role in zip(self.mesh.names, self.placement)
            if isinstance(role, Shard)
        }
        axes = ", ".join(" x ".join(manners[d] for d in dims) or "None" for dims in self.mesh_dims)
        partial = [name for name, role in zip(self.mesh.names, self.placement) if role is PARTIAL]
        return f"({axes})" + (f" partial over {', '.join(partial)}" if partial else "")


def _manner(cut: AnyCut, extent: int) -> str:
    """How an axis is cut, unless each device has one block of it."""
    if isinstance(cut, Halo):
        return " with a halo"
    if isinstance(cut, Routed):
        return " by its indices"
    if isinstance(cut, Segments):
        return f" by segments {'+'.join(map(str, cut.lengths))}"
    period = hint(cut.period)
    return f" by segments {extent // period}x{period}" if period < extent else ""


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
        """For each kind of tensor: a heading, the bytes on one device, and the bytes unsharded."""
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
    """`annotations` names, for each mesh dim, the annotation that decided the tensor's role."""
    behind = (why for why, role in zip(annotations, placement) if role is not REPLICATED)
    sizes = placement.local_bytes(tensor), Placement().local_bytes(tensor)
    distinct = tuple(dict.fromkeys(behind))
    return PlacedTensor(tensor.dtype, shape_of(tensor), mesh, placement, distinct, *sizes)


def _as_held(partition: Partition, tensor: Tensor) -> PlacedTensor:
    mesh = partition.request.mesh
    if delivery := partition.deliveries.get(tensor):
        return placed(tensor, mesh, delivery.placement, delivery.annotations)
    return placed(tensor, mesh, partition.placements[tensor], partition.annotations[tensor])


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
        """The collectives, in the order in which they run.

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
        """The places where annotations conflicted, and the cost of communication decided.

        >>> crossed, squares = {"a": ("data", None), "b": (None, "data")}, np.ones((2, 8, 8))
        >>> added = axloom.plan(lambda a, b: a + b, *squares, mesh=mesh, shardings=crossed)
        >>> print(added.conflicts[0])
        mesh_dim_reused: "data" (from "a") reaches axis 0 and "data" (from "b") reaches axis 1 ...
        """
        return list(self._partition.conflicts)

    @functools.cached_property
    def predicted(self) -> Prediction:
        """The `seconds` that a call takes, the bytes of `memory` on a device, and those `sent`.

        >>> plan.predicted.sent
        24
        """
        return predict(self._partition)

    @property
    def recipe(self) -> Recipe | None:
        """For a plan that the search found, keyword arguments that are checked to reproduce it.

        >>> found = axloom.plan(np.exp, np.ones((8, 2)), mesh=mesh, shardings="auto")
        >>> found.recipe
        {'shardings': {'x': ('data', None)}}
        """
        return self._recipes.exact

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
        Path(path).write_bytes(self._page.encode())

    def _repr_html_(self) -> str:
        return framed(self._page)

    @functools.cached_property
    def _page(self) -> str:
        return html_page(
            "plan", plan_data(self._partition, self._tensors) | {"overview": self._overview}
        )

    @functools.cached_property
    def _tensors(self) -> PlacedTensors:
        return placed_tensors(self._partition)

    @functools.cached_property
    def _recipes(self) -> Recipes:
        is_found = self._partition.request.goal.is_automatic
        return recipes_for(self._partition, self.predicted) if is_found else Recipes()

    @property
    def _overview(self) -> dict[str, list[str]]:
        """The first sections of the text, which the page has among its notes."""
        time, sent = format_seconds(self.predicted.seconds), format_bytes(self.predicted.sent)
        figures = f"{time} a call, {format_bytes(self.predicted.memory)} of memory, {sent} sent"
        recipes = self._recipes
        return {
            "Predicted for a device": [figures],
            "Reproduced by": _as_code(recipes.exact),
            f"Without the search, {recipes.slowdown:.1%} slower": _as_code(recipes.by_hand),
        }

    def __repr__(self) -> str:
        partition, tensors, mesh = self._partition, self._tensors, self._partition.request.mesh
        kinds = Counter(collective.kind for collective in self.collectives)
        summary = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no collectives"
        sections = {
            **self._overview,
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
            (f"{os.path.basename(at.file)}:{at.line}", short_name(at.operation), *_columns(tensor))
            for at, tensor in self._tensors.computed
            if at.file
        )
        return _table((*row, f"x{count}" if count > 1 else "") for row, count in rows.items())

    def _collectives(self) -> Iterator[str]:
        for each, count in Counter(self.collectives).items():
            times, phase = f"{count} x " * (count > 1), ", in the backward pass" * each.is_backward
            yield f"{times}{each.kind} over {each.mesh_dim}, {format_bytes(each.bytes)}{phase}"
            yield from (f"  {line}" for line in (each.cause, *each.lines))


def _as_code(recipe: Recipe | None) -> list[str]:
    def literal(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            rows = "".join(f"\n    {literal(key)}: {literal(each)}," for key, each in value.items())
            return f"{{{rows}\n}}" if rows else "{}"
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        return "None" if value is None else f"{value:_}"

    return (
        [",\n".join(f"{name}={literal(each)}" for name, each in recipe.items())] if recipe else []
    )


def _columns(tensor: PlacedTensor) -> tuple[str, str, str]:
    why = f"from {', '.join(tensor.annotations)}" if tensor.annotations else "replicated"
    return tensor.type_text, tensor.placement_text, why


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in listed]


_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)|(?<=^output )\d+$")
"""Matches a layer's number in a parameter's name, or in an output's: each layer may return its own
keys and values."""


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
        "memory": [dict(zip(("of", "held", "whole"), row)) for row in tensors.memory()],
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
    """Groups `layers.0.weight` and `layers.1.weight` as `layers.*.weight`, if placed alike."""
    alike: dict[tuple[str, PlacedTensor], list[str]] = defaultdict(list)
    for name, tensor in tensors:
        alike[_LAYER_NUMBER.sub("*", name), tensor].append(name)
    for (glob, tensor), names in alike.items():
        name, count = glob if len(names) > 1 else names[0], len(names)
        yield {"name": name, "count": count, "names": names, "lines": [], "tensor": _tensor(tensor)}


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
    period, block = hint(role.cut.period), hint(role.cut.block)
    data: Data = {"kind": "cut", "axis": role.axis, "period": period, "block": block}
    if isinstance(role.cut, Halo | Segments):
        devices = role.cut.devices if isinstance(role.cut, Segments) else len(role.cut.windows)
        data["ranges"] = [role.cut.ranges(period, device) for device in range(devices)]
    return data
