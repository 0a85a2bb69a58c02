"""The kernel language: what `compute`, `sum_over` and `x[i, j]` do while a kernel is traced."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from axloom.frontend.kernels.definitions import Definitions, Reduction
from axloom.frontend.kernels.values import (
    READ_ELEMENTS,
    ElementOperations,
    KernelElement,
    KernelTensor,
    KernelTerm,
    KernelValue,
    Names,
    as_index,
    is_integer,
    parameter_names,
    refuse,
    signature_of,
)
from axloom.frontend.numpy.arrays.number import Number, example_of, is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects.proxy import Proxy, subject_of
from axloom.frontend.numpy.operations.operands import indices_of
from axloom.frontend.numpy.trace import Trace, origin_here
from axloom.frontend.recognition import INTRINSICS
from axloom.ir.axes import point_of
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Lookup, Read, Tensor, index_value, walk
from axloom.ir.graph import Origin
from axloom.ir.index import Index, Var, hint
from axloom.nesting import leaves
from axloom.ops import Unsupported

_DEEPEST = 160
"""Nested operations. Later passes recurse over expressions, within Python's recursion limit."""
_OPERATIONS = "Those are the ufuncs, such as np.rint, and np.where, np.clip and .astype."
_REDUCTIONS: dict[Any, np.ufunc] = {
    INTRINSICS["sum_over"]: np.add,
    INTRINSICS["max_over"]: np.maximum,
    INTRINSICS["min_over"]: np.minimum,
}


