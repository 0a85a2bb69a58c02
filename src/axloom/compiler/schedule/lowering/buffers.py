"""A temporary's buffer as lowering makes it: whole, with an axis for each loop of its stage."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.compiler.schedule.axes import values_of
from axloom.compiler.schedule.lowering.placed import Placed, Window
from axloom.compiler.schedule.schedule import stored_at
from axloom.ir.index import Index, Var, is_within, maximum, minimum, stride_along, variables_of


class Layout:
    """A window also gets the outer loops that move it. A sliding one gets all those around it,
    but for the loop that it slides along, which lengthens the window's own axis instead."""

    def __init__(self, member: Placed) -> None:
        self._member = member
        windows = member.windows.values()
        self._sliding = next((window for window in windows if window.sliding), None)
        movers = {variable for window in windows for variable in variables_of(window.start)}
        self._outer = [
            axis
            for axis in member.nest
            if axis not in member.loops
            and (axis is not self._sliding.sliding if self._sliding else axis in movers)
        ]

    @property
    def shape(self) -> tuple[Index, ...]:
        extents = {axis: axis.extent for axis in (*self._outer, *self._member.storage)}
        if (window := self._sliding) and window.sliding:
            extents[window.axis] += _step(window) * (window.sliding.extent - 1)
        return tuple(extents.values())

    def written(self) -> tuple[Index, ...]:
        values = values_of(self._member.loops)
        return self._whole([values[axis] for axis in self._member.storage])

    def read(
        self, at: Sequence[Index], tied: Sequence[Var], loops: Sequence[Var]
    ) -> tuple[Index, ...]:
        """Where the element `at` lies, for a reader with `loops` that is `tied` to some axes."""
        member = self._member
        known: dict[Var, Index] = {}
        for dim, index in zip(member.stage.dims, at):
            window = member.windows.get(dim)
            known[member.name_of(dim)] = _within(window, index) if window else index
        return self._whole(stored_at(member.storage, known, tied, values_of(loops)))

    def _whole(self, own: Sequence[Index]) -> tuple[Index, ...]:
        at = dict(zip(self._member.storage, own))
        if (window := self._sliding) and window.sliding:
            at[window.axis] += _step(window) * _value(window.sliding)
        return (*map(_value, self._outer), *at.values())


def new_elements(window: Window) -> Index:
    """Not negative for the elements of a sliding window that an iteration must compute."""
    assert window.sliding is not None
    kept = window.axis.extent - _step(window)
    return _value(window.axis) - kept * minimum(_value(window.sliding), 1)


def _within(window: Window, index: Index) -> Index:
    within, width = index - window.start, window.axis.extent
    if window.sliding and not is_within(within, width):
        return minimum(maximum(within, 0), width - 1)  # Changes nothing, but shows compaction so.
    return within


def _step(window: Window) -> Index:
    return (window.sliding and stride_along(window.start, window.sliding)) or 0


def _value(loop: Var) -> Index:
    return 0 if loop.extent == 1 else loop
