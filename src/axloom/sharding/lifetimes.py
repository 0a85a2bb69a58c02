"""Which of a partition's tensors take up memory, and when.

Fusion comes after sharding, so this is an estimate of what it will leave: a view, a map with one
reader and the inside of a composite take none, and keep their operands alive instead.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from axloom.ir.expr import Const, Read, Tensor
from axloom.ir.graph import Compute, External, Map
from axloom.ir.regions import Composite
from axloom.sharding.partition import Partition
from axloom.sharding.steps import from_parameters


def is_view(node: Compute | External) -> bool:
    return isinstance(node, Map) and isinstance(node.body, Read | Const) and not node.body.children


class Lifetimes:
    def __init__(self, partition: Partition) -> None:
        graph = partition.request.graph
        forward, backward = ([run.node for run in runs] for runs in partition.runs)
        nodes, sources = forward + backward, [d.source for d in partition.deliveries.values()]
        bases = {tensor: tensor for tensor in graph.inputs}
        for node in nodes:
            base = bases[node.inputs[0]] if is_view(node) and node.inputs else None
            bases.update({result: base or result for result in node.results})
        inputs, composites = set(graph.inputs), [n for n in graph.nodes if isinstance(n, Composite)]
        inside = {t for each in composites for node in each.region.nodes for t in node.results}
        inside -= {t for each in composites for t in each.results}
        readers = Counter(bases[t] for node in nodes if not is_view(node) for t in node.inputs)
        returned = {bases[source] for source in sources}
        stored = inputs | returned
        for node in (node for node in nodes if not is_view(node)):
            kept = (t for t in node.results if not isinstance(node, Map) or readers[t] > 1)
            stored.update(t for t in kept if t not in inside)
        self.in_memory = {tensor for tensor, base in bases.items() if base in stored}
        """The tensors that are read from memory, and not computed where they are needed."""
        saved = {bases[t] for node in backward for t in node.inputs}
        self.temporaries = stored - inputs - returned - _recomputed(forward, inputs, saved, bases)
        """The tensors that have memory of their own, beside the inputs and the outputs."""
        self.of_parameters = from_parameters(nodes, partition.request.parameters)
        """A gathered copy of one of these is freed as soon as it has been read."""

        uses: dict[Tensor, list[int]] = defaultdict(list)
        spans = []
        for time, node in reversed(list(enumerate(nodes))):
            later = [use for t in node.results for use in uses[t]]
            if is_view(node) or (node.results and node.results[0] in self.of_parameters):
                ends = later or [time]
            elif any(t in self.temporaries or t in returned for t in node.results):
                ends = [time]
            else:
                ends = [max(later, default=time)]
            for tensor in node.inputs:
                uses[tensor] += ends
        self.births = dict.fromkeys(graph.inputs, -1)
        """The place of each tensor's node in the program."""
        self.births.update((t, time) for time, node in enumerate(nodes) for t in node.results)
        self.gathered_twice = set[Tensor]()
        """Those of the parameters that both passes need."""
        for tensor, birth in self.births.items():
            times = sorted(set(uses[tensor])) or [max(birth, 0)]
            if tensor in self.of_parameters:
                if times[0] < len(forward) <= times[-1]:
                    self.gathered_twice.add(tensor)
                spans += [(tensor, time, time) for time in times]
            else:
                spans.append((tensor, max(birth, 0), times[-1]))
        self.tensors = [tensor for tensor, _, _ in spans]
        """The tensor of each span of time."""
        self._firsts, self._lasts = (np.array([s[k] for s in spans], np.int64) for k in (1, 2))

    def peak(self, sizes: Sequence[int] | NDArray[np.int64]) -> tuple[int, NDArray[np.bool_]]:
        """Given each span's bytes: the most that are live at once, and the spans that are then."""
        changes = np.zeros(self._lasts.max(initial=0) + 2, np.int64)
        np.add.at(changes, self._firsts, sizes)
        np.subtract.at(changes, self._lasts + 1, sizes)
        time = (totals := changes.cumsum()).argmax()
        return int(totals[time]), (self._firsts <= time) & (time <= self._lasts)


def _recomputed(
    forward: Sequence[Compute | External],
    inputs: set[Tensor],
    saved: set[Tensor],
    bases: dict[Tensor, Tensor],
) -> set[Tensor]:
    """What the backward pass reads but need not keep, as `training_programs` decides it."""
    available, again = set(inputs), set[Tensor]()
    for node in forward if saved else ():
        if isinstance(node, Map) and available.issuperset(bases[t] for t in node.inputs):
            again.update(node.results)
        available.update(t for t in node.results if t in again or t in saved)
    return again & saved
