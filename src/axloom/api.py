"""The public functions. Each loads the compiler only when it is called."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from axloom.options import Options

if TYPE_CHECKING:
    from axloom.report import Report


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Compile a PyTorch function or module, call it once on `args`, and report what ran.

    The options are those of `torch.compile(..., backend="axloom", options=...)`.

    >>> import axloom, torch
    >>> report = axloom.explain(lambda x: (x * 2).softmax(-1), torch.randn(64, 128))
    >>> len(report.kernels), report.fallbacks
    (1, [])
    """
    parsed = Options.parse(options)
    if not callable(fn_or_module):
        raise TypeError(f"explain takes a function or a module, not {type(fn_or_module).__name__}")
    if find_spec("torch") is None:
        raise ModuleNotFoundError('explain needs PyTorch: install axloom with the extra "torch"')
    from axloom.frontend.torch.explain import explain_torch

    return explain_torch(fn_or_module, args, parsed)
