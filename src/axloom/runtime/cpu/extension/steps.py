"""Generated Python as a table of calls of Python's C API, which `steps.ll` follows.

    v0 = args[0]                                 cell 3 = PyTuple_GetItem(args, 0)
    if not (type(v0) is c0): return MISS   =>    cell 2 = the type of cell 3; jump unless it is c0
    if not (v0.flags.writeable): return MISS     cell 4 = PyObject_GetAttr(cell 3, "flags")

The table means what the source does, so the guards have one definition. It is quicker since it
needs no frame, and its globals are constants. Every value has a *cell*. No step goes back, and
every reference is kept until the end and released there, however the end is reached.
"""

from __future__ import annotations

import ast
import builtins
import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import Any, NewType

import numpy as np

from axloom.runtime.cpu.extension.loading import Extension, Records, Table

_Cell = NewType("_Cell", int)
_ARGS, _KWARGS, _SCRATCH = map(_Cell, range(3))
"""The last holds a number, or an address that is only compared, for a step or two."""

_OPERATORS: dict[type, str] = {
    ast.Add: "Add", ast.Sub: "Subtract", ast.Mult: "Multiply", ast.Div: "TrueDivide",
    ast.FloorDiv: "FloorDivide", ast.Mod: "Remainder", ast.USub: "Negative",
}  # fmt: skip
_COMPARISONS: list[type] = [ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE]
"""In the order of `Py_LT` to `Py_GE`."""
_FUNCTION_PARTS = {
    "__code__": "Code", "__globals__": "Globals",
    "__defaults__": "Defaults", "__kwdefaults__": "KwDefaults",
}  # fmt: skip
_TAKING_A_ROW = "PyObject_Vectorcall", "has_layout", "are_apart"
_LITERALS = (
    *(ast.Constant, ast.Tuple, ast.Slice, ast.BinOp, ast.UnaryOp, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.Load),
)


def translated(body: Sequence[str], namespace: Mapping[str, Any], extension: Extension) -> Table:
    """The function `f(*args, **kwargs)` that has these lines, and these globals for ever. They may
    test the shortcuts of `arrays.ll`, and must read no name before they set it."""
    return _Translator(namespace, extension).table(ast.parse("\n".join(body)).body)


def first_result(
    tables: Sequence[Table], miss: object, otherwise: Callable[..., Any], extension: Extension
) -> Callable[..., Any]:
    """A function that gives the first result of `tables` that is not `miss`, if there is one."""
    return extension.function("follow", (miss, otherwise, *tables))


class Untranslatable(Exception):
    """The lines use more of the language than guards usually do."""


class _Result(enum.Enum):
    """What a C function returns: the bits of the register that count, and those if it fails."""

    OBJECT = -1, 0
    WORD = -1, -1
    ANY = -1, -(2**63)
    """An integer that may be -1."""
    INT = 0xFFFF_FFFF, 0xFFFF_FFFF


@dataclass(eq=False)
class _Label:
    position: int = -1
    """To jump to a label that is never placed is to return."""


@dataclass
class _Step:
    """A `Step` of `steps.ll`."""

    operands: Sequence[_Cell]
    into: _Cell
    on_error: _Label
    function: int = 0
    result: _Result = _Result.ANY
    is_indirect: bool = False
    is_new: bool = False
    jump: tuple[_Cell, bool, _Label] | None = None
    """A cell, whether to jump if the result equals it or if it differs, and where to."""

    def fields(self) -> list[int]:
        other, when, to = self.jump or (0, 2, self.on_error)
        return [
            *(self.function, *self.operands, *[0] * (4 - len(self.operands)), self.is_indirect),
            *(*self.result.value, self.on_error.position, self.is_new, self.into),
            *(other, when, to.position),
        ]


