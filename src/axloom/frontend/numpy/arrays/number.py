"""The stand-in for a scalar that varies between calls: a float argument, or a changed size.

Arithmetic on such numbers runs as Python in the guard code, so it keeps Python's exact semantics. A
comparison guards its outcome, and any use that needs the value itself guards the value. An integer
that is a polynomial in the sizes also has an `Index`, so its guards are size conditions.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from axloom.frontend.numpy.trace import Trace, TracedInput, ir_dtype, origin_here
from axloom.ir.expr import Expr, index_value
from axloom.ir.index import Index, hint, maximum

_SCALARS = (int, float, complex, np.number, np.bool_)
_REAL_NUMPY_SCALARS = (np.bool_, np.integer, np.floating)
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip


class Number:
    def __init__(
        self, owner: Trace, example: Any, variable: str, label: str, index: Index | None = None
    ) -> None:
        self.owner, self.example, self.variable, self.label = owner, example, variable, label
        self._index = index
        self._elements: dict[Any, Expr] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def as_index(self) -> Index:
        if self._index is None:
            example = operator.index(self.example)
            is_plain = type(self.example) is int
            variable = self.variable if is_plain else self.owner.guards.let(f"int({self.variable})")
            self._index = self.owner.sizes.symbolic(variable, example)
        return self._index

    def element(self, dtype: np.dtype[Any]) -> Expr:
        """The number as an expression in a kernel. NumPy converts it, and raises if it
        overflows."""
        trace, index = self.owner, self._index
        holds_any_size = dtype in (np.int64, np.float32, np.float64)
        if index is not None and holds_any_size and trace.sizes.is_at_hand(index):
            return index_value(index).to(ir_dtype(dtype))
        if dtype not in self._elements:
            try:
                np.array(self.example, dtype)
            except (OverflowError, ValueError):
                self.fixed()
                raise
            code = trace.guards.call(np.array, f"{self.variable}, {trace.guards.constant(dtype)}")
            change = f"{self.label} no longer fits in {dtype}"
            variable = trace.guards.let(code, change)
            source = TracedInput(variable, lambda: np.array(self.fixed(), dtype), is_computed=True)
            self._elements[dtype] = trace.input(source, (), dtype)[()]
        return self._elements[dtype]

    def fixed(self) -> Any:
        """The example value, which is guarded to stay the same."""
        trace = self.owner
        trace.require_open()
        place = origin_here("", trace.start).location
        change = f"{self.label} changed, and {place} needs its value"
        if (index := _known_index(self)) is not None:
            trace.sizes.equal(index, self.example, change)
        else:
            trace.guards.require_same(self.variable, self.example, change)
            trace.opaque_guards.append(change)
        return self.example

    def __bool__(self) -> bool:
        return bool(computed(self.owner, operator.ne, self, 0))

    def __neg__(self) -> Any:
        if type(self.example) is int:
            return computed(self.owner, operator.sub, 0, self)
        return computed(self.owner, operator.neg, self)

    def __abs__(self) -> Any:
        if (index := _known_index(self)) is not None:
            return size_number(self.owner, maximum(index, -index))
        return computed(self.owner, abs, self)

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __len__(self) -> int:
        """Like `__iter__`, raises the real number's `TypeError`, which the code may handle."""
        return len(self.example)

    def __iter__(self) -> Any:
        return iter(self.example)

    def __index__(self) -> int:
        operator.index(self.example)
        return operator.index(self.fixed())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.owner.call(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)
        found = getattr(self.example, name)
        return found if name in ("dtype", "shape", "ndim", "size") else getattr(self.fixed(), name)


def size_number(trace: Trace, index: Index) -> Any:
    """A size as the user's code sees it."""
    if isinstance(index, int):
        return index
    return Number(trace, hint(index), trace.guards.let(trace.sizes.code(index)), "a size", index)


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, Number) else value


def is_host_scalar(value: Any) -> bool:
    """Whether `value` is a scalar that is known before the kernels run, unlike an array's sum."""
    return issubclass(type(example_of(value)), _SCALARS)


def fixed(value: Any) -> Any:
    """`value` with each number in it replaced by its guarded value."""
    if type(value) in (tuple, list):
        return type(value)(map(fixed, value))
    return value.fixed() if isinstance(value, Number) else value


