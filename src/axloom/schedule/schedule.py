"""A kernel's stages, and the steps that add one: `stage`, `cache_write` and `rfactor`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.errors import ScheduleError
from axloom.ir.axes import point_of, real_axes, ties
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Compute, Map, Reduce, Scatter
from axloom.ir.index import Index, Var, dense_strides, dot
from axloom.ir.kernel import Cluster, Tiling
from axloom.ir.rewrite import Rewriter
from axloom.schedule.domain import (
    Inner,
    Merged,
    Outer,
    lineage,
    position_along,
    roots,
    sources,
    values_of,
)
from axloom.schedule.stage import Stage


class Schedule:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.shared = list(cluster.shared)
        """The loops of every stage whose iterations are independent."""
        self.stages: list[Stage] = []
        """In dependency order."""
        self.common: list[Var] = []
        """The outer loops that the stages without consumers share with each other."""
        self.parallel: list[Var] = []
        """The first of `common`, which threads divide among them."""
        for node in cluster.nodes:
            self.stages += (
                self._scatter_stages(node) if isinstance(node, Scatter) else [Stage(node)]
            )
        if cluster.tiling:
            self._share_tiles(cluster.tiling)

    def producer(self, tensor: Tensor) -> Stage | None:
        return next((stage for stage in self.stages if tensor in stage.node.results), None)

    def consumers(self, stage: Stage) -> list[Stage]:
        results = set(stage.node.results)
        return [other for other in self.stages if not results.isdisjoint(other.node.inputs)]

    def is_temporary(self, tensor: Tensor) -> bool:
        return tensor not in self.cluster.arguments

    def paired(self, producer: Stage, consumer: Stage, axis: Var) -> bool:
        """Whether one iteration of `axis` in `consumer` reads only that iteration's values."""
        dims = producer.node.axes
        return not producer.carries(axis) and all(
            ties(consumer.node, tensor).get(dims.index(dim)) is dim
            for tensor in set(producer.node.results).intersection(consumer.node.inputs)
            for dim in sources(axis, dims)
        )

    def position(self, stage: Stage, access: Read) -> tuple[Index, ...]:
        """Where in its buffer `access` lies, in terms of the loops of `stage`.

        A temporary has one axis for each loop of its producer; an argument keeps its own.
        """
        values = values_of(stage.loops)
        values.update((axis, 0) for axis in stage.node.loops if axis.extent == 1)
        at = Rewriter(values).indices(access.at)
        producer = self.producer(access.tensor)
        if producer is None or not self.is_temporary(access.tensor):
            return at
        dims = producer.node.axes
        tied = {dim for dim, index in zip(dims, access.at) if dim is index}
        known = dict(zip(dims, at))
        known.update((a, v) for a, v in values.items() if set() < sources(a, dims) <= tied)
        return tuple(position_along(axis, known) for axis in producer.storage)

    def offset(self, stage: Stage, access: Read) -> Index:
        producer, layout = self.producer(access.tensor), access.tensor.layout
        if producer and self.is_temporary(access.tensor):
            layout = dense_strides(axis.extent for axis in producer.storage)
        return dot(self.position(stage, access), layout)

    def merge(self, outer: Var, inner: Var) -> Var:
        """Merge two loops in every stage that has both."""
        for stage in self.stages:
            if outer in stage.loops and inner in stage.loops:
                stage.merge(outer, inner)
        merged = Merged(outer, inner)
        if outer in self.shared and inner in self.shared:
            self.shared = [merged if a is inner else a for a in self.shared if a is not outer]
        return merged

    def share(self, loops: Sequence[Var]) -> None:
        """Replay `loops`, which are made from the shared axes, as the first of every stage."""
        for stage in self.stages:
            stage.replay(loops)
        self.common = list(loops)

    def stage(self, consumer: Stage, value: Expr, name: str) -> Stage:
        """Compute `value`, a part of the consumer's body, ahead of it in a temporary of its own.

        The new stage starts with those of the consumer's loops that `value` depends on.
        """
        used = set(value.variables)
        for axis in consumer.loops * len(consumer.loops):
            if not used.isdisjoint(roots(axis)):
                used.update(roots(axis))
        dims = tuple(dict.fromkeys(r for a in consumer.loops for r in roots(a) if r in used))
        copy = Tensor(name, tuple(dim.extent for dim in dims), value.dtype)
        staged = Stage(Map((copy,), dims, (value,), consumer.node.origins))
        staged.replay(consumer.loops)
        self.read_from(consumer, value, staged)
        self.stages.insert(self.stages.index(consumer), staged)
        return staged

    def read_from(self, consumer: Stage, value: Expr, staged: Stage) -> None:
        """Let `consumer` take `value` from the earlier stage that computes it."""
        element = staged.node.result[staged.node.axes]
        rewriter = Rewriter(replace=lambda expr: element if expr is value else expr)
        consumer.node = consumer.node.rewritten(rewriter)

    def cache_write(self, stage: Stage, dtype: DType | None = None) -> list[Stage]:
        """Let `stage` compute into temporaries, perhaps of a wider `dtype`, and return the new
        stages that copy them to its results."""
        node = stage.node
        local = tuple(Tensor(f"{r.name}_acc", r.shape, dtype or r.dtype) for r in node.results)
        bodies = tuple(body.to(tensor.dtype) for body, tensor in zip(node.bodies, local))
        stage.node = replace(node, results=local, bodies=bodies)
        copies = []
        for result, tensor in zip(node.results, local):
            body = own_element(stage.node, tensor).to(result.dtype)
            copies.append(Stage(Map((result,), node.axes, (body,), node.origins)))
            copies[-1].replay(stage.loops)
        position = self.stages.index(stage) + 1
        self.stages[position:position] = copies
        return copies

    def rfactor(self, stage: Stage, axes: Sequence[Var]) -> Stage:
        """Reduce over `axes` in a new stage of partial results, which `stage` then combines."""
        node = stage.node
        if not isinstance(node, Reduce) or not all(map(stage.carries, axes)):
            raise ScheduleError(f"{stage.name}: only the reduced loops of a reduction factor out")
        for axis in (a for loop in stage.loops for a in lineage(loop) if isinstance(a, Merged)):
            if stage.carries(axis) and any(isinstance(a, Outer | Inner) for a in lineage(axis)):
                raise ScheduleError(f"{stage.name}: {axis} merges pieces of a split")
        rest = tuple(axis for axis in stage.loops if stage.carries(axis) and axis not in axes)
        dims = (*real_axes(node.axes), *rest)
        shape = tuple(dim.extent for dim in dims)
        results = tuple(Tensor(f"{r.name}_part", shape, r.dtype) for r in node.results)
        partial = Stage(replace(node, results=results, axes=dims, over=tuple(axes)))
        partial.loops = list(stage.loops)
        stage.node = replace(node, over=rest, bodies=tuple(result[dims] for result in results))
        stage.loops = [axis for axis in stage.loops if axis not in axes]
        self.stages.insert(self.stages.index(stage), partial)
        return partial

    def _share_tiles(self, tiling: Tiling) -> None:
        """The tiles of a stencil's producers are the outer part of a split in their consumers."""
        tile = Outer(tiling.axis, tiling.length)
        rewriter = Rewriter({tiling.tile: tile, tiling.axis // tiling.length: tile})
        for number, stage in enumerate(self.stages):
            node = stage.node.rewritten(rewriter, axes=rewriter.indices(stage.node.axes))
            self.stages[number] = Stage(node)
            self.stages[number].derive(tile)
        self.shared.append(tile)

    def _scatter_stages(self, node: Scatter) -> list[Stage]:
        """An axis that the updates are tied to is shared by the copy and the updates."""
        axes = list(node.axes)
        for number, index in enumerate(node.at):
            if (
                isinstance(index, Var)
                and index.extent == axes[number].extent != 1
                and index not in axes
            ):
                axes[number] = index
                self.shared.append(index)
        body = Rewriter(dict(zip(node.axes, axes)))(node.bodies[0])
        copy = Map(node.results, tuple(axes), (body,), node.origins)
        return [Stage(copy), Stage(replace(node, bodies=()))]


def own_element(node: Compute, result: Tensor) -> Read:
    """The element of `result` that an iteration of `node` writes."""
    if isinstance(node, Scatter):
        return result[node.at]
    return result[point_of(node.axes)]
