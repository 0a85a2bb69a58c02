"""Dynamo does not look inside a kernel, so it is told here what the kernel's trace depends on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import tls


def is_tracing_bytecode() -> bool:
    return getattr(tls, "current_tx", None) is not None


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    def add_to(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(GlobalStateSource().make_guard(add_to))


def has_pending_writes(objects: Collection[int], names: Collection[str]) -> bool:
    """Dynamo defers the compiled code's assignments to the end of its graph.

    `objects` are the ids of containers and cells, and `names` those of globals and attributes.
    """
    effects = tls.current_tx.output.side_effects
    assigned = {name for written in effects.store_attr_mutations.values() for name in written}
    tracked = (effects.id_to_variable[key] for key in objects if key in effects.id_to_variable)
    return not assigned.isdisjoint(names) or any(map(effects.is_modified, tracked))


def has_written_to(is_watched: Callable[[Any], bool]) -> bool:
    """Whether the graph so far changes a watched input, of which NumPy arrays are one kind.

    If it does not, Dynamo compiles again for any call in which it would.
    """

    def add_to(builder: Any, guard: Any) -> None:
        manager, description = builder.get_guard_manager(guard), "no kernel captures its memory"
        manager.add_lambda_guard(lambda tensor: not is_watched(tensor), [description], None)

    tracer = tls.current_tx.output.root_tracer
    nodes = list(tracer.graph.nodes)
    written = [nodes[k].meta["grapharg"] for k in tracer.has_input_mutation().mutated_input_indices]
    if any(is_watched(each.example) for each in written):
        return True
    install_guard(*(each.source.make_guard(add_to) for each in written))
    return False
