"""The stand-in for an array or a NumPy scalar. NumPy's dispatch protocols route calls to it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from axloom.frontend.numpy.arrays.number import fixed, size_number
from axloom.frontend.numpy.arrays.views import (
    ArrayMemory,
    View,
    common_order,
    is_row_major,
    strides_in_order,
)
from axloom.frontend.numpy.trace import MOVE_OUT, Trace, TracedInput, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, hint, product
from axloom.ops import require


class Shaped:
    owner: Trace
    extents: Point

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(size_number(self.owner, extent) for extent in self.extents)

    @property
    def size(self) -> Any:
        return size_number(self.owner, product(self.extents))

    def __len__(self) -> int:
        if not self.extents:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])


class Tracer(Shaped):
    """A chain of `views` of a `memory`. The attributes are named unlike ndarray's, as in `extents`
    and `steps` for the shape and the strides, since traced code may ask for those."""

    def __init__(self, owner: Trace, memory: ArrayMemory, is_scalar: bool = False) -> None:
        self.owner, self.memory, self.is_scalar = owner, memory, is_scalar
        self.views: tuple[View, ...] = ()
        self.extents, self.steps = memory.tensor.shape, memory.strides
        self.is_writable = not is_scalar
        self._last_read: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def fresh(owner: Trace, tensor: Tensor, like: Sequence[Tracer] | None = None) -> Tracer:
        """A new array with the axis order of the operands `like`, or a scalar if it has no axes."""
        rank = len(tensor.shape)
        layouts = [(x.extents, x.steps) for x in like or ()]
        is_certain = sum(extent != 1 for extent in tensor.shape) < 2 or (
            like is not None
            and all(x.memory.is_layout_certain and is_row_major(x.extents, x.steps) for x in like)
        )
        strides = strides_in_order(tensor.shape, common_order(rank, layouts))
        return Tracer(owner, ArrayMemory(tensor, strides, is_certain), is_scalar=not rank)

    def viewed(self, view: View | None, extents: Point, steps: Point) -> Tracer:
        memory = ArrayMemory(self.tensor, ()) if self.is_scalar else self.memory
        result = Tracer(self.owner, memory)
        result.views = (*self.views, view) if view else self.views
        result.extents, result.steps = extents, steps
        result.is_writable = self.is_writable or self.is_scalar
        return result

    @property
    def tensor(self) -> Tensor:
        """The array's current contents, after any writes so far."""
        self.owner.require_open()
        if self.memory.is_spoiled:
            self.owner.give_up(
                "whether a reshape that was written to is a view depends on NumPy's layouts",
                "Reshape a .copy(), or write before reshaping.",
            )
        if self._last_read is None or self._last_read[0] is not self.memory.tensor:
            tensors = self.memory.read(self.owner.build, self.views)
            self._last_read = tensors[0], tensors[-1]
        return self._last_read[1]

    def assign(self, value: Tensor) -> None:
        """Overwrites the array with `value`, which must have its shape and dtype."""
        if not self.is_writable:
            if self.memory.caller and not self.views:  # The traced code may handle the error.
                self.owner.guards.require(f"not {self.memory.caller}.flags.writeable")
            raise TypeError("a scalar is immutable") if self.is_scalar else ValueError("read-only")
        self.memory.write(self.owner.build, self.views, value)

    def contents(self) -> Any:
        """The real array or scalar if it depends only on sizes and constants, or else None."""
        with self.owner.operation("constant"):
            found = self.owner.contents(self.tensor)
        if found is None:
            return None
        found.flags.writeable = False
        return found[()] if self.is_scalar else found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.memory.tensor.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return self.owner.call(np.transpose, self)

    @property
    def mT(self) -> Any:
        return self.owner.call(np.matrix_transpose, self)

    @property
    def real(self) -> Any:
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.owner.call(function, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.owner.call(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.owner.call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.owner.call(operator.setitem, self, key, value)

    def __iter__(self) -> Iterator[Any]:
        if not self.extents:
            raise TypeError("iteration over a 0-d array")
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        way_out = "Choose with np.where, or return the value and branch outside the function."
        return bool(self._needed("it branches on the contents of an array", way_out))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        found = self._needed("an array is passed to code that is not traced", MOVE_OUT)
        return np.asarray(found, dtype, copy=copy)

    def __hash__(self) -> int:
        if not self.is_scalar:
            return hash(np.empty(0))  # Raises NumPy's TypeError.
        return hash(self._needed("it hashes the contents of an array", MOVE_OUT))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __copy__(self) -> Any:
        return self if self.is_scalar else self.owner.call(np.copy, self)

    def __repr__(self) -> str:
        if self.owner.finished:
            return f"<escaped stand-in for {self.dtype}{list(map(hint, self.extents))}>"
        return repr(self._needed("it formats the contents of an array", MOVE_OUT))

    def __getattr__(self, name: str) -> Any:
        kind = self.__class__
        if name.startswith("__") or not hasattr(kind, name):
            raise AttributeError(f"'numpy.{kind.__name__}' object has no attribute {name!r}")
        if name in ("item", "tolist"):
            return getattr(self._needed(_TO_PYTHON, _STAY_IN_NUMPY), name)
        self._refuse(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "strides", "flat", "real", "imag"):
            self._refuse(name)
        object.__setattr__(self, name, value)

    def _refuse(self, name: str) -> NoReturn:
        self.owner.give_up(f"this use of ndarray.{name} is not supported", MOVE_OUT)

    def _needed(self, reason: str, way_out: str) -> Any:
        found = self.contents()
        return self.owner.give_up(reason, way_out) if found is None else found

    def conj(self) -> Any:
        return self

    conjugate = conj

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self.owner.call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self.owner.call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def __mul__(self, other: Any) -> Any:
        if self.is_scalar and type(other) in (list, tuple):  # A scalar repeats a sequence.
            return self._needed(_TO_PYTHON, _STAY_IN_NUMPY) * other
        return self.owner.call(np.multiply, self, other)

    __rmul__ = __mul__

    def __round__(self, digits: Any = None) -> Any:
        if self.is_scalar and self.dtype.kind == "f" and digits is not None:
            return self.owner.call(np.round, self, digits)
        return round(self._needed(_TO_PYTHON, _STAY_IN_NUMPY), digits)

    def __pow__(self, exponent: Any) -> Any:
        is_mask = self.dtype == bool and not self.is_scalar
        if is_mask and type(fixed(exponent)) is int and exponent == 2:  # NumPy gives int8 for it.
            return self.owner.call(np.square, self)
        return self.owner.call(np.power, self, exponent)


_TO_PYTHON = "it turns the contents of an array into a Python number"
_STAY_IN_NUMPY = "Keep it a NumPy value, and convert it outside the function."


def _forwarding(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.owner.call(function, self, *args, **kwargs)


def _reflected(function: Any) -> Callable[..., Any]:
    return lambda self, other: self.owner.call(function, other, self)


def _in_place(function: Any) -> Callable[..., Any]:
    return lambda self, other: (
        NotImplemented if self.is_scalar else self.owner.call(function, self, other, out=(self,))
    )


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._needed(_TO_PYTHON, _STAY_IN_NUMPY), *args)


_SAME_AS_FUNCTION = """
    all any argmax argmin argsort choose cumprod cumsum diagonal dot max mean min nonzero prod
    ravel repeat round searchsorted squeeze std sum swapaxes take trace var argpartition
"""
for _name in _SAME_AS_FUNCTION.split():
    setattr(Tracer, _name, _forwarding(getattr(np, _name)))
for _name in ("astype", "clip", "copy", "fill", "flatten", "view"):
    setattr(Tracer, _name, _forwarding(getattr(np.ndarray, _name)))
ARITHMETIC_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "mod": "remainder",
    "floordiv": "floor_divide", "pow": "power", "matmul": "matmul", "divmod": "divmod",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
OTHER_OPERATORS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal", "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip
for _name, _ufunc in ARITHMETIC_OPERATORS.items():
    for _way, _method in ("", _forwarding), ("r", _reflected), ("i", _in_place):
        if f"__{_way}{_name}__" not in vars(Tracer):
            setattr(Tracer, f"__{_way}{_name}__", _method(getattr(np, _ufunc)))
for _name, _ufunc in OTHER_OPERATORS.items():
    setattr(Tracer, f"__{_name}__", _forwarding(getattr(np, _ufunc)))
_CONVERSIONS: list[Any] = [int, float, complex, str, format, operator.index, math.trunc]
for _function in _CONVERSIONS:
    setattr(Tracer, f"__{_function.__name__}__", _converting(_function))


def array_input(
    trace: Trace,
    array: NDArray[Any],
    variable: str,
    label: str,
    fix: Callable[[], NDArray[Any]] | None = None,
    is_computed: bool = False,
) -> Tracer:
    """The stand-in for the array in `variable`, with guards on its dtype, shape and strides.

    An array that `is_computed` from varying numbers, such as `np.hanning(n)`, probably has some of
    those as its extents.
    """
    guards, sizes, dtype = trace.guards, trace.sizes, trace.guards.constant(array.dtype)
    same_dtype = f"{variable}.dtype == {dtype}"
    guards.require(same_dtype, f"{label}: its dtype is no longer {array.dtype}")
    ir_dtype(array.dtype)
    same_alignment = f"{variable}.flags.aligned is {array.flags.aligned}"
    guards.require(same_alignment, f"{label}: its alignment changed")
    require(array.flags.aligned, "its elements are not aligned")
    follows = [is_computed and sizes.has_symbol_for(extent) for extent in array.shape]
    shape = guarded_shape(trace, array.shape, variable, label, follows)
    strides = _strides(trace, array, variable, label, shape)
    in_bytes = [stride * array.itemsize for stride in strides]
    same_strides = _same_strides(trace, variable, shape, in_bytes) if array.size else []
    for condition in same_strides:
        guards.require(condition, f"{label}: its strides changed")
    guards.shortcut(
        f"has_layout({', '.join([variable, dtype, *map(sizes.code, (*shape, *in_bytes))])})",
        [same_dtype, same_alignment, _same_shape(trace, variable, shape), *same_strides],
    )
    tensor = trace.input(TracedInput(variable, fix, is_computed), shape, array.dtype, strides)
    return Tracer(trace, ArrayMemory(tensor, strides))


def constant_input(trace: Trace, array: NDArray[Any]) -> Tracer:
    """An array that the traced code made from constants alone."""
    kept = np.array(array)
    strides = tuple(stride // kept.itemsize for stride in kept.strides)
    source = TracedInput(trace.guards.constant(kept), lambda: kept)
    tensor = trace.input(source, kept.shape, kept.dtype, strides)
    return Tracer(trace, ArrayMemory(tensor, strides, kept.strides == array.strides))


def guarded_shape(
    trace: Trace, extents: Sequence[int], variable: str, label: str, dynamic: Sequence[bool]
) -> Point:
    """Guards the shape of `variable`. An extent is symbolic if it is `dynamic` or has changed."""
    guards, sizes, change = trace.guards, trace.sizes, f"{label}: its shape changed"
    shape: list[Index] = []
    for axis, extent in enumerate(extents):
        varies = trace.history.varies(f"{label}: axis {axis}", extent, len(extents))
        if extent > 1 and (varies or dynamic[axis]):
            held = guards.let(f"{variable}.shape[{axis}]", change)
            shape.append(sizes.extent(sizes.used(sizes.symbolic(held, extent, least=2))))
        else:
            shape.append(extent)
    guards.require(_same_shape(trace, variable, shape), change)
    return tuple(shape)


def _same_shape(trace: Trace, variable: str, shape: Sequence[Index]) -> str:
    return f"{variable}.shape == {trace.sizes.tuple_code(shape)}"


def _strides(trace: Trace, array: NDArray[Any], variable: str, label: str, shape: Point) -> Point:
    """The strides in elements, which the caller must guard. One that equals the span of the next
    inner axis is assumed to keep doing so, and so needs no symbol of its own."""
    guards, sizes, unit = trace.guards, trace.sizes, array.itemsize
    change = f"{label}: its strides changed"
    strides: list[Index] = [0] * array.ndim
    if not array.size:
        return tuple(strides)
    real = sorted((k for k, n in enumerate(shape) if n != 1), key=lambda k: abs(array.strides[k]))
    dense: Index = 1
    inner: Index = 0
    for axis in real:
        step = array.strides[axis] // unit
        length: Index = abs(step)
        if length == hint(dense):
            length = dense
        elif step and trace.history.varies(f"{label}: stride {axis}", length, array.ndim):
            held = guards.let(f"abs({variable}.strides[{axis}]) // {unit}", change)
            length = sizes.used(sizes.symbolic(held, abs(step), least=1))
        sizes.at_most(inner, length)  # Results are laid out by the order of the strides.
        strides[axis] = length if step > 0 else -length
        if step:
            inner, dense = length, length * shape[axis]
    return tuple(strides)


def _same_strides(trace: Trace, variable: str, shape: Point, strides: Sequence[Index]) -> list[str]:
    """The stride of an axis of extent 1 is arbitrary."""
    if 1 not in shape:
        return [f"{variable}.strides == {trace.sizes.tuple_code(strides)}"]
    longer = (axis for axis, extent in enumerate(shape) if extent != 1)
    return [f"{variable}.strides[{axis}] == {trace.sizes.code(strides[axis])}" for axis in longer]
