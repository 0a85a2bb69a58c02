"""Turn writes to parts of an argument into in-place scatters, which touch only those parts.

    row[j] = x[3, j]
    row2 = row, with row2[at[u]] = v[u]     =>     x2 = x, with x2[3, at[u]] = v[u], in place
    x2 = x, with x2[3, j] = row2[j]                row2[j] = x2[3, j]
    update x = x2

Front ends express a write through a chain of views as one write for each view, as on the left.
This pass tracks which tensors are views of an argument, and composes their indices. Each scatter
then makes a new *version* of the argument, in the same memory. That is legal as long as no version
is read after it has been overwritten, which `with_old_values_saved` ensures.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from axloom.ir.axes import copied_tensor, is_injective, may_read_in_place, offset, point_of
from axloom.ir.builder import GraphBuilder, Point, copy_into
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
    example_bytes,
    lookups_in,
    masked_parts,
    reads_in,
    select,
    unconditional,
    when,
)
from axloom.ir.graph import (
    Compute,
    External,
    Graph,
    Map,
    Node,
    Origin,
    Scatter,
    Write,
    example_count,
    in_place_writes,
)
from axloom.ir.index import (
    Index,
    Var,
    dense_strides,
    hint,
    is_nonnegative,
    maximum,
    minimum,
    product,
)
from axloom.ir.regions import expanded
from axloom.ir.rewrite import Rewriter

_BITS = {2: DType.INT16, 4: DType.INT32, 8: DType.INT64}


@dataclass(frozen=True, eq=False)
class _Version:
    """The contents of `argument` after `number` in-place scatters, of which `write` is the last."""

    argument: Tensor
    tensor: Tensor
    number: int = 0
    write: Scatter | None = None
    earlier: _Version | None = None
    source: Tensor | None = None
    """The result of the original node that `write` replaces."""

    def history(self) -> Iterator[_Version]:
        """This version and all earlier ones, the latest first."""
        version: _Version | None = self
        while version:
            yield version
            version = version.earlier


@dataclass(frozen=True)
class _View:
    """A tensor whose element at `axes` is the element of `version` at `at`. No element repeats."""

    version: _Version
    axes: tuple[Var, ...]
    at: Point
    since: int
    """A version number. Later versions differ from that one only inside this view."""
    limits: frozenset[Index] = frozenset()
    """The sizes of the views that this one was taken from. Each bounds its own size."""

    def read(self, point: Point) -> Read:
        return self.version.tensor[Rewriter(dict(zip(self.axes, point))).indices(self.at)]

    def place(self, point: Point) -> Index:
        """The element's offset in the argument, which is the same in every version."""
        return offset(self.read(point))


