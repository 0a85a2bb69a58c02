"""A quick proof that a trace's guards still hold, because nothing that they read has changed.

A Hugging Face model has thousands of guards, which take longer than computing a token does. But
each looks only one step into an object that the guard code has a name for. So it is enough that
each such dict has the version that it had when the guards last held, and that each other object
refers to the same things. Native loops check both.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType
from typing import Any

import torch

from axloom.interruptions import reraise_interruption

_version = torch._C._dynamo.guards.dict_version
_NEVER_CHANGE = frozenset((int, float, str, frozenset, tuple, CodeType, BuiltinFunctionType))
_BORDER = [object()]
"""Goes between two objects, or an item could move from one to the next unnoticed."""


class Witness:
    def __init__(self, named: Iterable[Any], probes: Sequence[Callable[[], Any]]) -> None:
        """`named` are the guard code's constants and variables. `probes` give the rest that it
        reads: what is native, or depends on the thread."""
        self._named, self._probes = list(named), [*probes, threading.get_ident]
        self._dicts: list[dict[Any, Any]] = []
        self._others: list[Any] = []
        self._names: list[Any] = []
        """Containers of strings may be long, and `==` checks them without touching each."""
        distinct = {id(each): each for each in self._named}
        self._functions = [each for each in distinct.values() if type(each) is FunctionType]
        tables = set(map(id, map(vars, self._functions)))
        for key, value in distinct.items():
            kind = type(value)
            if kind is MappingProxyType:
                self._dicts += [each for each in gc.get_referents(value) if type(each) is dict]
            elif issubclass(kind, dict) and key not in tables:
                self._dicts.append(value)
            if kind is FunctionType:  # Of one that has not run, only the attributes are guarded.
                self._others += [value] * (id(value.__code__) in distinct)
            elif kind in (list, set) and all(type(item) is str for item in value):
                self._names.append(value)
            elif not (kind is dict or kind in _NEVER_CHANGE or issubclass(kind, torch.Tensor)):
                self._others += value, _BORDER
        self._copies = [each.copy() for each in self._names]
        self._versions = self._versions_now()
        self._referents = gc.get_referents(*self._others)
        self._answers = [probe() for probe in self._probes]

    def holds(self) -> bool:
        if self._versions_now() != self._versions:
            return False
        now = gc.get_referents(*self._others)
        if len(now) != len(self._referents) or not all(map(operator.is_, now, self._referents)):
            return False
        try:
            answers = [probe() for probe in self._probes]
            return answers == self._answers and self._names == self._copies
        except Exception as error:
            reraise_interruption(error)
            return False

    def _versions_now(self) -> list[int]:
        """No two dicts ever have the same version, so this also notices one that is replaced."""
        return list(map(_version, itertools.chain(self._dicts, map(vars, self._functions))))


@functools.cache
def versions_follow_attributes() -> bool:
    """Whether this Python counts every assignment to an attribute, even in code that is hot."""
    subject: Any = type("Subject", (), {})()
    subject.count, versions = -1, set()
    table = vars(subject)
    for subject.count in range(200):
        versions.add(_version(table))
    return len(versions) == 200
