"""Traces one NumPy call. In order of preference it becomes graph nodes, a value computed while
tracing or in the guards, or a call of NumPy between kernels. Otherwise tracing gives up."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.external import (
    call_on_blanks,
    external_call,
    has_callback,
    is_predictable,
)
from axloom.frontend.numpy.arrays.number import (
    Number,
    code_of,
    example_of,
    fixed,
    is_carried,
    is_host_scalar,
    scalar_result,
)
from axloom.frontend.numpy.arrays.tracer import Tracer, array_input, constant_input
from axloom.frontend.numpy.objects.proxy import Proxy, subject_of
from axloom.frontend.numpy.operations.registry import CONSTRUCTORS, lowering_of
from axloom.frontend.numpy.trace import Trace
from axloom.interruptions import reraise_interruption
from axloom.nesting import leaves, map_leaves
from axloom.ops import Unsupported

_NUMPY_ERRORS = (ValueError, TypeError, IndexError, OverflowError)
_NEED_REAL_MEMORY = {
    operator.setitem, np.put, np.putmask, np.place, np.put_along_axis, np.copyto, np.fill_diagonal,
    np.save, np.savez, np.savez_compressed, np.savetxt, np.shares_memory, np.may_share_memory,
}  # fmt: skip
_LARGEST_CONSTANT = 1 << 20


def dispatch(trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    values, name = list(leaves((args, kwargs))), _name(function)
    for value in values:
        if isinstance(value, Tracer | Number):
            value.owner.require_open()
        elif type(value) is Proxy:
            subject_of(value).refuse(f"gives {name}")
    has_arrays = any(isinstance(value, Tracer) for value in values)
    with trace.operation(name):
        problem: Exception = Unsupported("it has no native form")
        if (has_arrays or function in CONSTRUCTORS) and (lowering := lowering_of(function)):
            if trace.is_nested:
                return lowering(trace, *args, **kwargs)
            try:
                return lowering(trace, *args, **kwargs)
            except (Unsupported, *_NUMPY_ERRORS) as error:
                reraise_interruption(error)
                problem = error
        if has_arrays and trace.is_nested:
            raise problem
        if has_arrays and not isinstance(problem, Unsupported):
            _raise_what_numpy_would(trace, function, args, kwargs, problem)
            problem = Unsupported("it has no native form for these arguments")
        writes = kwargs.get("out") is not None or name.endswith(".at")
        if function not in _NEED_REAL_MEMORY and not writes:
            if not has_arrays:
                return _without_arrays(trace, function, args, kwargs, values)
            if (result := _on_constants(trace, function, args, kwargs)) is not None:
                return result
            if is_predictable(function, args, kwargs):
                try:
                    return external_call(trace, function, args, kwargs, problem)
                except Unsupported as error:
                    problem = error
        trace.give_up(
            f"{name} cannot be compiled: {problem}",
            "Move that line out of the jitted function, or write it with other operations.",
        )


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    name: str = function.__name__
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name


def _raise_what_numpy_would(
    trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], ours: Exception
) -> None:
    """A lowering has raised `ours`. If NumPy also refuses the call, raises NumPy's own error."""
    try:
        call_on_blanks(function, args, kwargs)
    except Exception as error:  # An error of another type may be caused by the zeros.
        reraise_interruption(error)
        if any(isinstance(error, kind) and isinstance(ours, kind) for kind in _NUMPY_ERRORS):
            # The code may handle the error, so the trace is valid only for these shapes.
            for value in leaves((args, kwargs)):
                fixed(value.shape if isinstance(value, Tracer) else value)
            trace.own_errors.append(error)
            raise error.with_traceback(None) from None


def _without_arrays(
    trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], values: list[Any]
) -> Any:
    """A call with no traced array. NumPy runs it now, or in the guards if an argument varies."""
    if any(type(value) is str and value.lower() in ("now", "today") for value in values):
        trace.give_up("it reads the clock", "Do that outside the function, and pass the result in.")
    numbers = [value for value in values if isinstance(value, Number)]
    is_plain = all(is_host_scalar(v) or isinstance(v, str | type | np.dtype | None) for v in values)
    if numbers and is_plain:
        try:
            example = function(*map_leaves(example_of, args), **map_leaves(example_of, kwargs))
        except Exception as error:
            reraise_interruption(error)
            example = None
        keywords = [f"{key}={code_of(trace, value)}" for key, value in kwargs.items()]
        arguments = ", ".join([*(code_of(trace, arg) for arg in args), *keywords])
        code = trace.guards.call(function, arguments)
        if is_carried(example):
            return scalar_result(trace, example, code, numbers[0].label)
        if type(example) is np.ndarray and example.dtype.kind in "biuf" and example.flags.writeable:

            def fix() -> Any:
                fixed(numbers)
                return example

            label = f"the result of {_name(function)} at {trace.build.origin.location}"
            trace.opaque_guards.append(f"{label} changed")
            return array_input(trace, example, trace.guards.let(code), label, fix, is_computed=True)
    result = _for_real(trace, function, map_leaves(fixed, args), map_leaves(fixed, kwargs))
    # With a real array among the arguments, the result may be a view of it, and must stay one.
    return result if any(isinstance(v, np.ndarray) for v in values) else _traced(trace, result)


def _on_constants(
    trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The result if every array is known while tracing, as in `inv(np.eye(3))`, or else None."""
    tracers = [value for value in leaves((args, kwargs)) if isinstance(value, Tracer)]
    if any(type(x.size) is not int or x.size > _LARGEST_CONSTANT for x in tracers):
        return None
    contents = {id(x): x.contents() for x in tracers}
    if any(array is None for array in contents.values()):
        return None
    real_args, real_kwargs = map_leaves(lambda v: contents.get(id(v), fixed(v)), (args, kwargs))
    result = _for_real(trace, function, real_args, real_kwargs)
    arrays = [value for value in leaves(result) if isinstance(value, np.ndarray)]
    if any(np.may_share_memory(a, b) for a in arrays for b in contents.values()):
        return None
    return _traced(trace, result)


def _for_real(trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls `function` on real values, so any error is the one that the user would see too."""
    try:
        return function(*args, **kwargs)
    except _NUMPY_ERRORS as error:
        if not has_callback(args, kwargs):
            trace.own_errors.append(error)
        raise


def _traced(trace: Trace, result: Any) -> Any:
    """`result` with stand-ins for its arrays, so that traced values can be written into them."""

    def stand_in(value: Any) -> Any:
        is_plain = type(value) is np.ndarray and value.flags.writeable and value.dtype.isnative
        if is_plain and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return constant_input(trace, value)
        return value

    return map_leaves(stand_in, result)