def with_writes_in_place(graph: Graph) -> Graph:
    """An argument that is ever overwritten as a whole keeps its ordinary update."""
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
    """Finds the tensors that are views of some version of an updated argument (`of`)."""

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
        """For each argument whose final value is one of its versions, that version."""
        parts = (node.replaces_part_of for node in graph.externals)
        self._written_by_host = {self.of[t].version.argument for t in parts if t and t in self.of}

    def has_lost_track(self, argument: Tensor, value: Tensor) -> bool:
        """Whether `argument` seems to be written only in part, but in a way that is not tracked."""
        if argument in self._written_by_host:
            return True
        return argument not in self.latest and argument in _sources(value, self.producers)

    def whole_version(self, tensor: Tensor) -> _Version | None:
        """The version that `tensor` equals element for element, if any."""
        if (view := self.of.get(tensor)) is None:
            return None
        argument, point = view.version.argument, point_of(view.axes)
        is_alike = (tensor.shape, tensor.dtype) == (argument.shape, argument.dtype)
        return view.version if is_alike and view.place(point) == offset(argument[point]) else None

    def _view(self, node: Compute) -> _View | None:
        if isinstance(node, Write):
            return self._written(node, node.destination, node.over, node.value)
        if isinstance(node, Scatter) and (base := copied_tensor(node.bodies[0], node.axes)):
            return self._written(node, base[node.at], node.over, node.value)
        if not isinstance(node, Map):
            return None
        match node.body:  # This form comes from `tril_`, which stores only its zeros.
            case When(conditions, Read() as kept, Const() as new) if copied_tensor(kept, node.axes):
                is_outside = when(conditions, const(False, DType.BOOL), True)
                return self._written(node, kept, node.axes, select(is_outside, new, kept))
        return self._read(node.body, node.axes) or self._accumulated_wider(node)

    def _read(self, body: Expr, axes: tuple[Var, ...]) -> _View | None:
        """The view that `body` defines, if it only reads another view, and no element twice."""
        is_wrapped = isinstance(body, Call) and body.op in ("checking", "bitcast")
        read = body.operands[0] if is_wrapped else body
        if not (isinstance(read, Read) and read.tensor in self.of and is_injective(read, axes)):
            return None
        base = self.of[read.tensor]
        limits = base.limits | {read.tensor.size}
        is_whole = product(axis.extent for axis in axes) in limits
        since = base.since if is_whole else base.version.number
        return _View(base.version, axes, base.read(read.at).at, since, limits)

    def _written(
        self, node: Compute, part: Read, over: tuple[Var, ...], value: Expr
    ) -> _View | None:
        """The view that results from storing `value` at `part`, with a new version if needed."""
        self.writers.add(node)
        base, count = self.of.get(part.tensor), product(axis.extent for axis in over)
        if base is None or count == 0:
            return base
        combiner = node.combiner if isinstance(node, Scatter) else None
        source = None if combiner else self._read(value, over)
        if source and _is_written_back(source, base, part):
            return replace(base, version=source.version)
        old, masked = base.read(part.at), masked_parts(value, part)
        if self._may_be_written_back(value, base.version, old):
            return None
        if combiner and old.dtype is not value.dtype:
            return None
        if isinstance(node, Write) and count == part.tensor.size and not masked:
            return None
        # A lookup into an axis of extent 1 drops out of the position, but must still be checked.
        for found in (f for f in lookups_in(part.at) if f not in lookups_in(old.at)):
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

    def _may_be_written_back(self, value: Expr, version: _Version, part: Read) -> bool:
        """Whether `value` seems to be `part` itself with a few elements changed, but unprovably.

        Storing all of it would then overwrite elements that the user's code never wrote.
        """
        if not isinstance(value, Read):
            return False
        history, is_changed = set(version.history()), False
        for tensor in _sources(value.tensor, self.producers):
            view, node = self.of.get(tensor), self.producers.get(tensor)
            if view and view.version in history:
                return is_changed and hint(view.place(point_of(view.axes))) == hint(offset(part))
            if isinstance(node, External):
                break
            is_changed |= isinstance(node, Write | Scatter)
        return False

    def _accumulated_wider(self, node: Map) -> _View | None:
        """Match a scatter into a float32 copy of a 16-bit tensor. Only its part is stored."""
        wide = _cast(node)
        scatter = self.producers.get(wide) if wide else None
        if not isinstance(scatter, Scatter) or not wide:
            return None
        copied = copied_tensor(scatter.bodies[0], scatter.axes)
        widening = self.producers.get(copied) if copied else None
        narrow = _cast(widening) if isinstance(widening, Map) else None
        dtype = node.result.dtype
        if not narrow or narrow.dtype is not dtype or wide.dtype is not dtype.computed_as:
            return None
        return self._written(node, narrow[scatter.at], scatter.over, wide[scatter.at].to(dtype))


def _is_written_back(source: _View, base: _View, part: Read) -> bool:
    """Whether `source` is a view of this `part` of `base`, so writing it there changes nothing."""
    return (
        source.since <= base.version.number
        and base.version in source.version.history()
        and source.place(point_of(source.axes)) == base.place(part.at)
    )


