"""Export: trace a call, once for each set of sizes that may be 1, and write the file.

Both frameworks treat a size of 1 specially, as in broadcasting and `squeeze`, and trace a free size
as 2 or more. So only a trace at 1 says what the code does there.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from axloom.errors import ExportError
from axloom.progress import step
from axloom.shipping.container import compact_json
from axloom.shipping.examples import ExampleCall, ExportTrace, Frontend, TraceRequest
from axloom.shipping.interface import Interface
from axloom.shipping.writer import FileWriter, interface_of, require_writable, variant_of

_MOST_SIZES_OF_ONE = 4

Traced = tuple[ExportTrace, TraceRequest]


class Entry:
    """An entry point of a file, and its traces so far."""

    def __init__(
        self, frontend: Frontend, call: ExampleCall, traces: Sequence[Traced] = ()
    ) -> None:
        self._frontend, self.call, self.traces = frontend, call, list(traces)

    def stored(self) -> dict[str, Any]:
        variants = [variant_of(*each) for each in self.traces]
        return {**interface_of(self.call, self._frontend), "variants": variants}

    def parsed(self) -> Interface:
        return Interface.parse(compact_json(self.stored()))


def export(
    frontend: Frontend,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    path: Path,
    precision: str,
    documents: Mapping[str, str] | None = None,
    entries: Mapping[str, Entry] = {},
) -> Interface:
    """`entries` are further entry points, which have been traced."""
    require_writable(path)
    call = ExampleCall(function, args, kwargs, dynamic, frontend.is_array)
    interface = interface_of(call, frontend)
    calls = call, *(entry.call for entry in entries.values())
    writer = FileWriter(precision, [each.name for one in calls for each in one.examples])

    def variant(ones: Sequence[str]) -> tuple[dict[str, Any], str]:
        step("tracing" + (f" with {' = '.join(ones)} = 1" if ones else ""))
        traced = frontend.trace(request := call.request(ones))
        return variant_of(traced, request), writer.encoded(traced, request)

    made = [variant(())]
    if own := tuple(name for name, size in call.sizes.items() if size == 1):
        made.append(variant(own))
    for ones in _sets_of_ones(made[0][0]["sizes"]):
        if ones != own:
            with contextlib.suppress(ExportError):  # A call with those sizes is then refused.
                made.append(variant(ones))
    interface["variants"], graphs = zip(*made)
    if (other := call.in_another_order()) and not _traces_to(made[0], frontend, other, writer):
        interface["ordered"] = call.further_keywords
    if entries:
        interface["entries"] = {name: entry.stored() for name, entry in entries.items()}
        graphs += tuple(writer.encoded(*each) for e in entries.values() for each in e.traces)
    return writer.write(path, interface, graphs, documents or {})


def _traces_to(
    variant: tuple[dict[str, Any], str], frontend: Frontend, call: ExampleCall, writer: FileWriter
) -> bool:
    """Whether `call` gives the same graph."""
    with contextlib.suppress(ExportError):
        traced = frontend.trace(request := call.request(()))
        return (variant_of(traced, request), writer.draft().encoded(traced, request)) == variant
    return False


def _sets_of_ones(sizes: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[str, ...]]:
    names = [name for name, size in sizes.items() if size["min"] == 2][:_MOST_SIZES_OF_ONE]
    for count in range(len(names)):
        yield from itertools.combinations(names, count + 1)
