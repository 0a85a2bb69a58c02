"""Record the user's line on each traced operation, and on those of its gradient."""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from axloom.frontend.torch.aten.nodes import FRAMEWORK_FOLDERS

_FRAMEWORKS = (*FRAMEWORK_FOLDERS, contextlib.__file__, "<string>")
"""The last is the wrapper that `make_fx` generates."""


class SourceLines(TorchDispatchMode):
    """Frames outside `outermost` are those of whoever asked for the trace."""

    supports_higher_order_operators = True

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._outermost = outermost
        self._by_autograd_node: dict[int, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        differentiating = torch._C._current_autograd_node()
        if differentiating is None:
            text = _line_here(self._outermost)
            self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, text)
        else:
            text = self._by_autograd_node.get(differentiating._sequence_nr(), "")
        fx_traceback.get_current_meta()["stack_trace"] = text
        return func(*args, **(kwargs or {}))


class CallLines(TorchFunctionMode):
    """For `torch.export`, which traces above the dispatcher and keeps only lines of `forward`."""

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()
        self._outermost = outermost

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.get_current_meta()["stack_trace"] = _line_here(self._outermost)
        return func(*args, **(kwargs or {}))


def _line_here(outermost: FrameType) -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        if _is_users(frame):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return f'File "{file}", line {line}, in _\n  {_code(file, line)}'
        frame = frame.f_back
    return ""


def line_of_error(error: BaseException) -> str:
    """The innermost line of the user's that it passed through, for a message."""
    return _innermost(list(traceback.walk_tb(error.__traceback__))[::-1])


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if _is_users(frame):
            file = frame.f_code.co_filename
            return f"\n  {file}:{line}  {_code(file, line)}"
    return ""


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_FRAMEWORKS)


def _code(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()
