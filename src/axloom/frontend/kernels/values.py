"""The values that a kernel's Python code holds, tensors and elements, and the operations on
elements.

The formulas and promotion rules are the NumPy front end's. An index is a kind of element.
Arithmetic on indices stays an index expression where it can, so that reads can be proved to be in
bounds.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from axloom.errors import KernelError
from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.arrays.tracer import ARITHMETIC_OPERATORS, OTHER_OPERATORS, Shaped
from axloom.frontend.numpy.guards import GuardedSizes
from axloom.frontend.numpy.operations.elementwise import choose_loop
from axloom.frontend.numpy.operations.operands import promoted, scalar_element
from axloom.frontend.numpy.operations.reductions import combiner_of, folded_dtype
from axloom.frontend.numpy.trace import Trace, ir_dtype, origin_here
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Read,
    Tensor,
    When,
    const,
    index_value,
    select,
    when,
)
from axloom.ir.graph import Origin
from axloom.ir.index import (
    Atom,
    Index,
    Var,
    hint,
    maximum,
    minimum,
    product,
    terms_of,
    variables_of,
)
from axloom.ops.scalars import widened


def refusal(problem: str, origin: Origin, kind: type[KernelError] = KernelError) -> KernelError:
    """The error for a mistake in a kernel. The first line of `problem` is the cause, and the rest
    says what to do."""
    cause, *way_out = problem.split("\n")
    return kind("\n".join([cause, origin.quoted, *way_out]))


def refuse(trace: Trace, problem: str) -> NoReturn:
    raise refusal(problem, origin_here("", trace.start))


@dataclass(frozen=True, eq=False)
class KernelTerm:
    """A scalar expression, with what the kernel language knows about it beyond the IR."""

    expr: Expr
    loops: frozenset[Var] = frozenset()
    """The loops that it depends on, including those of extent 1, which `expr` omits."""
    is_weak: bool = False
    """Whether it has only indices and Python numbers, and so adopts a float operand's dtype."""
    unrounded: Expr | None = None
    """The float32 value before rounding, for a result of arithmetic on 16-bit floats."""
    is_reduction: bool = False


class KernelValue:
    """Forwards each operation to the kernel being traced. `home` is the kernel that made it."""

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


class KernelElement(KernelValue):
    def __init__(self, owner: Trace, home: object, term: KernelTerm) -> None:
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
    """NumPy has no bfloat16, so users see axloom's own dtype for it."""
    return dtype if dtype is DType.BFLOAT16 else dtype.numpy


def _operator(ufunc: np.ufunc, order: int) -> Callable[..., Any]:
    return lambda self, *other: self._call(ufunc, *(self, *other)[::order])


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
    """The names of `count` positional arguments. A parameter `*i` gives i0, i1 and so on."""
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), default)
    return names + [f"{rest}{number}" for number in range(count - len(names))]


