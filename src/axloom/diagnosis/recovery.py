"""What becomes of a bug in the compiler: a warning, a script that reproduces it, and no crash."""

from __future__ import annotations

import hashlib
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from axloom.errors import (
    CompilerFailureWarning,
    DeviceError,
    FallbackError,
    KernelError,
    ScheduleError,
)
from axloom.hardware import Target
from axloom.interruptions import interruptible, reraise_interruption
from axloom.ir import codec
from axloom.ir.graph import Graph, Origin
from axloom.ir.index import Atom
from axloom.options import Options
from axloom.runtime.cache import cache_folder, private_folder, write_private

Result = TypeVar("Result")

# A Warning is raised only if the user's filter has turned it into an error.
_NOT_BUGS = (DeviceError, FallbackError, KernelError, ScheduleError, MemoryError, Warning)
_LONGEST_CAUSE = 300


class Recovery:
    """Guards the compilations of one piece of code, and warns about the first that fails."""

    def __init__(self, options: Options, consequence: str) -> None:
        self._strict, self._consequence = options.strict, consequence
        self._has_warned = False

    @interruptible
    def attempt(self, work: Callable[[], Result], script: Callable[[], str]) -> Result | None:
        """What `work` gives, or None if it fails. It must run none of the user's code."""
        try:
            return work()
        except _NOT_BUGS:
            raise
        except Exception as error:
            reraise_interruption(error)
            if self._strict:
                raise FallbackError(_described(error, script)) from error
            if not self._has_warned:
                message = f"{_described(error, script)}\n{self._consequence}"
                warnings.warn(message, CompilerFailureWarning, stacklevel=2)
                self._has_warned = True
            return None


def refuse_fallbacks(graph: Graph) -> None:
    """Under `strict`, the first operation that is not native is an error."""
    for node in graph.externals:
        if not node.is_library:
            origin = node.origins[0]
            raise FallbackError(
                f"{origin.operation} cannot be compiled: {node.reason}\n"
                f"{origin.quoted}\n"
                'Without the option "strict" it would run uncompiled, between native kernels. '
                "Otherwise, move it out of the compiled code."
            )


def cause_of(error: Exception) -> str:
    """The error's class and message, short enough for a warning."""
    return traceback.format_exception_only(error)[0].strip()[:_LONGEST_CAUSE]


def graph_script(graph: Graph, options: Options, target: Target) -> str:
    """A script that compiles the graph again. It holds shapes, dtypes and operations, but no
    tensor's contents, file name or source line."""
    survey = codec.Encoder([node.call for node in graph.externals])
    survey.add(graph)
    origins = [each for each in survey.objects if isinstance(each, Origin)]
    private = [*origins, *(part for node in graph.externals for part in (node.call, node.reason))]
    stand_ins = [*(Origin(each.operation) for each in origins), *[None, ""] * len(graph.externals)]
    # The age of atoms decides the order of a polynomial's terms, so they are made in that order.
    atoms = sorted((x for x in survey.objects if isinstance(x, Atom)), key=lambda a: a.serial)
    job = codec.decode(codec.encode((atoms, graph, options, target), private), stand_ins)
    return f"""\
"Reproduces a failure of axloom. It compiles a graph, and runs nothing."

from axloom import pipeline
from axloom.ir import codec

_, graph, options, target = codec.loads({codec.dumps(job).decode()!r})
pipeline.generate(graph, pipeline.fuse(graph, options, target), options, target)
"""


def _described(error: Exception, script: Callable[[], str]) -> str:
    try:
        advice = f"Please report it, with this script that reproduces it: {_saved(script())}"
    except Exception as obstacle:
        reraise_interruption(obstacle)
        advice = f"No script that reproduces it could be saved: {obstacle!r}"
    return f"a bug in axloom stopped it from compiling this code: {cause_of(error)}\n{advice}"


def _saved(script: str) -> Path:
    contents = script.encode()
    name = f"failure-{hashlib.sha256(contents).hexdigest()[:16]}.py"
    try:
        path = private_folder(cache_folder()) / name
        write_private(path, contents)
    except OSError:
        path = Path(tempfile.mkdtemp(prefix="axloom-"), name)
        write_private(path, contents)
    return path
