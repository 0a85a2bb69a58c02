"""What a kernel's code holds: tensors, and elements, of which indices are one kind."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from axloom.errors import KernelError
from axloom.frontend.numpy.arrays.tracer import ARITHMETIC_OPERATORS, OTHER_OPERATORS, Shaped
from axloom.frontend.numpy.trace import Trace, origin_here
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ir.graph import Origin
from axloom.ir.index import Var, hint


def refusal(problem: str, origin: Origin, kind: type[KernelError] = KernelError) -> KernelError:
    """The first line of `problem` is the cause, and any others say what to do."""
    cause, *way_out = problem.split("\n")
    return kind("\n".join([cause, origin.quoted, *way_out]))


def refuse(trace: Trace, problem: str) -> NoReturn:
    raise refusal(problem, origin_here("", trace.start))


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar expression, and what the language knows of it beyond the IR."""

    expr: Expr
    loops: frozenset[Var] = frozenset()
    """Those that it was made from, though `expr` omits any of extent 1."""
    is_weak: bool = False
    """Made of indices and Python numbers alone, so it takes the width of a float beside it."""
    unrounded: Expr | None = None
    """In float32, for the result of arithmetic on 16-bit floats."""
    is_reduction: bool = False


class KernelValue:
    """Sends every operation on it to the kernel that is being traced."""

    def __init__(self, owner: Trace, home: object) -> None:
        self.owner, self.home = owner, home

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self.owner.kernel is None:
            refuse(self.owner, f"{self!r} is used after its kernel ended\nReturn a tensor instead.")
        return self.owner.call(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._call(function, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        refuse(self.owner, f"{self!r} is assigned to\nDefine a new tensor with axloom.compute.")

    def __iter__(self) -> NoReturn:
        refuse(self.owner, f"Python iterates over {self!r}\nUse axloom.sum_over, or indices.")

    def __bool__(self) -> NoReturn:
        refuse(
            self.owner,
            f"Python branches on {self!r}, which has no value while the kernel is traced\n"
            "Use np.where for `if`, & | ~ for `and`, `or`, `not` and chained comparisons, "
            "and np.minimum and np.maximum for `min` and `max`.",
        )

    def __hash__(self) -> NoReturn:
        refuse(
            self.owner,
            f"Python looks up {self!r} in a set or dict, but it has no value while the kernel is "
            "traced\nJoin comparisons with |, or index an array.",
        )

    def _as_number(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(
            self.owner,
            f"Python needs the value of {self!r}, which has none while the kernel is traced\n"
            "Use NumPy's functions rather than math's, .astype to convert, axloom.sum_over to "
            "loop, and an array rather than a list to look values up.",
        )

    __int__ = __float__ = __complex__ = __index__ = __round__ = __trunc__ = __array__ = _as_number

    def astype(self, dtype: Any) -> Any:
        return self._call(np.astype, self, dtype)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return self._call(np.clip, self, min, max)


class Element(KernelValue):
    def __init__(self, owner: Trace, home: object, term: Term) -> None:
        super().__init__(owner, home)
        self.term = term

    @property
    def dtype(self) -> Any:
        return _public_dtype(self.term.expr.dtype)

    def __repr__(self) -> str:
        return "an index expression" if self.term.is_weak else "an element"


class KernelTensor(KernelValue, Shaped):
    def __init__(self, owner: Trace, home: object, tensor: Tensor) -> None:
        super().__init__(owner, home)
        self.tensor, self.extents = tensor, tensor.shape

    @property
    def dtype(self) -> Any:
        return _public_dtype(self.tensor.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a kernel's tensor has no attribute {name!r}")
        refuse(self.owner, f".{name} is taken of {self!r}\n{READ_ELEMENTS}")

    def __repr__(self) -> str:
        return f"the tensor `{self.tensor.name}` of shape {tuple(map(hint, self.extents))}"


READ_ELEMENTS = "A kernel works on elements, as in x[i, j]. Use whole arrays outside it."


def _public_dtype(dtype: DType) -> Any:
    """NumPy has no bfloat16, so that one stands for itself."""
    return dtype if dtype is DType.BFLOAT16 else dtype.numpy


def _operator(ufunc: np.ufunc, way: int) -> Callable[..., Any]:
    return lambda self, *other: self._call(ufunc, *(self, *other)[::way])


for _name, _ufunc in (ARITHMETIC_OPERATORS | OTHER_OPERATORS).items():
    setattr(KernelValue, f"__{_name}__", _operator(getattr(np, _ufunc), 1))
    if _name in ARITHMETIC_OPERATORS:
        setattr(KernelValue, f"__r{_name}__", _operator(getattr(np, _ufunc), -1))


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def unique(self, wanted: str) -> str:
        """`wanted`, or else `wanted_2`, `wanted_3` and so on."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([wanted], numbered) if n not in self._taken)
        self._taken.add(name)
        return name


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    is_plain = type(function) in (FunctionType, MethodType, functools.partial)
    try:
        return inspect.signature(function) if is_plain else None
    except (TypeError, ValueError):
        return None


def parameter_names(function: Callable[..., Any], count: int, default: str) -> list[str]:
    """One for each of `count` positional arguments. Those that `*i` takes are i0, i1, ..."""
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), default)
    return names + [f"{rest}{number}" for number in range(count - len(names))]
