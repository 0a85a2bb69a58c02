"""Dynamo keeps a compiled graph for as long as the model's class exists. This frees the machine
code and the arenas sooner: when the last model that has called the graph is gone."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from axloom.runtime.replanning import Replanning
from axloom.runtime.runner import Runner

Compile: TypeAlias = Callable[[], Runner | Replanning]


class _Resident:
    """An executable that is made again, mostly from the disk cache, if it is called once freed."""

    def __init__(self, make: Compile) -> None:
        self._make = make
        self.executable: Runner | Replanning | None = make()
        self._has_returned = False

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        if (executable := self.executable) is None:
            self._has_returned = True
            self.executable = executable = self._make()
        return executable(inputs, sizes)

    def release(self) -> None:
        """A program that makes one model after another keeps the code, so it pays only once."""
        if self._has_returned and (executable := self.executable):
            executable.workspaces.idle.clear()
        else:
            self.executable = None


class Lifetime:
    """That of the executables for one of Dynamo's graphs, forward and backward."""

    def __init__(self) -> None:
        self._residents: list[_Resident] = []
        self._models: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        """By one weight's storage. A weak reference to the parameter would stop its swap."""

    def resident(self, make: Compile) -> _Resident:
        self._residents.append(_Resident(make))
        return self._residents[-1]

    def watching(self, run: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
        """`run`, noting whose weights each call is given."""
        weights = (
            position
            for position, example in enumerate(examples)
            if type(example) is torch.nn.Parameter and example.layout is torch.strided
        )
        if (position := next(weights, None)) is None:
            return run

        def watched(*args: Any) -> Any:
            if id(storage := args[position].untyped_storage()) not in self._models:
                self._watch(storage)
            return run(*args)

        return watched

    def _watch(self, storage: torch.UntypedStorage) -> None:
        def forget(_: object) -> None:
            self._models.pop(key, None)
            for resident in () if self._models else self._residents:
                resident.release()

        key = id(storage)
        self._models[key] = weakref.ref(storage, forget)
