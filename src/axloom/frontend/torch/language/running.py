"""Running the user's model in PyTorch during an export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from axloom.errors import ExportError
from axloom.frontend.torch.capture import first_line_of, line_of_error


@contextlib.contextmanager
def for_inference(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and without compiling any part that is under `torch.compile`."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)


@contextlib.contextmanager
def failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(f"{problem}: {first_line_of(error)}{line_of_error(error)}") from error
