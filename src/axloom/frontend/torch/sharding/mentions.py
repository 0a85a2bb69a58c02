"""Whose code a module holds, and which names a function's bytecode can read or assign."""

from __future__ import annotations

import dis
import enum
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

_TRACING = re.compile(
    r"(axloom|llvmlite|sympy|logging|warnings|typing|importlib|_frozen_importlib\w*"
    r"|torch\.(_\w+|fx|utils|overrides))(\.|$)"
)
_LIKE_A_MODELS = re.compile(r"(os|torch\.nn)(\.|$)")
"""These modules' globals hold the environment, and the hooks that apply to every module."""
_STANDARD = os.path.dirname(os.__file__)
_DOTTED_NAME = re.compile(r"[\w.]+")
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")
_LOAD = r"LOAD_(?:CONST|FAST\w{0,7}|DEREF|GLOBAL) (?:LOAD_ATTR )*"
_PLAIN_ARGUMENTS = re.compile(
    rf"({_LOAD})LOAD_(?:CONST|FAST|DEREF) (?:{_LOAD}|BUILD_LIST |BUILD_MAP )?(?:PRE)?CALL "
)
"""The bytecode of `getattr`'s arguments, when the name is a constant or a variable."""
_READ_ANY_ATTRIBUTE = frozenset(("vars", "dir", "__dict__", "attrgetter", "methodcaller"))


class CodeOwner(enum.Enum):
    MODEL = enum.auto()
    LIBRARY = enum.auto()
    """Such code may read the model's objects, but its own globals are taken to be caches."""
    TRACER = enum.auto()
    """Nothing that such code reads or holds decides a result."""


@functools.cache
def owner_of(module: str) -> CodeOwner:
    if _LIKE_A_MODELS.match(module):
        return CodeOwner.MODEL
    if _TRACING.match(module):
        return CodeOwner.TRACER
    package = module.partition(".")[0]
    if package in ("torch", "numpy"):
        return CodeOwner.LIBRARY
    # A user's module may have the name of a standard one, such as `code`.
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD)
    return CodeOwner.LIBRARY if is_standard else CodeOwner.MODEL


@dataclass(frozen=True)
class Mentions:
    lines: dict[str, int]
    """Every name, with a line that has it. Strings count, as they may be given to `getattr`."""
    globals: frozenset[str]
    imports: tuple[str, ...]
    name_variables: tuple[str, ...]
    """The variables that the code passes to `getattr` as the name."""
    computes_names: bool
    """Whether the code may read attributes whose names are in neither `lines` nor a variable."""
    tests_number_types: bool
    """Whether it has a test such as `type(n) is int`, which a symbol would fail."""
    identity_test: int
    """The line of an `is` between two variables, or 0."""


@functools.lru_cache(4096)
def mentions_of(code: CodeType) -> Mentions:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    lines, global_names, imports, variables = {}, set(), [], []
    computes_names = not _READ_ANY_ATTRIBUTE.isdisjoint(code.co_names)
    for number, step in enumerate(steps):
        text, line = step.argval, (step.positions and step.positions.lineno) or 0
        if step.opcode in dis.hasname or step.opcode in dis.hasfree:
            lines[str(text)] = line
        elif step.opname == "LOAD_CONST" and isinstance(text, str):
            paths = [text] if _DOTTED_NAME.fullmatch(text) else _FORMAT_FIELD.findall(text)
            lines |= {name: line for path in paths for name in path.split(".")}
        if step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            global_names.add(text)
        computes_names |= step.opname == "MATCH_CLASS"
        if step.opname == "IMPORT_NAME":
            imports.append("." * steps[number - 2].argval + text)
        if step.opname == "LOAD_GLOBAL" and text in ("getattr", "hasattr"):
            following = steps[number + 1 : number + 16]
            plain = _PLAIN_ARGUMENTS.match("".join(f"{each.opname} " for each in following))
            if plain is None:
                computes_names = True
            elif (name := following[plain[1].count(" ")]).opname != "LOAD_CONST":
                variables.append(name.argval)
    takes_types = "type" in global_names or "__class__" in lines
    return Mentions(
        lines,
        frozenset(global_names),
        tuple(imports),
        tuple(variables),
        computes_names,
        takes_types and any(map(_compares_with_a_number_type, _tests_among(steps))),
        next(filter(None, map(_line_if_identity, _tests_among(steps))), 0),
    )


def _tests_among(steps: Sequence[dis.Instruction]) -> Iterator[Sequence[dis.Instruction]]:
    """Each comparison, after the steps that load its right side if that is a name or a tuple."""
    for number, step in enumerate(steps):
        if step.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            last = steps[number - 1]
            items = last.argval if last.opname in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET") else 0
            yield steps[max(number - 1 - items, 0) : number + 1]


def _compares_with_a_number_type(test: Sequence[dis.Instruction]) -> bool:
    return any(step.opname == "LOAD_GLOBAL" and step.argval in ("int", "float") for step in test)


def _line_if_identity(test: Sequence[dis.Instruction]) -> int:
    is_identity = test[-1].opname == "IS_OP" and test[-2].opname != "LOAD_CONST"
    return (is_identity and test[-1].positions and test[-1].positions.lineno) or 0
