"""NumPy's functions as graph nodes, by family. Importing a family registers it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from axloom.frontend.numpy.operations import (  # noqa: F401
    creation,
    differences,
    indexing,
    joining,
    pointwise,
    products,
    reductions,
    shapes,
    shifting,
    statistics,
    ufuncs,
)
from axloom.frontend.numpy.operations.registry import LOWERINGS, UFUNC_METHODS, Lowering


def lowering_of(function: Any) -> Lowering | None:
    if function in LOWERINGS:
        return LOWERINGS[function]
    if isinstance(function, np.ufunc):
        return functools.partial(UFUNC_METHODS["__call__"], function)
    ufunc = getattr(function, "__self__", None)
    if isinstance(ufunc, np.ufunc) and function.__name__ in UFUNC_METHODS:
        return functools.partial(UFUNC_METHODS[function.__name__], ufunc)
    return None