class ElementOperations:
    """Each operand is a `KernelTerm`, or a number that is known before the kernel runs."""

    def __init__(self, sizes: GuardedSizes, read_number: Callable[[Any, Read], Expr]) -> None:
        self._sizes, self._read_number = sizes, read_number

    def term(self, operand: Any) -> KernelTerm:
        if isinstance(operand, KernelTerm):
            return operand
        return self.astype(operand, promoted(operand))

    def ufunc(self, ufunc: np.ufunc, *operands: Any) -> KernelTerm:
        if (expr := _on_indices(self._sizes, ufunc, operands)) is not None:
            return _made_from(operands, expr)
        formula, dtypes, result = choose_loop(ufunc, _examples(operands))
        values = (self._as(x, _kernel_dtype(dtype, operands)) for x, dtype in zip(operands, dtypes))
        exact, dtype = formula(*map(widened, values)), _kernel_dtype(result, operands)
        term = _made_from(operands, exact.to(dtype))
        return replace(term, unrounded=exact) if dtype.is_half else term

    def where(self, condition: Any, *sides: Any) -> KernelTerm:
        if len(sides) != 2:
            raise TypeError("it takes a condition and two values")
        dtype = _kernel_dtype(promoted(*_examples(sides)), sides)
        then, otherwise = (self._as(side, dtype).to(dtype) for side in sides)
        term = _made_from(sides, _choice(self._as(condition, DType.BOOL), then, otherwise))
        return replace(term, loops=term.loops | self.term(condition).loops)

    def clip(self, value: Any, low: Any = None, high: Any = None) -> KernelTerm:
        for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
            value = value if bound is None else self.ufunc(ufunc, value, bound)
        return self.term(value)

    def astype(self, operand: Any, dtype: Any) -> KernelTerm:
        target = DType.BFLOAT16 if str(dtype) == "bfloat16" else ir_dtype(dtype)
        return replace(_made_from([operand], self._as(operand, target).to(target)), is_weak=False)

    def folded(self, ufunc: np.ufunc, term: KernelTerm) -> tuple[Combiner, Expr, DType]:
        """The combiner that reduces `term`, the value that it folds, and the result's dtype."""
        dtype = folded_dtype(ufunc, _example(term.expr.dtype))
        result = _kernel_dtype(dtype, [term])
        value = term.unrounded if term.unrounded is not None else widened(term.expr.to(result))
        return combiner_of(ufunc, dtype), value, result

    def _as(self, operand: Any, dtype: DType) -> Expr:
        if isinstance(operand, KernelTerm):
            return operand.expr.to(dtype)
        expr = scalar_element(operand, dtype.numpy)
        return self._read_number(operand, expr) if isinstance(expr, Read) else expr


def _made_from(operands: Sequence[Any], expr: Expr) -> KernelTerm:
    loops = frozenset().union(*(x.loops for x in operands if isinstance(x, KernelTerm)))
    return KernelTerm(expr, loops, all(map(_is_weak, operands)) and expr.dtype is not DType.BOOL)


def _is_weak(operand: Any) -> bool:
    if isinstance(operand, KernelTerm):
        return operand.is_weak
    return type(example_of(operand)) in (int, float)


def _example(dtype: DType) -> Any:
    """NumPy has no bfloat16, so float16 stands in for it during promotion."""
    return np.float16(0) if dtype.is_half else dtype.numpy.type(0)


def _examples(operands: Sequence[Any]) -> list[Any]:
    """For each term, a scalar that NumPy promotes as the term should be."""
    strong = (x for x in operands if not _is_weak(x))
    dtypes = [x.expr.dtype if isinstance(x, KernelTerm) else ir_dtype(promoted(x)) for x in strong]
    has_float = any(dtype.is_float for dtype in dtypes)
    has_both_halves = {DType.FLOAT16, DType.BFLOAT16} <= set(dtypes)

    def example(term: KernelTerm) -> Any:
        dtype = term.expr.dtype
        if term.is_weak and (dtype.is_float or has_float):
            return _example(dtype).item()
        return _example(dtype.computed_as if has_both_halves else dtype)

    return [example(x) if isinstance(x, KernelTerm) else x for x in operands]


def _kernel_dtype(dtype: np.dtype[Any], operands: Sequence[Any]) -> DType:
    has_bfloat = any(isinstance(x, KernelTerm) and x.expr.dtype is DType.BFLOAT16 for x in operands)
    return DType.BFLOAT16 if has_bfloat and dtype == np.float16 else ir_dtype(dtype)


_LARGEST = 2**56
"""Proofs treat indices as exact, so a number that may exceed this is a plain int64 value."""
_TRUE, _FALSE = const(True, DType.BOOL), const(False, DType.BOOL)

