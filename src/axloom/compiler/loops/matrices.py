"""Groups the words of a register tile into steps for a matrix instruction, such as `smmla`.

    for k < 97:                                 hold k < 48:
      unroll row: vectorize lane:                 matrix word < 2: unroll row: vectorize lane:
        t[row, lane] += dot(a[row, k],    =>        t[row, lane] += dot(a[row, 2*k + word], ...)
                            b[k, lane])         for k < 1: unroll row: vectorize lane:
                                                  t[row, lane] += dot(a[row, 96 + k], ...)

The words that are left over keep the vector instruction. AMX loads only rows of adjacent words, so
any other operand is first copied to a small buffer.

The two marks change no meaning, and the rest only reorders a sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from axloom.compiler.loops.ir import (
    Block,
    For,
    LoopNest,
    Mark,
    Prefetch,
    Statement,
    Store,
    blocks_of,
    map_statements,
    substituted,
    trip_count,
    with_blocks,
)
from axloom.hardware import MatrixMultiply, Target
from axloom.ir.axes import offset
from axloom.ir.contraction import is_dot
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Read, Tensor
from axloom.ir.index import Index, Var, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter


@dataclass(frozen=True)
class TileProduct:
    """A perfect nest of loops over terms, around a tile of dot products."""

    terms: tuple[For, ...]
    row: For
    lane: For
    store: Store
    dot: Call

    @staticmethod
    def of(statement: Statement) -> TileProduct | None:
        loops: list[For] = []
        while isinstance(statement, For):
            loops.append(statement)
            inner = [each for each in statement.body if not isinstance(each, Prefetch)]
            if len(inner) != 1:
                return None
            (statement,) = inner
        if len(loops) < 3 or not (isinstance(statement, Store) and statement.combiner):
            return None
        (*terms, row, lane), dot = loops, statement.values[0]
        is_tile = row.mark is Mark.UNROLL and lane.mark is Mark.VECTORIZE and row.body == (lane,)
        if not (is_tile and isinstance(dot, Call) and is_dot(dot)):
            return None
        return TileProduct(tuple(terms), row, lane, statement, dot)

    @staticmethod
    def of_step(loop: For) -> TileProduct:
        """That of a loop marked `MATRIX`, which is its only loop over terms."""
        product = TileProduct.of(loop)
        assert product
        return product

    @property
    def sums(self) -> Read:
        return self.store.targets[0]

    @property
    def has_rows_first(self) -> bool:
        return self.row.var in self.dot.args[0].variables

    @property
    def factors(self) -> Sequence[Expr]:
        """The rows, then the columns."""
        return self.dot.args if self.has_rows_first else self.dot.args[::-1]

    @property
    def shape(self) -> tuple[Index, Index]:
        """The numbers of rows and of lanes that run."""
        return _count(self.row), _count(self.lane)


def with_matrix_steps(nest: LoopNest, target: Target) -> LoopNest:
    buffers: dict[str, Tensor] = {}

    def visit(block: Block) -> Iterator[Statement]:
        for statement in block:
            product = TileProduct.of(statement)
            matrix = product and target.instruction(product.dot.op).matrix
            if product and matrix and (loop := _stepped_loop(product, matrix, nest)):
                yield from _in_steps(product, loop, matrix, buffers)
            else:
                yield with_blocks(statement, [tuple(visit(b)) for b in blocks_of(statement)])

    if not any(each.matrix for each in target.multiply_adds):
        return nest
    body = tuple(visit(nest.body))
    return replace(nest, body=body, temporaries=(*nest.temporaries, *buffers.values()))


def _count(loop: For) -> Index:
    return trip_count(loop.var, loop.conditions)[0]


def _stepped_loop(product: TileProduct, matrix: MatrixMultiply, nest: LoopNest) -> For | None:
    """The loop to take several words of, or None if the product is no matrix product."""
    terms, row, lane, (rows, columns) = product.terms, product.row, product.lane, product.factors
    loop = max(terms, key=lambda t: (is_run(rows, t.var), hint(t.var.extent)))
    height, width = product.shape
    moving = {each.var for each in (*terms, row, lane)}
    guards = (c for each in terms if each is not loop for c in each.conditions)
    is_product = (
        lane.var not in rows.variables
        and row.var not in columns.variables
        and not any(trip_count(each.var, each.conditions)[1] for each in (loop, row, lane))
        and not any(loop.var in variables_of(guard) for guard in guards)
        and moving.isdisjoint(variables_of(height) | variables_of(width))
        and moving & product.sums.variables == {row.var, lane.var}
        and _is_matrix(product.sums, row.var, lane.var)
        and product.sums.tensor in nest.temporaries
        and all(load.tensor is not product.sums.tensor for load in product.store.loads)
    )
    if matrix.has_own_registers:
        fits = max(hint(row.var.extent), hint(lane.var.extent)) <= 2 * matrix.side
    else:
        fits = isinstance(height, int) and height > 1 and hint(lane.var.extent) >= 4
    return loop if is_product and fits else None


def is_run(value: Expr, along: Var) -> bool:
    """Whether successive steps of `along` read adjacent elements of memory."""
    return (
        isinstance(value, Read) and not value.children and stride_along(offset(value), along) == 1
    )


def _is_matrix(value: Expr, down: Var, across: Var) -> bool:
    """Whether `value` is runs along `across` that are evenly spaced."""
    is_even = isinstance(value, Read) and stride_along(offset(value), down) is not None
    return is_even and is_run(value, across)


def _words_per_step(extent: Index, matrix: MatrixMultiply) -> int:
    """AMX takes any number up to 16. A word that is left over costs about as much as a step."""
    if not (matrix.has_own_registers and isinstance(extent, int)):
        return matrix.side
    return min(range(matrix.side, 0, -1), key=lambda words: sum(divmod(extent, words)))


def _in_steps(
    product: TileProduct, loop: For, matrix: MatrixMultiply, buffers: dict[str, Tensor]
) -> Iterator[Statement]:
    count, size = _count(loop), _words_per_step(loop.var.extent, matrix)
    word, left = Var("word", size), count % size

    def nest_over(var: Var, trips: Index, position: Index) -> Block:
        """The whole nest, with `var` in the place of `loop`."""
        body = tuple(substituted(loop.body, {loop.var: position}))
        new = For(var, body, None, () if trips == var.extent else (trips - 1 - var,))
        return map_statements(
            product.terms[:1], lambda s: new if isinstance(s, For) and s.var is loop.var else s
        )

    def for_each_word(statement: Statement) -> Statement | Block:
        if isinstance(statement, Prefetch) and word in variables_of(statement.offset):
            return For(word, (statement,), Mark.UNROLL)
        if not (isinstance(statement, For) and statement.var is product.row.var):
            return statement
        step = For(word, (statement,), Mark.MATRIX)
        return tuple(_staged(step, matrix.side, buffers)) if matrix.has_own_registers else step

    if count // size != 0:
        step = Var(loop.var.name, loop.var.extent // size)
        (whole,) = map_statements(nest_over(step, count // size, step * size + word), for_each_word)
        assert isinstance(whole, For)
        yield replace(whole, mark=Mark.HOLD)
    if left != 0:
        rest = Var(loop.var.name, left if isinstance(left, int) else size)
        yield from nest_over(rest, left, count - left + rest)


def _staged(step: For, side: int, buffers: dict[str, Tensor]) -> Iterator[Statement]:
    """`step`, after copies of the operands that cannot be loaded where they lie."""
    product = TileProduct.of_step(step)
    (rows, columns), row, lane, word = product.factors, product.row, product.lane, step.var
    copies: dict[Expr, Expr] = {}

    def buffer(name: str, *shape: int) -> Tensor:
        return buffers.setdefault(name, Tensor(name, shape, DType.INT32))

    if not _is_matrix(rows, row.var, word):
        copy, wide = buffer("matrix_rows", 2 * side, side), Var("word", side)
        store = Store((copy[row.var, wide],), (Rewriter({word: wide})(rows),), padded=True)
        run = For(wide, (store,), Mark.VECTORIZE, (word.extent - 1 - wide,))
        yield replace(row, body=(run,))
        copies[rows] = copy[row.var, word]
    if not _is_matrix(columns, word, lane.var):
        copy = buffer("matrix_columns", side, 2 * side)
        store = Store((copy[word, lane.var],), (columns,), padded=True)
        yield For(word, (replace(lane, body=(store,)),), Mark.UNROLL)
        copies[columns] = copy[word, lane.var]
    dot = Call(product.dot.op, tuple(copies.get(a, a) for a in product.dot.args), product.dot.dtype)
    tile = replace(lane, body=(replace(product.store, values=(dot,)),))
    yield replace(step, body=(replace(row, body=(tile,)),))
