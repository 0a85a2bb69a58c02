"""Builds a self-contained HTML page from its data, the assets and excerpts of the user's source.

The user's text never becomes markup: it is embedded as JSON, and the scripts make text nodes of it.
"""

from __future__ import annotations

import ast
import base64
import hashlib
import html
import itertools
import json
import linecache
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from importlib import resources
from pathlib import PurePath
from typing import Any, Literal, TypeAlias

from axloom.explanation.source_lines import SourceLine

Data: TypeAlias = dict[str, Any]

_COMMON = ("dom", "format", "highlight", "source", "frame")
_SCRIPTS = {
    "report": (*_COMMON, "layout", "graph", "listing", "kernels", "stages", "profile", "report"),
    "plan": (*_COMMON, "shards", "mesh", "plan"),
}
_STYLES = {"report": ("theme", "frame", "report"), "plan": ("theme", "frame", "plan")}


def html_page(kind: Literal["report", "plan"], data: Data) -> str:
    scripts = [_dagre()] if kind == "report" else []
    scripts += (_asset(f"{name}.js") for name in _SCRIPTS[kind])
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES[kind])
    policy = f"default-src 'none'; script-src {_hashes(scripts)}; style-src {_hashes([style])}"
    # The JSON is ASCII and has no "<", so it cannot close its element or be misdecoded.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _asset("page.html").format(
        policy=policy,
        kind=kind,
        style=style,
        data=text,
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def framed(page: str) -> str:
    """The page in a sandboxed frame, which keeps its styles and scripts apart from a notebook's."""
    return (
        '<iframe title="axloom" sandbox="allow-scripts" '
        'style="width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _dagre() -> str:
    """The layout library, with its licence and without the address of its source map."""
    code = _asset("vendor/dagre.min.js").partition("/*! For license information")[0]
    return f"/* @dagrejs/dagre\n\n{_asset('vendor/dagre.LICENSE.txt')}*/\n{code}"


def _hashes(texts: Iterable[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in texts)
    return " ".join(f"'sha256-{digest.decode()}'" for digest in digests)


_LONGEST_FUNCTION = 40
"""A function of up to this many lines is shown whole."""
_AROUND = 3
"""In a longer function, this many lines are shown on each side of a traced line."""
_LONGEST_LINE = 500
"""In characters. A browser would take many seconds to colour and wrap a megabyte of literals."""


class Sources:
    """Collects source lines. The rest of the page's data refers to them by number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int], int] = {}
        self._code: dict[str, dict[int, str]] = defaultdict(dict)

    def numbers(self, lines: Iterable[SourceLine]) -> list[int]:
        return list(dict.fromkeys(map(self._number, lines)))

    def data(self) -> Data:
        files = list(self._code)
        return {
            "lines": [[files.index(file), line] for file, line in self._numbers],
            "files": [
                {"name": _short_name(file, files), "excerpts": _excerpts(file, self._code[file])}
                for file in files
            ],
        }

    def _number(self, line: SourceLine) -> int:
        self._code[line.file].setdefault(line.line, line.code)
        return self._numbers.setdefault((line.file, line.line), len(self._numbers))


def _short_name(file: str, files: Sequence[str]) -> str:
    """The shortest end of the file's path that distinguishes it from the other files."""
    own, others = PurePath(file).parts, [PurePath(each).parts for each in files if each != file]
    for count in range(1, len(own)):
        if all(other[-count:] != own[-count:] for other in others):
            return "/".join(own[-count:])
    return file


def _excerpts(file: str, recorded: dict[int, str]) -> list[Data]:
    shown = _with_context(file, recorded) or recorded
    runs = itertools.groupby(enumerate(sorted(shown)), lambda pair: pair[1] - pair[0])
    numbered = ([line for _, line in run] for _, run in runs)
    return [{"first": run[0], "lines": [_clipped(shown[line]) for line in run]} for run in numbered]


def _clipped(line: str) -> str:
    return (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…").expandtabs(4)


def _with_context(file: str, recorded: dict[int, str]) -> dict[int, str] | None:
    """The recorded lines and those around them, or None if the file has changed since. An exported
    model may name any file and holds no code to compare, so no file is read for it."""
    if not all(recorded.values()):
        return None
    text = linecache.getlines(file)
    if any(not 0 < n <= len(text) or text[n - 1].strip() != code for n, code in recorded.items()):
        return None
    wanted = _context("".join(text), recorded)
    wanted.update(line + 1 for line in list(wanted) if line + 2 in wanted)
    return {line: text[line - 1].rstrip() for line in wanted if 0 < line <= len(text)}


def _context(source: str, lines: Collection[int]) -> set[int]:
    scopes, statements, docstrings = _spans(source)
    wanted: set[int] = set()
    for line in lines:
        around = sorted((span for span in scopes if line in span), key=len)
        wanted.update(span[0] for span in around)
        if around and len(around[0]) <= _LONGEST_FUNCTION:
            wanted.update(around[0])
        elif around:
            near = range(max(line - _AROUND, around[0][0]), min(line + _AROUND, around[0][-1]) + 1)
            whole = (span for span in statements if span[0] <= near[-1] and near[0] <= span[-1])
            wanted.update(near, *(span for span in whole if len(span) <= _LONGEST_FUNCTION))
        else:
            wanted.add(line)
    return wanted.difference(*docstrings).union(lines)


def _spans(source: str) -> tuple[list[range], list[range], list[range]]:
    """The line ranges of functions and classes, of simple statements, and of long docstrings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # A notebook's cell need not be plain Python.
        return [], [], []

    def span(node: ast.stmt | ast.expr) -> range:
        return range(node.lineno, (node.end_lineno or node.lineno) + 1)

    scopes = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
    texts = (n for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))
    return (
        [span(node) for node in nodes if isinstance(node, scopes)],
        [span(node) for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")],
        [lines for lines in map(span, texts) if len(lines) > 1],
    )
