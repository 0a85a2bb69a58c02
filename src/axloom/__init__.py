"""A tensor compiler that knows which axis of which tensor is tied to which loop."""

from axloom.api import (
    barrier,
    compute,
    explain,
    export,
    jit,
    kernel,
    load,
    max_over,
    min_over,
    parallelize,
    plan,
    shard,
    sum_over,
)
from axloom.runtime import forks as _forks  # noqa: F401  It must see the first lazy import.
from axloom.sharding.mesh import Mesh

__all__ = [
    "Mesh",
    "barrier",
    "compute",
    "explain",
    "export",
    "jit",
    "kernel",
    "load",
    "max_over",
    "min_over",
    "parallelize",
    "plan",
    "shard",
    "sum_over",
]