def code_of(trace: Trace, value: Any) -> str:
    """Code that gives `value`, which is made of numbers and constants."""
    if type(value) in (tuple, list):
        items = "".join(f"{code_of(trace, item)}, " for item in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) is slice:
        return f"slice(*{code_of(trace, (value.start, value.stop, value.step))})"
    return value.variable if isinstance(value, Number) else trace.guards.constant(value)


def computed(trace: Trace, function: Callable[..., Any], *args: Any) -> Any:
    """The result of a pure function of scalars. The guard code computes it again at each call."""
    numbers = [arg for arg in args if isinstance(arg, Number)]
    if not numbers or not all(map(is_host_scalar, args)):
        return function(*map(fixed, args))
    trace.require_open()
    trace.limit_length()
    try:
        example = function(*map(example_of, args))
    except Exception:
        fixed(args)  # The code may handle the error, so the trace is valid only for these values.
        raise
    codes, label = [code_of(trace, arg) for arg in args], numbers[0].label
    is_operator = getattr(function, "__module__", "") == "_operator"
    sign = _INFIX.get(function.__name__) if is_operator else None
    if sign and type(example) is int and (index := _polynomial(trace, function, args)) is not None:
        if isinstance(index, int):
            return index
        return Number(trace, example, trace.guards.let(sign.join(codes)), label, index)
    if sign and type(example) is bool:
        left, right = map(_known_index, args[::-1] if sign in ("<", ">=") else args)
        if left is not None and right is not None:
            guard = trace.sizes.equal if sign in ("==", "!=") else trace.sizes.at_most
            guard(left, right, _test_changed(trace, label))
            return example
    if not is_carried(example):
        return function(*map(fixed, args))
    code = sign.join(codes) if sign else trace.guards.call(function, ", ".join(codes))
    return scalar_result(trace, example, code, label)


def is_carried(example: Any) -> bool:
    """Whether a result of this type can be left to the guard code, instead of being fixed."""
    return type(example) in (bool, int, float) or isinstance(example, _REAL_NUMPY_SCALARS)


def scalar_result(trace: Trace, example: Any, code: str, label: str) -> Any:
    """The stand-in for the value of `code`. A boolean is guarded, and returned as it is."""
    guards, change = trace.guards, _test_changed(trace, label)
    variable = guards.let(code, change)
    guards.require_identical(f"type({variable})", type(example), change)
    if isinstance(example, bool | np.bool_):
        guards.require(variable if example else f"not {variable}", change)
        trace.opaque_guards.append(change)
        return example
    return Number(trace, example, variable, label)


def _test_changed(trace: Trace, label: str) -> str:
    return f"a test of {label} at {origin_here('', trace.start).location} came out differently"


def _known_index(value: Any) -> Index | None:
    """The index that a Python integer equals, if it has one without further guards."""
    if type(example_of(value)) is not int:
        return None
    return value._index if isinstance(value, Number) else int(value)


def _polynomial(trace: Trace, function: Callable[..., Any], args: Any) -> Index | None:
    if any(type(example_of(arg)) is not int for arg in args):
        return None
    if all(arg._index is None for arg in args if isinstance(arg, Number)):
        return None
    left, right = (arg.as_index() if isinstance(arg, Number) else arg for arg in args)
    if function in (operator.floordiv, operator.mod) and not trace.sizes.at_most(1, right):
        return None
    index: Index = function(left, right)
    return index


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any, *modulus: Any) -> Any:
        if modulus:
            return computed(self.owner, pow, self, other, *modulus)
        if not is_host_scalar(other):
            if isinstance(self.example, np.generic) and type(other) in (list, tuple):
                return function(*((other, self.fixed()) if reflected else (self.fixed(), other)))
            return NotImplemented
        return computed(self.owner, function, *((other, self) if reflected else (self, other)))

    return method


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: computed(self.owner, function, self, *args)


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.fixed(), *args)


for _name in [*_INFIX, "pow", "lshift", "rshift", "and", "or", "xor", "divmod"]:
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(Number, f"__{_name}__", _binary(_function, reflected=False))
    if _name not in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Number, f"__r{_name}__", _binary(_function, reflected=True))
for _function in (operator.pos, operator.invert, round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _carried(_function))
for _function in (int, float, complex, str, repr, format):
    setattr(Number, f"__{_function.__name__}__", _by_value(_function))
