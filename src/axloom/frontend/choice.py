"""Which front end a call belongs to. Each is imported only once it is chosen."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from axloom.frontend.frameworks import holds_torch
from axloom.frontend.numpy.jitted import Jitted
from axloom.frontend.numpy.recording.nesting import leaves
from axloom.shipping.trees import arrays_in

if TYPE_CHECKING:
    from axloom.shipping.exporting import Frontend


def is_for_torch(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """A call with no array of either kind is PyTorch's, if that is loaded."""
    if "torch" not in sys.modules or type(getattr(function, "__func__", function)) is Jitted:
        return False
    given = list(leaves(arguments))
    has_arrays = any(isinstance(value, np.ndarray | np.generic) for value in given)
    return holds_torch(function, given) or not has_arrays


def exporter_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Frontend:
    if is_for_torch(function, tuple(arrays_in(arguments))):
        from axloom.frontend.torch import exporting as from_torch

        return from_torch
    from axloom.frontend.numpy import exporting as from_numpy

    return from_numpy