def _as(dtype: DType, value: Expr) -> Expr:
    """Bitcast if needed, since a view may read its argument as another dtype."""
    return value if value.dtype is dtype else value.bitcast(dtype)


def _cast(node: Map) -> Tensor | None:
    is_cast = isinstance(node.body, Call) and node.body.op == "cast"
    return copied_tensor(node.body.operands[0], node.axes) if is_cast else None


def _without_copies_for_host(
    nodes: Sequence[Node], views: _Views, chosen: set[_Version]
) -> Iterator[Node]:
    """Pass an external call a version itself, instead of a copy with the same layout."""

    def given(tensor: Tensor) -> Tensor:
        version = views.whole_version(tensor)
        if version and version in chosen and tensor.strides == version.tensor.strides:
            return version.tensor
        return tensor

    for node in nodes:
        if isinstance(node, External) and not node.may_return_views:
            node = replace(node, inputs=tuple(map(given, node.inputs)))
        yield node


def _sources(value: Tensor, producers: Mapping[Tensor, Node]) -> Iterator[Tensor]:
    """`value`, and the tensors that it seems to come from by reshapes and partial writes alone."""
    waiting, seen = [value], {value}
    while waiting:
        yield (tensor := waiting.pop())
        for base in _bases(tensor, producers.get(tensor)):
            waiting += [] if base in seen else [base]
            seen.add(base)


def with_differences_written(graph: Graph, arguments: list[Tensor]) -> Graph:
    """For a partial write whose elements are not known, store only the elements that changed.

                                        before = copy of x
        new = external put(x, ...)  =>  new = external put(before, ...)
        update x = new                  update x = x, with new where its bits differ from before

    This reads all of `x`, but never stores a stale value over another thread's write. It is correct
    for any update, so a guess may decide where to use it.
    """
    for_host = {tensor for node in graph.externals for tensor in node.inputs}
    before = {argument: _stand_in_for(argument, argument in for_host) for argument in arguments}
    build = GraphBuilder()
    build.origin = Origin("in-place update")
    build.extend(copy_into(copy, argument, (build.origin,)) for argument, copy in before.items())
    build.extend(node.reading(before) for node in expanded(graph.nodes))

    def changes(argument: Tensor, new: Tensor) -> Tensor:
        old = before[argument]
        return build.write_where(argument, lambda i: (_bits(new[i]).ne(_bits(old[i])), new[i]))

    updates = tuple((t, changes(t, new) if t in before else new) for t, new in graph.updates)
    barriers = graph.barriers.union(before.values())
    return replace(graph, nodes=tuple(build.added_since(0)), updates=updates, barriers=barriers)


def _bases(result: Tensor, node: Node | None) -> list[Tensor]:
    match node:
        case Write():
            return [node.destination.tensor]
        case Map(bodies=[body]) | Scatter(bodies=[body]):
            is_bitcast = isinstance(body, Call) and body.op == "bitcast"
            read = body.operands[0] if is_bitcast else body
            inputs: Sequence[Tensor] = [read.tensor] if isinstance(read, Read) else []
        case External(is_library=False):
            inputs = node.inputs
        case _:
            return []
    return [tensor for tensor in inputs if _are_alike(tensor, result)]


def _are_alike(first: Tensor, second: Tensor) -> bool:
    if DType.OPAQUE in (first.dtype, second.dtype):
        return True
    return example_bytes(first) == example_bytes(second)


def _bits(value: Expr) -> Expr:
    return value.bitcast(_BITS[value.dtype.itemsize]) if value.dtype.is_float else value


