"""An opened file, and its graphs' size conditions and programs, from the cache if possible.

The decoder and the compiler are imported only on a miss, since importing them takes longer than
all the rest of a warm start.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from axloom.errors import ModelFileError
from axloom.hardware import Target
from axloom.interruptions import interruptible
from axloom.ir import codec
from axloom.runtime.cache import cache_key, cached
from axloom.runtime.compiling import without_collections
from axloom.runtime.program import SizeConditions
from axloom.shipping import container
from axloom.shipping.fields import expect, fits_64_bits, inside
from axloom.shipping.interface import Form, Interface
from axloom.shipping.weights import Compiled, Weights

if TYPE_CHECKING:
    from axloom.shipping.decoding import Decoded

_KEPT_GRAPHS = 4


class ModelFile:
    def __init__(self, path: Path, contents: container.Contents | None = None) -> None:
        """Reads the file, or takes the `contents` that it had. It is not read again."""
        contents = contents or container.read(path)
        self.path, self.weights = path, Weights(contents.weights)
        self.contents = replace(contents, weights=self.weights)
        with inside("its interface"):
            self.interface = Interface.parse(self.contents.interface)
        graphs = self.interface.graphs
        expect(len(graphs) == len(self.contents.graphs), "it needs one graph for each variant")
        self.recent: deque[tuple[object, bool, Decoded]] = deque(maxlen=_KEPT_GRAPHS)
        """A graph is decoded for its conditions, and is likely to be compiled next."""
        # A process uses few of the graphs of entry points, so each is checked as it is compiled.
        if not (self.interface.state or self.interface.entries):
            self.check_all()

    def check_all(self) -> Interface:
        for number in reversed(range(len(self.contents.graphs))):  # The first is the usual one.
            self.check(number)
        return self.interface

    def check(self, number: int) -> None:
        """Raises unless the graph is sound at its example sizes."""
        _, variant = self.interface.graphs[number]
        conditions = self.conditions(number, variant.example, variant.form._replace(is_rolled=True))
        fits = fits_64_bits(conditions, variant.form.values(variant.example))
        expect(fits, f"graph {number}: its indices do not fit in 64 bits")

    def decoded(self, number: int, sizes: Mapping[str, int], form: Form) -> Decoded:
        from axloom.shipping.decoding import decode

        source, layouts = self.contents.graphs[number], self.weights.layouts
        return decode(source, layouts, self.interface, number, sizes, form)

    @interruptible
    def conditions(self, number: int, sizes: Mapping[str, int], form: Form) -> SizeConditions:
        """The sizes that graph `number` is safe for, by the proofs made for `sizes`."""

        found: SizeConditions = self._cached(
            ("conditions", number, form),
            sizes,
            lambda: self._recently_decoded(number, sizes, form).conditions,
        )
        return found

    @interruptible
    def compiled(
        self, number: int, sizes: Mapping[str, int], form: Form, target: Target
    ) -> Compiled:
        def make() -> object:
            from axloom.shipping.planning import compile_decoded
            from axloom.shipping.unrolling import EntangledError

            with _as_file_error(number):
                decoded = self._recently_decoded(number, sizes, form)
                with contextlib.suppress(EntangledError):
                    return compile_decoded(decoded, target)
                whole = self.decoded(number, sizes, form._replace(is_rolled=False))
                # Calls are checked only against what the proofs for one layer have assumed.
                wanted, checked = ({*map(str, d.conditions.nonnegative)} for d in (whole, decoded))
                expect(wanted <= checked, f"graph {number}: its layers are not alike")
                return compile_decoded(whole, target)

        found: Compiled = self._cached((target, number, form), sizes, make)
        return found

    def _recently_decoded(self, number: int, sizes: Mapping[str, int], form: Form) -> Decoded:
        key = number, dict(sizes), form._replace(is_rolled=False)
        for known, was_rolled, decoded in self.recent.copy():
            is_either = was_rolled and not decoded.rolled.repeats
            if known == key and (was_rolled == form.is_rolled or is_either):
                return decoded
        self.recent.append((key, form.is_rolled, decoded := self.decoded(number, sizes, form)))
        return decoded

    def _cached(self, kind: object, sizes: Mapping[str, int], make: Callable[[], object]) -> Any:
        key = cache_key(kind, self.contents.digest, sorted(sizes.items()))
        with without_collections():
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
