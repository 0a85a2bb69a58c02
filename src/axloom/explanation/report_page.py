"""A report as one HTML page. All text from the user's program goes through `escape`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from axloom.explanation.report import Fallback, KernelReport, Report, SourceLine, format_bytes

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>axloom report</title>
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
section { border-top: 1px solid #8886; }
section:target { outline: 2px solid Highlight; outline-offset: .5rem; }
h2 { font-size: 1.1rem; }
pre { background: #8882; padding: .5rem; overflow-x: auto; }
</style>"""


def save_page(
    report: Report, steps: Sequence[KernelReport | Fallback], path: str | os.PathLike[str]
) -> None:
    page = "\n".join([_HEAD, *_body(report, steps), "</html>\n"])
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


def _body(report: Report, steps: Sequence[KernelReport | Fallback]) -> Iterator[str]:
    yield f"<h1>{escape(str(report).splitlines()[0])}</h1>"
    number = 0
    for step in steps:
        if isinstance(step, Fallback):
            title = escape(step.title[0].upper() + step.title[1:])
            yield f"<section><h2>{title}</h2>{_source(step.lines)}"
            yield f"<p>Left to the framework: {escape(step.reason)}{_time(step)}</p></section>"
        else:
            number += 1
            yield from _kernel(report, step, number)
    for reason in report.recompilations:
        yield f"<p>Recompiled: {escape(reason)}</p>"


def _kernel(report: Report, kernel: KernelReport, number: int) -> Iterator[str]:
    operations = escape(", ".join(kernel.operations) or "copy")
    read, written = map(format_bytes, (kernel.bytes_read, kernel.bytes_written))
    yield f'<section id="kernel-{number}"><h2>Kernel {number}: {operations}</h2>'
    yield f"{_source(kernel.lines)}<p>Reads {read}, writes {written}{_time(kernel)}</p>"
    if launch := kernel.launch:
        shape = f"{launch.blocks} blocks of {launch.threads} threads"
        yield f"<details><summary>{shape}</summary><pre>{escape(launch.source)}</pre></details>"
    for cut in report.boundaries:
        if cut.producer == number:
            reader = f'<a href="#kernel-{cut.reader}">kernel {cut.reader}</a>'
            yield f"<p>Not fused with {reader}: {escape(cut.reason)}</p>{_source(cut.lines)}"
    yield "</section>"


def _source(lines: Iterable[SourceLine]) -> str:
    text = escape("\n".join(map(str, lines)))
    return f"<pre>{text}</pre>" if text else ""


def _time(step: KernelReport | Fallback) -> str:
    return f", takes {step.seconds * 1e6:,.1f} µs" if step.seconds else ""
