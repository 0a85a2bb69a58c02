"""Tensors, and the scalar expressions that define one element from elements of other tensors.

Build expressions with Python's operators and the lower-case functions here, which check dtypes.
Nothing is promoted implicitly, except that a Python number takes the dtype of the other operand.
Expressions are interned, so equal ones are the same object and form a DAG.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from axloom.errors import InvalidIRError
from axloom.ir.dtype import DType, convert
from axloom.ir.index import (
    Atom,
    Bounds,
    Index,
    Interned,
    Var,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    nested_atoms,
    product,
    variables_of,
)
from axloom.ir.primitives import PRIMITIVES

Operand: TypeAlias = "Expr | float"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph, or a buffer of a loop nest. Compared by identity."""

    name: str
    shape: tuple[Index, ...]
    dtype: DType
    strides: tuple[Index, ...] | None = None
    """In elements. A tensor with strides is *pinned*: it must exist in memory, with that layout.
    The compiler may fuse any other tensor away."""
    alias_of: Tensor | None = field(default=None, repr=False)
    """The tensor whose memory this one shares, perhaps under another shape."""
    start: int = 0
    """How many elements into that memory it begins."""

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def storage(self) -> Tensor:
        return self.alias_of or self

    @cached_property
    def layout(self) -> tuple[Index, ...]:
        return dense_strides(self.shape) if self.strides is None else self.strides

    @property
    def span(self) -> Index:
        """How many elements of memory it covers, gaps included. No stride may be negative."""
        return 1 + dot((extent - 1 for extent in self.shape), self.layout)

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Read:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) != len(self.shape):
            raise InvalidIRError(f"{self.name} has {len(self.shape)} axes, not {len(indices)}")
        return Read(self, indices)


