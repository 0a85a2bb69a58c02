"""An opened file, and the checked graphs and the plans that the cache holds for it.

The decoder and the compiler are imported only when the cache has no answer: that takes longer than
all the rest of a warm start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from axloom.errors import ModelFileError
from axloom.interruptions import interruptible
from axloom.ir.graph import Compute
from axloom.ir.index import Symbol
from axloom.ir.kernel import Cluster
from axloom.runtime.cache import cache_key, cached
from axloom.runtime.cpu.code import KernelCode
from axloom.runtime.cpu.machines import host_target
from axloom.shipping import container
from axloom.shipping.fields import expect, inside
from axloom.shipping.interface import Interface
from axloom.shipping.plans import KernelEvicted, ModelHost, Plan
from axloom.shipping.requirements import Requirements

if TYPE_CHECKING:
    from axloom.shipping.decoding import Decoded


class Source:
    def __init__(self, path: Path, contents: container.Contents | None = None) -> None:
        """Checks all of the file, or the `contents` that it had. Nothing reads it afterwards."""
        self.path, self.contents = path, contents or container.read(path)
        with inside("its interface"):
            self.interface = Interface.parse(self.contents.interface)
        variants = self.interface.variants
        expect(len(variants) == len(self.contents.graphs), "it needs one graph for each variant")
        for number, variant in enumerate(variants):
            fits = self.requirements(number, variant.example).fits_64_bits(variant.example)
            expect(fits, f"graph {number}: its indices do not fit in 64 bits")

    def decoded(
        self, number: int, sizes: Mapping[str, int], free: Sequence[str] | None = None
    ) -> Decoded:
        from axloom.shipping.decoding import decode

        free = self.interface.variants[number].free_sizes if free is None else free
        return decode(self.contents, self.interface, number, sizes, free)

    @interruptible
    def requirements(self, number: int, sizes: Mapping[str, int]) -> Requirements:
        """Of graph `number`, as it is proved safe for `sizes`."""

        def derive() -> bytes:
            decoded = self.decoded(number, sizes)
            nodes = (node for node in decoded.graph.nodes if isinstance(node, Compute))
            with inside(f"graph {number}"):
                return Requirements.of(nodes, decoded.assumed, decoded.size_names).to_bytes()

        return Requirements.from_bytes(cached(self._key("requirements", number, sizes), derive))

    @interruptible
    def plan(self, number: int, sizes: Mapping[str, int], host: ModelHost) -> Plan:
        variant = self.interface.variants[number]
        target = host_target(host.threads() if host.openmp else 1)
        symbols = {n: Symbol(n, sizes[n], variant.sizes[n].least) for n in variant.free_sizes}
        code: dict[Cluster, KernelCode] = {}

        def make() -> bytes:
            from axloom.shipping.planning import write_plan

            with _as_file_error(number):
                return write_plan(self.decoded(number, sizes), target, code)

        try:
            return Plan(cached(self._key(target, number, sizes), make), symbols, host)
        except KernelEvicted:
            return Plan(make(), symbols, host)

    def _key(self, kind: object, number: int, sizes: Mapping[str, int]) -> str:
        return cache_key(kind, self.contents.digest, number, sorted(sizes.items()))


@contextlib.contextmanager
def _as_file_error(number: int) -> Iterator[None]:
    """There is no framework to fall back to."""
    try:
        yield
    except (ModelFileError, MemoryError):
        raise
    except Exception as error:
        raise ModelFileError(
            f"axloom failed to compile graph {number}: {error!r}\n"
            "If axloom.export wrote this file, that is a bug in axloom: please report it."
        ) from error
