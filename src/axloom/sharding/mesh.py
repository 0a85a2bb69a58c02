"""A grid of devices."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, TypeAlias

from axloom.errors import ShardingError

Coordinates: TypeAlias = tuple[int, ...]


class Mesh:
    """Devices in a grid with named dims. Ranks fill it with the last dim varying fastest.

    >>> import axloom
    >>> mesh = axloom.Mesh(data=2, model=4)
    """

    def __init__(self, /, **sizes: int) -> None:
        if not sizes:
            raise ShardingError("a mesh needs at least one dim, as in Mesh(data=2, model=4)")
        self._sizes = {name: _checked_size(name, size) for name, size in sizes.items()}

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its dims.

        >>> mesh.names
        ('data', 'model')
        """
        return tuple(self._sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of devices along each dim.

        >>> mesh.shape
        (2, 4)
        """
        return tuple(self._sizes.values())

    @property
    def size(self) -> int:
        """The total number of devices.

        >>> mesh.size
        8
        """
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.names, self.shape) == (other.names, other.shape)

    def __hash__(self) -> int:
        return hash((self.names, self.shape))

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in self._sizes.items())})"


def _checked_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ShardingError(f"the mesh dim {name!r} needs a size of 1 or more, not {size!r}")
    return operator.index(size)


def as_mesh(given: Any) -> Mesh:
    """`given`, or the shape and names of a PyTorch DeviceMesh."""
    if isinstance(given, Mesh):
        return given
    if not hasattr(given, "mesh_dim_names"):
        raise TypeError(f"mesh takes an axloom.Mesh or a torch DeviceMesh, not {given!r}")
    if not given.mesh_dim_names:
        raise ShardingError("the DeviceMesh has no dim names; make it with mesh_dim_names=(...)")
    return Mesh(**dict(zip(given.mesh_dim_names, given.shape)))


def devices_of(mesh: Mesh) -> list[Coordinates]:
    """The coordinates of each device, in the order of their ranks."""
    return list(itertools.product(*map(range, mesh.shape)))
