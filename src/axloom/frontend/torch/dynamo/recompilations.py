"""Why PyTorch had axloom compile a function again, noted as it happens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo import external_utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._guards import CompileContext
from torch.utils.weak import WeakIdKeyDictionary

from axloom.frontend.torch.dynamo.guard_wording import in_plain_words

_failures: Any = WeakIdKeyDictionary()
"""For each subject that was compiled, the guard that failed by the number of the compilation."""


def current_subject() -> object:
    """The code that Dynamo is compiling, or None if the back end was called some other way."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return None
    code: CodeType | None = getattr(frame, "f_code", None)
    # PyTorch's own modules and functions all run inside one wrapper, whose code they share.
    if code and code.co_filename == external_utils.__file__:
        return frame.f_locals.get("fn", code)
    return code


def note_compilation() -> None:
    # Dynamo has no public record of this. Where it keeps none, there is nothing to explain.
    failure = getattr(get_metrics_context(), "_metrics", {}).get("recompile_reason")
    subject, number = current_subject(), CompileContext.current_compile_id()
    if not getattr(type(subject), "__weakrefoffset__", 0):
        return
    if not failure or subject not in _failures:
        _failures[subject] = {number: None}
    else:
        # Dynamo may call the back end more than once in one compilation.
        _failures[subject].setdefault(number, failure)


def subjects_of(function: Any) -> Iterator[object]:
    """Whatever Dynamo may have started from when `function` was compiled."""
    waiting, seen = [function], set()
    while waiting:
        if id(function := waiting.pop()) in seen:
            continue
        seen.add(id(function))
        yield function
        if isinstance(function, torch.nn.Module):
            waiting += [type(function).forward, *filter(None, [vars(function).get("forward")])]
        elif callable(function):
            parts = (getattr(function, name, None) for name in ("__code__", "__wrapped__", "func"))
            waiting += filter(None, [*parts, vars(type(function)).get("__call__")])


def recompilations(subjects: Iterable[object]) -> list[str]:
    """One reason for each time that one of `subjects` was compiled again."""
    reasons = []
    for subject in {id(subject): subject for subject in subjects}.values():
        failures = list(_failures[subject].values()) if subject in _failures else []
        reasons += [in_plain_words(re.sub(r"^\S+: ", "", f)) for f in failures if f]
        if len(failures) >= (limit := torch._dynamo.config.recompile_limit) > 1:
            reasons[-1] += (
                f". That makes {limit} versions, PyTorch's limit: a call that fits none of them"
                " runs in eager"
            )
    return reasons
