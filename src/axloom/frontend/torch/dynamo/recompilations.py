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

_failures: Any = WeakIdKeyDictionary()
"""For each subject (a code object or module that Dynamo has compiled), a dict from the number of
each compilation to the failed guard that caused it."""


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


def is_early_compilation() -> bool:
    """Whether a guard may still be spent on a guess. After two, it has probably been wrong."""
    number = CompileContext.current_compile_id()
    return number is not None and number.frame_compile_id in (0, 1)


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
    """The objects under which Dynamo may have recorded a compilation of `function`."""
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


_TENSOR = r"tensor '(?P<name>.+)' "
_CHANGE = r"\. expected (?P<old>.+), actual (?P<new>.+)"
_WORDINGS = {
    _TENSOR + r"size mismatch at index (?P<axis>\d+)" + _CHANGE: (
        "axis {axis} of `{name}` changed size from {old} to {new}"
    ),
    _TENSOR + r"stride mismatch at index (?P<axis>\d+)" + _CHANGE: (
        "the stride of axis {axis} of `{name}` changed from {old} to {new}"
    ),
    _TENSOR + "dtype mismatch" + _CHANGE: "the dtype of `{name}` changed from {old} to {new}",
    _TENSOR + "rank mismatch" + _CHANGE: (
        "the number of axes of `{name}` changed from {old} to {new}"
    ),
    _TENSOR + "requires_grad mismatch.*": "`{name}.requires_grad` changed",
    _TENSOR + "dispatch key set mismatch.*": (
        "the device or layout of `{name}` changed, or inference mode or autocast was switched"
    ),
    r"GLOBAL_STATE changed: grad_mode": "gradients were switched on or off",
    r"GLOBAL_STATE changed: num_threads": "the number of threads changed",
    r"GLOBAL_STATE changed: (?P<name>.+)": "a global setting of PyTorch changed: {name}",
    r"BACKEND_MATCH .*": "it was compiled with other options, or for another back end",
    r"___check_type_id\((?P<name>.+), \d+\).*": "the type of `{name}` changed",
    r"expected type of '(?P<name>.+?)' to be .*": "the type of `{name}` changed",
    r"___check_obj_id\((?P<name>.+), \d+\).*": "`{name}` is another object",
    r"2 <= (?P<name>\S+)\.size\(\)\[(?P<axis>\d+)\]": (
        "axis {axis} of `{name}` has size 0 or 1, which PyTorch compiles separately"
    ),
    r"len\((?P<name>\S+)\) == (?P<old>\d+)": "the length of `{name}` is no longer {old}",
    r"(?P<name>[^\s(]+) (==|is) (?P<old>[-\d.e]+|True|False|None|'.*')": (
        "`{name}` is no longer {old}"
    ),
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}


def in_plain_words(failure: str) -> str:
    """Reword Dynamo's description of a failed guard. One of an unknown kind is quoted as it is."""
    guard = re.split(r"\s+# |\n|\. Guard failed on a parameter", failure)[0].strip()
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    guard = re.sub(r"\bG\['(\w+)'\]", r"\1", guard)
    for pattern, wording in _WORDINGS.items():
        if match := re.fullmatch(pattern, guard):
            fields = match.groupdict()
            for side in ("old", "new"):
                if fields.get(side) in _DTYPES:
                    fields[side] = _DTYPES[fields[side]]
            return wording.format(**fields)
    return f"this check of PyTorch's failed: {guard}"
