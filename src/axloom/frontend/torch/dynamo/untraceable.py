"""Code that Dynamo traces runs in eager if AOTAutograd cannot, or if a handler would be lost."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import (
    RestartAnalysis,
    ShortenTraceback,
    SkipFrame,
    exceptions_allowed_to_be_fallback,
)
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from axloom.diagnosis.recovery import cause_of
from axloom.errors import AxloomError, FallbackError, FallbackWarning
from axloom.frontend.torch.dynamo.failures import as_written
from axloom.frontend.torch.dynamo.handlers import handled_line
from axloom.interruptions import interruptible, is_interruption, reraise_interruption
from axloom.options import Options

# Dynamo answers these by tracing again, or by breaking the graph.
_FOR_DYNAMO = (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback)


class Abandoned(Exception):
    """Leaves AOTAutograd after a failure that has been reported."""


class _Unwrapped(ShortenTraceback):
    """Dynamo reports a back end's other errors as its failures, but raises what this one gives."""

    def __init__(self, error: Exception) -> None:
        super().__init__(cause_of(error), first_useful_frame=None)
        self._error = error

    def remove_dynamo_frames(self) -> Any:
        return self._error


def compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
    try:
        return _compiled_or_eager(attempt, gm, options)
    except Exception as error:
        if is_interruption(error):
            raise _Unwrapped(error) from None
        raise


@interruptible
def _compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
    """The error may be the program's own, in which case eager raises it in its own words."""
    if not options.strict:
        _skip_for_a_handler(gm)
    try:
        return attempt()
    except Abandoned:
        return as_written(gm)
    except (*_FOR_DYNAMO, AxloomError, MemoryError, Warning):
        raise
    except Exception as error:
        reraise_interruption(error)
        reason = f"AOTAutograd failed to trace it: {cause_of(error)}"
        if options.strict:
            raise FallbackError(f"this code cannot be compiled: {reason}") from error
        warnings.warn(f"this code runs in eager PyTorch: {reason}", FallbackWarning, stacklevel=2)
        return as_written(gm)


def _skip_for_a_handler(gm: GraphModule) -> None:
    """Dynamo then runs the function in Python, and compiles those that it calls."""
    if (place := handled_line(gm)) and not InstructionTranslator.current_tx().one_graph:
        message = (
            "this function runs in eager PyTorch: it handles an error that depends on data.\n"
            "The functions that it calls are still compiled, so move the rest into one."
        )
        warnings.warn_explicit(message, FallbackWarning, *place)
        raise SkipFrame
