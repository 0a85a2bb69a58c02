"""The grouped matmuls of a mixture of experts: each run of rows meets a matrix of its own.

Only data says where the runs end, and no size may depend on data. So each run is cut into *tiles*
of equal height, of which there are at most `rows / height + groups`, and the tiles are a batch of
matmuls. A sum stops early where its further terms are `negligible`, so a tile that no run needs
costs little, and so do the rows outside a group in the gradient of its matrix.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, lookup, reads_in, select, when
from axloom.ir.graph import Reduce
from axloom.ir.index import Index, Var, hint, minimum, next_power_of_two, product
from axloom.ops import require, require_one_dtype, require_shape
from axloom.ops.rearranging import filled, with_dtype
from axloom.ops.reductions import total
from axloom.ops.scalars import faulting_if, widened


@dataclass(frozen=True, eq=False)
class Grouped(Reduce):
    """A grouped matmul as a plain sum, whose loops sharding can cut. Each device tiles its share.

        y[r, j] = sum over k of x[r, k] * matrices[group[r], k, j]
        y[g, i, j] = sum over r of a[r, i] * b[r, j] if group[r] == g

    A row after the last run has the group that follows the last, and adds nothing.
    """

    ends: Tensor | None = None
    """What the groups were found from. It is not read."""

    @cached_property
    def numbers(self) -> Tensor:
        """Each row's group."""
        return reads_in(self.bodies[0].operands[:1])[0].tensor

    @cached_property
    def factors(self) -> tuple[Tensor, ...]:
        return tuple(reads_in([side])[-1].tensor for side in self.bodies[0].operands[1].operands)

    @property
    def sums_rows(self) -> bool:
        return len(self.axes) == 3

    @property
    def rows(self) -> Var:
        return self.over[0] if self.sums_rows else self.axes[0]

    @cached_property
    def iterations(self) -> Index:
        return product(loop.extent for loop in self.loops[self.sums_rows :])