class _Steps:
    """Cells and steps, as they are added."""

    def __init__(self, extension: Extension) -> None:
        self._extension, self._records = extension, Records()
        self._cells = [0, self._records.address({}), 0]
        self._steps: list[_Step] = []
        self._words: dict[int, _Cell] = {}
        self._latest_label = 0
        self.constants: dict[_Cell, Any] = {}
        self.on_error = _Label()
        """Where the steps that are now being added go if they fail."""

    def finished(self) -> Table:
        steps = self._records.record(field for step in self._steps for field in step.fields())
        cells, owned = self._records.record(self._cells), sum(step.is_new for step in self._steps)
        return self._records.table([steps, cells, len(self._cells), owned])

    def cell(self, word: int = 0) -> _Cell:
        self._cells.append(word)
        return _Cell(len(self._cells) - 1)

    def word(self, value: int) -> _Cell:
        if value not in self._words:
            self._words[value] = self.cell(value)
        return self._words[value]

    def constant(self, value: object) -> _Cell:
        self.constants[cell := self.word(self._records.address(value))] = value
        return cell

    def place(self, label: _Label) -> None:
        label.position = self._latest_label = len(self._steps)

    def copy(self, source: _Cell, into: _Cell = _SCRATCH, of_type: bool = False) -> _Cell:
        self._steps.append(_Step([source], into, self.on_error, is_indirect=of_type))
        return into

    def branch(self, left: _Cell, right: _Cell, if_same: bool, to: _Label) -> None:
        """It is part of the step that gives `left`, if that is the only way here."""
        last = self._steps[-1] if self._latest_label < len(self._steps) else None
        if not last or last.into != left or last.jump:
            self.copy(left, left)
        self._steps[-1].jump = right, if_same, to

    def jump(self, to: _Label) -> None:
        self.branch(_ARGS, _ARGS, True, to)

    def give(self, result: _Cell) -> None:
        self.branch(result, result, True, _Label())

    def ask(self, name: str, result: _Result, *operands: _Cell, into: _Cell = _SCRATCH) -> _Cell:
        """Calls a C function that gives no reference to release."""
        function, takes_a_row = self._extension.address(name), name in _TAKING_A_ROW
        self._steps.append(_Step(operands, into, self.on_error, function, result, takes_a_row))
        return into

    def new(self, name: str, *operands: _Cell) -> _Cell:
        """Calls a C function that gives a new reference."""
        cell = self.ask(name, _Result.OBJECT, *operands, into=self.cell())
        self._steps[-1].is_new = True
        return cell

    def row(self, items: Sequence[_Cell]) -> _Cell:
        """The first of consecutive cells that hold `items`."""
        row = [self.cell(self._cells[item]) for item in items]
        for item, cell in zip(items, row):
            if self._words.get(self._cells[item]) != item:
                self.copy(item, cell)
        return row[0] if row else _ARGS

    def call(self, function: _Cell, arguments: Sequence[_Cell], names: Sequence[Any] = ()) -> _Cell:
        """The last of `arguments` are keywords, with these `names`."""
        count = self.word(len(arguments) - len(names))
        keywords = self.constant(tuple(names)) if names else self.word(0)
        return self.new("PyObject_Vectorcall", function, self.row(arguments), count, keywords)

    def integer(self, value: _Cell) -> _Cell:
        if value in self.constants:
            return self.word(self.constants[value])
        number = self.ask("PyLong_AsSsize_t", _Result.ANY, value, into=self.cell())
        self.branch(self.ask("PyErr_Occurred", _Result.WORD), self.word(0), False, self.on_error)
        return number

    def tuple_of(self, items: Sequence[_Cell]) -> _Cell:
        result = self.new("PyTuple_New", self.word(len(items)))
        for position, item in enumerate(items):
            given = self.ask("Py_NewRef", _Result.OBJECT, item)
            self.ask("PyTuple_SetItem", _Result.INT, result, self.word(position), given)
        return result


