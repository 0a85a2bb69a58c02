"""Writes to parts of an argument become in-place scatters, which touch those parts alone.

    row[j] = x[3, j]
    row2 = row, with row2[at[u]] = v[u]     =>     x2 = x, with x2[3, at[u]] = v[u], in place
    x2 = x, with x2[3, j] = row2[j]                row2[j] = x2[3, j]
    update x = x2

Front ends write through a chain of views one link at a time, as on the left. This pass follows
each tensor that is a view of an argument, and composes the links. The argument then has a series
of *versions*, which share its memory. `overwritten.py` keeps each from being read too late.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from axloom.compiler.simplify.differences import kept_from, with_differences_written
from axloom.ir.axes import offset, point_of
from axloom.ir.builder import Point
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
    lookups_in,
    masked_parts,
    select,
    when,
)
from axloom.ir.graph import Compute, External, Graph, Map, Node, Scatter, Write, expanded
from axloom.ir.index import Index, Var, hint, product
from axloom.ir.regions import is_injective
from axloom.ir.rewrite import Rewriter


@dataclass(frozen=True, eq=False)
class _Version:
    argument: Tensor
    tensor: Tensor
    number: int = 0
    write: Scatter | None = None
    earlier: _Version | None = None
    source: Tensor | None = None
    """The result of the node that `write` stands for."""

    def history(self) -> Iterator[_Version]:
        """Itself, and all that it was made from."""
        version: _Version | None = self
        while version:
            yield version
            version = version.earlier


@dataclass(frozen=True)
class _View:
    """A tensor whose element at `axes` is that of `version` at `at`. None is there twice."""

    version: _Version
    axes: tuple[Var, ...]
    at: Point
    since: int
    """The versions after the one of this number differ from it only inside the view."""
    limits: frozenset[Index] = frozenset()
    """The sizes of the views that it was made from, none of which is less than its own."""

    def read(self, point: Point) -> Read:
        return self.version.tensor[Rewriter(dict(zip(self.axes, point))).indices(self.at)]

    def place(self, point: Point) -> Index:
        """Equal for one element of the argument, whatever its version."""
        return offset(self.read(point))


def with_writes_in_place(graph: Graph) -> Graph:
    """An argument that is at some point written whole keeps its update."""
    views = _Views(graph)
    lost = [old for old, new in graph.updates if old.size != 0 and views.has_lost_track(old, new)]
    if lost:
        graph = with_differences_written(graph, lost)
        views = _Views(graph)
    latest = views.latest
    if not latest:
        return graph
    chosen = {version for last in latest.values() for version in last.history()}
    writes = {version.source: version.write for version in chosen if version.write}
    kept: list[Node] = []
    for node in views.nodes:
        view = views.of.get(node.results[0]) if node in views.writers else None
        if isinstance(node, Compute) and view and view.version in chosen:
            kept += [writes[node.result]] if node.result in writes else []
            element = _as(node.result.dtype, view.read(point_of(view.axes)))
            node = Map(node.results, view.axes, (element,), node.origins)
        kept.append(node)
    updates = [(old, latest[old].tensor if old in latest else new) for old, new in graph.updates]
    return replace(
        graph,
        nodes=tuple(_without_copies_for_host(kept, views, chosen)),
        updates=tuple((old, new) for old, new in updates if old is not new),
    )


class _Views:
    """The tensors that are views of some version of an argument that is updated."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.of = expanded(graph.nodes), dict[Tensor, _View]()
        self.producers = {result: node for node in self.nodes for result in node.results}
        self.writers: set[Node] = set()
        self._axes = {t: tuple(Var("i", n) for n in t.shape) for t, _ in graph.updates}
        for tensor, axes in self._axes.items():
            self.of[tensor] = _View(_Version(tensor, tensor), axes, point_of(axes), 0)
        for node in self.nodes:
            if not isinstance(node, Compute) or node.result in graph.barriers:
                continue
            if node.result.size != 0 and (view := self._view(node)):
                self.of[node.result] = view
        found = ((old, self.whole_version(new)) for old, new in graph.updates)
        self.latest = {old: last for old, last in found if last and last.argument is old}
        """For each argument whose new value is one of its versions, that one."""
        parts = (n.replaces_part_of for n in self.nodes if isinstance(n, External))
        self._written_by_host = {self.of[t].version.argument for t in parts if t and t in self.of}

    def has_lost_track(self, argument: Tensor, value: Tensor) -> bool:
        """Whether a write to part of `argument` would otherwise store to more than that part."""
        if argument in self._written_by_host:
            return True
        return argument not in self.latest and argument in kept_from(value, self.producers)

    def whole_version(self, tensor: Tensor) -> _Version | None:
        """The version that `tensor` is, element for element."""
        if (view := self.of.get(tensor)) is None:
            return None
        argument, point = view.version.argument, point_of(view.axes)
        is_alike = (tensor.shape, tensor.dtype) == (argument.shape, argument.dtype)
        return view.version if is_alike and view.place(point) == offset(argument[point]) else None

    def _view(self, node: Compute) -> _View | None:
        if isinstance(node, Write):
            return self._written(node, node.region, node.over, node.value)
        if isinstance(node, Scatter) and (base := _copied(node.bodies[0], node.axes)):
            return self._written(node, base[node.at], node.over, node.value)
        if not isinstance(node, Map):
            return None
        match node.body:  # As from `tril_`, which stores only its zeros.
            case When(conditions, Read() as kept, Const() as new) if _copied(kept, node.axes):
                is_outside = when(conditions, const(False, DType.BOOL), True)
                return self._written(node, kept, node.axes, select(is_outside, new, kept))
        return self._read(node.body, node.axes) or self._accumulated_wider(node)

    def _read(self, body: Expr, axes: tuple[Var, ...]) -> _View | None:
        read = (
            body.args[0] if isinstance(body, Call) and body.op in ("checking", "bitcast") else body
        )
        if not (isinstance(read, Read) and read.tensor in self.of and is_injective(read, axes)):
            return None
        base = self.of[read.tensor]
        limits = base.limits | {read.tensor.size}
        is_whole = product(axis.extent for axis in axes) in limits
        since = base.since if is_whole else base.version.number
        return _View(base.version, axes, base.read(read.at).at, since, limits)

    def _written(
        self, node: Compute, region: Read, over: tuple[Var, ...], value: Expr
    ) -> _View | None:
        self.writers.add(node)
        base, count = self.of.get(region.tensor), product(axis.extent for axis in over)
        if base is None or count == 0:
            return base
        combiner = node.combiner if isinstance(node, Scatter) else None
        part = None if combiner else self._read(value, over)
        if part and _is_written_back(part, base, region):
            return replace(base, version=part.version)
        old, masked = base.read(region.at), masked_parts(value, region)
        if self._may_be_written_back(value, base.version, old):
            return None
        if combiner and old.dtype is not value.dtype:
            return None
        if isinstance(node, Write) and count == region.tensor.size and not masked:
            return None
        # An index into an axis of one element drops out of the position, but must still be checked.
        for found in (f for f in lookups_in(region.at) if f not in lookups_in(old.at)):
            value = Call("checking", (value, IndexValue(found)), value.dtype)
        earlier, axes = base.version, self._axes[base.version.argument]
        write = Scatter(
            (replace(earlier.tensor, name=f"{node.result.name}_in_place"),),
            axes,
            (earlier.tensor[point_of(axes)],),
            node.origins,
            over,
            old.at,
            select(masked[0], _as(old.dtype, masked[1]), old) if masked else _as(old.dtype, value),
            combiner,
            in_place=True,
        )
        version = _Version(
            earlier.argument, write.result, earlier.number + 1, write, earlier, node.result
        )
        return replace(base, version=version)

    def _may_be_written_back(self, value: Expr, version: _Version, region: Read) -> bool:
        """As `_is_written_back`, with no proof. To write all of `region` would then be too much."""
        if not isinstance(value, Read):
            return False
        history, is_changed = set(version.history()), False
        for tensor in kept_from(value.tensor, self.producers):
            view, node = self.of.get(tensor), self.producers.get(tensor)
            if view and view.version in history:
                return is_changed and hint(view.place(point_of(view.axes))) == hint(offset(region))
            if isinstance(node, External):
                break
            is_changed |= isinstance(node, Write | Scatter)
        return False

    def _accumulated_wider(self, node: Map) -> _View | None:
        """A scatter folds into a float32 copy of a 16-bit tensor. Only its region goes back."""
        wide = _cast(node)
        scatter = self.producers.get(wide) if wide else None
        if not isinstance(scatter, Scatter) or not wide:
            return None
        copied = _copied(scatter.bodies[0], scatter.axes)
        widening = self.producers.get(copied) if copied else None
        narrow = _cast(widening) if isinstance(widening, Map) else None
        dtype = node.result.dtype
        if not narrow or narrow.dtype is not dtype or wide.dtype is not dtype.computed_as:
            return None
        return self._written(node, narrow[scatter.at], scatter.over, wide[scatter.at].to(dtype))


