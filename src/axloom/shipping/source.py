"""An opened file, and its graphs' size conditions and programs, from the cache if possible.

The decoder and the compiler are imported only on a miss, since importing them takes longer than
all the rest of a warm start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from axloom.errors import ModelFileError
from axloom.hardware import Target
from axloom.interruptions import interruptible
from axloom.ir import codec
from axloom.runtime.cache import cache_key, cached
from axloom.runtime.program import Program, SizeConditions
from axloom.shipping import container
from axloom.shipping.fields import expect, fits_64_bits, inside
from axloom.shipping.interface import Form, Interface

if TYPE_CHECKING:
    from axloom.shipping.decoding import Decoded


class ModelFile:
    def __init__(self, path: Path, contents: container.Contents | None = None) -> None:
        """Reads and checks all of the file, or the `contents` that it had. It is not read again."""
        self.path, self.contents = path, contents or container.read(path)
        with inside("its interface"):
            self.interface = Interface.parse(self.contents.interface)
        graphs = self.interface.graphs
        expect(len(graphs) == len(self.contents.graphs), "it needs one graph for each variant")
        for number, (_, variant) in enumerate(graphs):
            conditions = self.conditions(number, variant.example, variant.form)
            fits = fits_64_bits(conditions, variant.form.values(variant.example))
            expect(fits, f"graph {number}: its indices do not fit in 64 bits")

    def decoded(self, number: int, sizes: Mapping[str, int], form: Form) -> Decoded:
        from axloom.shipping.decoding import decode

        return decode(self.contents, self.interface, number, sizes, form)

    @interruptible
    def conditions(self, number: int, sizes: Mapping[str, int], form: Form) -> SizeConditions:
        """The sizes that graph `number` is safe for, by the proofs made for `sizes`."""
        found: SizeConditions = self._cached(
            ("conditions", number, form),
            sizes,
            lambda: self.decoded(number, sizes, form).conditions,
        )
        return found

    @interruptible
    def compiled(
        self, number: int, sizes: Mapping[str, int], form: Form, target: Target
    ) -> tuple[Program, list[str], list[str]]:
        """See `compile_decoded`."""

        def make() -> object:
            from axloom.shipping.planning import compile_decoded

            with _as_file_error(number):
                return compile_decoded(self.decoded(number, sizes, form), target)

        program, input_names, meanings = self._cached((target, number, form), sizes, make)
        return program, input_names, meanings

    def _cached(self, kind: object, sizes: Mapping[str, int], make: Callable[[], object]) -> Any:
        key = cache_key(kind, self.contents.digest, sorted(sizes.items()))
        return codec.loads(cached(key, lambda: codec.dumps(make())))


@contextlib.contextmanager
def _as_file_error(number: int) -> Iterator[None]:
    """A loaded model has no framework to fall back to."""
    try:
        yield
    except (ModelFileError, MemoryError):
        raise
    except Exception as error:
        raise ModelFileError(
            f"axloom failed to compile graph {number}: {error!r}\n"
            "If axloom.export wrote this file, that is a bug in axloom: please report it."
        ) from error
