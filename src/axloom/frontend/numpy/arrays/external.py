"""Calls that NumPy runs between kernels. That needs result shapes that do not depend on data."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.trace import Trace, TracedInput, ir_dtype
from axloom.interruptions import reraise_interruption
from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, dense_strides, hint, product, size_value
from axloom.nesting import leaves, map_leaves
from axloom.ops import LibraryCall, Unsupported, require

_KEEPING_EXTENTS = {
    *(np.sort, np.argsort, np.partition, np.argpartition, np.searchsorted, np.digitize, np.interp),
    *(np.median, np.percentile, np.quantile, np.nanmedian, np.nanpercentile, np.nanquantile),
    *(np.nanargmax, np.nanargmin, np.nancumsum, np.nanvar, np.nanstd, np.isin, np.unwrap, np.i0),
    *(np.linalg.solve, np.linalg.inv, np.linalg.pinv, np.linalg.cholesky, np.linalg.det),
    *(np.linalg.slogdet, np.linalg.eigh, np.linalg.eigvalsh, np.linalg.norm, np.linalg.cond),
    *(np.linalg.matrix_rank, np.gradient),
}
"""The functions for which each extent of a result is 1 or an extent of an argument."""
_PREDICTABLE = {
    *_KEEPING_EXTENTS,
    *(np.unravel_index, np.ravel_multi_index, np.choose, np.vander, np.polyfit, np.block),
    *(np.linalg.svd, np.linalg.svdvals, np.linalg.qr, np.convolve, np.correlate, np.cov, np.pad),
}
_CONSTANTS = (int, float, str, type(None), type, np.dtype, np.generic, np.ndarray, range)
_NOT_DRAWS = {"shuffle", "permuted", "seed", "set_state", "get_state", "spawn", "bytes"}


def is_predictable(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    is_known = _is_of_a_ufunc(function) or function in _PREDICTABLE
    return is_known and not has_callback(args, kwargs) and not kwargs.get("overwrite_input")


def has_callback(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(callable(v) and not isinstance(v, type) for v in leaves((args, kwargs)))


def _is_of_a_ufunc(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", function), np.ufunc)


def call_on_blanks(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], regular: bool = False
) -> Any:
    """Calls `function` on arrays of zeros, to learn its result shapes or its error. With `regular`,
    matrices have ones on the diagonal, so that they can be inverted."""

    def blank(value: Any) -> Any:
        if not isinstance(value, Tracer):
            return example_of(value)
        # Integers may be shapes or axes, and an error should name the real ones.
        is_small = value.dtype.kind in "iu" and hint(product(value.extents)) <= 64
        if is_small and not regular and (known := value.contents()) is not None:
            return known.copy() if value.is_writable else known
        array = np.zeros(tuple(map(hint, value.extents)), value.dtype)
        if regular and array.ndim > 1:
            diagonal = np.arange(min(array.shape[-2:]))
            array[..., diagonal, diagonal] = 1
        array.flags.writeable = value.is_writable
        return array[()] if value.is_scalar else array

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*map_leaves(blank, args), **map_leaves(blank, kwargs))


def external_call(
    trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], refusal: Exception
) -> Any:
    reason, is_library = str(refusal), isinstance(refusal, LibraryCall)
    try:
        example = call_on_blanks(function, args, kwargs, regular=True)
    except Exception as error:
        reraise_interruption(error)
        raise Unsupported(reason) from error
    keeps_extents = function in _KEEPING_EXTENTS or _is_of_a_ufunc(function)
    return _external(trace, function, args, kwargs, example, keeps_extents, reason, is_library)


def random_draw(
    trace: Trace, method: Any, variable: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Traces a method of a random generator, which then draws anew at each call. The shape comes
    from a copy of the generator, so that tracing does not advance the real one."""
    name = method.__name__
    with trace.operation(f"random.{name}"):
        try:
            require(name not in _NOT_DRAWS and "out" not in kwargs, "it changes its argument")
            example = call_on_blanks(getattr(copy.deepcopy(method.__self__), name), args, kwargs)
            require(type(example) not in (int, float), "it gives a Python number")
            trace.draws.append(variable)
            draw = trace.build.input(f"x{len(trace.inputs)}", (), DType.OPAQUE)
            trace.inputs[draw] = TracedInput(variable)
            reason = "it draws new random numbers at each call"
            return _external(trace, operator.call, (draw, *args), kwargs, example, True, reason)
        except Exception as error:
            reraise_interruption(error)
            way_out = "Draw the numbers outside the function and pass them in."
            trace.give_up(f"random.{name} cannot be compiled: {error}", way_out)


