"""Which of a call's numbers should be symbolic, judging by the calls before it.

A number is a constant until it changes, as under Dynamo. But compiling is slow, so once a size has
changed, others that are likely to follow become symbolic with it:

    ids[4, 6], then ids[4, 9]                    =>   ids[batch, length]
    images[8, 3, 32, 32], then [5, 3, 32, 32]    =>   images[batch, 3, 32, 32]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from axloom.costs import STEADY_CALLS
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.symbols import Pattern, may_be_symbolic

_MOST_NEEDED = 2
"""A number that the code has needed at more values than this is not tried as a symbol again."""


class History:
    """Numbers are known by their names, so what one signature shows also serves the others."""

    def __init__(self) -> None:
        self.calls = 0
        self._first: dict[Hashable, tuple[Any, int]] = {}
        """Each number's first value, and how many calls had come before that."""
        self._varying: set[Hashable] = set()
        self._likely: set[Hashable] = set()
        self._lengths: set[int] = set()
        """The values that varying extents have had."""
        self._needed: dict[Hashable, set[Any]] = defaultdict(set)
        """The values at which the code has needed a number itself, as `range` does."""
        self._seen: list[dict[Hashable, Any]] = []

    def patterns(
        self, call: ModelCall, everyone: Sequence[Sequence[Any]], constant: Collection[int]
    ) -> list[Pattern]:
        """Note the numbers of a call that needs a trace, and give patterns to try, boldest first.

        `everyone` has each rank's numbers, if those differ. The positions in `constant` stay so.
        """
        names, values = call.number_names, list(zip(*everyone))
        if len(everyone) > 1:  # Only a symbol tells the batch from a constant that equals it.
            self._varying.update(names[k] for k in call.cut_extents)
        new = {k for k, name in enumerate(names) if name not in self._first}
        self._seen = [*self._seen[-STEADY_CALLS:], dict(zip(names, values))]
        for k, name in enumerate(names):
            first, _ = self._first.setdefault(name, (values[k][0], self.calls))
            if {repr(each) for each in values[k]} != {repr(first)}:
                self._varying.add(name)
                self._lengths.update((first, *values[k]) if k < call.extent_count else ())
        changed = {k for k, name in enumerate(names) if name in self._varying}
        self._likely.update(names[k] for k in self._likely_to_vary(call, changed, new))
        likely = {k for k, name in enumerate(names) if name in self._likely}
        extents = {k for k in changed if k < call.extent_count}
        usable = {
            k
            for k, number in enumerate(call.numbers)
            if k not in constant and may_be_symbolic(number, k < call.extent_count)
            if len(self._needed[names[k]]) <= _MOST_NEEDED
        }
        if usable.isdisjoint(changed) and usable.isdisjoint(new):
            return []
        choices = (
            self._grouped(names, each & usable) for each in (changed | likely, changed, extents)
        )
        return [pattern for pattern in dict.fromkeys(choices) if pattern]

    def note_needed(self, call: ModelCall, positions: Iterable[int]) -> None:
        for k in positions:
            self._needed[call.number_names[k]].add(call.numbers[k])

    def _likely_to_vary(self, call: ModelCall, changed: set[int], new: set[int]) -> Iterable[int]:
        numbers, names = call.numbers, call.number_names
        # A cache first appears with the length that the tokens had.
        following = {
            k for k in new if type(numbers[k]) is int and numbers[k] in self._lengths - {0, 1}
        }
        yield from following
        moving = [each for each in call.extents if not (changed | following).isdisjoint(each)]
        batches = {numbers[positions[0]] for positions in moving}
        for tensor, positions in zip(call.arguments, call.extents) if moving else ():
            yield from (k for k in positions[:1] if numbers[k] in batches)
            if not (tensor.is_floating_point() or tensor.is_complex()):  # Tokens have no features.
                ages = ((k, self.calls - self._first[names[k]][1]) for k in positions)
                lengths = {numbers[k] for k, age in ages if age < STEADY_CALLS and k not in changed}
                yield from (k for k in positions if numbers[k] in lengths)
                # What was computed from the tokens has their length.
                lengths -= batches
                yield from (k for k in range(call.extent_count) if numbers[k] in lengths)

    def _grouped(self, names: Sequence[Hashable], positions: Iterable[int]) -> Pattern:
        """Integers that have always been equal share a symbol, so that their axes are tied."""
        groups: list[list[int]] = []

        def are_equal(a: Hashable, b: Hashable) -> bool:
            both = [(each[a], each[b]) for each in self._seen if a in each and b in each]
            return all(x == y and type(x[0]) is type(y[0]) is int for x, y in both)

        for k in sorted(positions):
            alike = (g for g in groups if are_equal(names[g[0]], names[k]))
            if group := next(alike, None):
                group.append(k)
            else:
                groups.append([k])
        return tuple(map(tuple, groups))
