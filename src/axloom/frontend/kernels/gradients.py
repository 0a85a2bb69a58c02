"""The backward pass of a kernel, derived from its index expressions.

    y[i] = sum over r of w[r] * x[i + r]     =>     dx[p] = sum over r of w[r] * dy[p - r]
    y[i] = x[at[i]]                          =>     for each i: dx[at[i]] += dy[i]

A read whose indices can be solved for its loops gives a reduction, and any other a scatter-add.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axloom.frontend.formulas import widened
from axloom.frontend.kernels.derivatives import adjoints
from axloom.frontend.rows import total
from axloom.ir.axes import point_of, real_axes
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM
from axloom.ir.copying import unscheduled
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Lookup, Read, Tensor, const, lookups_in, when
from axloom.ir.graph import Compute, Graph, Reduce, Scatter, Scheduled, example_count
from axloom.ir.guards import Guards, within
from axloom.ir.index import Index, Var, hint, maximum, minimum, stride_along
from axloom.ir.rewrite import Rewriter, substitute

_MOST_WASTE = 4
"""A reduction that would visit this many times the points of a scatter gives way to one."""


def backward_graph(forward: Graph, wanted: Sequence[Tensor]) -> Graph:
    """From the inputs and the gradient of each floating-point output, those of `wanted`.

    It computes again what it needs of `forward`, and follows no schedule.
    """
    nodes: list[Compute] = []
    for node in forward.nodes:
        assert isinstance(node, Compute | Scheduled)
        nodes += unscheduled(node) if isinstance(node, Scheduled) else [node]
    active = set(wanted)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(result for result in node.results if result.dtype.is_float)
    backward = _Backward(active)
    backward.build.extend(nodes)
    for output in (output for output in forward.outputs if output.dtype.is_float):
        backward.parts[output].append(backward.build.input("g", output.shape, output.dtype))
    for node in reversed(nodes):
        backward.propagate(node)
    graph = backward.build.finish([backward.gradient(t, t.dtype) for t in wanted])
    return replace(graph, symbols=forward.symbols, inputs=(*forward.inputs, *graph.inputs))


class _Backward:
    def __init__(self, active: set[Tensor]) -> None:
        self.build, self._active = GraphBuilder(), active
        self.parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        """For each tensor, the terms of its gradient."""

    def gradient(self, tensor: Tensor, dtype: DType) -> Tensor:
        if [part.dtype for part in self.parts[tensor]] == [dtype]:
            return self.parts[tensor][0]

        def element(at: Point) -> Expr:
            terms = [widened(part[at]) for part in self.parts[tensor]] or [const(0, dtype)]
            return functools.reduce(operator.add, terms).to(dtype)

        return self.build.map(tensor.shape, element)

    def propagate(self, node: Compute) -> None:
        for origin in node.origins:
            self.build.origin = replace(origin, operation=f"gradient of {origin.operation}")
        for result, body in zip(node.results, node.bodies):
            if result not in self._active or not self.parts[result] or result.size == 0:
                continue
            gradient = self.gradient(result, result.dtype.computed_as)
            seed: Expr = gradient[point_of(node.axes)]
            if isinstance(node, Scatter):  # Only a backward pass has these, and they add.
                self._through(body, seed, node.axes)
                self._through(node.value, gradient[node.at], node.over)
                continue
            if isinstance(node, Reduce) and node.combiner is not SUM and node.iterations != 0:
                seed = seed * self._share_of_extreme(node, result, body)
            self._through(body, seed, node.loops)

    def _share_of_extreme(self, node: Reduce, result: Tensor, body: Expr) -> Expr:
        """Terms that tie for a maximum or minimum share its gradient, as in `torch.amax`."""
        here = point_of(node.axes)
        is_extreme = body.eq(result[here]).to(body.dtype)
        count = total(
            self.build,
            result.shape,
            _extents(node.over),
            lambda i, r: Rewriter(dict(zip(node.loops, (*i, *r))))(is_extreme),
        )
        return is_extreme / count[here]

    def _through(self, body: Expr, seed: Expr, loops: tuple[Var, ...]) -> None:
        if 0 in _extents(loops):
            return
        for read, guards, adjoint in adjoints(body, seed, self._active):
            term = within(guards, adjoint, const(0, adjoint.dtype))
            part = self._by_reduction(read, term, real_axes(loops))
            self.parts[read.tensor].append(
                part or self._by_scatter(read, guards, term, real_axes(loops))
            )

    def _by_reduction(self, read: Read, term: Expr, loops: tuple[Var, ...]) -> Tensor | None:
        if any(lookups_in(read.at)):
            return None
        axes = tuple(Var("p", extent) for extent in read.tensor.shape)
        solved = _solved(read.at, point_of(axes), loops)
        rest = [loop for loop in loops if loop not in solved]
        if example_count([*axes, *rest]) > _MOST_WASTE * max(map(example_count, (axes, loops))):
            return None
        rewriter = Rewriter(solved)
        gaps = [rewriter.index(index) - p for index, p in zip(read.at, point_of(axes))]
        conditions = [c for loop, at in solved.items() for c in (at, loop.extent - 1 - at)]
        body = when([*conditions, *gaps, *(-gap for gap in gaps)], rewriter(term), 0)
        return total(
            self.build,
            read.tensor.shape,
            _extents(rest),
            lambda i, r: Rewriter(dict(zip((*axes, *rest), (*i, *r))))(body),
        )

    def _by_scatter(self, read: Read, guards: Guards, term: Expr, loops: Sequence[Var]) -> Tensor:
        def inside(index: Index, extent: Index) -> Index:
            """Where the guards fail, 0 is added to some element that exists."""
            if isinstance(index, Lookup):
                return Lookup(within(guards, index.value, const(0, DType.INT64)), extent)
            return minimum(maximum(index, 0), extent - 1) if guards else index

        def update(point: Point) -> tuple[Point, Expr]:
            rewriter = Rewriter(dict(zip(loops, point)))
            return rewriter.indices(tuple(map(inside, read.at, read.tensor.shape))), rewriter(term)

        zeros = self.build.map(read.tensor.shape, lambda _: const(0, term.dtype))
        return self.build.scatter(zeros, _extents(loops), update, SUM)


def _solved(at: Point, position: Point, loops: Sequence[Var]) -> dict[Var, Index]:
    """The only values that some of `loops` can have if `at` is `position`. The longest go first."""
    solved: dict[Var, Index] = {}
    for index, wanted in zip(at, position):
        index = substitute(index, solved)
        for loop in sorted(loops, key=lambda loop: -hint(loop.extent)):
            if isinstance(step := stride_along(index, loop), int) and step:
                value = (wanted - index + step * loop) * (1 if step > 0 else -1) // abs(step)
                solved = {other: substitute(its, {loop: value}) for other, its in solved.items()}
                solved[loop] = value
                break
    return solved


def _extents(loops: Sequence[Var]) -> Point:
    return tuple(loop.extent for loop in loops)
