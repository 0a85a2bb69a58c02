"""A compiled program, as plain data. It is all that the runtime knows of a graph.

The cache and exported models store it through `ir/codec.py`. Its buffers are the IR's tensors: a
shape, strides and a dtype, in terms of the symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from axloom.hardware import Target
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, size_values
from axloom.ir.magnitudes import Magnitudes

SizeValues: TypeAlias = tuple[int, ...]
"""The value of each of an entry point's symbols."""


def growing(sizes: SizeValues, position: int, count: int) -> tuple[Any, ...]:
    """The sizes of `count` calls, in each of which one symbol is one more than before."""
    return (
        *sizes[:position],
        np.arange(count, dtype=object) + sizes[position],
        *sizes[position + 1 :],
    )


@dataclass(frozen=True, eq=False)
class CompiledNest:
    """One loop nest, with the buffers and sizes that it is called on."""

    code: Any
    """An `ObjectCode` for a CPU, or a `DeviceFunction` for a GPU. Equal nests share it."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    work: Index
    """In element-instructions."""
    source: str
    """The user's lines that it computes, for error messages."""
    undo: CompiledNest | None = None
    """If it writes to an argument: what restores the old elements, should the call fail later."""

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Loop nests that the threads run with no barrier between them."""

    independent: tuple[CompiledNest, ...]
    """Their iterations are laid end to end and divided among the threads."""
    tail: tuple[CompiledNest, ...] = ()
    """Run in order by the thread that finishes last, so that none has to wait."""
    after: tuple[int, ...] = ()
    """The positions of the launches that write what this one uses, or read what it overwrites."""
    code: Any = None
    """For a GPU, the `CudaKernel` that holds the nests' functions."""

    @property
    def nests(self) -> tuple[CompiledNest, ...]:
        return self.independent + self.tail

    @property
    def buffers(self) -> list[Tensor]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer in nest.arguments))

    def only(self, kept: Container[CompiledNest]) -> KernelLaunch:
        """For a CPU, a launch of some of the nests, of which there must be one."""
        first, tail = (tuple(n for n in ns if n in kept) for ns in (self.independent, self.tail))
        return KernelLaunch(first, tail) if first else KernelLaunch(tail[:1], tail[1:])


@dataclass(frozen=True, eq=False)
class HostCall:
    """A call into the framework. It follows every earlier step, and precedes every later one."""

    name: str
    call: Callable[[Sequence[Any], Mapping[Symbol, int]], Sequence[Any]] = field(repr=False)
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    is_library: bool = False
    """Whether it only queues work on a GPU, so that a CUDA graph can record it."""

    @property
    def buffers(self) -> list[Tensor]:
        return [*self.inputs, *self.results]


ProgramStep: TypeAlias = KernelLaunch | HostCall


@dataclass(frozen=True)
class SizeConditions:
    """What a plan requires of a call's sizes, and how much work the call then is.

    Given the sizes of several calls, from `growing`, the methods answer for the worst of them.
    """

    symbols: tuple[Symbol, ...]
    work: Index
    """In element-instructions."""
    nonnegative: tuple[Index, ...] = ()
    """What the bounds proofs of an exported model assume. A front end guards its own sizes."""
    magnitudes: Magnitudes = field(default_factory=Magnitudes)
    """Those proofs are about unbounded integers, so these must not overflow."""

    def bound(self, sizes: SizeValues) -> dict[Symbol, int]:
        return dict(zip(self.symbols, sizes, strict=True))

    def hold_at(self, sizes: SizeValues) -> bool:
        values = self.bound(sizes)
        return all(min(size_values(each, values)) >= 0 for each in self.nonnegative)

    def work_at(self, sizes: SizeValues) -> int:
        return max(size_values(self.work, self.bound(sizes)))


@dataclass(frozen=True, eq=False)
class EntryPoint:
    conditions: SizeConditions
    inputs: tuple[Tensor, ...]
    steps: tuple[ProgramStep, ...]
    outputs: tuple[Tensor, ...]
    state: tuple[Tensor, ...] = ()
    """Further inputs, which the runtime keeps from one call to the next."""
    updated: tuple[Tensor, ...] = ()
    """The inputs that it writes to."""
    consumes_inputs: bool = False
    """Whether a call empties its list of inputs, so as to free each after its last use."""
    outline: str = ""
    """A digest of fusion's clusters, or empty. Replanning makes no new code if it is unchanged."""

    def lines(self) -> Iterator[str]:
        for position, step in enumerate(self.steps):
            if isinstance(step, HostCall):
                yield f"{position}: {_names(step.results)} = {step.name}({_names(step.inputs)})"
                continue
            nests = (f"{_names(n.outputs)} = nest({_names(n.inputs)})" for n in step.nests)
            after = f" after {', '.join(map(str, step.after))}" if step.after else ""
            yield f"{position}: launch{after}: {'; '.join(nests)}"
        yield f"return {_names(self.outputs)}"


@dataclass(frozen=True, eq=False)
class Program:
    target: Target
    call: EntryPoint
    prepare: EntryPoint | None = None
    """Computes the state of `call` from those of its inputs that are frozen weights."""

    def __str__(self) -> str:
        entries = {"prepare": self.prepare, "call": self.call}
        return "\n".join(
            "\n  ".join([f"{name}({_names(entry.inputs + entry.state)}):", *entry.lines()])
            for name, entry in entries.items()
            if entry
        )


def _names(buffers: Sequence[Tensor]) -> str:
    return ", ".join(buffer.name for buffer in buffers)
