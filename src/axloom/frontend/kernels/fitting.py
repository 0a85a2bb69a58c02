"""Fitting a kernel's schedule to the sizes of one call, while that call is traced."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from axloom.compiler.schedule.manual.scripted import checked_phases, float32_chains
from axloom.errors import ScheduleError
from axloom.frontend.numpy.recording.sizes import Sizes
from axloom.ir.copying import Copier, cluster_of
from axloom.ir.graph import Scheduled
from axloom.ir.steps import Step
from axloom.runtime.cpu.machines import host_target

LONGEST_CHAIN = 8192
"""A float32 accumulator that would take more terms than this is kept in float64 instead."""


def fitted(node: Scheduled, sizes: Sizes) -> Scheduled | None:
    """Sizes stay symbolic if the steps allow. None if the steps name loops that have vanished."""
    if any(part.iterations == 0 for part in node.nodes):
        return None
    if symbols := cluster_of(node).signature[1]:
        with contextlib.suppress(ScheduleError):
            return _with_accurate_sums(node, sizes)
        constant = Copier(
            {tensor: tensor for tensor in node.inputs}, {s: sizes.fixed(s) for s in symbols}
        )
        node = replace(node, at_fixed_sizes=constant.scheduled(node))
    try:
        return _with_accurate_sums(node, sizes)
    except ScheduleError:
        if any(loop.extent == 1 for part in node.nodes for loop in part.loops):
            return None
        raise


def _with_accurate_sums(node: Scheduled, sizes: Sizes) -> Scheduled:
    target = host_target(1)
    chains = float32_chains(checked_phases(cluster_of(node), target))
    widening = [
        Step((name,), "cache_write", (), (("dtype", "float64"),))
        for name, terms in chains.items()
        if not sizes.at_most(terms, LONGEST_CHAIN)
    ]
    if widening:
        node = replace(node, steps=(*node.steps, *widening))
        checked_phases(cluster_of(node), target)
    return node