class Groups:
    """Runs of `rows` rows, one after another. `ends` says where each stops, and may not fall."""

    def __init__(self, build: GraphBuilder, ends: Tensor, rows: Index) -> None:
        require(len(ends.shape) == 1 and ends.dtype.is_signed, "its offsets are not valid")
        require(0 not in ends.shape, "it has no groups")
        self._build, self._ends, self._rows, (self._count,) = build, ends, rows, ends.shape

        def given(group: Index) -> Expr:
            return when([group], ends[group].to(DType.INT64), 0)

        def length(i: Point) -> Expr:
            end = call("min", given(i[0]), index_value(rows))
            return faulting_if(given(i[0]) < given(i[0] - 1), call("max", end - self._starts[i], 0))

        self._starts = build.map(ends.shape, lambda i: _clamped(given(i[0] - 1), rows))
        self._lengths = build.map(ends.shape, length)

    def rows_times(self, x: Tensor, matrices: Tensor, dtype: DType | None = None) -> Tensor:
        """`x[run] @ matrices[group]` for each group. Rows after the last run give zeros."""
        build, rows, (_, depth, width) = self._build, self._rows, matrices.shape
        require_one_dtype(x, matrices)
        require_shape(build, (*x.shape, self._count), (rows, depth, matrices.shape[0]))
        if 0 in x.shape:
            return filled(build, (rows, width), dtype or x.dtype)
        if build.is_sharded:
            numbers = self._numbers()

            def plain(i: Point, k: Point) -> list[Expr]:
                matrix = matrices[self._group(numbers[i[0]]), k[0], i[1]]
                both = widened(x[i[0], k[0]]) * widened(matrix)
                return [select(self._exists(numbers[i[0]]), both, 0)]

            return with_dtype(build, self._grouped((rows, width), depth, plain), x.dtype)
        height = self._tile_height()
        tiles = minimum(rows, (rows + self._count * (height - 1)) // height)
        first_tiles, tile_ends = self._tile_ranges(height)
        owners = self._passed(tile_ends, tiles)

        def owner(tile: Index) -> Index:
            return self._group(owners[tile])

        def first_row(t: Point) -> Expr:
            earlier = index_value(t[0]) - first_tiles[owner(t[0])]
            return self._starts[owner(t[0])] + earlier * height

        first_rows = build.map([tiles], first_row)
        depths = build.map(
            [tiles], lambda t: select(self._exists(owners[t]), index_value(depth), 0)
        )
        tiled = build.map(
            [tiles, height, depth], lambda i: x[self._row(first_rows[i[0]], i[1]), i[2]]
        )

        def term(i: Point, k: Point) -> Expr:
            left = widened(tiled[i[0], i[1], k[0]])
            left = left if height == 1 else _up_to(lookup(depths[i[0]], depth + 1), k[0], left)
            return left * widened(matrices[owner(i[0]), k[0], i[2]])

        sums = total(build, [tiles, height, width], [depth], term)
        products = with_dtype(build, sums, dtype or x.dtype)
        groups = self._numbers()

        def place(i: Point) -> Expr:
            group = self._group(groups[i])
            found = first_tiles[group] * height + index_value(i[0]) - self._starts[group]
            return select(self._exists(groups[i]), found, -1)

        places = build.map([rows], place)

        def element(i: Point) -> Expr:
            at = lookup(call("max", places[i[0]], 0), tiles * height)
            return select(places[i[0]] < 0, 0, products[at // height, at % height, i[1]])

        return build.map([rows, width], element)

    def summed_products(self, a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
        """`a[run].T @ b[run]` for each group."""
        build, shape = self._build, (self._count, a.shape[1], b.shape[1])
        require_one_dtype(a, b)
        require_shape(build, (a.shape[0], b.shape[0]), (self._rows, self._rows))
        if self._rows == 0:
            return filled(build, shape, a.dtype)
        if build.is_sharded:
            numbers, right = self._numbers(), build.map(b.shape, b.__getitem__) if a is b else b

            def plain(i: Point, r: Point) -> list[Expr]:
                both = widened(a[r[0], i[1]]) * widened(right[r[0], i[2]])
                return [select(numbers[r[0]].eq(index_value(i[0])), both, 0)]

            return with_dtype(build, self._grouped(shape, self._rows, plain), a.dtype)

        def term(i: Point, r: Point) -> Expr:
            row = self._row(self._starts[i[0]], r[0])
            length = lookup(self._lengths[i[0]], self._rows + 1)
            return _up_to(length, r[0], a[row, i[1]]) * _up_to(length, r[0], b[row, i[2]])

        return with_dtype(build, total(build, shape, [self._rows], term), dtype or a.dtype)

    def _numbers(self) -> Tensor:
        """Each row's group. Matmuls share it, so that sharding sees their rows stay in place."""
        earlier = self._build.added_since(0) if self._build.is_sharded else ()
        for node in (node for node in earlier if isinstance(node, Grouped)):
            if node.ends is self._ends and node.rows.extent == self._rows:
                return node.numbers
        return self._passed(self._build.map([self._count], self._end), self._rows)

    def _grouped(self, shape: Point, terms: Index, term: Callable[..., list[Expr]]) -> Tensor:
        start, (result,) = self._build.mark(), self._build.reduce(shape, [terms], SUM, term)
        (node,) = self._build.added_since(start)
        self._build.rewind(start)
        fields = {each.name: getattr(node, each.name) for each in dataclasses.fields(node)}
        self._build.extend([Grouped(**fields, ends=self._ends)])
        return result

    def _tile_height(self) -> int:
        """The last tile of a run is half empty, but each tile reads its whole matrix."""
        average, (least, most) = hint(self._rows) // max(hint(self._count), 1), costs.EXPERT_ROWS
        if isinstance(self._rows, int) and average < 2:
            return 1
        return min(max(next_power_of_two(average // 2), least), most)

    def _tile_ranges(self, height: int) -> tuple[Tensor, Tensor]:
        """Where the tiles of each group start, and where they end."""
        build, shape = self._build, [self._count]
        shift = height.bit_length() - 1
        counts = build.map(
            shape, lambda i: call("shift_right", self._lengths[i] + (height - 1), shift)
        )
        (ends,) = build.scan(shape, 0, SUM, lambda i: [counts[i]])
        return build.map(shape, lambda i: ends[i] - counts[i]), ends

    def _passed(self, ends: Tensor, count: Index) -> Tensor:
        """For each number below `count`, how many of `ends` it has reached: its group, if any."""

        def has_reached(i: Point, group: Point) -> Expr:
            return (ends[group] <= index_value(i[0])).to(DType.INT64)

        return total(self._build, [count], ends.shape, has_reached)

    def _end(self, i: Point) -> Expr:
        return self._starts[i] + self._lengths[i]

    def _exists(self, group: Expr) -> Expr:
        return group < index_value(self._count)

    def _group(self, number: Expr) -> Index:
        return lookup(call("min", number, index_value(self._count - 1)), self._count)

    def _row(self, first: Expr, further: Index) -> Index:
        """Beyond its run, a tile has other rows, whose products nothing reads."""
        return lookup(_clamped(first + index_value(further), self._rows - 1), self._rows)


def tiled_share(
    build: GraphBuilder, node: Grouped, factors: Sequence[Tensor], numbers: Tensor, count: Index
) -> Tensor:
    """A device's share of `node`, in tiles. It has `count` groups, and `numbers` has each row's
    among them: in rising order, but for a negative number at each row that it skips."""
    (rows,), (left, right) = numbers.shape, factors
    (kept,) = build.scan([rows], 0, SUM, lambda i: [(numbers[i] >= 0).to(DType.INT64)])

    def place(row: Index) -> Expr:
        """Where the row is once the skipped ones are left out. Those all go to a spare place."""
        return select(numbers[row] >= 0, kept[row] - 1, index_value(rows))

    def is_within_group(g: Point, r: Point) -> Expr:
        return ((numbers[r] >= 0) & (numbers[r] <= index_value(g[0]))).to(DType.INT64)

    def packed(x: Tensor) -> Tensor:
        return build.map(x.shape, lambda i: x[lookup(sources[i[0]], rows), i[1]])

    def unpacked(i: Point) -> Expr:
        return sums[lookup(call("min", place(i[0]), index_value(rows - 1)), rows), i[1]]

    sources = build.scatter(
        filled(build, [rows + 1], DType.INT64),
        [rows],
        lambda u: ((lookup(place(u[0]), rows + 1),), index_value(u[0])),
    )
    groups = Groups(build, total(build, [count], [rows], is_within_group), rows)
    if node.sums_rows:
        return groups.summed_products(packed(left), packed(right), node.result.dtype)
    # If any row is skipped, the last of the packed ones lies after every run, and so is zero.
    sums = groups.rows_times(packed(left), right, node.result.dtype)
    return build.map(sums.shape, unpacked)


def _clamped(value: Expr, most: Index) -> Expr:
    return call("min", call("max", value, 0), index_value(most))


def _up_to(count: Index, term: Index, factor: Expr) -> Expr:
    nothing = call("negligible", const(0, factor.dtype.computed_as))
    return when([count - 1 - term], widened(factor), nothing)
