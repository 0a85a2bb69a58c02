"""The user's operation and source line behind an fx node."""

from __future__ import annotations

import functools
import os
import re
import sys

from torch.fx import Node

from axloom.ir.graph import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*(?:\n +(?!File ")(\S.*))?')
_FOLDERS = tuple(sys.modules[package].__path__[0] + os.sep for package in ("torch", "axloom"))


def origin_of(node: Node) -> Origin:
    operation = getattr(node.target, "overloadpacket", node.target)
    name = getattr(operation, "__name__", str(operation))
    return Origin(name, *_user_frame(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _user_frame(stack_trace: str) -> tuple[str, int, str]:
    for file, line, code in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith(_FOLDERS):
            return file, int(line), code.strip()
    return "", 0, ""
