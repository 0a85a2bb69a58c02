"""A Python value apart from its tensors and numbers, and the changes that a call makes to it.

Models take and return objects that pytrees cannot look into, such as a key-value cache, so the
pickler walks the value. Its bytes never leave this process.
"""

from __future__ import annotations

import collections
import copyreg
import io
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

from axloom.errors import ShardingError

_TENSOR, _KEPT, _NUMBER, _OBJECT = _KINDS = range(4)
"""A recipe refers to a part by `len(_KINDS) * position + kind`."""
_NUMBERS = frozenset((int, float, np.float64))
_SYMBOLIC = torch.SymInt, torch.SymFloat
_COMPARED_BY_VALUE = frozenset((str, torch.dtype, torch.device))
"""The pickler's own bytes depend on whether two equal values are one object."""
_KEPT_AS_THEY_ARE = (type, FunctionType, ModuleType, torch.nn.Module)

_Change: TypeAlias = tuple[Any, list[Any] | None, dict[str, Any], list[str]]
"""An object, its new items if those changed, its new attributes, and its deleted attributes."""


@dataclass(frozen=True)
class Structure:
    """Values that differ only in the parts that were taken out have equal structures."""

    recipe: bytes
    kept: tuple[Any, ...]

    def filled(
        self, tensors: Sequence[Any], numbers: Sequence[Any] = (), given: Parts | None = None
    ) -> Any:
        """The value, with these parts. What a call has `returned` also needs its arguments as
        `given`, and repeats its changes on those."""
        filler = _Filler(file := io.BytesIO(self.recipe))
        filler.parts = tensors, self.kept, numbers, given.objects + given.tensors if given else ()
        value = filler.load()
        for change in filler.load() if file.tell() < len(self.recipe) else ():
            _apply(*change)
        return value


class _Filler(pickle.Unpickler):
    parts: tuple[Sequence[Any], ...]

    def persistent_load(self, place: int) -> Any:
        position, kind = divmod(place, len(_KINDS))
        return self.parts[kind][position]


