"""Dynamo's guard failures, in the user's terms."""

from __future__ import annotations

import re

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
    """A failure of a kind that is not known here is quoted as it is."""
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
