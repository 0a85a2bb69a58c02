"""A reduction's terms cut into chunks, for partial results and their total."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from axloom.ir.axes import point_of, real_axes
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.graph import Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, hint, minimum, product
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import tileable_factors


@dataclass(frozen=True)
class Chunks:
    """It serves every reduction with the loops of the one that it was made for."""

    cut: Var
    across: tuple[Var, ...]
    """The loops that tell chunks apart. The last is the outer part of `cut`."""
    within: tuple[Var, ...]
    """The loops over one chunk's terms. The first is the inner part of `cut`."""
    kept: tuple[Var, ...]
    beside: tuple[Var, ...] = ()
    """Reduced loops that a chunk keeps as well, so that its vectors run across them."""

    @staticmethod
    def of(node: Reduce, terms: int, beside: Sequence[Var] = ()) -> Chunks:
        outer, inner = [a for a in real_axes(node.over) if a not in beside], list[Var]()
        terms = max(terms // example_count(beside), 1)
        while len(outer) > 1 and example_count([outer[-1], *inner]) <= terms:
            inner.insert(0, outer.pop())
        cut = outer.pop()
        length = _chunk_length(cut.extent, max(terms // example_count(inner), 1))
        chunk = Var("chunk", ceil_div(cut.extent, length))
        within = Var(cut.name, length), *inner
        return Chunks(cut, (*outer, chunk), within, node.axes, tuple(beside))

    def with_length(self, length: int) -> Chunks:
        chunk, within = Var("chunk", ceil_div(self.cut.extent, length)), Var(self.cut.name, length)
        return replace(self, across=(*self.across[:-1], chunk), within=(within, *self.within[1:]))

    @property
    def length(self) -> int:
        return hint(self.within[0].extent)

    @property
    def axes(self) -> tuple[Var, ...]:
        """Those of a partial result."""
        return self.across + self.kept + self.beside

    @property
    def point(self) -> tuple[Index, ...]:
        return point_of(self.axes)

    @property
    def terms(self) -> Index:
        """How many the chunk has; the last may be short."""
        left = minimum(self.length, self.cut.extent - self._start)
        return left * product(axis.extent for axis in self.within[1:])

    def moved(self, term: Expr) -> Expr:
        """A term of the whole reduction, as one of a chunk."""
        return Rewriter({self.cut: self._position})(term)

    def tensor(self, name: str, like: Expr) -> Tensor:
        return Tensor(name, tuple(axis.extent for axis in self.axes), like.dtype)

    def partial(self, node: Reduce, terms: Sequence[Expr]) -> Reduce:
        start = node.combiner.start([term.dtype for term in terms])
        exists = [self.cut.extent - 1 - self._position]
        bodies = tuple(when(exists, term, identity) for term, identity in zip(terms, start))
        if tileable_factors(node):  # It stays a product, of two guarded factors.
            left, right = (when(exists, factor, 0) for factor in terms[0].operands)
            bodies = (left * right,)
        results = tuple(self.tensor(f"{node.result.name}_partial", term) for term in terms)
        return replace(node, results=results, axes=self.axes, over=self.within, bodies=bodies)

    def total(self, node: Reduce, partials: Sequence[Expr]) -> Reduce:
        return replace(node, over=self.across + self.beside, bodies=tuple(partials))

    @property
    def _start(self) -> Index:
        return point_of(self.across)[-1] * self.length

    @property
    def _position(self) -> Index:
        return self._start + point_of(self.within)[0]


def _chunk_length(extent: Index, wanted: int) -> int:
    """A length near `wanted`; one that divides `extent` needs no guard."""
    rounded = 1 << (wanted.bit_length() - 1)
    if isinstance(extent, int):
        lengths = (rounded, *range(wanted, wanted // 2, -1))
        return next((length for length in lengths if extent % length == 0), rounded)
    return rounded
