"""Jinja's sandbox, with limits on time and memory.

Jinja keeps a template from Python's internals, but lets it loop for years or fill the memory. So
each value that a template makes is charged to an allowance, and the few operations whose result can
dwarf their operands are checked before they run.
"""

from __future__ import annotations

import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from axloom.errors import LimitError

_MOST_SECONDS = 5
_SIZE_FOR_ANY_CHAT, _COPIES_A_MESSAGE = 1 << 26, 64
_ITEM_SIZE, _MOST_BITS = 64, 1 << 12
_HASHED_BITS, _LONG_NUMBER_SIZE = 60, 1 << 14
"""Longer numbers can share a hash, and a set of many such takes quadratic time."""
_LONGEST_SOURCE = 1 << 18
_MAKERS = (
    nodes.Add,
    nodes.Sub,
    nodes.Compare,
    nodes.Test,
    nodes.Mul,
    nodes.Pow,
    nodes.Mod,
    nodes.Call,
    nodes.List,
    nodes.Tuple,
    nodes.Dict,
)
_GROWING = {
    *("center", "ljust", "rjust", "zfill", "expandtabs", "to_bytes", "indent", "tojson", "batch"),
    *("slice", "replace", "translate", "join", "wordwrap", "urlize", "round", "sum"),
    *("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"),
}
"""Filters and methods whose result or work can be the product of two operands' sizes."""
_FORMATTING = {"%", "format", "format_map", "_strftime_now"}
_WIDTH = re.compile(r"%(?:\([^)]*\))?[-+ #_^\d.*]*|:[^:}]*}")


class _Allowance:
    """What one rendering may still use. Sizes are roughly bytes."""

    def __init__(self) -> None:
        self.left, self._deadline = math.inf, time.thread_time() + _MOST_SECONDS

    def require(self, size: float) -> None:
        if size > self.left:
            raise LimitError("the chat template needs too much memory")
        if time.thread_time() > self._deadline:
            raise LimitError(f"the chat template has run for over {_MOST_SECONDS} seconds")

    def size_of(self, value: Any) -> int:
        """A part counts each time that it occurs, as it would if the value were printed."""
        size, waiting = 0, [value]
        while waiting and size <= self.left:
            match part := waiting.pop():
                case str() | bytes():
                    size += len(part)
                case int() if part.bit_length() > _MOST_BITS:
                    raise LimitError("the chat template makes too large a number")
                case int() if part.bit_length() > _HASHED_BITS:
                    size += _LONG_NUMBER_SIZE
                case list() | tuple() | dict() | set() | range() | MappingView():
                    size += _ITEM_SIZE * len(part)
                    parts: Any = [*part, *part.values()] if isinstance(part, dict) else part
                    waiting += parts
        return size


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **settings: Any) -> None:
        # The optimiser would compute constants before any limit is in force.
        super().__init__(optimized=False, finalize=_charged, **settings)
        for name, function in list(self.filters.items()):
            self.add_filter(name, function)
        self.filters.update(charged=_charged, timed=_timed)
        del self.globals["lipsum"]
        self.globals.update(namespace=_Namespace, dict=_Dict())

    def add_filter(self, name: str, function: Callable[..., Any]) -> None:
        skipped = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            operands = _checked(name, args[skipped:], kwargs)
            return _charged(None, function(*args[:skipped], *operands, **kwargs))

        self.filters[name] = checked

    def compiled(self, source: str) -> jinja2.Template:
        if len(source) > _LONGEST_SOURCE:
            raise ValueError(f"it has over {_LONGEST_SOURCE:,} characters")
        return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    def rendered(self, template: jinja2.Template, given: Mapping[str, Any], messages: int) -> str:
        """A template may copy all that it has written so far for each message."""
        token = _allowance.set(allowance := _Allowance())
        try:
            copies = _COPIES_A_MESSAGE * messages
            allowance.left = _SIZE_FOR_ANY_CHAT + copies * allowance.size_of(given)
            return template.render(given)
        finally:
            _allowance.reset(token)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(callee, "__wrapped__", callee)  # The sandbox wraps `str.format`.
        owner = [method.__self__] if hasattr(method, "__self__") else []
        given = {key: value for key, value in kwargs.items() if not key.startswith("_")}
        operands = _checked(getattr(method, "__name__", ""), (*owner, *args), given)
        return super().call(context, callee, *operands[len(owner) :], **kwargs)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """Filters such as `select` and `map` call this or `getitem` in loops of their own."""
        _allowance.get().require(0)
        return super().call_test(*args, **kwargs)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _allowance.get().require(0)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _allowance.get().require(math.inf if abs(right) > _MOST_BITS else 0)
        elif not (isinstance(left, int | float) and isinstance(right, int | float)):
            _checked(operator, (left, right), {})
        return super().call_binop(context, operator, left, right)


def _checked(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Raises if the result could be too large. Iterators among `args` come back as lists."""
    allowance, most = _allowance.get(), 0

    def extent(value: Any) -> int:
        return abs(value) if isinstance(value, int) else allowance.size_of(value)

    if name in _GROWING or name == "*":
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        extents = sorted(extent(each) + 1 for each in (*args, *kwargs.values()))
        most = math.prod(extents[-2:])
        if name == "join" and len(args) == 2:  # The separator is repeated for each item only.
            most = sum(extents) + math.prod(len(each) for each in args)
    elif name == "encode":  # Some codecs take quadratic time.
        most = extent(args[:1]) ** 2 if args[1:] or kwargs else 0
    elif name in _FORMATTING and isinstance(pattern := args[0], str):
        widths = "".join(_WIDTH.findall(pattern))
        if re.search(r"\d{4}|[*{]", widths):
            raise LimitError("the chat template formats a value to too large a width")
        fields = pattern.count("%") + pattern.count("{")
        most = fields * (1000 + allowance.size_of((args[1:], kwargs)))
    allowance.require(most)
    return args


@jinja2.pass_context
def _charged(context: Context | None, value: Any) -> Any:
    allowance = _allowance.get()
    allowance.left -= allowance.size_of(value)
    allowance.require(0)
    return value


@jinja2.pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    allowance = _allowance.get()
    for item in items:
        allowance.left -= _ITEM_SIZE
        allowance.require(0)
        yield item


class _Metering(NodeTransformer):
    """Passes each new value through `charged`, and each loop's items through `timed`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, value: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = through("timed", node.iter)
            case nodes.Concat():
                node.nodes = [through("charged", part) for part in node.nodes]
            case nodes.CallBlock(call=nodes.Filter(node=nodes.Call() as call)):
                node.call = call
            case nodes.Tuple() if node.ctx != "load":
                pass
            case nodes.Getitem(arg=nodes.Slice()) | nodes.TemplateData():
                return through("charged", node)
            case _ if isinstance(node, _MAKERS):
                return through("charged", node)
        return node


class _Namespace(jinja2.utils.Namespace):
    """Python and Jinja look up private attributes, and would call what a template stored there."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"it gives a namespace the private attribute {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"


class _Dict:
    """`dict`, without the unbound methods, which could change any dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)