class Parts:
    """A value, taken apart. A tensor that occurs twice is listed once."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []
        """All else that the pickler has met. Equal structures have theirs in the same order."""
        self.structure = Structure(b"", ())
        self._kept: list[Any] = []
        self._places: dict[Any, int] = {}

    @staticmethod
    def of(value: Any, subject: str) -> Parts:
        return Parts()._take([value], subject)

    def is_same(self, other: Parts) -> bool:
        return (
            self.structure == other.structure
            and _are_same(self.tensors, other.tensors)
            and list(map(repr, self.numbers)) == list(map(repr, other.numbers))
        )

    def _take(self, values: Iterable[Any], subject: str) -> Parts:
        pickler = _Collector(file := io.BytesIO(), self)
        try:
            for value in values:
                pickler.dump(value)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            problem = f"{subject} hold an object that cannot be copied: {error}"
            raise ShardingError(problem) from error
        self.structure = Structure(file.getvalue(), tuple(self._kept))
        return self

    def _refer_to(self, objects: Sequence[Any], first: int) -> None:
        for position, each in enumerate(objects, first):
            self._places[id(each)] = len(_KINDS) * position + _OBJECT


class _Collector(pickle.Pickler):
    def __init__(self, file: io.BytesIO, parts: Parts) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_id(self, value: Any) -> int | None:
        kind, parts = type(value), self._parts
        if kind is bool or value is None:
            return None
        key = value if kind in _COMPARED_BY_VALUE else id(value)
        if (place := parts._places.get(key)) is not None:
            return place
        if kind in _NUMBERS or issubclass(kind, _SYMBOLIC):
            if kind is int and value.bit_length() > 63:
                return None
            parts.numbers.append(value)
            return len(_KINDS) * (len(parts.numbers) - 1) + _NUMBER
        if key is value or kind is object or issubclass(kind, _KEPT_AS_THEY_ARE):
            listed, place = parts._kept, _KEPT
        elif isinstance(value, torch.Tensor):
            listed, place = parts.tensors, _TENSOR
        else:
            parts.objects.append(value)
            return None
        parts._places[key] = place = len(_KINDS) * len(listed) + place
        listed.append(value)
        return place


class ArgumentCopy:
    """The copy of a call's arguments that is traced. It finds how the code has changed them.

    cache.keys = cat([cache.keys, new])   =>   one more result, and (cache, {"keys": that result})
    """

    def __init__(self, real: Parts, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._parts = real.structure, tensors, numbers
        self.value, self._before = self._made()
        # The caller's objects are found by their positions, so the copy must pickle alike.
        self._is_faithful = self._before.structure == real.structure
        tables = {id(getattr(each, "__dict__", None)) for each in self._before.objects}
        distinct = {id(each): each for each in self._before.objects if id(each) not in tables}
        self._contents = [(each, *_contents(each)) for each in distinct.values()]

    def returned(self, value: Any) -> Parts:
        """What the call gives back: `value`, and then its changes."""
        before, after = self._before, Parts.of(self.value, "the arguments")
        parts, is_changed = Parts(), not after.is_same(before)
        if self._is_faithful:
            parts._refer_to(before.objects, 0)

        def values() -> Iterator[Any]:
            yield value
            if is_changed:
                # A result is a tensor of its own, but an object goes on holding the caller's.
                parts._refer_to(before.tensors, len(before.objects))
                yield list(self._changes())

        parts._take(values(), "the results")
        if is_changed and not (self._is_faithful and self._repeats(parts, after)):
            raise ShardingError(
                "the call changes an object among its arguments in a way that cannot be repeated. "
                "A sharded call may write into their tensors, assign to their attributes, and "
                "change their lists, dicts and sets."
            )
        return parts

    def _made(self) -> tuple[Any, Parts]:
        structure, tensors, numbers = self._parts
        value = structure.filled(tensors, numbers)
        return value, Parts.of(value, "the arguments")

    def _changes(self) -> Iterator[_Change]:
        for each, old_items, old in self._contents:
            items, new = _contents(each)
            assigned = {name: v for name, v in new.items() if name not in old or old[name] is not v}
            deleted, has_same_items = sorted(old.keys() - new.keys()), _are_same(items, old_items)
            if assigned or deleted or not has_same_items:
                yield each, None if has_same_items else items, assigned, deleted

    def _repeats(self, returned: Parts, after: Parts) -> bool:
        """Whether the changes that were found are all there are. An array's would be missed."""
        value, parts = self._made()
        returned.structure.filled(returned.tensors, returned.numbers, parts)
        return Parts.of(value, "the arguments").is_same(after)


def _are_same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _contents(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """An object's items, which for a dict are its keys and values in turn, and its attributes."""
    items: list[Any] = []
    if isinstance(value, dict):
        items = [each for pair in _plain_dict(value).items(value) for each in pair]
    elif isinstance(value, list | set | collections.deque):
        items = list(value)
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return items, {**getattr(value, "__dict__", {}), **filled}


def _apply(
    value: Any, items: list[Any] | None, assigned: dict[str, Any], deleted: list[str]
) -> None:
    """The methods of subclasses are passed by, as their effects are among the changes already."""
    if items is not None and isinstance(value, dict):
        _plain_dict(value).clear(value)
        for key, item in zip(items[::2], items[1::2]):
            _plain_dict(value).__setitem__(value, key, item)
    elif items is not None:
        base: Any = next(kind for kind in (list, set, collections.deque) if isinstance(value, kind))
        base.clear(value)
        (base.update if base is set else base.extend)(value, items)
    for name, item in assigned.items():
        object.__setattr__(value, name, item)
    for name in deleted:
        object.__delattr__(value, name)


def _plain_dict(value: dict[Any, Any]) -> Any:
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
