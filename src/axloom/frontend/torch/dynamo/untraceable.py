"""Code that Dynamo can trace and AOTAutograd cannot runs in eager."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import RestartAnalysis, SkipFrame, exceptions_allowed_to_be_fallback
from torch.fx import GraphModule

from axloom.diagnosis.recovery import cause_of
from axloom.errors import AxloomError, FallbackError, FallbackWarning
from axloom.options import Options

# Dynamo answers these by tracing again, or by breaking the graph.
_FOR_DYNAMO = (RestartAnalysis, SkipFrame, *exceptions_allowed_to_be_fallback)


class Abandoned(Exception):
    """Leaves AOTAutograd after a failure that has been reported."""


def compiled_or_eager(
    attempt: Callable[[], Callable[..., Any]], gm: GraphModule, options: Options
) -> Callable[..., Any]:
    """The error may be the program's own, in which case eager raises it in its own words."""
    try:
        return attempt()
    except Abandoned:
        return gm.forward
    except (*_FOR_DYNAMO, AxloomError, MemoryError, Warning):
        raise
    except Exception as error:
        reason = f"AOTAutograd failed to trace it: {cause_of(error)}"
        if options.strict:
            raise FallbackError(f"this code cannot be compiled: {reason}") from error
        warnings.warn(f"this code runs in eager PyTorch: {reason}", FallbackWarning, stacklevel=2)
        return gm.forward