class KernelTrace:
    """The state of one run of a kernel's function."""

    def __init__(self, trace: Trace, parent: KernelTrace | None, origin: Origin) -> None:
        self.trace, self.parent = trace, parent
        self.definitions = Definitions(trace.sizes, origin)
        self.arguments: dict[Tensor, Tensor] = {}
        """For each tensor from outside the kernel, the caller's tensor."""
        self._captured: dict[Tensor, Tensor] = {}
        self._scalars = ElementOperations(trace.sizes, self._read_number)
        self._open_loops: list[Var] = []
        self._unnamed: list[Reduction] | None = None
        """The reductions made so far inside the current `compute`, or None outside any."""

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Handle a call of a NumPy or axloom function from the kernel's code."""
        if function is INTRINSICS["compute"] or function in _REDUCTIONS:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as error:
                self._refuse(f"{function.__name__} is called wrongly: {error}")
            if function is INTRINSICS["compute"]:
                return self.compute(*args, **kwargs)
            return self._reduce(function, *args)
        is_own = any(isinstance(value, KernelValue) for value in leaves((args, kwargs)))
        if function is operator.getitem and (is_own or _is_one_element(*args)):
            return self._element(self._read(*args))
        if is_own and function is np.divmod:
            return self(np.floor_divide, args, kwargs), self(np.remainder, args, kwargs)
        if is_own:
            return self._element(self._apply(function, args, kwargs))
        self.trace.kernel = None
        try:
            return self.trace.call(function, *args, **kwargs)
        finally:
            self.trace.kernel = self

    def parameter(self, value: Any, name: str) -> Any:
        """The value that the kernel's function receives for an argument."""
        if isinstance(value, KernelElement):
            self._refuse(f"a kernel is called on {value!r}\nPass tensors and numbers.")
        if not isinstance(value, Tracer | KernelTensor):
            return value
        return KernelTensor(self.trace, self, self._new_input(value.tensor, _home(value), name))

    def tensor_of(self, value: Tracer | KernelTensor | KernelElement) -> Tensor:
        """An element becomes a tensor with no axes."""
        if isinstance(value, KernelElement):
            term = self._operand(value, "a kernel returns")
            if term.is_reduction and isinstance(read := self.definitions.resolve(term.expr), Read):
                return read.tensor
            return self.tensor_of(self.compute((), lambda: value))
        name = value.tensor.name if isinstance(value, KernelTensor) else value.memory.label
        return self._own(value.tensor, _home(value), name)

    def compute(self, shape: Any, element: Any = None, /, *, name: Any = None) -> Any:
        if element is None:
            return functools.partial(self.compute, shape, name=name)
        origin, around = self._origin(), (self._open_loops, self._unnamed)
        reductions: list[Reduction] = []
        self._open_loops, self._unnamed = [], reductions
        try:
            axes, terms, is_tuple = self._evaluate("compute", shape, element, "i")
        finally:
            self._open_loops, self._unnamed = around
        names = self._tensor_names(name, element, len(terms) if is_tuple else None)
        whole = self.definitions.whole_reduction(terms)
        for reduction in reductions:
            if reduction is not whole:
                self._name(reduction, f"{names[0]}_{reduction.combiner.name}")
        if whole:
            tensors = self.definitions.add_reduce(names, axes, whole)
        else:
            add = self.definitions.add_map
            tensors = tuple(add(n, axes, term.expr, origin) for n, term in zip(names, terms))
        values = tuple(KernelTensor(self.trace, self, tensor) for tensor in tensors)
        return values if is_tuple else values[0]

    def _reduce(self, function: Any, extents: Any, term: Any, /) -> Any:
        origin, ufunc = self._origin(), _REDUCTIONS[function]
        over, terms, is_tuple = self._evaluate(function.__name__, extents, term, "r")
        is_evaluated = all(loop.extent != 0 for loop in self._open_loops)
        if ufunc.identity is None and is_evaluated and any(loop.extent == 0 for loop in over):
            self._refuse(f"{function.__name__} has no terms, and so no value")
        combiners, bodies, dtypes = zip(*(self._scalars.folded(ufunc, each) for each in terms))
        axes = tuple(loop for loop in self._open_loops if any(loop in t.loops for t in terms))
        reduction = Reduction(axes, over, combiners[0], bodies, origin)
        self.definitions.declare(reduction)
        if self._unnamed is None:
            self._name(reduction, reduction.combiner.name)
        else:
            self._unnamed.append(reduction)
        values = tuple(
            self._element(
                KernelTerm(r[point_of(axes)].to(dtype), frozenset(axes), is_reduction=True)
            )
            for r, dtype in zip(reduction.placeholders, dtypes)
        )
        return values if is_tuple else values[0]

    def _evaluate(
        self, caller: str, extents: Any, function: Any, default_name: str
    ) -> tuple[tuple[Var, ...], list[KernelTerm], bool]:
        """Call `function` on new loops. Returns those, its terms, and whether it gave a tuple."""
        shape = self._shape(caller, extents)
        if not callable(function):
            self._refuse(f"{caller} takes a function of the indices, not {described(function)}")
        try:
            if signature := signature_of(function):
                signature.bind(*shape)
        except TypeError:
            self._refuse(
                f"{caller} has {len(shape)} loops here, but its function takes {signature}\n"
                "Give it one parameter for each, or *i."
            )
        names = Names(loop.name for loop in self._open_loops)
        wanted = parameter_names(function, len(shape), default_name)
        loops = tuple(Var(names.unique(name), extent) for name, extent in zip(wanted, shape))
        indices = (
            KernelTerm(index_value(i), frozenset([v]), True) for v, i in zip(loops, point_of(loops))
        )
        around, self._open_loops = self._open_loops, [*self._open_loops, *loops]
        try:
            returned = function(*map(self._element, indices))
            is_tuple = type(returned) is tuple and len(returned) > 0
            role = f"the function given to {caller} returns"
            operands = [self._operand(x, role) for x in (returned if is_tuple else [returned])]
        finally:
            self._open_loops = around
        terms = list(map(self._term, operands))
        if _depth(term.expr for term in terms) > _DEEPEST:
            self._refuse(
                f"an expression in {caller} is more than {_DEEPEST} operations deep\n"
                "Write a long sum with axloom.sum_over, or define a tensor for a part of it."
            )
        return loops, terms, is_tuple

    def _shape(self, caller: str, extents: Any) -> list[Index]:
        given = extents if type(extents) in (tuple, list) else [extents]
        for extent in given:
            if not (is_integer(extent) or isinstance(example_of(extent), np.integer)):
                self._refuse(
                    f"an extent of {caller} must be an integer, not {described(extent)}\n"
                    "For a range that depends on an index, mask its terms with np.where."
                )
        shape = list(map(self.trace.sizes.extent, indices_of(self.trace, given)))
        if any(hint(extent) < 0 for extent in shape):
            self._refuse(f"{caller} is given a negative extent: {tuple(map(hint, shape))}")
        return shape

    def _tensor_names(self, given: Any, function: Any, count: int | None) -> list[str]:
        """`count` is the length of the tuple of elements, or None for a single element."""
        if given is None:
            own = getattr(function, "__name__", "")
            given = own if own.isidentifier() else "tensor"
        names = _numbered(given, count) if type(given) is str and given else given
        is_valid = type(names) in (tuple, list) and all(type(n) is str and n for n in names)
        if not is_valid or len(names) != (count or 1):
            self._refuse(f"compute needs a name, or one for each of its results, not {given!r}")
        return list(map(self.definitions.names.unique, names))

    def _name(self, reduction: Reduction, stem: str) -> None:
        count = len(reduction.bodies)
        wanted = _numbered(stem, count if count > 1 else None)
        reduction.names = tuple(map(self.definitions.names.unique, wanted))

    def _read(self, source: Any, key: Any) -> KernelTerm:
        if not isinstance(source, Tracer | KernelTensor):
            self._refuse(f"{described(source)} is indexed, but only a tensor can be")
        tensor = self.tensor_of(source)
        key = key if type(key) is tuple else (key,)
        operands = [self._operand(each, f"`{tensor.name}` is indexed by") for each in key]
        if len(key) != len(tensor.shape):
            self._refuse(
                f"`{tensor.name}` has {len(tensor.shape)} axes but is read with {len(key)} "
                "indices\nGive one for each axis, as in x[i, j]."
            )
        read = tensor[tuple(map(self._position, operands, tensor.shape))]
        self.definitions.read_origins[read] = self._origin()
        return KernelTerm(
            read, frozenset().union(*(x.loops for x in operands if isinstance(x, KernelTerm)))
        )

    def _position(self, operand: Any, extent: Index) -> Index:
        if (index := as_index(self.trace.sizes, operand)) is not None:
            return index
        value = self._term(operand).expr
        if not value.dtype.is_integer:
            self._refuse(f"an index must be an integer, not {value.dtype}\nUse // or .astype(int).")
        return Lookup(value.to(DType.INT64), extent)

    def _apply(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> KernelTerm:
        name, scalars, given = function.__name__, self._scalars, args
        rule: Callable[..., KernelTerm]
        if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature:
            rule = functools.partial(scalars.ufunc, function)
        elif isinstance(function, type) and issubclass(function, np.generic):
            rule = functools.partial(scalars.astype, dtype=function)
        elif function is np.astype:
            rule, given = functools.partial(scalars.astype, dtype=args[1]), args[:1]
        elif function is np.where:
            rule = scalars.where
        elif function is np.clip:
            rule, (given, kwargs) = scalars.clip, _with_bounds_in_place(args, kwargs)
        else:
            self._refuse(f"{name} is no operation on elements\n{_OPERATIONS} {READ_ELEMENTS}")
        if kwargs:
            self._refuse(f"{name} takes no keywords in a kernel")
        operands = [
            None if x is None and function is np.clip else self._operand(x, f"{name} is given")
            for x in given
        ]
        try:
            return rule(*operands)
        except (Unsupported, TypeError, ValueError, OverflowError) as error:
            problem = f"{name} cannot be applied to these elements: {error}"
        self._refuse(problem)

    def _operand(self, value: Any, role: str) -> Any:
        """`value` as a `KernelTerm` or a number. `role` begins the error message."""
        if isinstance(value, KernelElement):
            stray = sorted(loop.name for loop in value.term.loops.difference(self._open_loops))
            if value.home is not self or stray:
                where = f"the loop `{stray[0]}`" if stray else "the kernel"
                self._refuse(
                    f"{role} {value!r} outside {where} that it was made in\n"
                    "Define a tensor there with axloom.compute, and read that."
                )
            return value.term
        if isinstance(value, Tracer | KernelTensor) and not value.ndim:
            return self._read(value, ())
        if not is_host_scalar(value) or isinstance(example_of(value), complex | np.complexfloating):
            self._refuse(f"{role} {described(value)}\n{READ_ELEMENTS}")
        return value

    def _term(self, operand: Any) -> KernelTerm:
        try:
            return self._scalars.term(operand)
        except Unsupported:
            problem = f"the number {example_of(operand)} fits no dtype that a kernel has"
        self._refuse(problem)

    def _read_number(self, number: Number, read: Read) -> Expr:
        return self._own(read.tensor, None, number.label)[()]

    def _own(self, tensor: Tensor, home: object, label: str) -> Tensor:
        """This kernel's tensor for one that `home` made. A tensor from outside becomes an input."""
        if home is self:
            return tensor
        if tensor not in self._captured:
            self._captured[tensor] = self._new_input(tensor, home, label.split(" ")[-1])
        return self._captured[tensor]

    def _new_input(self, tensor: Tensor, home: object, name: str) -> Tensor:
        if self.parent is None and home is not None:
            self._refuse(f"`{tensor.name}` is used after its kernel ended\nReturn it instead.")
        own = Tensor(self.definitions.names.unique(name), tensor.shape, tensor.dtype)
        self.arguments[own] = self.parent._own(tensor, home, name) if self.parent else tensor
        return own

    def _element(self, term: KernelTerm) -> KernelElement:
        return KernelElement(self.trace, self, term)

    def _origin(self) -> Origin:
        return origin_here("", self.trace.start)

    def _refuse(self, problem: str) -> NoReturn:
        refuse(self.trace, problem)


def _depth(roots: Iterable[Expr]) -> int:
    depths: dict[Expr, int] = {}
    for expr in walk(roots):
        depths[expr] = 1 + max(map(depths.__getitem__, expr.children), default=0)
    return max(depths.values())


def _home(value: Tracer | KernelTensor) -> object:
    return value.home if isinstance(value, KernelTensor) else None


def _is_one_element(array: Any, key: Any) -> bool:
    key = key if type(key) is tuple else (key,)
    return isinstance(array, Tracer) and len(key) == array.ndim and all(map(is_integer, key))


def _with_bounds_in_place(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `np.clip` with its bounds made positional, and its other keywords."""
    given, rest = list(args), dict(kwargs)
    for bound in ("min", "max")[len(args) - 1 :]:
        given.append(rest.pop(bound if bound in rest else f"a_{bound}", None))
    return given, rest


def _numbered(stem: str, count: int | None) -> list[str]:
    return [stem] if count is None else [f"{stem}{number}" for number in range(count)]


def described(value: Any) -> str:
    if type(value) is Proxy:
        return f"{subject_of(value).label}, a {type(subject_of(value).real).__name__}"
    if value is None or isinstance(value, KernelValue):
        return repr(value)
    kind = value.__class__.__name__
    return f"{'an' if kind[0] in 'aeiouAEIOU' else 'a'} {kind}"