_ARITHMETIC: dict[Any, Callable[..., Index]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.positive: lambda a: a,
    np.absolute: lambda a: maximum(a, -a),
    np.minimum: minimum,
    np.maximum: maximum,
}
_COMPARISONS: dict[Any, Callable[[Index], Expr]] = {
    np.greater_equal: lambda gap: when([gap], _TRUE, _FALSE),
    np.greater: lambda gap: when([gap - 1], _TRUE, _FALSE),
    np.less_equal: lambda gap: when([-gap], _TRUE, _FALSE),
    np.less: lambda gap: when([-gap - 1], _TRUE, _FALSE),
    np.equal: lambda gap: when([gap, -gap], _TRUE, _FALSE),
    np.not_equal: lambda gap: when([gap, -gap], _FALSE, _TRUE),
}


def is_integer(operand: Any) -> bool:
    """Whether `operand` is an integer that is known before the kernel runs."""
    example = example_of(operand)
    return type(example) is int or isinstance(example, np.signedinteger)


def as_index(sizes: GuardedSizes, operand: Any) -> Index | None:
    if not isinstance(operand, KernelTerm):
        if not is_integer(operand):
            return None
        index = operand.as_index() if isinstance(operand, Number) else int(operand)
        return sizes.used(index) if _is_small(sizes, index) else None
    match operand.expr:
        case IndexValue(index):
            return index
        case Const(value, DType.INT64) if abs(value) <= _LARGEST:
            return int(value)
    return None


def _on_indices(sizes: GuardedSizes, ufunc: np.ufunc, operands: Sequence[Any]) -> Expr | None:
    """The result of `ufunc` as an index or a condition on indices, if it is one."""
    if ufunc not in _ARITHMETIC and ufunc not in _COMPARISONS:
        return None
    for operand in sorted(operands, key=lambda operand: not isinstance(operand, KernelTerm)):
        if as_index(sizes, operand) is None:  # Terms first: this makes a number a symbol.
            return None
    indices = [index for operand in operands if (index := as_index(sizes, operand)) is not None]
    if ufunc in _COMPARISONS:
        return _COMPARISONS[ufunc](indices[0] - indices[1])
    divides = ufunc in (np.floor_divide, np.remainder)
    if divides and (variables_of(indices[1]) or not sizes.at_most(1, indices[1])):
        return None
    result = _ARITHMETIC[ufunc](*indices)
    can_grow = ufunc in (np.add, np.subtract, np.multiply)
    return None if can_grow and not _is_small(sizes, result) else index_value(result)


def _choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`np.where`, in which a condition on indices guards the reads of the side it selects."""
    match condition:
        case When(conditions, holds, fails):
            return _when(
                conditions, _choice(holds, then, otherwise), _choice(fails, then, otherwise)
            )
        case Call("not", (opposite,)) if _is_positional(condition):
            return _choice(opposite, otherwise, then)
        case Call("and", (first, second)) if _is_positional(condition):
            return _choice(first, _choice(second, then, otherwise), otherwise)
        case Call("or", (first, second)) if _is_positional(condition):
            return _choice(first, then, _choice(second, then, otherwise))
    return select(condition, then, otherwise)


def _is_positional(condition: Expr) -> bool:
    if isinstance(condition, Call) and condition.op in ("not", "and", "or"):
        return any(map(_is_positional, condition.args))
    return isinstance(condition, When | Const)


def _when(conditions: Sequence[Index], then: Expr, otherwise: Expr) -> Expr:
    if isinstance(then, When) and then.otherwise is otherwise:
        return when([*conditions, *then.conditions], then.then, otherwise)
    return when(conditions, then, otherwise)


def _is_small(sizes: GuardedSizes, index: Index) -> bool:
    return sizes.at_most(_magnitude(index), _LARGEST)


def _magnitude(index: Index) -> Index:
    """A bound on every intermediate value in computing `index`. Symbols are never negative."""

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return atom.extent
        return sum(map(_magnitude, atom.operands)) if atom.operands else atom

    return sum(abs(count) * product(map(of_atom, atoms)) for atoms, count in terms_of(index))
