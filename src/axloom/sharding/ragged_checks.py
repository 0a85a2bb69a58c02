"""Whether a partition is right when the devices along one mesh dim have their own lengths.

The partitioner takes a replicated tensor to be the same on every device. One that depends on a
length is not: it is *local*, and stands for the value that this device's rows need, as their
position embeddings do. It may feed those rows, and nothing that other devices share.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from axloom.errors import ShardingError
from axloom.ir import codec
from axloom.ir.expr import IndexValue, Read, Tensor, When, lookups_in, reads_in, walk
from axloom.ir.graph import Compute, External, Origin, Scatter
from axloom.ir.index import Index, Symbol, nested_atoms
from axloom.sharding.cuts import AnyCut
from axloom.sharding.division import Division
from axloom.sharding.partition import Partition
from axloom.sharding.placement import PARTIAL, REPLICATED, SLICE, Reshard, Shard
from axloom.sharding.sizes import Chunk
from axloom.sharding.steps import Move

_MIXES_ROWS = "combines rows of different ranks position by position"
_IS_SHARED = "makes a value that the ranks share depend on the length"


@dataclass(frozen=True)
class Axes:
    mesh_dim: int
    batch: Symbol
    """The extent that the mesh dim cuts."""
    lengths: frozenset[Symbol]
    """The symbols of which each device along the mesh dim has its own value."""

    def varies(self, indices: Iterable[Index]) -> bool:
        return not self.lengths.isdisjoint(symbols_in(indices))

    def has_batch(self, indices: Iterable[Index]) -> bool:
        return self.batch in symbols_in(indices)

    def is_flat(self, extent: Index) -> bool:
        """Whether it runs through the positions of all rows, whose offsets no device knows."""
        return self.varies([extent]) and self.has_batch([extent])

    def cuts_rows(self, cut: AnyCut) -> bool:
        return any(isinstance(a, Chunk) and a.whole is self.batch for a in nested_atoms(cut.block))


def symbols_in(indices: Iterable[Index]) -> set[Symbol]:
    return {atom for index in indices for atom in nested_atoms(index) if isinstance(atom, Symbol)}


def require_sound(partition: Partition, axes: Axes, seeds: Collection[Tensor]) -> None:
    """Raises a ShardingError that names the first operation at fault."""
    checker = _Checker(axes, seeds)
    for step in (*partition.forward, *partition.backward):
        if isinstance(step, Move):
            checker.move(step.reshard)
        elif isinstance(step.node, External):
            checker.call(step.node)
        else:
            checker.compute(step.node, step.divisions[axes.mesh_dim])
    for delivery in partition.deliveries.values():
        is_cut = isinstance(delivery.placement[axes.mesh_dim], Shard)
        if delivery.source in checker.local and not is_cut:
            raise _error(checker.origins.get(delivery.source), _IS_SHARED)


class _Checker:
    def __init__(self, axes: Axes, seeds: Collection[Tensor]) -> None:
        self.local: set[Tensor] = set()
        self.origins: dict[Tensor, Origin | None] = {}
        self._axes, self._seeds = axes, set(seeds)
        self._shared: set[Tensor] = set()
        """Tensors that follow from the rows of all devices."""

    def move(self, reshard: Reshard) -> None:
        axes, tensor = self._axes, reshard.tensor
        if reshard.mesh_dim != axes.mesh_dim:
            return
        role = reshard.after[axes.mesh_dim]
        if reshard.kind != SLICE:
            self._shared.add(tensor)
        elif isinstance(role, Shard) and axes.cuts_rows(role.cut):
            return
        if tensor in self.local or axes.varies(tensor.shape):
            raise _error(self.origins.get(tensor), _MIXES_ROWS, "the result of")

    def call(self, node: External) -> None:
        """A host call is opaque, so its stored form is searched for lengths."""
        axes, encoder = self._axes, codec.Encoder()
        try:
            encoder.add((node.call, node.results))
            symbols = [each for each in encoder.objects if isinstance(each, Symbol)]
        except codec.Unstorable:
            symbols = list(axes.lengths)
        if (is_local := axes.varies(symbols)) and axes.has_batch(symbols):
            raise _error(self._origin(node), "is left to PyTorch, which needs the whole batch")
        self._replicated(node, is_local or not self.local.isdisjoint(node.inputs))

    def compute(self, node: Compute, division: Division) -> None:
        axes, origin = self._axes, self._origin(node)
        self._require_no_flat_position(node)
        indices = [index for expr in walk(node.expressions) for index in expr.indices]
        varies = axes.varies([*indices, *(loop.extent for loop in node.loops)])
        if not varies and self.local.isdisjoint(node.inputs):
            if division.folds or (division.result is REPLICATED and self._reads_shared(node)):
                self._shared.update(node.results)
        elif not (division.loops or division.operands) and division.result is REPLICATED:
            if axes.has_batch(loop.extent for loop in node.inner_axes):
                raise _error(origin, "goes through the whole batch with one rank's length")
            self._replicated(node, is_local=True)
        elif (
            division.summands
            or not division.loops
            or not all(map(axes.cuts_rows, division.loops.values()))
        ):
            raise _error(origin, _IS_SHARED)
        else:
            self._by_rows(node, division)

    def _by_rows(self, node: Compute, division: Division) -> None:
        axes, origin = self._axes, self._origin(node)
        for tensor in self.local.intersection(node.inputs):
            if axes.has_batch(tensor.shape) and not isinstance(division.role_of(tensor), Shard):
                raise _error(origin, "reads the rows of other ranks with this rank's length")
        # Only the first device adds the base of a partial scatter.
        base = reads_in(node.bodies) if isinstance(node, Scatter) else ()
        if division.result is PARTIAL and any(read.tensor in self.local for read in base):
            raise _error(origin, _MIXES_ROWS)
        if division.folds:
            self._shared.update(node.results)
        if not isinstance(division.result, Shard) and axes.varies(node.result.shape):
            raise _error(origin, _MIXES_ROWS)

    def _replicated(self, node: Compute | External, is_local: bool) -> None:
        origin, shapes = self._origin(node), [n for t in node.results for n in t.shape]
        if self._reads_shared(node):
            self._shared.update(node.results)
            # As in `total / batch / length`, which is meant for one length.
            if is_local and not self._axes.varies(shapes) and not self._axes.has_batch(shapes):
                raise _error(origin, _IS_SHARED)
        if is_local:
            self.local.update(node.results)

    def _require_no_flat_position(self, node: Compute) -> None:
        """A position among all rows' elements may only pick an element of a tensor of rows.

        Random numbers are exempt, as any position gives them the same distribution.
        """
        axes = self._axes
        flat = {loop for loop in node.loops if axes.is_flat(loop.extent)}
        for expr in walk(node.expressions) if self._seeds.isdisjoint(node.inputs) else ():
            is_position = any(not flat.isdisjoint(nested_atoms(index)) for index in expr.indices)
            if isinstance(expr, Read):
                shape = expr.tensor.shape
                is_position &= not (axes.varies(shape) or axes.has_batch(shape))
            elif isinstance(expr, IndexValue | When) and not lookups_in(expr.indices):
                is_position |= any(map(axes.is_flat, expr.indices))
            if is_position or any(axes.is_flat(each.extent) for each in lookups_in(expr.indices)):
                raise _error(self._origin(node), "counts through the positions of the whole batch")

    def _reads_shared(self, node: Compute | External) -> bool:
        return not self._shared.isdisjoint(node.inputs)

    def _origin(self, node: Compute | External) -> Origin | None:
        """The user's operation. A copy that the front end adds takes that of its operand."""
        own = (origin for origin in node.origins if origin.file)
        found = next(own, None) or next(filter(None, map(self.origins.get, node.inputs)), None)
        self.origins.update(dict.fromkeys(node.results, found))
        return found


def _error(origin: Origin | None, problem: str, reader_of: str = "") -> ShardingError:
    subject = origin.operation if origin else "an argument"
    subject = f"what reads {reader_of} {subject}" if reader_of and origin else subject
    return ShardingError(f"{subject} {problem}." + (f"\n{origin.quoted}" if origin else ""))
