"""The record of a schedule's steps, which prints as the calls that repeat them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from axloom.ir.steps import Argument, Step


class Journal:
    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open
        self.steps: list[Step] = []
        self.names: frozenset[str] = frozenset()
        """Of tensors. None is given twice, so that a step's subject is never in doubt."""

    def add(
        self, tensors: tuple[str, ...], method: str, /, *args: Argument, **given: Argument
    ) -> None:
        if not self.is_open:
            return
        keywords = tuple((name, value) for name, value in given.items() if value is not None)
        self.steps.append(Step(tensors, method, args, keywords))

    @contextlib.contextmanager
    def as_one_step(self) -> Iterator[None]:
        """What is done inside belongs to the step last added."""
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open
