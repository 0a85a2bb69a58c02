"""Dynamo drops a `try` from its graph, so the handler would miss an error that depends on data."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from axloom.interruptions import LIBRARIES

_FAILS_ON_INTEGERS = re.compile(
    "[gs]etitem|index|gather|scatter|take|put|embedding|one_hot|cross_entropy|nll_loss"
    "|floor_?div|^div_?$|^[if]?mod_?$|remainder"
)
_FAILS_ON_FLOATS = re.compile("cholesky|_inv$|^inverse|solve|lu_factor|multinomial")
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
_CATCHING = re.compile(r"\b((Index|Lookup|Runtime|LinAlg)Error|(Base)?Exception)\b")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def handled_line(gm: GraphModule) -> tuple[str, int] | None:
    """A line of the user's that may fail on its data, inside a `try` that would catch the error."""
    codes = TracingContext.get_traced_code() or ()
    files = {c.co_filename for c in codes if c.co_exceptiontable}
    files = {file for file in files if not file.startswith(LIBRARIES)}
    for node in filter(_may_fail, gm.graph.nodes) if files else ():
        for file, line in _FRAME.findall(node.meta.get("stack_trace") or ""):
            if file in files and int(line) in _handled_lines("".join(linecache.getlines(file))):
                return file, int(line)
    return None


def _may_fail(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    if not node.op.startswith("call"):
        return False
    if not _FAILS_ON_INTEGERS.search(name):
        return bool(_FAILS_ON_FLOATS.search(name))
    operands: list[object] = []
    deciding = node.args[1:2] if name.endswith("etitem") else (node.args, node.kwargs)
    map_arg(deciding, lambda operand: operands.append(operand.meta.get("example_value")))
    return any(isinstance(x, torch.Tensor) and x.dtype in _INTEGERS for x in operands)


@functools.lru_cache(maxsize=16)
def _handled_lines(source: str) -> set[int]:
    try:
        statements = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return set()
    return {
        line
        for each in statements
        if isinstance(each, ast.Try | ast.With) and any(map(_CATCHING.search, _caught(each)))
        for line in range(each.body[0].lineno, (each.body[-1].end_lineno or 0) + 1)
    }


def _caught(statement: ast.Try | ast.With) -> Iterator[str]:
    if isinstance(statement, ast.With):
        yield from (text for text in map(ast.unparse, statement.items) if "suppress(" in text)
    else:
        yield from (ast.unparse(h.type) if h.type else "Exception" for h in statement.handlers)
