"""The public functions. Each loads the compiler only when it is called."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast, overload

from axloom.options import Options

if TYPE_CHECKING:
    from axloom.report import Report

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


@overload
def jit(fn: Callable[Arguments, Value], /, **options: Any) -> Callable[Arguments, Value]: ...


@overload
def jit(**options: Any) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]: ...


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Callable[..., Any]:
    """Compile a NumPy function at its first call. Use as `@jit` or `@jit(strict=True)`.

    >>> import axloom, numpy as np
    >>> @axloom.jit
    ... def centred(x):
    ...     return x - x.mean()
    >>> centred(np.array([1.0, 2.0, 6.0]))
    array([-2., -1.,  3.])
    """
    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(jit, **options)
    if isinstance(fn, staticmethod | classmethod):
        return cast(Any, type(fn)(jit(fn.__func__, **options)))  # type: ignore[no-any-return]
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"jit takes a function, not {fn!r}")
    from axloom.frontend.numpy.jitted import Jitted

    return Jitted(fn, parsed)


def barrier(x: Value) -> Value:
    """`x` itself. In compiled code, nothing that reads it fuses with what computes it."""
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from axloom.frontend.torch.barrier import barrier as torch_barrier

        return cast(Value, torch_barrier(x))
    return x


def explain(fn_or_module: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Compile a function or module for `args`, and report what a call would run.

    The arguments say whether it is NumPy or PyTorch code. Nothing is run, unless PyTorch code has
    a graph break. The options are those of `jit` and of `torch.compile(..., options=...)`.

    >>> import axloom, numpy as np
    >>> report = axloom.explain(lambda x: np.exp(x * 2).sum(-1), np.ones((64, 128)))
    >>> len(report.kernels), report.fallbacks
    (1, [])
    """
    parsed = Options.parse(options)
    if not callable(fn_or_module):
        raise TypeError(f"explain takes a function or a module, not {type(fn_or_module).__name__}")
    if _is_for_torch(fn_or_module, args):
        from axloom.frontend.torch.explain import explain_torch

        return explain_torch(fn_or_module, args, parsed)
    from axloom.frontend.numpy.explain import explain_numpy

    return explain_numpy(fn_or_module, args, options)


def _is_for_torch(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    import numpy as np

    from axloom.frontend.numpy.jitted import Jitted
    from axloom.frontend.numpy.nesting import leaves

    if isinstance(getattr(function, "__func__", function), Jitted):
        return False
    given = [function, getattr(function, "__self__", None), *leaves(args)]
    if any(isinstance(value, torch.Tensor | torch.nn.Module) for value in given):
        return True
    return not any(isinstance(value, np.ndarray | np.generic) for value in given)
