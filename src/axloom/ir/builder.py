"""How front ends build a graph: each element is given by a Python function of its indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from axloom.errors import InvalidIRError
from axloom.ir.axes import point_of
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, reads_in, select, when
from axloom.ir.graph import (
    Annotate,
    Compute,
    External,
    Graph,
    HostFunction,
    Map,
    Node,
    Origin,
    Reduce,
    Region,
    Scan,
    Scatter,
    Sort,
    Write,
    outside_inputs,
)
from axloom.ir.index import (
    Index,
    Symbol,
    Var,
    dense_strides,
    hint,
    is_nonnegative,
    stride_along,
    variables_of,
)
from axloom.ir.regions import Composite, expanded
from axloom.ir.rewrite import Rewriter, substitute

Shape: TypeAlias = Sequence[Index]
Point: TypeAlias = tuple[Index, ...]


class GraphBuilder:
    """Each method adds one node, credited to `origin`, and returns its results.

    >>> build = GraphBuilder()
    >>> x = build.input("x", (4, 8), DType.FLOAT32)
    >>> doubled = build.map(x.shape, lambda i: x[i] * 2)
    >>> graph = build.finish([build.pin(doubled)])
    """

    def __init__(self) -> None:
        self.origin = Origin("")
        self.same_size: Callable[[Index, Index], bool] = operator.eq
        """Whether two sizes are equal in every call. A front end's version may add a guard."""
        self.at_most: Callable[[Index, Index], bool] = lambda a, b: is_nonnegative(b - a)
        """Likewise, whether one size never exceeds another."""
        self.has_libraries = True
        """Whether an operation may be left to a faster library. In an exported file, none may."""
        self.is_sharded = False
        """Whether the graph is for a mesh, where a gather needs a halo but a scatter needs all."""
        self._symbols: list[Symbol] = []
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._updates: list[tuple[Tensor, Tensor]] = []
        self._barriers: set[Tensor] = set()
        self._tensor_count = 0

    def symbol(self, name: str, hint: int, minimum: int | None = 1) -> Symbol:
        self._symbols.append(Symbol(name, hint, minimum))
        return self._symbols[-1]

    def input(self, name: str, shape: Shape, dtype: DType, strides: Shape | None = None) -> Tensor:
        """An argument. Its offset in its storage is part of the address that a call passes."""
        self._inputs.append(Tensor(name, tuple(shape), dtype, _strides(shape, strides)))
        return self._inputs[-1]

    def map(self, shape: Shape, element: Callable[[Point], Expr]) -> Tensor:
        axes = _axes("i", shape)
        bodies = (element(point_of(axes)),)
        return self._add(Map(self._results(shape, bodies), axes, bodies, (self.origin,)))[0]

    def reduce(
        self,
        shape: Shape,
        over: Shape,
        combiner: Combiner,
        element: Callable[[Point, Point], Sequence[Expr]],
    ) -> tuple[Tensor, ...]:
        """Fold `element(kept, reduced)`, a state of one or more values, over the extents `over`."""
        axes, reduced = _axes("i", shape), _axes("r", over)
        bodies = tuple(element(point_of(axes), point_of(reduced)))
        results = self._results(shape, bodies)
        along = _operand_axes(bodies, reduced)
        return self._add(Reduce(results, axes, bodies, (self.origin,), reduced, combiner, along))

    def scan(
        self, shape: Shape, dim: int, combiner: Combiner, element: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        axes = _axes("i", shape)
        bodies = tuple(element(point_of(axes)))
        results = self._results(shape, bodies)
        return self._add(Scan(results, axes, bodies, (self.origin,), dim, combiner))

    def sort(
        self, shape: Shape, dim: int, count: Index, keys: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        """The `count` least `keys` of each row of `shape` along axis `dim`, in order."""
        kept = (*shape[:dim], count, *shape[dim + 1 :])
        axes, over = _axes("i", kept), _axes("r", [shape[dim]])
        bodies = tuple(keys(point_of((*axes[:dim], *over, *axes[dim + 1 :]))))
        return self._add(Sort(self._results(kept, bodies), axes, bodies, (self.origin,), dim, over))

    def scatter(
        self,
        base: Tensor,
        over: Shape,
        update: Callable[[Point], tuple[Point, Expr]],
        combiner: Combiner | None = None,
    ) -> Tensor:
        """A copy of `base` with one (position, value) written or folded in for each of `over`."""
        axes, points = _axes("i", base.shape), _axes("u", over)
        bodies = (base[point_of(axes)],)
        at, value = update(point_of(points))
        results, origins = self._results(base.shape, bodies), (self.origin,)
        return self._add(Scatter(results, axes, bodies, origins, points, at, value, combiner))[0]

    def write(
        self, base: Tensor, over: Shape, update: Callable[[Point], tuple[Point, Expr]]
    ) -> Tensor:
        """Like `scatter`, for a slice or a diagonal. Each index must be in bounds, and affine in at
        most one of `over`, so that it can be inverted to give a map."""
        if 0 in over:
            return base
        axes, points = _axes("i", base.shape), _axes("u", over)
        at, value = update(point_of(points))
        conditions: list[Index] = []
        reaching: dict[Var, Index] = {}
        for position, index in zip(point_of(axes), at):
            for point in variables_of(index).difference(reaching):
                step, start = stride_along(index, point), substitute(index, {point: 0})
                assert step is not None
                sign = -1 if hint(step) < 0 else 1
                distance, step = (position - start) * sign, step * sign
                conditions += [distance, (point.extent - 1) * step - distance, -(distance % step)]
                reaching[point] = distance // step
                break
            else:
                gap = position - substitute(index, reaching)
                conditions += [gap, -gap]
        bodies = (when(conditions, Rewriter(reaching)(value), base[point_of(axes)]),)
        results, origins = self._results(base.shape, bodies), (self.origin,)
        return self._add(Write(results, axes, bodies, origins, points, base[at], value))[0]

    def write_where(self, base: Tensor, update: Callable[[Point], tuple[Expr, Expr]]) -> Tensor:
        """A masked write to `base`. `update` gives the mask and the new value at a position."""
        return self.write(base, base.shape, lambda u: (u, select(*update(u), base[u])))

    def composite(
        self, name: str, define: Callable[[], Sequence[Tensor]], along: int | None = None
    ) -> tuple[Tensor, ...]:
        """Group the nodes that `define` adds under one name."""
        start = self.mark()
        results = tuple(define())
        parts = tuple(expanded(self._nodes[start:]))
        if not all(isinstance(node, Compute) for node in parts):
            raise InvalidIRError(f"{name} cannot hold an external call or a schedule")
        self.rewind(start)
        body = Region(outside_inputs(parts), parts, results)
        return self._add(Composite(results, body.parameters, (self.origin,), (body,), name, along))

    def external(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[tuple[Shape, DType, Shape]],
        call: HostFunction,
        reason: str,
        is_library: bool = False,
        **facts: Any,
    ) -> tuple[Tensor, ...]:
        """A host call on pinned `inputs`. Each of `results` is (shape, dtype, strides), and
        `facts` are further fields of the node."""
        tensors = tuple(self._tensor(*result) for result in results)
        node = External(tensors, tuple(inputs), call, (self.origin,), reason, is_library, **facts)
        return self._add(node)

    def pin(self, tensor: Tensor, strides: Shape | None = None) -> Tensor:
        """A copy that exists in memory, as outputs and external calls need. Row-major by default.

        The strides must not overlap. Where the copy is needless, `simplify` removes it.
        """
        result = self._tensor(tensor.shape, tensor.dtype, _strides(tensor.shape, strides))
        return self._add(copy_into(result, tensor))[0]

    def extend(self, nodes: Iterable[Node]) -> None:
        """Add nodes that were made elsewhere, with their own names and origins."""
        for node in nodes:
            self._add(node)

    def barrier(self, tensor: Tensor) -> Tensor:
        """The same values, in memory: nothing that reads them fuses with what computes them."""
        pinned = self.pin(tensor)
        self._barriers.add(pinned)
        return pinned

    def annotate(self, tensor: Tensor, mesh_dims: Sequence[str | None], glob: str = "") -> Tensor:
        """The same values, with each axis sharded over the mesh dim of that name, or by none."""
        copy = copy_into(self._tensor(tensor.shape, tensor.dtype, None), tensor)
        parts = copy.results, copy.axes, copy.bodies, (self.origin,)
        return self._add(Annotate(*parts, tuple(mesh_dims), glob))[0]

    def update(self, target: Tensor, value: Tensor) -> None:
        """Write `value` over the input `target` at the end. Every read sees the old contents."""
        self._updates.append((target, self.pin(value)))

    def mark(self) -> int:
        return len(self._nodes)

    def added_since(self, mark: int) -> Sequence[Node]:
        return self._nodes[mark:]

    def rewind(self, mark: int) -> None:
        """Forget the nodes added since `mark`."""
        del self._nodes[mark:]

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """The graph, with these pinned tensors as its outputs."""
        parts = (self._symbols, self._inputs, self._nodes, outputs, self._updates)
        return Graph(*map(tuple, parts), barriers=frozenset(self._barriers))  # type: ignore

    def _add(self, node: Node) -> tuple[Tensor, ...]:
        self._nodes.append(node)
        return node.results

    def _results(self, shape: Shape, bodies: Sequence[Expr]) -> tuple[Tensor, ...]:
        return tuple(self._tensor(shape, body.dtype, None) for body in bodies)

    def _tensor(self, shape: Shape, dtype: DType, strides: Shape | None) -> Tensor:
        self._tensor_count += 1
        pinned = None if strides is None else tuple(strides)
        return Tensor(f"t{self._tensor_count}", tuple(shape), dtype, pinned)


def copy_into(result: Tensor, source: Tensor, origins: tuple[Origin, ...] = ()) -> Map:
    axes = _axes("i", source.shape)
    return Map((result,), axes, (source[point_of(axes)],), origins)


def _axes(prefix: str, shape: Shape) -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{position}", extent) for position, extent in enumerate(shape))


def _operand_axes(bodies: Sequence[Expr], reduced: Sequence[Var]) -> tuple[int, ...]:
    at = next((r.at for r in reads_in(bodies) if not r.variables.isdisjoint(reduced)), ())
    return tuple(n for n, index in enumerate(at) if not variables_of(index).isdisjoint(reduced))


def _strides(shape: Shape, strides: Shape | None) -> Point:
    return dense_strides(shape) if strides is None else tuple(strides)
