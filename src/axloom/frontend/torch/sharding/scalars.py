"""The symbols that the user's code is given, which behave as Python's numbers do.

PyTorch's own do not. They are no `int`, they print as their names, and their algebra is that of the
reals: `(a + 1e16) - 1e16` is `a`, and `round(n, -1)` is `n`. So each operation adds a guard that
Python agrees with PyTorch. Where it does not even for the example, the result is a constant:

    1 // a, at a = 0.3     =>     floor(1 / a),  if bits(1 // n[0]) == bits(floor(1 / n[0]))
    1 // a, at a = 0.1     =>     9.0,           if bits(1 // n[0]) == bits(9.0)
"""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from collections.abc import Callable
from types import EllipsisType, FrameType, NoneType
from typing import Any

import torch
from torch.utils._sympy.functions import Identity

from axloom.frontend.torch.sharding.mentions import CodeOwner, owner_of
from axloom.frontend.torch.sharding.reads import unwatched
from axloom.frontend.torch.sharding.symbols import Symbols, function_of_numbers
from axloom.nesting import leaves

_SYMBOLIC = torch.SymInt, torch.SymFloat
_MESSAGE = re.compile(r"(\w+\.)*(print|debug|info|warn|warning|warning_once|\w*_check)\(")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
}
_FORMS = {
    **{f"__{name}__": f"{{0}} {sign} {{1}}" for name, sign in (_COMPARISONS | _ARITHMETIC).items()},
    **{f"__r{name}__": f"{{1}} {sign} {{0}}" for name, sign in _ARITHMETIC.items()},
    **{f"__{name}__": f"math.{name}({{0}})" for name in ("floor", "ceil", "trunc")},
    **{"__neg__": "-{0}", "__pos__": "+{0}", "__abs__": "abs({0})", "__round__": "round({0}, {1})"},
    **{"__bool__": "{0} != 0", "is_integer": "{0}.is_integer()"},
}
"""Each method as Python. A missing operand is None."""


def as_given(value: Any, symbols: Symbols) -> Any:
    """`value` for the user's code, if it is a symbolic number or a shape that has one."""
    kind = type(value)
    if kind is torch.Size or kind is tuple:
        is_symbolic = any(type(each) is torch.SymInt for each in value)
        return kind([as_given(each, symbols) for each in value]) if is_symbolic else value
    if kind not in _SYMBOLIC:
        return value
    given: Any = (_Int if kind is torch.SymInt else _Float)(value.node)
    given.symbols = symbols
    return given


def called(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call of PyTorch's, in a form that does not need the values of the symbols in it."""
    if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        return function(*_selected(*args[:2]), *args[2:])
    if function in (torch.tensor, torch.as_tensor) and len(args) == 1:
        kinds = set(map(type, leaves(args)))
        if kinds & {_Int, _Float} and kinds <= {_Int, _Float, int, float}:
            return torch._refs.tensor(*args, **kwargs)
    return function(*args, **kwargs)


def _selected(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """x[:, n, 1:]   =>   x.select(1, n)[:, 1:]"""
    items = index if type(index) is tuple else (index,)
    kinds = set(map(type, items))
    if _Int not in kinds or not kinds <= {_Int, int, slice, NoneType, EllipsisType}:
        return tensor, index
    axis = 0
    for item in items:
        if type(item) is _Int:
            tensor = tensor.select(axis, item)
        elif item is Ellipsis:
            after = items[items.index(Ellipsis) + 1 :]
            axis = tensor.ndim - sum(each is not None for each in after)
        elif item is not None:
            axis += 1
    return tensor, tuple(item for item in items if type(item) is not _Int)


class _Number:
    node: Any
    symbols: Symbols

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(n, int)` hold, but only in the user's code."""
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") == "abc" and frame.f_back:
            frame = frame.f_back
        return self.node.pytype if _is_users(frame) else type(self)

    def __repr__(self) -> str:
        return self._formatted(sys._getframe(1), "")

    def __format__(self, form: str) -> str:
        return self._formatted(sys._getframe(1), form)

    def __deepcopy__(self, memo: object) -> _Number:
        return self

    def _formatted(self, caller: FrameType, form: str) -> str:
        """Text may steer the code, as a key does, so the number is needed itself."""
        module = str(caller.f_globals.get("__name__"))
        if owner_of(module) is CodeOwner.TRACER or module.partition(".")[0] == "torch":
            return format(repr(_plain(self)), form)
        return format(self.node.hint if _is_in_a_message(caller) else self.node.pytype(self), form)


class _Int(_Number, torch.SymInt):
    pass


class _Float(_Number, torch.SymFloat):
    pass


def _method(name: str, form: str) -> Callable[..., Any]:
    compares = name.strip("_") in _COMPARISONS

    def method(*operands: Any) -> Any:
        if operands[2:] or not all(isinstance(n, (int, float, *_SYMBOLIC)) for n in operands):
            return NotImplemented
        with unwatched(), torch._C.DisableTorchFunction():
            plain, symbols = list(map(_plain, operands)), operands[0].symbols
            if compares and all(isinstance(each, int | torch.SymInt) for each in plain):
                holds = getattr(torch.SymInt, name)(*plain)  # PyTorch learns ranges from these.
                if not (isinstance(holds, torch.SymBool) and _is_users(sys._getframe(1))):
                    return holds
                symbols.note_in_python(holds)
                return bool(holds)
            return _computed(name, form, plain, symbols)

    return method


for _name, _form in _FORMS.items():
    setattr(_Number, _name, _method(_name, _form))


def _computed(name: str, form: str, operands: list[Any], symbols: Symbols) -> Any:
    examples = [each.node.hint if isinstance(each, _SYMBOLIC) else each for each in operands]
    try:
        value = function_of_numbers(form.format("n[0]", "n[1]"))([*examples, None])
    except (ArithmeticError, ValueError):  # The code may catch it, and go on.
        for operand, example in zip(operands, examples):
            type(example)(operand)  # This guards on the value.
        raise
    text = form.format(*(f"({symbols.text(each)})" for each in operands), None)
    result = None
    if type(value) is float or (type(value) is int and value.bit_length() < 64):
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            result = getattr(operands[0], name)(*operands[1:])
    node = result.node if isinstance(result, _SYMBOLIC) else None
    if node is None or node.expr.is_number or repr(node.hint) != repr(value):
        symbols.require_same(text, value)
        symbols.note_in_python(*([result] if node else operands))
        return value
    if type(value) is float and not (node.expr.is_Atom or isinstance(node.expr, Identity)):
        # Later operations must not be merged with this one, as they round apart.
        node._expr, node._expr_cache = Identity(node.expr), None
    symbols.require_same(text, result)
    return as_given(result, symbols)


def _plain(number: Any) -> Any:
    if isinstance(number, _Number):
        return (torch.SymInt if isinstance(number, _Int) else torch.SymFloat)(number.node)
    return float(number) if isinstance(number, float) else number


def _is_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return owner_of(module) is CodeOwner.MODEL and not module.startswith("torch.")


def _is_in_a_message(frame: FrameType) -> bool:
    """Whether the frame is evaluating a call of `print`, of a logger or the like."""
    spans: list[Any] = list(frame.f_code.co_positions())
    line, _, column, _ = spans[frame.f_lasti // 2]
    return column is not None and any(
        _MESSAGE.match(linecache.getline(frame.f_code.co_filename, first), start)
        for first, last, start, end in spans
        if start is not None and (first, start) <= (line, column) < (last, end)
    )