def _is_written_back(part: _View, base: _View, region: Read) -> bool:
    """Whether `part` was taken from this `region` of `base`, and has had only writes since."""
    return (
        part.since <= base.version.number
        and base.version in part.version.history()
        and part.place(point_of(part.axes)) == base.place(region.at)
    )


def _as(dtype: DType, value: Expr) -> Expr:
    """A view may read its argument's bits as another dtype."""
    return value if value.dtype is dtype else value.bitcast(dtype)


def _copied(body: Expr, axes: Sequence[Var]) -> Tensor | None:
    """The tensor that `body` reads whole and in order."""
    if not isinstance(body, Read) or body.at != point_of(axes):
        return None
    return body.tensor if body.tensor.shape == tuple(axis.extent for axis in axes) else None


def _cast(node: Map) -> Tensor | None:
    is_cast = isinstance(node.body, Call) and node.body.op == "cast"
    return _copied(node.body.operands[0], node.axes) if is_cast else None


def _without_copies_for_host(
    nodes: Sequence[Node], views: _Views, chosen: set[_Version]
) -> Iterator[Node]:
    """The framework is given a version itself, rather than a copy with the same layout."""

    def given(tensor: Tensor) -> Tensor:
        version = views.whole_version(tensor)
        if version and version in chosen and tensor.strides == version.tensor.strides:
            return version.tensor
        return tensor

    for node in nodes:
        if isinstance(node, External) and not node.may_return_views:
            node = replace(node, inputs=tuple(map(given, node.inputs)))
        yield node
