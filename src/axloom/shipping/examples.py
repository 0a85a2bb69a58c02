"""The example call of an export, what a front end is asked to trace, and what it gives back."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from axloom.compiler.precision.rounding import LayerPrecision
from axloom.errors import ExportError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import Index, Symbol
from axloom.shipping.container import Weight
from axloom.shipping.trees import Tree, reordered, rotated, tree_of, with_arrays

_ADVICE = 'as in dynamic={"x": ("batch", None)} or dynamic={"x": {0: "batch"}}'


class Example(NamedTuple):
    name: str
    value: Any
    """An array or a tensor."""
    shape: tuple[int | str, ...]
    """With the names of the free sizes."""


@dataclass(frozen=True)
class TraceRequest:
    function: Callable[..., Any]
    examples: Sequence[Example]
    arguments: Callable[[Sequence[Any]], tuple[list[Any], dict[str, Any]]]
    """Gives the call's args and kwargs, with other arrays in place of the examples."""
    sizes: Mapping[str, int]
    symbols: Mapping[str, Symbol]
    """For the sizes that are free in this trace. One whose minimum is 1 is traced as if it were
    more, so the caller must check that the trace is right there."""


@dataclass(frozen=True)
class ExportTrace:
    graph: Graph
    arguments: Mapping[Tensor, int]
    """For each input that is an argument, its position among the examples."""
    weights: Mapping[Tensor, tuple[str, Weight]]
    """For each other input, a name, which need not be unique, and its contents."""
    sizes: Mapping[Symbol, Index]
    """The graph's symbols, where they can be written in the request's."""
    conditions: Mapping[tuple[str, Index], str]
    """Each is `index <test> 0`, in the request's symbols, with the line that needs it, if known."""
    results: Tree
    layers: Sequence[LayerPrecision] = ()
    """Once it has been rounded, what each layer was rounded to."""
    replay: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    """Runs the traced operations in their framework, from arrays to arrays."""


class Frontend(Protocol):
    def is_array(self, value: Any) -> bool: ...

    def dtype_of(self, name: str, example: Any) -> DType: ...

    def trace(self, request: TraceRequest) -> ExportTrace: ...


class ExampleCall:
    """The arguments by name, and the axes that `dynamic` frees."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dynamic: Any,
        is_array: Callable[[Any], bool],
    ) -> None:
        self._function, signature = function, _signature(function)
        self._keywords = [name for name in kwargs if _is_declared(signature, name)]
        self.further_keywords = [name for name in kwargs if name not in self._keywords]
        """The keywords that go to `**kwargs`, where the function can see their order."""
        names, positional = _parameter_names(signature, args, kwargs)
        self._given = dict(zip(names, args)) | dict(kwargs)
        arrays: list[tuple[str, Any]] = []
        order = dict.fromkeys([*positional, *self._given])
        self._trees = {name: tree_of(self._given[name], name, is_array, arrays) for name in order}
        self.parameters = [
            {"name": name, "positional": name in positional, "value": tree}
            for name, tree in self._trees.items()
        ]
        dynamic = _checked(dynamic, [name for name, _ in arrays])
        self.examples = [Example(n, a, _shape(n, a.shape, dynamic.get(n, {}))) for n, a in arrays]
        self.sizes = _example_sizes(self.examples)

    def in_another_order(self) -> ExampleCall | None:
        """With the keys of its dicts moved, if there are any to move."""
        other = copy.copy(self)
        other._trees = {name: reordered(tree) for name, tree in self._trees.items()}
        other.further_keywords = rotated(self.further_keywords)
        has_moved = repr(other._trees) != repr(self._trees) or len(self.further_keywords) > 1
        return other if has_moved else None

    def request(self, ones: Sequence[str]) -> TraceRequest:
        sizes = {name: 1 if name in ones else max(n, 2) for name, n in self.sizes.items()}
        request = self.request_at(sizes, {name: 2 for name in sizes if name not in ones})
        return replace(
            request, examples=[e._replace(value=_resized(e, sizes)) for e in self.examples]
        )

    def request_at(self, sizes: Mapping[str, int], least: Mapping[str, int]) -> TraceRequest:
        """The sizes in `least` are free, from that value up. The examples keep their own."""
        symbols = {name: Symbol(name, sizes[name], minimum) for name, minimum in least.items()}
        return TraceRequest(self._function, self.examples, self._arguments, sizes, symbols)

    def _arguments(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = {n: with_arrays(v, self._trees[n], arrays) for n, v in self._given.items()}
        keywords = {name: values.pop(name) for name in (*self._keywords, *self.further_keywords)}
        return list(values.values()), keywords


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def _is_declared(signature: inspect.Signature, name: str) -> bool:
    """False for an argument that goes to `**kwargs`."""
    found = signature.parameters.get(name)
    return found is not None and found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD)


def _parameter_names(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The names of `args`, and of all the given arguments that could be passed by position."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(f"the example arguments do not fit the function: {error}") from None
    declared = signature.parameters.values()
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in declared if each.kind is each.VAR_POSITIONAL), "")
    names += (f"{rest}.{k}" for k in range(len(args) - len(names)))
    count = len(args)
    while count < len(names) and names[count] in kwargs:
        count += 1
    return names[: len(args)], names[:count]


def _checked(dynamic: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if dynamic is None:
        return {}
    if not isinstance(dynamic, Mapping):
        raise ExportError(f"dynamic maps arguments to the names of their free axes, {_ADVICE}")
    for name in dynamic:
        if name not in names:
            raise ExportError(f"dynamic names {name!r}, but the arrays are {', '.join(names)}")
    return dynamic


def _shape(name: str, extents: Sequence[int], axes: Any) -> tuple[int | str, ...]:
    shape: list[int | str] = list(extents)
    for axis, size in _named_axes(name, len(shape), axes):
        if not (isinstance(size, str) and size.isidentifier()):
            raise ExportError(f"dynamic gives {size!r} for {name}; a size takes a name, {_ADVICE}")
        shape[axis] = size
    return tuple(shape)


def _named_axes(name: str, rank: int, axes: Any) -> Iterator[tuple[int, Any]]:
    if not isinstance(axes, tuple | list | Mapping):
        raise ExportError(f"dynamic gives {axes!r} for {name}; name its free axes, {_ADVICE}")
    if not isinstance(axes, Mapping) and len(axes) != rank:
        raise ExportError(
            f"{name} has rank {rank}, but dynamic gives {axes!r}.\n"
            f"Give a name or None for each axis, {_ADVICE}"
        )
    for axis, size in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
        if type(axis) is not int or not -rank <= axis < rank:
            raise ExportError(f"dynamic gives axis {axis!r} for {name}, which has {rank} axes")
        if size is not None:
            yield axis, size


def _example_sizes(examples: Sequence[Example]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, value, shape in examples:
        for size, extent in zip(shape, value.shape):
            if isinstance(size, str) and extent == 0:
                raise ExportError(
                    f"{size} is 0 in {name}; a free size needs an example of 1 or more"
                )
            if isinstance(size, str) and sizes.setdefault(size, extent) != extent:
                raise ExportError(
                    f"{size} is {extent} in {name}, but {sizes[size]} on an earlier axis.\n"
                    "Axes with one name have one size."
                )
    return sizes


def _resized(example: Example, sizes: Mapping[str, int]) -> Any:
    value = example.value
    for axis, size in enumerate(example.shape):
        if isinstance(size, str) and sizes[size] != value.shape[axis]:
            value = value[(slice(None),) * axis + ([0] * sizes[size],)]
    return value
