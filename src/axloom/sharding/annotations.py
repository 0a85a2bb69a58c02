"""What the user asked for: globs over the names of inputs, and `axloom.shard` in the code."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from axloom.errors import ShardingError
from axloom.sharding.cuts import Cut
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import REPLICATED, Placement, Role, Shard

MeshDims: TypeAlias = tuple[str | None, ...]
"""For each axis of a tensor, the name of the mesh dim that cuts it."""


AUTO = "auto"
RESULT = "()"
"""After a module's name, or a glob over modules, it stands for what the module returns."""


@dataclass(frozen=True)
class Goal:
    """What a plan must achieve, beyond its annotations."""

    is_automatic: bool = False
    """Whether the search decides all that no annotation does."""
    memory: int | None = None
    """The bytes that a device may use."""
    must_fit: bool = True
    """Whether a plan that needs more is an error. It is not, once a model's state is placed."""


@dataclass(frozen=True)
class Pin:
    """A placement that the partitioner must keep."""

    placement: Placement
    annotations: tuple[str, ...]
    """For each mesh dim, the annotation that asked for its role."""
    notes: tuple[str, ...] = ()
    """Messages about cuts that were asked for but cannot be made."""
    is_open: bool = False
    """Whether it says only which axes are cut, as an annotation does, and not where."""

    @staticmethod
    def replicated(mesh: Mesh) -> Pin:
        return Pin(Placement(REPLICATED for _ in mesh.shape), ("",) * len(mesh.shape))


def parse_shardings(given: Any, memory: Any = None) -> tuple[dict[str, MeshDims], Goal]:
    """The globs, without the one that leaves the rest to the search."""
    if isinstance(given, str) and given == AUTO:
        given = {"*": AUTO}
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f'shardings takes "auto", or a dict from name globs to mesh dims, not {given!r}'
        )
    globs = {}
    for glob, dims in (given or {}).items():
        if not isinstance(glob, str):
            raise TypeError(f"a key of shardings must be a glob over names, not {glob!r}")
        if isinstance(dims, tuple | list):
            globs[glob] = tuple(dims)
        elif not (isinstance(dims, str) and (glob, dims) == ("*", AUTO)):
            raise ShardingError(
                f"shardings[{glob!r}] is {dims!r}. It takes a tuple with a mesh dim or None for "
                'each axis, such as ("model", None). Only "*" may be "auto".'
            )
    return globs, Goal(len(globs) < len(given or {}), None if memory is None else _bytes(memory))


def _bytes(memory: Any) -> int:
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"memory takes a number of bytes, such as 16 * 2**30, not {memory!r}")
    if not 1 <= float(memory) < math.inf:
        raise ShardingError(f"memory takes a positive number of bytes, not {memory!r}")
    return int(float(memory))


def require_matches(shardings: Mapping[str, MeshDims], names: Collection[str]) -> None:
    for glob in shardings:
        if not any(_matches(name, glob) for name in names):
            near = ", ".join(_near(glob, names)) or "none"
            kind = "submodule" if glob.endswith(RESULT) else "parameter, buffer or tensor argument"
            raise ShardingError(
                f"shardings[{glob!r}] matches no {kind}.\nThe nearest names are: {near}"
            )


def pin_by_name(
    shardings: Mapping[str, MeshDims], names: Sequence[str], shape: Sequence[int], mesh: Mesh
) -> Pin | None:
    """The pin that the globs give one tensor. A tied weight has several `names`."""
    if not (found := glob_for(shardings, names)):
        return None
    glob, name = found
    return pin(shardings[glob], shape, mesh, name, f'"{glob}"', f"  shardings[{glob!r}]")


def glob_for(shardings: Mapping[str, MeshDims], names: Sequence[str]) -> tuple[str, str] | None:
    """The first glob that matches one of `names`, and that name. Any others must agree with it."""
    found = [(glob, name) for glob in shardings for name in names if _matches(name, glob)]
    if not found:
        return None
    (glob, name), *others = found
    for other, _ in others:
        if shardings[other] != shardings[glob]:
            raise ShardingError(
                f"{glob!r} and {other!r} both match {' = '.join(names)}, but ask for "
                f"{shardings[glob]} and {shardings[other]}. Make one of the globs narrower."
            )
    return glob, name


def pin(
    dims: MeshDims, shape: Sequence[int], mesh: Mesh, subject: str, annotation: str, where: str
) -> Pin:
    """`subject` names the tensor, and `where` is the user's line, for errors."""
    if problem := fault_in(dims, len(shape), subject):
        raise ShardingError(f"{problem[0]}\n{where}\n{problem[1]}")
    for name in dims:
        if name is not None and name not in mesh.names:
            raise ShardingError(f'the mesh has no dim "{name}".\n{where}\nIt is {mesh}.')
    roles: list[Role] = []
    notes = []
    for name, devices in zip(mesh.names, mesh.shape):
        axis = dims.index(name) if name in dims and devices > 1 else None
        if axis is not None and shape[axis] < devices:
            notes.append(
                f"axis {axis} of {subject} is not cut by {name}: it is {shape[axis]} long, "
                f"and there are {devices} devices."
            )
            axis = None
        roles.append(REPLICATED if axis is None else Shard(axis, Cut.chunks(shape[axis], devices)))
    return Pin(Placement(roles), (annotation,) * len(roles), tuple(notes), is_open=True)


def fault_in(dims: Sequence[Any], rank: int, subject: str) -> tuple[str, str] | None:
    """What is wrong with an annotation on any mesh, and what to do about it."""
    advice = "Give the name of a mesh dim, or None, for each axis."
    for axis, name in enumerate(dims):
        if not isinstance(name, str | None):
            return f"{name!r} is given for axis {axis} of {subject}.", advice
        if name is not None and name in dims[:axis]:
            return (
                f'mesh dim "{name}" is used for both axis {dims.index(name)} and axis {axis} '
                f"of {subject}.",
                "A mesh dim can cut one axis. Pass None for the other.",
            )
    if len(dims) != rank:
        entries = "1 entry" if len(dims) == 1 else f"{len(dims)} entries"
        return f"{subject} has rank {rank}, but its annotation has {entries}.", advice
    return None


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _near(glob: str, names: Collection[str]) -> list[str]:
    """Names that the user may have meant. Only their ends count, as globs often omit the start."""
    if inside := [name for name in names if _matches(name, f"{glob}.*")]:  # It names a module.
        return inside[:3]
    literal = glob.strip("*.")
    parts = literal.count(".") + 1
    by_end: dict[str, str] = {}
    for name in names:
        by_end.setdefault(".".join(name.split(".")[-parts:]), name)
    return [by_end[end] for end in difflib.get_close_matches(literal, by_end, n=3, cutoff=0.3)]
