"""Parses the command line, runs the command, and prints its result or its error."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import logging
import os
import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from axloom.cli import FAILED, INTERRUPTED, MISUSED, CommandError, InputFlag, one_line
from axloom.options import PRECISIONS
from axloom.progress import progress

_MODEL = """\
MODEL is one of:
  a Hugging Face name or folder   sentence-transformers/all-MiniLM-L6-v2
  file.py:function                it returns (model, arguments), or is the model if --input is given
  an exported file                model.axloom
"""
_EXIT_CODES = "exit codes: 0 done, 1 failed, 2 wrong usage, 3 wrong answer, 130 interrupted"


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        if given.command == "chat":  # It prints as it goes, and must start quickly.
            from axloom.cli.chat import chat

            chat(given)
            return 0
        from axloom.cli.commands import COMMANDS

        # What a model or a library prints must not mix with the result.
        with (
            contextlib.redirect_stdout(sys.stderr),
            _without_logged_errors(given.traceback),
            progress(given.command, is_quiet=given.quiet),
        ):
            outcome = COMMANDS[given.command](given)
        print(json.dumps(outcome.figures, indent=2) if given.json else outcome.text, flush=True)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if given.traceback:
            raise
        print(f"axloom: error: {one_line(error)}", file=sys.stderr)
        return error.exit_code if isinstance(error, CommandError) else FAILED
    return 0


@contextlib.contextmanager
def _without_logged_errors(shows_tracebacks: bool) -> Iterator[None]:
    """Silences the logs, since PyTorch logs the traceback of an error that it then raises."""
    disabled = logging.root.manager.disable
    logging.disable(disabled if shows_tracebacks else max(disabled, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(disabled)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        """Flags cannot be abbreviated, since adding a flag could make an abbreviation ambiguous."""
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=layout, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"axloom: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    summary = "A tensor compiler for PyTorch and NumPy."
    parser = _Parser(prog="axloom", description=summary, epilog=f"{_MODEL}\n{_EXIT_CODES}")
    version = f"axloom {importlib.metadata.version('axloom')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, takes_model: bool = True) -> argparse.ArgumentParser:
        epilog = _MODEL if takes_model else None
        made = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        if takes_model:
            _add_model(made)
        made.add_argument("--json", action="store_true", help="print the figures as JSON")
        made.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        made.add_argument("--traceback", action="store_true", help="show an error's traceback")
        return made

    bench = command("bench", "check a model's answer, then time it beside the installed peers")
    peers = "of inductor, onnxruntime and openvino, or none"
    bench.add_argument("--peers", metavar="NAME,...", help=peers)
    explain = command("explain", "show the kernels that a call runs, and why they are apart")
    explain.add_argument("-o", "--output", metavar="PAGE.html", help="write a page")
    explain.add_argument("--profile", action="store_true", help="time each kernel")
    plan = command("plan", "show how a model would be spread over a mesh of devices")
    plan.add_argument("-o", "--output", metavar="PAGE.html", help="write a page")
    plan.add_argument(
        "--mesh",
        required=True,
        type=named_sizes,
        metavar="DIM=N,...",
        help="the devices along each dim, as in data=2,model=4",
    )
    plan.add_argument(
        "--shard",
        action="extend",
        nargs="+",
        default=[],
        type=sharding,
        metavar="GLOB=DIM,...",
        help="a mesh dim or None for each axis, as in '*.query.weight=model,None'; "
        "or auto, to search for the rest",
    )
    plan.add_argument(
        "--memory", type=byte_count, metavar="BYTES", help="what a device may use, as in 16GiB"
    )
    export = command("export", "write a model and its weights to a file that runs without PyTorch")
    export.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    export.add_argument("--static", action="store_true", help="fix the named sizes too")
    export.add_argument(
        "--generate", action="store_true", help="write a language model with its cache"
    )
    for each in (bench, explain, export):
        meaning = "what layers may be rounded to (default: float32, or an exported file's own)"
        each.add_argument("--precision", choices=PRECISIONS, help=meaning)
    purpose = "talk to a file from export --generate: each line is a message"
    _add_chat(commands.add_parser("chat", help=purpose, description=purpose))
    info = command("info", "show the CPU, threads, GPU and cache", takes_model=False)
    info.add_argument("--clear-cache", action="store_true", help="empty the cache first")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        type=input_flag,
        metavar="NAME=DTYPE[AXES]",
        help="an argument to make up, as in 'x=float32[batch,128]'; repeat it for each",
    )
    parser.add_argument(
        "--size",
        action="extend",
        default=[],
        type=named_sizes,
        metavar="NAME=N,...",
        help="the values of named sizes, as in batch=8,length=128",
    )


def _add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    longest = "the longest reply (default: 1024)"
    parser.add_argument("--max-new-tokens", type=int, default=1024, metavar="N", help=longest)
    for flag, kind, meaning in [
        ("--temperature", float, "sample at this temperature; 0 takes the likeliest token"),
        ("--top-k", int, "sample from the N likeliest tokens"),
        ("--top-p", float, "sample from the likeliest tokens that add up to this probability"),
        ("--min-p", float, "sample from the tokens with this share of the best one's probability"),
        ("--repetition-penalty", float, "above 1, tokens that have been used are less likely"),
        ("--seed", int, "make sampling repeatable"),
        ("--num-beams", int, "1 turns off the beam search that a model's config asks for"),
    ]:
        parser.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=meaning)
    parser.add_argument("--traceback", action="store_true", help="show an error's traceback")


_INPUT = re.compile(r"\s*([^=\s]+)\s*=\s*(\w+)\s*\[([^\]]*)\]\s*")
_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"


def named_sizes(text: str) -> list[tuple[str, int]]:
    """`data=2,model=4`"""
    pairs = [[part.strip() for part in pair.partition("=")[::2]] for pair in text.split(",")]
    for name, size in pairs:
        if not (name.isidentifier() and size.isdecimal() and int(size) > 0):
            raise ArgumentTypeError(f"{text!r} is not NAME=N,... with each N 1 or more")
    return [(name, int(size)) for name, size in pairs]


def byte_count(text: str) -> int:
    """`16GiB`, `1.5G` or `4096`"""
    match = re.fullmatch(r"\s*(\d[\d_]*(?:\.\d+)?)\s*(?:([KMGT])(i?)B?|B?)\s*", text, re.IGNORECASE)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a number of bytes, as in 16GiB or 500MB")
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** power)


def sharding(text: str) -> tuple[str, tuple[str | None, ...] | str]:
    """`*.query.weight=model,None`, or `auto`"""
    if text.replace(" ", "") in ("auto", "*=auto"):
        return "*", "auto"
    pattern, _, listed = (part.strip() for part in text.rpartition("="))
    dims = [dim.strip() for dim in listed.split(",")]
    if not pattern or not all(dim.isidentifier() for dim in dims):
        raise ArgumentTypeError(f"{text!r} is not GLOB=DIM,... as in '*.query.weight=model,None'")
    return pattern, tuple(None if dim == "None" else dim for dim in dims)


def input_flag(text: str) -> InputFlag:
    """`x=float32[batch,128]`"""
    match = _INPUT.fullmatch(text)
    axes = [axis.strip() for axis in match[3].split(",")] if match and match[3].strip() else []
    if not match or not all(axis.isdecimal() or axis.isidentifier() for axis in axes):
        raise ArgumentTypeError(f"{text!r} is not NAME=DTYPE[AXES], as in 'x=float32[batch,128]'")
    if match[2] not in _DTYPES.split():
        raise ArgumentTypeError(f"{match[2]!r} is not one of {_DTYPES.replace(' ', ', ')}")
    return InputFlag(match[1], match[2], tuple(int(n) if n.isdecimal() else n for n in axes))
