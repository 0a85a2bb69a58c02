"""The public schedule API. `docs/schedules.md` is its manual."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.flat import recover_flat_indices
from axloom.compiler.loops.ir import LoopNest
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.loops.threads import for_cpu
from axloom.compiler.schedule.inlining import check_siblings
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.phases import phases
from axloom.compiler.schedule.script import Script
from axloom.errors import ScheduleError
from axloom.frontend.kernels.automatic import automatic_steps
from axloom.hardware import Target
from axloom.ir.kernel import Cluster
from axloom.ir.regions import Argument, Step

LoopName: TypeAlias = str | int
"""A loop's name, or its number from the outermost; -1 is the innermost."""
Position: TypeAlias = str | int
"""A count of loops, -1 being all, or the name of the innermost of them."""
Named: TypeAlias = "str | TensorSchedule"


class KernelSchedule:
    """The loops of a kernel for example arguments. Print it to see them.

    No step can change a result: one that would raises ScheduleError and changes nothing.

    The examples of its methods, and of `TensorSchedule`, continue from this one:

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def smooth(x):
    ...     m, n = x.shape
    ...     e = axloom.compute((m, n), lambda i, j: np.exp(x[i, j]), name="e")
    ...     dots = axloom.compute(
    ...         m, lambda i: axloom.sum_over(n, lambda r: e[i, r] * x[i, r]), name="dots"
    ...     )
    ...     return axloom.compute(m - 1, lambda i: dots[i] + dots[i + 1], name="out")
    >>> x = np.ones((64, 32), np.float32)
    >>> s = smooth.schedule(x)
    """

    def __init__(
        self, cluster: Cluster, target: Target, finish: Callable[[tuple[Step, ...]], Any]
    ) -> None:
        self._cluster, self._target, self._finish = cluster, target, finish
        self._script = Script(cluster, target)
        self._steps: list[Step] = []

    def __getitem__(self, names: Named | tuple[Named, ...]) -> TensorSchedule:
        """The loops of one tensor, or of several that will take the same steps."""
        given = _as_argument(names)
        flat = given if isinstance(given, tuple) else (given,)
        if not flat:
            raise ScheduleError(f"name a tensor; there are {', '.join(self.tensors)}")
        return TensorSchedule(self, tuple(dict.fromkeys(self._script.domain(n).name for n in flat)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __str__(self) -> str:
        nests = (
            format_nest(compact(for_cpu(recover_flat_indices(nest)))) for nest in self._nests()
        )
        return "\n\nthen, when every thread has finished:\n".join(nests)

    __repr__ = __str__

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of its inputs, and of the tensors that it computes.

        >>> s.tensors
        ('x', 'e', 'dots', 'out')
        """
        return tuple(domain.name for domain in self._script.schedule.domains)

    @property
    def script(self) -> str:
        """The steps so far, as Python that repeats them on a schedule called `s`.

        >>> _ = s["e"].split("j", 8)
        >>> print(s.script)
        s['e'].split('j', 8)
        """
        return "\n".join(map(str, self._steps))

    @property
    def trace(self) -> str:
        """How the last `inline` or `compute_at` reached each tensor, and what stopped it.

        >>> s["e"].compute_at("dots", "i")
        >>> print(s.trace)
        dots: the reference, position 1, passed on
        e: producer of dots, position 1, computed at 1
        """
        return "\n".join(self._script.trace)

    def inline(self, *, selected: Iterable[Named] = ()) -> None:
        """Inline each tensor as deep as suits the cache, without repeating much work.

        >>> s.inline()
        >>> s["e"].position
        2
        """
        self._apply(_step((), "inline", selected=selected))

    def automate(self) -> None:
        """Take the steps that the automatic scheduler would. `script` then shows them.

        >>> s.automate()
        >>> "vectorize" in s.script
        True
        """
        if self._steps:
            raise ScheduleError("automate starts from the naive loops; make a new schedule")
        self._apply(*automatic_steps(self._cluster, self._target))

    def compile(self) -> Any:
        """The kernel with this schedule. It takes arguments of any shapes that the steps fit.

        >>> s["e"].compute_at("dots", "i")
        >>> s.compile()(np.zeros((4, 10), np.float32))
        array([0., 0., 0.], dtype=float32)
        """
        check_siblings(self._script.schedule)
        return self._finish(tuple(self._steps))

    def _apply(self, *steps: Step) -> list[Any]:
        results: list[Any] = []
        trace = self._script.trace
        try:
            with self._script.schedule.atomic():
                for step in steps:
                    results = self._script.apply(step)
                self._nests()
        except ScheduleError as error:
            self._script.trace = trace
            raise ScheduleError(str(error)) from None
        self._steps += steps
        return results

    def _nests(self) -> list[LoopNest]:
        """Siblings are not compared here, since a user may be transforming them one at a time."""
        return list(map(lower, phases(self._script.schedule)))


class TensorSchedule:
    """The loops of a tensor. A step that makes loops returns their names.

    >>> s["dots"]
    dots: [i, r]
    """

    def __init__(self, schedule: KernelSchedule, names: tuple[str, ...]) -> None:
        self._schedule, self._names = schedule, names

    def __repr__(self) -> str:
        return f"{', '.join(self._names)}: [{', '.join(self.loops)}]"

    @property
    def name(self) -> str:
        """The name of the tensor, or of the first of several.

        >>> s["dots"].cache_write().name
        'dots_acc'
        """
        return self._names[0]

    @property
    def loops(self) -> tuple[str, ...]:
        """The names of the loops, outermost first.

        >>> s["dots"].loops
        ('i', 'r')
        """
        domain = self._schedule._script.domain(self.name)
        return tuple(map(domain.label, domain.loops))

    @property
    def position(self) -> int:
        """The compute-at position: how many of its loops it shares with all its consumers.

        >>> s["e"].compute_at("dots", "i")
        >>> s["e"].position
        1
        """
        return self._schedule._script.domain(self.name).compute_at

    @property
    def max_producer_position(self) -> int:
        """How many of its loops some producer shares.

        >>> s["e"].compute_at("dots", "i")
        >>> s["dots"].max_producer_position
        1
        """
        return self._schedule._script.domain(self.name).max_producer

    def split(self, loop: LoopName, factor: int) -> tuple[LoopName, LoopName]:
        """Split into an outer loop and an inner one of extent `factor`, which need not divide.

        >>> s["e"].split("j", 8)
        ('jo', 'ji')
        """
        outer, inner = self._take("split", loop, factor)
        return outer, inner

    def merge(self, outer: LoopName, inner: LoopName | None = None) -> LoopName:
        """Make one loop of two, in the place of `inner`: by default, the one after `outer`.

        >>> s["e"].merge("i")
        'i_j'
        """
        merged: LoopName = self._take("merge", outer, *([] if inner is None else [inner]))
        return merged

    def reorder(self, *loops: LoopName) -> None:
        """Put `loops` in this order, within the positions that they occupy now.

        >>> s["e"].reorder("j", "i")
        >>> s["e"]
        e: [j, i]
        """
        self._take("reorder", *loops)

    def squeeze(self) -> None:
        """Drop the loops over the tensor's axes of extent 1.

        >>> s = smooth.schedule(x[:, :1])
        >>> s["e"].squeeze()
        >>> s["e"]
        e: [i]
        """
        self._take("squeeze")

    def parallel(self, *loops: LoopName) -> None:
        """Divide outermost loops among the CPU's threads.

        >>> s["out"].parallel("i")
        >>> "parallel i < 63" in str(s)
        True
        """
        self._take("parallel", *loops)

    def vectorize(self, loop: LoopName) -> None:
        """Run a loop whose extent is a power of two as vector instructions, innermost.

        >>> _, lane = s["e"].split("j", 8)
        >>> s["e"].vectorize(lane)
        >>> "vectorize ji < 8" in str(s)
        True
        """
        self._take("vectorize", loop)

    def unroll(self, *loops: LoopName) -> None:
        """Write out the body of loops whose extent is a constant.

        >>> s["dots"].unroll("r")
        >>> "unroll r < 32" in str(s)
        True
        """
        self._take("unroll", *loops)

    def group(self, *loops: LoopName) -> None:
        """Run the reductions of these loops' iterations as one batch, by unrolling.

        >>> _, rows = s["dots"].split("i", 4)
        >>> s["dots"].group(rows)
        >>> "unroll ii < 4" in str(s)
        True
        """
        self._take("group", *loops)

    def block(self, *loops: LoopName) -> None:
        """Bind loops to a GPU's blocks. A CPU runs them as plain loops.

        >>> s["out"].block("i")
        >>> print(s.script)
        s['out'].block('i')
        """
        self._take("block", *loops)

    def thread(self, *loops: LoopName) -> None:
        """Bind loops to the threads of a GPU's block. A CPU runs them as plain loops.

        >>> s["e"].thread("j")
        >>> print(s.script)
        s['e'].thread('j')
        """
        self._take("thread", *loops)

    def replay(self, position: Position = -1, *, selected: Iterable[Named] = ()) -> None:
        """Repeat on other tensors the splits, merges and order of the loops up to `position`.

        >>> _ = s["dots"].split("i", 8)
        >>> s["dots"].replay(selected=["e"])
        >>> s["e"]
        e: [io, ii, j]
        """
        self._take("replay", position, selected=selected)

    def inline(
        self,
        position: Position = -1,
        *,
        mode: str = "standard",
        selected: Iterable[Named] = (),
        uninlinable: Iterable[tuple[Named, LoopName]] = (),
    ) -> None:
        """Let every tensor share its loops that correspond to those up to `position`.

        >>> s["dots"].inline("i", mode="best_effort")
        >>> "temporary e: float32[1, 32]" in str(s)
        True
        """
        self._take("inline", position, mode=mode, selected=selected, uninlinable=uninlinable)

    def compute_at(self, consumer: Named, position: Position, *, mode: str = "standard") -> None:
        """Compute this tensor, and those between, inside the first loops of `consumer`.

        >>> s["e"].compute_at("dots", "r")
        >>> "temporary e: float32[1, 1]" in str(s)
        True
        """
        self._take("compute_at", consumer, position, mode=mode)

    def slide(self, loop: LoopName) -> None:
        """Keep the window along `loop` from one iteration to the next; compute only what is new.

        >>> s["dots"].compute_at("out", "i")
        >>> s["dots"].slide("i")
        >>> "temporary dots: float32[2]" in str(s)
        True
        """
        self._take("slide", loop)

    def stage(self, operand: Named | int, *, name: str | None = None) -> TensorSchedule:
        """Read an operand from a copy, which is returned. It is a tensor that this one reads, the
        number of an operand of its outermost operation, or any part of its expression as text.

        >>> s["e"].stage("x", name="packed")
        packed: [i, j]
        """
        return self._schedule[self._take("stage", operand, name=name)]

    def read_from(self, copy: Named) -> None:
        """Use the copy that another tensor has staged of the same operand.

        >>> s["dots"].read_from(s["e"].stage("x", name="packed"))
        >>> "e[i, r] * packed[i, r]" in str(s)
        True
        """
        self._take("read_from", copy)

    def layout(self, *loops: LoopName) -> None:
        """Store a temporary with these loops as its axes, the last one contiguous.

        >>> s["e"].layout("j", "i")
        >>> "temporary e: float32[32, 64]" in str(s)
        True
        """
        self._take("layout", *loops)

    def cache_write(self, *, dtype: str | None = None) -> TensorSchedule:
        """Compute into a temporary, which is returned; this tensor becomes its copy.

        >>> s["dots"].cache_write(dtype="float64")
        dots_acc: [i, r]
        """
        return self._schedule[self._take("cache_write", dtype=dtype)]

    def rfactor(self, *loops: LoopName) -> TensorSchedule:
        """Reduce over `loops` into partial results, which are returned; this one combines them.

        >>> _, within = s["dots"].split("r", 8)
        >>> s["dots"].rfactor(within)
        dots_part: [i, ro, ri]
        """
        return self._schedule[self._take("rfactor", *loops)]

    def recompute(self) -> None:
        """Store nothing: write the tensor's expression out wherever it is read.

        >>> s["e"].recompute()
        >>> s.tensors
        ('x', 'dots', 'out')
        """
        self._take("recompute")

    def clone(self, consumer: Named) -> TensorSchedule:
        """Give `consumer` its own copy of this tensor, and return the copy.

        >>> packed = s["e"].stage("x", name="packed")
        >>> s["dots"].read_from(packed)
        >>> packed.clone("dots").loops
        ('i', 'j')
        """
        return self._schedule[self._take("clone", consumer)]

    def prefetch(self, tensor: Named, offset: str) -> None:
        """Prefetch the element at `offset`, such as `"512*io + 512"`, of an argument.

        >>> s["e"].prefetch("x", "32*i + 32")
        >>> "prefetch x + 32*i + 32" in str(s)
        True
        """
        self._take("prefetch", tensor, offset)

    def _take(self, method: str, *args: Any, **keywords: Any) -> Any:
        return self._schedule._apply(_step(self._names, method, *args, **keywords))[0]


def _step(tensors: tuple[str, ...], method: str, /, *args: Any, **keywords: Any) -> Step:
    given = ((name, _as_argument(value)) for name, value in keywords.items())
    kept = tuple(
        item for item in given if item[1] not in (None, ()) and item != ("mode", "standard")
    )
    return Step(tensors, method, tuple(map(_as_argument, args)), kept)


def _as_argument(value: Any) -> Argument:
    if isinstance(value, TensorSchedule):
        return value.name if len(value._names) == 1 else value._names
    if value is None or isinstance(value, str):
        return None if value is None else str(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, Iterable) and getattr(value, "shape", None) != ():
        return tuple(map(_as_argument, value))
    raise ScheduleError(f"a step takes names and whole numbers, not {value!r}")
