"""What `pipeline` asks of a target. The modules `cpu` and `gpu` each provide it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from axloom.compiler.fusion.clustering import Clustering
from axloom.compiler.simplify.constants import Constants
from axloom.hardware import Gpu, Target
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Kernel
from axloom.options import Options
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.targets.cpu import passes as cpu
from axloom.targets.cuda import passes as gpu


class Backend(Protocol):
    """Each takes its own kind of target and of host."""

    def accepted(self, graph: Graph) -> Graph:
        """Without what the target ignores."""

    def laid_out(self, graph: Graph, constants: Constants | None, target: Any) -> Graph:
        """With its temporaries in the order of axes that suits the target."""

    def as_launched(
        self, clustering: Clustering, constants: Constants | None, options: Options, target: Any
    ) -> Clustering:
        """With kernels that can each run as one, and the graph of the constants they read."""

    def executable(
        self,
        graph: Graph,
        steps: Sequence[Kernel | External],
        options: Options,
        target: Any,
        host: Any,
        stopwatch: Stopwatch | None,
        frozen: FrozenValues | None,
    ) -> Runner: ...

    def runs_alike(
        self, steps: Sequence[Kernel | External], earlier: Sequence[Kernel | External]
    ) -> bool:
        """Whether the code of a plan for smaller sizes is as good as this one's would be."""

    def described(self, clustering: Clustering, options: Options, target: Any) -> Clustering:
        """With what `explain` shows of each kernel, at the example sizes."""


def backend_for(target: Target) -> Backend:
    if isinstance(target, Gpu):
        return gpu
    return cpu
