"""What `axloom.kernel` returns. It sends each call to the front end for its arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from axloom.errors import ScheduleError
from axloom.frontend.kernels.calls import Definition, call_kernel, trace_kernel
from axloom.frontend.kernels.scheduling import KernelSchedule
from axloom.frontend.numpy.guards import History
from axloom.frontend.numpy.trace import Trace
from axloom.frontend.numpy.tracing import FinishedTrace
from axloom.ir.kernel import Cluster, cluster_of
from axloom.ir.regions import Scheduled, Step
from axloom.nesting import leaves
from axloom.options import Options
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost


class LoopKernel(Definition):
    """A kernel that takes NumPy arrays or PyTorch tensors.

    >>> import axloom, numpy as np
    >>> doubled = axloom.kernel(lambda x: axloom.compute(len(x), lambda i: 2 * x[i], name="y"))
    >>> doubled(np.arange(3))
    array([0, 2, 4])
    """

    def __init__(
        self, function: Callable[..., Any], options: Options, steps: tuple[Step, ...] | None = None
    ) -> None:
        super().__init__(function, options)
        self._steps = steps

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_tensors(args, kwargs):
            from axloom.frontend.torch.kernel_calls import call_on_tensors

            return call_on_tensors(self.token, args, kwargs)
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return sys.modules["torch"].compiler.disable(self.call_in_python)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<axloom.kernel of {self.__wrapped__!r}>"

    def schedule(self, /, *args: Any, **kwargs: Any) -> KernelSchedule:
        """The kernel's naive loops for these example arguments, to be transformed and compiled.

        >>> doubled.schedule(np.arange(3))
        input x: int64[3] strides(1)
        output y: int64[3] strides(1)
        for i < 3:
          y[i] = (2 * x[i])
        """
        target = host_target(NumpyHost().threads())
        return KernelSchedule(self._cluster_for(*args, **kwargs), target, self._with_steps)

    def _with_steps(self, steps: tuple[Step, ...]) -> LoopKernel:
        """The same kernel under the schedule `steps`."""
        return LoopKernel(self.__wrapped__, self.options, tuple(steps))

    def _cluster_for(self, /, *args: Any, **kwargs: Any) -> Cluster:
        """The kernel's nodes for these arguments, unsimplified and under the user's names."""
        graph = self._with_steps(()).trace(args, kwargs, History()).graph
        for node in graph.nodes:
            if isinstance(node, Scheduled):
                return replace(cluster_of(node), steps=())
        raise ScheduleError("a schedule needs example arguments for which no loop is empty")

    def stand_in(self, trace: Trace, variable: str, function: Callable[..., Any]) -> Any:
        same = f"{variable}._steps is {trace.guards.constant(self._steps)}"
        trace.guards.require(same, f"the schedule of {self.origin.operation} changed")
        return self.called_in(trace, function)

    def called_in(self, trace: Trace, function: Callable[..., Any]) -> Callable[..., Any]:
        """What traced code calls, given the traced copy of the kernel's function."""
        return functools.partial(call_kernel, trace, function, self._steps)

    def trace(self, args: Any, kwargs: Any, history: History) -> FinishedTrace:
        if _has_tensors(args, kwargs):
            from axloom.frontend.torch.kernel_calls import TensorVariants

            return TensorVariants(self, self.options).trace(args, kwargs, history)
        return trace_kernel(self, args, kwargs, history)


def _has_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if "torch" not in sys.modules:
        return False
    tensor = sys.modules["torch"].Tensor
    for value in (*args, *kwargs.values()):
        if isinstance(value, tensor):
            return True
        is_nested = isinstance(value, (tuple, list, dict))
        if is_nested and any(isinstance(leaf, tensor) for leaf in leaves(value)):
            return True
    return False
