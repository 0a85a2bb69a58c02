"""From a lowered schedule to the nest that a GPU's block runs."""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.loops.compaction import compact, drop_axes
from axloom.compiler.loops.ir import LoopNest, is_collective
from axloom.compiler.loops.threads import Threads, bind_threads, synchronize_threads
from axloom.compiler.loops.versioning import separate_tails
from axloom.compiler.loops.widening import widen_accesses


def for_gpu(nest: LoopNest, threads: Threads, compaction: bool = True) -> LoopNest:
    """Even without `compaction`, no thread holds the slices of the others."""
    # The schedulers read no output, and give each of its elements to one thread.
    fenced = synchronize_threads(bind_threads(nest, threads), outputs_may_race=False)
    nest = (compact if compaction else drop_axes)(fenced)
    nest = replace(nest, lifetimes=())
    # Threads that wait for each other must all take one version.
    return widen_accesses(nest if is_collective(nest.body) else separate_tails(nest))
