"""What a front end hands over once it has compiled a call for `explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axloom.compiler.fusion.clustering import Clustering
from axloom.ir.graph import External
from axloom.ir.kernel import Kernel
from axloom.options import Options
from axloom.runtime.host import Host


@dataclass(frozen=True)
class Profile:
    seconds: Mapping[Kernel | External, float]
    host: Host
    """Where they were measured, and so where the roofline is."""


@dataclass(frozen=True)
class Recording:
    name: str
    graphs: Sequence[Clustering]
    """In the order in which they run. One that runs twice is there twice."""
    options: Options
    recompilations: Sequence[str] = ()
    profile: Profile | None = None


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