def _operator(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: call(op, self, other)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: call(op, other, self)


class Expr(metaclass=Interned):
    """`==` asks whether two expressions are the same. `eq` and `ne` build value comparisons."""

    dtype: DType

    @staticmethod
    def identity(*args: Any) -> object:
        return args

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The operands, and the expressions that the indices use as lookups."""
        if not (indices := self.indices):
            return self.operands
        return (*[found.value for found in lookups_in(indices)], *self.operands)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(
            *(operand.variables for operand in self.operands), *map(variables_of, self.indices)
        )

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __invert__(self) -> Expr:
        return call("not", self)

    def to(self, dtype: DType) -> Expr:
        """The value converted to `dtype`."""
        if dtype is self.dtype:
            return self
        if isinstance(self, Const):
            return const(self.value, dtype)
        return Call("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits, read as another dtype of equal width."""
        if dtype.itemsize != self.dtype.itemsize or DType.BOOL in (dtype, self.dtype):
            raise InvalidIRError(f"cannot read the bits of {self.dtype} as {dtype}")
        return Call("bitcast", (self,), dtype)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float
    dtype: DType

    @staticmethod
    def identity(*args: Any) -> object:
        return repr(args[0]), args[1]  # Unlike ==, repr tells 0.0 from -0.0 and matches NaN.


@dataclass(frozen=True, eq=False)
class Read(Expr):
    tensor: Tensor
    at: tuple[Index, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """An index or a size as an int64 value."""

    index: Index
    dtype = DType.INT64

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """One of `PRIMITIVES`, or `cast`, `bitcast`, `select` or `checking`. The last gives its first
    argument, and evaluates the others only for the errors that they may raise."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class When(Expr):
    """`then` where every condition is >= 0, else `otherwise`. Only the chosen side is evaluated."""

    conditions: tuple[Index, ...]
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.then.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.then, self.otherwise

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.conditions

    @cached_property
    def shared(self) -> tuple[When, ...]:
        """The `When`s that both sides evaluate. A pass that handles each side separately must
        handle these first, or a chain of `a = when(c, a + 1, a)` would take exponential time."""
        others = set(unconditional([self.otherwise]))
        return tuple(e for e in unconditional([self.then]) if isinstance(e, When) and e in others)


@dataclass(frozen=True, eq=False)
class FiniteOr(Expr):
    """`value` if it is finite, else the sum of `term` over `over`, accumulated in float64.

    The sum is seldom evaluated, so it must not steer fusion or scheduling. In its place they see a
    read of the first element of each of its tensors, which ties no loop. Those tensors must be
    pinned and never overwritten, so that all of each is there whenever its first element is.
    """

    value: Expr
    over: tuple[Var, ...]
    term: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @cached_property
    def operands(self) -> tuple[Expr, ...]:
        tensors = dict.fromkeys(read.tensor for read in reads_in([self.term]))
        return self.value, *(tensor[(0,) * len(tensor.shape)] for tensor in tensors)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.value.variables | self.term.variables.difference(self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom):
    """An int64 value used as an index. Outside `range(extent)` it raises IndexOutOfRangeError."""

    value: Expr
    extent: Index

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.value.variables

    @cached_property
    def bounds(self) -> Bounds:
        return 0, self.extent - 1

    @property
    def least(self) -> float:
        return 0

    def __repr__(self) -> str:
        return f"lookup({self.value})"


def const(value: float, dtype: DType) -> Expr:
    if dtype.is_integer and isinstance(value, int):
        value = (value + 2**63) % 2**64 - 2**63
    elif dtype.is_float:
        value = float(value)
    return Const(convert(value, dtype).item(), dtype)


def index_value(index: Index) -> Expr:
    return const(index, DType.INT64) if isinstance(index, int) else IndexValue(index)


def call(op: str, *operands: Operand) -> Expr:
    """Apply one of `PRIMITIVES`."""
    primitive, args = PRIMITIVES[op], _of_one_dtype(op, operands)
    dtype = args[0].dtype
    kind = "f" if dtype.is_float else "i" if dtype.is_integer else "b"
    if len(args) != primitive.arity or kind not in primitive.accepts or dtype.is_half:
        raise InvalidIRError(f"{op} does not take {len(args)} operands of {dtype}")
    return Call(op, args, DType.BOOL if primitive.compares else dtype)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """A choice that depends on a value. Both sides are evaluated."""
    if condition.dtype is not DType.BOOL:
        raise InvalidIRError(f"select needs a bool condition, not {condition.dtype}")
    sides = _of_one_dtype("select", (then, otherwise))
    if isinstance(condition, Const):
        return sides[0 if condition.value else 1]
    return Call("select", (condition, *sides), sides[0].dtype)


def when(conditions: Iterable[Index], then: Operand, otherwise: Operand) -> Expr:
    """A choice that depends on indices. It can keep a read in bounds, as padding needs."""
    sides = _of_one_dtype("when", (then, otherwise))
    open_conditions = tuple(dict.fromkeys(c for c in conditions if not is_nonnegative(c)))
    if any(is_nonnegative(-1 - condition) for condition in open_conditions):
        return sides[1]
    return When(open_conditions, *sides) if open_conditions else sides[0]


def lookup(value: Expr, extent: Index) -> Index:
    """A checked index into an axis of `extent`, which must not be empty."""
    if not value.dtype.is_integer or extent == 0:
        raise InvalidIRError(f"cannot index an axis of extent {extent} by {value.dtype}")
    return Lookup(value.to(DType.INT64), extent)


def gather(tensor: Tensor, at: Iterable[Index]) -> Expr:
    """`tensor[at]`. Its lookups stay checked even if fusion replaces the read by an expression."""
    read = tensor[tuple(at)]
    checks = tuple(IndexValue(found) for found in lookups_in(read.at))
    return Call("checking", (read, *checks), read.dtype) if checks else read


def lookups_in(indices: Iterable[Index]) -> list[Lookup]:
    return [atom for index in indices for atom in nested_atoms(index) if isinstance(atom, Lookup)]


def is_size(index: Index) -> bool:
    """Whether `index` depends on symbols alone: on no loop, and on no value in memory."""
    return not variables_of(index) and not any(lookups_in([index]))


def example_bytes(tensor: Tensor) -> int:
    return hint(tensor.size) * tensor.dtype.itemsize


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct subexpression once, children first."""
    seen: dict[Expr, None] = {}
    parents, pending = list[Expr](), [iter(roots)]  # Expressions can be too deep for recursion.
    while pending:
        for expr in pending[-1]:
            if expr.children and expr not in seen:
                parents.append(expr)
                pending.append(iter(expr.children))
                break
            seen[expr] = None
        else:
            pending.pop()
            if parents:
                seen[parents.pop()] = None
    return list(seen)


def reads_in(roots: Iterable[Expr]) -> list[Read]:
    return [expr for expr in walk(roots) if isinstance(expr, Read)]


def unconditional(roots: Iterable[Expr]) -> list[Expr]:
    """The subexpressions that are evaluated whichever side each `When` takes."""
    seen: dict[Expr, None] = {}
    stack = list(roots)
    while stack:
        if (expr := stack.pop()) not in seen:
            seen[expr] = None
            stack += expr.shared if isinstance(expr, When) else expr.children
    return list(seen)


def masked_parts(value: Expr, old: Expr) -> tuple[Expr, Expr] | None:
    """(mask, new), if `value` is `new` where the mask holds and `old` elsewhere."""
    match value:
        case Call("select", (mask, new, otherwise)) if otherwise is old:
            return mask, new
        case When(conditions, then, Const() as new) if then is old:  # As `tril_` writes.
            return when(conditions, const(False, DType.BOOL), True), new
    return None


def _of_one_dtype(op: str, operands: Iterable[Operand]) -> tuple[Expr, ...]:
    operands = tuple(operands)
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise InvalidIRError(f"{op} needs operands of one dtype, not {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    if dtype.is_integer and any(isinstance(o, float) and not o.is_integer() for o in operands):
        raise InvalidIRError(f"{op} on {dtype} would truncate a fractional operand")
    return tuple(o if isinstance(o, Expr) else const(o, dtype) for o in operands)


@dataclass(frozen=True)
class Guard:
    """One side of a `When`: where every condition is >= 0 or, unless `holds`, where one is not."""

    conditions: tuple[Index, ...]
    holds: bool = True

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*map(variables_of, self.conditions))


Guards: TypeAlias = tuple[Guard, ...]
"""The sides taken on the way to an expression or a statement, outermost first."""


def within(guards: Guards, inside: Expr, outside: Expr) -> Expr:
    """An expression that is `inside` where all the guards pass, and `outside` elsewhere."""
    for guard in reversed(guards):
        inside = when(guard.conditions, *((inside, outside) if guard.holds else (outside, inside)))
    return inside
