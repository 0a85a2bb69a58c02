"""A kernel's compiled variants: those of a jitted function that has nothing to fall back on."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from axloom.frontend.kernels.calls import untraceable
from axloom.frontend.kernels.values import refusal
from axloom.frontend.numpy.jitted import MOST_VARIANTS, Jitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.recording.guards import Entry
from axloom.frontend.numpy.recording.sizes import History
from axloom.frontend.numpy.tracing import Abandoned, Traced, trace_call
from axloom.ir.graph import External
from axloom.options import Options

KERNELS: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Variants(Jitted):
    is_numpy_code = False

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, replace(options, strict=True))

    def _add_variant(self, args: Any, kwargs: Any) -> Entry:
        """Where `jit` would stop compiling, the oldest variant makes room."""
        self._entries = self._entries[1 - MOST_VARIANTS :]
        del self.recompilations[:-MOST_VARIANTS]
        return super()._add_variant(args, kwargs)


class Definition(Variants):
    """A user's kernel, which can be found by its token: a graph of Dynamo's holds no more of it."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self.on_tensors: Variants | None = None
        self.token = f"{self.origin.operation} {next(_serials)}"
        KERNELS[self.token] = self


def trace_kernel(
    kernel: Callable[..., Any],
    args: Any,
    kwargs: Any,
    history: History,
    capture_type: type[Capture] = Capture,
) -> Traced:
    outcome = trace_call(kernel, args, kwargs, history, capture_type)
    if isinstance(outcome, Abandoned):
        raise outcome.error or untraceable(outcome.failure)
    for node in outcome.graph.nodes:
        if isinstance(node, External):
            problem = f"a kernel calls {node.origins[0].operation}, which cannot be compiled"
            raise refusal(f"{problem}\nDo that outside, and pass the result in.", node.origins[0])
    return outcome