class _Translator(_Steps):
    def __init__(self, namespace: Mapping[str, Any], extension: Extension) -> None:
        super().__init__(extension)
        self._globals = {**vars(builtins), **namespace}
        self._locals = {"args": _ARGS, "kwargs": _KWARGS}
        self._exits: dict[str, _Label] = {}
        """For each global that a failed test returns, where that is done."""

    def table(self, body: Sequence[ast.stmt]) -> Table:
        self._block([*body, ast.Return(ast.Constant(None))])
        for name, label in self._exits.items():
            self.place(label)
            self.give(self.constant(self._globals[name]))
        self.place(self.on_error)
        self.give(self.word(0))
        return self.finished()

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value) if name not in self._locals:
                    self._locals[name] = self._value(value)
                case ast.Assign([ast.Subscript(target, key)], value):
                    item, container, index = map(self._value, (value, target, key))
                    self.ask("PyObject_SetItem", _Result.INT, container, index, item)
                case ast.Expr(value):
                    self._value(value)
                case ast.Return(ast.expr() as value):
                    self.give(self._value(value))
                case ast.If(test, [ast.Return(ast.Name(name))], []) if name not in self._locals:
                    self._jump_if(True, test, self._exits.setdefault(name, _Label()))
                case ast.If(test, body, []):
                    self._jump_if(False, test, end := _Label())
                    self._block(body)
                    self.place(end)
                case ast.Try(body, [ast.ExceptHandler(ast.expr() as kind, "error", handler)], rest):
                    if statement.finalbody:
                        raise Untranslatable
                    self._try(body, kind, handler, rest)
                case ast.Raise(None) if error := self._locals.get("error"):
                    self.ask("PyErr_SetObject", _Result.ANY, self.copy(error, of_type=True), error)
                    self.jump(self.on_error)
                case _:
                    raise Untranslatable

    def _try(
        self, body: list[ast.stmt], kind: ast.expr, handler: list[ast.stmt], rest: list[ast.stmt]
    ) -> None:
        outer, inner, end = self.on_error, _Label(), _Label()
        caught, self.on_error = self._value(kind), inner
        self._block(body)
        self.on_error = outer
        self._block(rest)
        self.jump(end)
        self.place(inner)
        matches = self.ask("PyErr_ExceptionMatches", _Result.INT, caught)
        self.branch(matches, self.word(0), True, outer)
        self._locals["error"] = self.new("take_error")
        self.call(self.constant(_add_catching_frame), [self._locals["error"]])
        self._block(handler)
        del self._locals["error"]
        self.place(end)

    def _jump_if(self, outcome: bool, test: ast.expr, to: _Label) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                self._jump_if(not outcome, inner, to)
            case ast.BoolOp(operator, [*firsts, last]):
                decisive, end = isinstance(operator, ast.Or), _Label()
                for each in firsts:
                    self._jump_if(decisive, each, to if decisive is outcome else end)
                self._jump_if(outcome, last, to)
                self.place(end)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [right]):
                if_same = isinstance(operator, ast.Is) is outcome
                self.branch(*self._identities(left, right), if_same, to)
            case ast.Compare(left, [ast.In() | ast.NotIn() as operator], [right]):
                item, container = self._value(left), self._value(right)
                found = self.ask("PySequence_Contains", _Result.INT, container, item)
                self.branch(found, self.word(0), isinstance(operator, ast.In) is not outcome, to)
            case ast.Compare(
                ast.Call(ast.Name("len"), [sized], []), [ast.Eq()], [ast.Constant(int(length))]
            ) if self._globals["len"] is len:
                found = self.ask("PyObject_Size", _Result.WORD, self._value(sized))
                self.branch(found, self.word(length), outcome, to)
            case ast.Call(ast.Name("has_layout" | "are_apart" as name), arguments, []):
                cells = [*map(self._value, arguments)]
                if name == "has_layout":
                    cells[2:] = map(self.integer, cells[2:])
                operands = self.constant(np.ndarray), self.row(cells), self.word(len(cells))
                self.branch(self.ask(name, _Result.WORD, *operands), self.word(0), not outcome, to)
            case _:
                truth = self.ask("PyObject_IsTrue", _Result.INT, self._value(test))
                self.branch(truth, self.word(0), not outcome, to)

    def _identities(self, left: ast.expr, right: ast.expr) -> tuple[_Cell, _Cell]:
        """Addresses that are equal if `left is right`. Where no step lies between finding the first
        and comparing it, it needs no reference."""
        match left, right:
            case ast.Call(ast.Name("type"), [x], []), ast.Name() if self._globals["type"] is type:
                return self.copy(self._value(x), of_type=True), self._value(right)
            case ast.Attribute(ast.Name() as owner, name), ast.Name() if name in _FUNCTION_PARTS:
                function, wanted = self._value(owner), self._value(right)
                if type(self.constants.get(function)) is FunctionType and wanted in self.constants:
                    getter = f"PyFunction_Get{_FUNCTION_PARTS[name]}"
                    wanted = self.word(0) if self.constants[wanted] is None else wanted
                    return self.ask(getter, _Result.WORD, function), wanted
        return self._value(left), self._value(right)

    def _value(self, node: ast.expr) -> _Cell:
        value = self._value
        match node:
            case ast.Name(name) if name in self._locals:
                return self._locals[name]
            case ast.Name(name) if name in self._globals:
                return self.constant(self._globals[name])
            case ast.Constant(literal):
                return self.constant(sys.intern(literal) if type(literal) is str else literal)
            case _ if _is_literal(node):
                return self.constant(_evaluated(node))
            case ast.Attribute(owner, name):
                return self.new("PyObject_GetAttr", value(owner), value(ast.Constant(name)))
            case ast.Subscript(ast.Name("args"), ast.Constant(int(position))):
                operands = _ARGS, self.word(position)
                return self.ask("PyTuple_GetItem", _Result.OBJECT, *operands, into=self.cell())
            case ast.Subscript(container, key):
                return self.new("PyObject_GetItem", value(container), value(key))
            case ast.Call(
                function, [ast.Starred(ast.Name("args"))], [ast.keyword(None, ast.Name("kwargs"))]
            ):
                return self.new("PyObject_Call", value(function), _ARGS, _KWARGS)
            case ast.Call(function, arguments, keywords) if all(each.arg for each in keywords):
                callee, given = value(function), [*arguments, *(each.value for each in keywords)]
                return self.call(callee, [*map(value, given)], [each.arg for each in keywords])
            case ast.BinOp(left, operator, right) if name := _OPERATORS.get(type(operator), ""):
                return self.new(f"PyNumber_{name}", value(left), value(right))
            case ast.UnaryOp(sign, operand) if name := _OPERATORS.get(type(sign), ""):
                return self.new(f"PyNumber_{name}", value(operand))
            case ast.Compare(left, [test], [right]) if type(test) in _COMPARISONS:
                code = self.word(_COMPARISONS.index(type(test)))
                return self.new("PyObject_RichCompare", value(left), value(right), code)
            case ast.IfExp(condition, body, otherwise):
                return self._choice(condition, body, otherwise)
            case ast.Slice(start, stop, step):
                parts = (value(each or ast.Constant(None)) for each in (start, stop, step))
                return self.new("PySlice_New", *parts)
            case ast.Tuple(items):
                return self.tuple_of([*map(value, items)])
            case ast.List(items) | ast.Set(items):
                maker = "PySet_New" if isinstance(node, ast.Set) else "PySequence_List"
                return self.new(maker, self.tuple_of([*map(value, items)]))
            case ast.Dict(keys, items) if all(keys):
                pairs = [self.tuple_of([value(k), value(v)]) for k, v in zip(keys, items) if k]
                return self.call(self.constant(dict), [self.tuple_of(pairs)])
        raise Untranslatable

    def _choice(self, condition: ast.expr, body: ast.expr, otherwise: ast.expr) -> _Cell:
        result, second, end = self.cell(), _Label(), _Label()
        self._jump_if(False, condition, second)
        self.copy(self._value(body), result)
        self.jump(end)
        self.place(second)
        self.copy(self._value(otherwise), result)
        self.place(end)
        return result


def _is_literal(node: ast.AST) -> bool:
    return isinstance(node, _LITERALS) and all(map(_is_literal, ast.iter_child_nodes(node)))


def _evaluated(literal: ast.expr) -> Any:
    """It is used as a subscript, since it may hold slices."""
    code = ast.Expression(ast.Subscript(ast.Name("keys", ast.Load()), literal, ast.Load()))
    return eval(compile(ast.fix_missing_locations(code), "<literal>", "eval"), {"keys": np.s_})


def _add_catching_frame(error: BaseException) -> None:
    """Handlers take the first frame of a traceback for their own, and a table has none."""
    error.__traceback__ = TracebackType(error.__traceback__, sys._getframe(), 0, 0)
    del error  # The frame would hold it in a cycle.