def _external(
    trace: Trace,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    example: Any,
    keeps_extents: bool,
    reason: str,
    is_library: bool = False,
) -> Any:
    modes: dict[str, Any] = dict(np.geterr().items() - trace.error_modes.items())
    if modes:
        function = np.errstate(**modes)(function)
    inputs: list[Tensor] = []
    extents: list[Index] = []

    def argument(value: Any) -> Callable[[Sequence[Any], Mapping[Symbol, int]], Any]:
        if isinstance(value, Number) and isinstance(value.example, int | np.integer):
            index, kind = trace.sizes.used(value.as_index()), type(value.example)
            extents.append(index)
            return lambda arrays, sizes: kind(size_value(index, sizes))
        position = len(inputs)
        if isinstance(value, Tensor):
            inputs.append(value)
            return lambda arrays, sizes: arrays[position]
        if isinstance(value, Number):
            element, kind = value.element(np.result_type(value.example)), type(value.example)
            inputs.append(trace.build.pin(trace.build.map((), lambda _: element)))
            return lambda arrays, sizes: kind(arrays[position])
        if isinstance(value, Tracer):
            tensor, key = value.tensor, () if value.is_scalar else ...
            inputs.append(tensor if tensor.strides is not None else trace.build.pin(tensor))
            extents.extend(value.extents)
            return lambda arrays, sizes: arrays[position][key]
        require(isinstance(value, _CONSTANTS), reason)
        kept = copy.copy(value)
        extents.extend(np.shape(kept) or [kept] * (type(kept) is int and kept > 1))
        return lambda arrays, sizes: kept

    # Each leaf becomes a function that finds its value at run time.
    getters = map_leaves(argument, (args, kwargs))
    results = list(leaves(example))
    require(all(isinstance(result, np.ndarray | np.generic) for result in results), reason)
    extents += (n for arg in (*args, *kwargs.values()) for n in _lengths(arg))
    shapes = [_foreseen(trace, result.shape, extents, keeps_extents) for result in results]
    dtypes = [result.dtype for result in results]

    def call(arrays: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        real_args, real_kwargs = map_leaves(lambda get: get(arrays, sizes), getters)
        found = [np.asarray(v, order="C") for v in leaves(function(*real_args, **real_kwargs))]
        expected = [(tuple(size_value(n, sizes) for n in s), t) for s, t in zip(shapes, dtypes)]
        if [(value.shape, value.dtype) for value in found] != expected:
            raise Unsupported("the shape of a result depends on data")
        return [value if value.base is None else value.copy() for value in found]

    layouts = [(s, ir_dtype(t), dense_strides(s)) for s, t in zip(shapes, dtypes)]
    tensors = iter(trace.build.external(inputs, layouts, call, reason, is_library))

    def stand_in(result: Any) -> Tracer:
        tracer = Tracer.fresh(trace, next(tensors))
        return Tracer(trace, tracer.memory, isinstance(result, np.generic))

    return map_leaves(stand_in, example)


def _lengths(value: Any) -> list[int]:
    """The shape of nested lists."""
    return [len(value), *_lengths(value[0])] if type(value) in (list, tuple) and value else []


def _foreseen(trace: Trace, shape: Sequence[int], extents: list[Index], keeps: bool) -> Point:
    """`shape` in terms of the arguments' extents. If it cannot be written so, those are fixed."""
    if not keeps or any(n > 1 and n not in map(hint, extents) for n in shape):
        extents[:] = map(trace.sizes.fixed, extents)
    result: list[Index] = []
    for count in shape:
        first, *others = [extent for extent in extents if hint(extent) == count] or [count]
        for other in others:
            trace.sizes.equal(first, other)
        result.append(trace.sizes.extent(first))
    return tuple(result)