def with_old_values_saved(graph: Graph) -> Graph:
    """Copy beforehand whatever is read of a version after that version has been overwritten.

        x2 = x, with x2[0, j] = 0, in place             old[j] = x[0, j]
        y[j] = x[0, j] + 1                      =>      x2 = x, with x2[0, j] = 0, in place
                                                        y[j] = old[j] + 1

    Such reads come from copies that the user made and that were folded away as views. Afterwards
    every reader of a version precedes the write that replaces it, and fusion keeps that order.
    """
    if not in_place_writes(graph.nodes):
        return graph
    saver = _Saver(graph)
    ended: dict[Tensor, Scatter] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        ended.update((write.base, write) for write in in_place_writes([node]))
        nodes.append(node if ended.keys().isdisjoint(node.inputs) else saver.reader(node, ended))
    ordered = (n for old, new in zip(graph.nodes, nodes) for n in (*saver.before[old], new))
    return replace(graph, nodes=tuple(ordered))


def _stand_in_for(argument: Tensor, is_for_host: bool) -> Tensor:
    """A tensor to copy `argument` into. For a host call it keeps any non-negative strides."""
    keeps_strides = is_for_host and all(map(is_nonnegative, argument.layout))
    strides = argument.strides if keeps_strides else dense_strides(argument.shape)
    return replace(argument, name=f"old_{argument.name}", strides=strides)


class _Saver:
    def __init__(self, graph: Graph) -> None:
        self.before: dict[Node, list[Map]] = defaultdict(list)
        """For each write, the copies to make first."""
        self._positions = dict.fromkeys(graph.inputs, -1)
        self._positions |= {t: n for n, node in enumerate(graph.nodes) for t in node.results}
        self._saved: dict[Read, Read] = {}
        self._wholes: dict[tuple[Tensor, bool], Tensor] = {}

    def reader(self, node: Node, ended: Mapping[Tensor, Scatter]) -> Node:
        """`node`, reading saved copies of the versions that the writes in `ended` have replaced."""
        if not isinstance(node, Compute):
            return node.reading({t: self._whole(ended[t], node) for t in node.inputs if t in ended})
        always = set(unconditional(node.expressions))

        def saved(expr: Expr) -> Expr:
            if not isinstance(expr, Read) or (write := ended.get(expr.tensor)) is None:
                return expr
            if write is node and may_read_in_place(write, expr):
                return expr
            can_look_up = expr in always and self._exist_before(write, reads_in(expr.children))
            is_smaller = example_count(expr.variables) < hint(expr.tensor.size)
            if is_smaller and (can_look_up or not expr.children):
                return self._part(expr, write, node)
            return self._whole(write, node)[expr.at]

        rewriter = Rewriter(replace=saved)
        if isinstance(node, Scatter) and node.in_place:
            return replace(node, at=rewriter.indices(node.at), value=rewriter(node.value))
        return node.rewritten(rewriter)

    def _exist_before(self, write: Scatter, reads: Iterable[Read]) -> bool:
        return all(self._positions[read.tensor] < self._positions[write.result] for read in reads)

    def _part(self, read: Read, write: Scatter, reader: Node) -> Read:
        if read not in self._saved:
            axes, tensor = tuple(sorted(read.variables, key=lambda axis: axis.serial)), read.tensor
            # A `When` may have kept the read in bounds. The copy has no `When`, so it clamps.
            at = tuple(maximum(minimum(i, n - 1), 0) for i, n in zip(read.at, tensor.shape))
            copy = Tensor(f"old_{tensor.name}", tuple(a.extent for a in axes), tensor.dtype)
            self._add(Map((copy,), axes, (tensor[at],), reader.origins), write)
            self._saved[read] = copy[axes]
        return self._saved[read]

    def _whole(self, write: Scatter, reader: Node) -> Tensor:
        key = write.base, isinstance(reader, External)
        if key not in self._wholes:
            self._wholes[key] = _stand_in_for(*key)
            self._add(copy_into(self._wholes[key], key[0], reader.origins), write)
        return self._wholes[key]

    def _add(self, copy: Map, write: Scatter) -> None:
        self.before[write].append(copy)
        self._positions[copy.result] = self._positions[write.result]
