"""How a loop nest around contractions is to run, as data.

One factor is *packed*: copied into *panels* a few vectors wide, whatever its layout or padding. Its
axes are the *columns*. The other factor is *broadcast* an element at a time from where it lies, and
its axes are the *rows*. A *tile* of accumulators, some rows by one panel, stays in registers. For
`x @ w.T` with `x` packed:

    parallel block of columns:
      packed[panel, k, lane] = x[...]
      parallel block of rows:
        for block of k, row tile, panel:
          for k: unroll row: vectorize lane: part[row, lane] += packed[panel, k, lane] * w[row, k]
          total += part
        epilogue over the block

`strategies.py` chooses the factor to pack, `planner.py` completes the plan, and `apply.py` carries
it out with schedule steps. `packing.py` moves the packing out of the loop nest.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from axloom import costs
from axloom.compiler.schedule.axes import Merged
from axloom.hardware import MultiplyAdd, Target
from axloom.ir.contraction import Contraction, Factor
from axloom.ir.expr import Call
from axloom.ir.index import Var, hint
from axloom.ir.printer import Printer


class Strategy(enum.Enum):
    BLOCK = "a block of panels stays in cache while the rows pass"
    BOTH_PACKED = "a block of panels stays in cache, and the rows are packed too"
    STREAMED = "each panel meets all rows while the next is fetched"
    BAND = "a band of panels is packed a few terms at a time"
    BAND_IN_PLACE = "a band of panels is read in place a few terms at a time"
    FROZEN = "panels that were packed before the call pass by a block of rows"
    ONE_ROW = "panels that were packed before the call pass by a single row"
    CHAIN = "every stage runs on one panel before the next"

    @property
    def is_banded(self) -> bool:
        return self in (Strategy.BAND, Strategy.BAND_IN_PLACE)

    @property
    def streams(self) -> bool:
        """Whether the packed factor is the one that comes from memory, rather than the rows."""
        return self.is_banded or self in (Strategy.STREAMED, Strategy.FROZEN, Strategy.ONE_ROW)


@dataclass(frozen=True)
class Product:
    """A contraction whose factors have been given their parts."""

    contraction: Contraction
    packed: Factor
    broadcast: Factor


@dataclass(frozen=True)
class Tile:
    rows: int
    width: int
    """In elements. It is also the width of a panel."""


@dataclass(frozen=True)
class TaskShape:
    """The block of the result that one task computes."""

    rows: Var
    height: int
    width: int
    epilogue_axis: Var
    """The rows or the columns: the loop that the stages after the contractions vectorize."""


@dataclass(frozen=True)
class ContractionPlan:
    strategy: Strategy
    products: tuple[Product, ...]
    """Siblings with the same loops, or the links of a chain. All have the same columns."""
    instruction: MultiplyAdd
    tile: Tile
    depth: int
    """The most terms that are summed in registers before they are added to the total."""
    merges: tuple[Merged, ...]
    """The loops to merge first, in order."""
    columns: Var
    task: TaskShape | None
    """None in a chain or with one row, where a task is one panel with all its rows."""
    outer_loops: tuple[Var, ...]
    """The loops over tasks, outermost first."""

    def __str__(self) -> str:
        printer, tile = Printer(), self.tile

        def factor(each: Factor) -> str:
            return f"{printer.exprs([each.value])}, stored as {each.storage}"

        fields = [("strategy", f"{self.strategy.name}: {self.strategy.value}")]
        for product in self.products:
            fields += [("packed", factor(product.packed)), ("broadcast", factor(product.broadcast))]
        loops = (f"{printer.name(a)} < {printer.index(a.extent)}" for a in self.outer_loops)
        task = f"{self.task.height} rows x {self.task.width} columns" if self.task else "one panel"
        used = self.instruction.matrix or self.instruction
        fields += [
            ("multiply", f"{used.name} into {self.instruction.accumulator}"),
            ("tile", f"{tile.rows} rows x {tile.width} columns, up to {self.depth} terms"),
            ("task", f"{task}, for {', '.join(loops)}"),
        ]
        return "\n".join(f"{name:<10} {text}" for name, text in fields)


def instruction_for(contraction: Contraction, target: Target) -> MultiplyAdd:
    (body,) = contraction.node.bodies
    assert isinstance(body, Call)
    return target.instruction(body.op, contraction.accumulator.label)


def register_tile(contraction: Contraction, columns: int, target: Target, widest: int = 4) -> Tile:
    """The fastest tile for that many columns, of at most `widest` vectors across."""
    lanes = target.lanes(contraction.accumulator.itemsize)
    instruction = instruction_for(contraction, target)
    if (matrix := instruction.matrix) and matrix.has_own_registers:
        return Tile(2 * matrix.side, 2 * matrix.side)

    def rows(vectors: int) -> int:
        """One row of the panel and one broadcast element take the other registers."""
        return min((target.vector_registers - vectors - 1) // vectors, costs.MOST_TILE_ROWS)

    def time(vectors: int) -> float:
        """For one term and one row, bound by the multiply-adds, their latency, or the loads."""
        height, in_flight = rows(vectors), instruction.per_cycle * instruction.latency
        step = max(height * vectors, in_flight, costs.TILE_LOAD_SLOTS * (height + vectors)) / height
        return math.ceil(columns / (vectors * lanes)) * step

    vectors = min((count for count in (4, 2, 1) if count <= widest), key=time)
    return Tile(rows(vectors), vectors * lanes)


def frozen_tile(product: Product, target: Target) -> Tile:
    """The tile for a factor that is packed beforehand. With few rows it comes from memory as fast
    as it is used. A narrow panel then arrives sooner, and divides more evenly among the cores."""
    contraction = product.contraction
    if contraction.node.has_panels:  # Its width must not depend on the rows, or on a reshape.
        tile = register_tile(contraction, product.packed.length, target, costs.SHARED_PANEL_VECTORS)
        return tile if product.broadcast.axes else Tile(1, tile.width)
    widest = 2 if product.broadcast.length < costs.NARROW_FROZEN_ROWS else 4
    return register_tile(contraction, hint(product.packed.axes[-1].extent), target, widest)
