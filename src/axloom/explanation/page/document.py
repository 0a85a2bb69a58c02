"""One HTML file from a page's data and the assets.

Nothing of the user's is ever markup: it travels as JSON, and the scripts make text nodes of it.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypeAlias

Data: TypeAlias = dict[str, Any]

_COMMON = ("dom", "format", "highlight", "source", "frame")
_SCRIPTS = {
    "report": (*_COMMON, "layout", "graph", "listing", "kernels", "stages", "profile", "report"),
    "plan": (*_COMMON, "shards", "mesh", "plan"),
}
_STYLES = {"report": ("theme", "frame", "report"), "plan": ("theme", "frame", "plan")}


def page(kind: Literal["report", "plan"], data: Data) -> str:
    scripts = [_dagre()] if kind == "report" else []
    scripts += (_asset(f"{name}.js") for name in _SCRIPTS[kind])
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES[kind])
    policy = f"default-src 'none'; script-src {_hashes(scripts)}; style-src {_hashes([style])}"
    # With no "<" and only ASCII, no text can end its element or trouble an encoding.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _asset("page.html").format(
        policy=policy,
        kind=kind,
        style=style,
        data=text,
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def save(page: str, path: str | os.PathLike[str]) -> None:
    Path(path).write_bytes(page.encode())


def framed(page: str) -> str:
    """For a notebook, whose styles and scripts it then cannot touch, nor they it."""
    return (
        '<iframe title="axloom" sandbox="allow-scripts" '
        'style="width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _dagre() -> str:
    """With its licence, and without the address of a source map."""
    code = _asset("vendor/dagre.min.js").partition("/*! For license information")[0]
    return f"/* @dagrejs/dagre\n\n{_asset('vendor/dagre.LICENSE.txt')}*/\n{code}"


def _hashes(texts: Iterable[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in texts)
    return " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
