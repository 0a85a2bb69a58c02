"""What `axloom.kernel` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from axloom.frontend.kernels.calls import call_kernel, untraceable
from axloom.frontend.numpy.guards import Entry
from axloom.frontend.numpy.jitted import MOST_VARIANTS, Jitted
from axloom.frontend.numpy.sizes import History
from axloom.frontend.numpy.trace import Trace
from axloom.frontend.numpy.tracing import Abandoned, Traced, trace_call
from axloom.ir.copying import cluster_of
from axloom.ir.graph import Scheduled
from axloom.ir.kernel import Cluster
from axloom.ir.steps import Step
from axloom.options import Options


class LoopKernel(Jitted):
    """On NumPy arrays it is a jitted function that has nothing to fall back on."""

    def __init__(
        self, function: Callable[..., Any], options: Options, steps: tuple[Step, ...] | None = None
    ) -> None:
        super().__init__(function, replace(options, strict=True))
        self._steps = steps

    def __repr__(self) -> str:
        return f"<axloom.kernel of {self.__wrapped__!r}>"

    def _with_steps(self, steps: tuple[Step, ...]) -> LoopKernel:
        """The same definition, in a loop nest of its own that `steps` schedule."""
        return LoopKernel(self.__wrapped__, self.options, tuple(steps))

    def _cluster_for(self, /, *args: Any, **kwargs: Any) -> Cluster:
        """The nodes as they are defined for these arguments, under the user's names."""
        graph = self._with_steps(()).trace(args, kwargs, History()).graph
        (node,) = (node for node in graph.nodes if isinstance(node, Scheduled))
        return cluster_of(node)

    def stand_in(self, trace: Trace, variable: str, function: Callable[..., Any]) -> Any:
        same = f"{variable}._steps is {trace.guards.constant(self._steps)}"
        trace.guards.require(same, f"the schedule of {self._origin.operation} changed")
        return functools.partial(call_kernel, trace, function, self._steps)

    def trace(self, args: Any, kwargs: Any, history: History) -> Traced:
        outcome = trace_call(self, args, kwargs, history)
        if isinstance(outcome, Abandoned):
            raise outcome.error or untraceable(outcome.failure)
        return outcome

    def _add_variant(self, args: Any, kwargs: Any) -> Entry:
        self._entries = self._entries[1 - MOST_VARIANTS :]
        return super()._add_variant(args, kwargs)
