"""Builds the text of an LLVM function.

LLVM's optimiser is hardly run, so the builder itself removes common subexpressions and hoists
loop invariants: a pure instruction is written once, in the outermost loop that has its operands.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from axloom.ir.dtype import DType

_ELEMENT_TYPES = {DType.BOOL: "i1", DType.FLOAT32: "float", DType.FLOAT64: "double"}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


@functools.cache
def element_type(dtype: DType) -> str:
    """The LLVM type of a value in a register. A 16-bit float is held as its bits."""
    return _ELEMENT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


class Value(NamedTuple):
    ref: str
    element: str
    width: int = 1
    """1 for a scalar, which stands for the same value in every lane."""
    depth: int = 0
    """The nesting depth of the loop or branch that defines the value."""

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def mangled(self) -> str:
        """The type as the names of intrinsics spell it, such as `v8f32`."""
        name = _MANGLED.get(self.element, self.element)
        return name if self.width == 1 else f"v{self.width}{name}"

    def __str__(self) -> str:
        ref, element, width, _ = self
        return f"{element} {ref}" if width == 1 else f"<{width} x {element}> {ref}"


def constant(value: float, element: str) -> Value:
    if element in ("float", "double"):
        return Value(f"0x{struct.pack('>d', value).hex()}", element)
    if element == "i1":
        return Value("true" if value else "false", element)
    return _integer(int(value), element)


@functools.lru_cache(maxsize=1024)
def _integer(value: int, element: str) -> Value:
    return Value(str(value), element)


def zeros(element: str, width: int) -> Value:
    return Value("zeroinitializer", element, width)


def constants(values: Sequence[int], element: str) -> Value:
    return _constants(tuple(values), element)


@functools.lru_cache(maxsize=1024)
def _constants(values: tuple[int, ...], element: str) -> Value:
    return Value(f"<{', '.join(str(constant(v, element)) for v in values)}>", element, len(values))


@dataclass
class _Scope:
    is_branch: bool
    lines: list[str] = field(default_factory=list)
    """An inner scope's lines are appended when it closes, so a hoisted line comes before them."""
    known: list[str] = field(default_factory=list)


class LlvmFunction:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._scopes = [_Scope(is_branch=False)]
        self._allocas: list[str] = []
        self._known: dict[str, Value] = {}
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def branch_depth(self) -> int:
        """The depth of the innermost branch. A load that its condition guards must stay in it."""
        return max((d for d, scope in enumerate(self._scopes) if scope.is_branch), default=0)

    def body(self) -> str:
        return "\n".join([*self._allocas, *self._scopes[0].lines])

    def pure(self, text: str, element: str, width: int, *operands: Value, floor: int = 0) -> Value:
        """An instruction that cannot trap and whose result depends on its operands alone."""
        if (value := self._known.get(text)) is None:
            self._known[text] = value = self.hoisted(text, element, width, *operands, floor=floor)
            self._scopes[value.depth].known.append(text)
        return value

    def hoisted(self, text: str, element: str, width: int, *operands: Value, floor: int) -> Value:
        """Write an instruction outside the loops that it can leave, at depth `floor` or more."""
        depth, scopes = floor, self._scopes
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        while depth + 1 < len(scopes) and scopes[depth + 1].is_branch:
            depth += 1
        value = Value(f"%v{next(self._numbers)}", element, width, depth)
        scopes[depth].lines.append(f"  {value.ref} = {text}")
        return value

    def is_first(self, action: str) -> bool:
        """Whether no open scope has taken `action` yet. From now on, the current one has."""
        if action in self._known:
            return False
        self._known[action] = Value(action, "void")
        self._scopes[-1].known.append(action)
        return True

    def here(self, text: str, element: str, width: int = 1) -> Value:
        return self.hoisted(text, element, width, floor=self.depth)

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def load(self, pointer: Value, element: str, width: int = 1) -> Value:
        return self.here(f"load {vector_type(element, width)}, {pointer}", element, width)

    def offset(self, pointer: Value, element: str, count: Value) -> Value:
        return self.here(f"getelementptr {element}, {pointer}, {count}", "ptr")

    def alloca(self, element: str, count: int = 1) -> Value:
        value = Value(f"%v{next(self._numbers)}", "ptr")
        self._allocas.append(f"  {value.ref} = alloca [{count} x {element}], align 64")
        return value

    def declare(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        """Declare a function, and give the text of a call to it."""
        types = ", ".join(argument.type for argument in arguments)
        self.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    @contextmanager
    def subroutine(
        self, name: str, types: Sequence[str]
    ) -> Iterator[tuple[LlvmFunction, list[Value]]]:
        """Define another function of the module, which returns nothing and may call itself."""
        inner, parameters = LlvmFunction(), [Value(f"%p{n}", t) for n, t in enumerate(types)]
        inner.declarations = self.declarations
        self.declarations[name] = ""
        yield inner, parameters
        header = f"define internal void @{name}({', '.join(map(str, parameters))}) #0"
        self.declarations[name] = f"{header} {{\n{inner.body()}\n  ret void\n}}"

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call an intrinsic whose operands and result all have one type."""
        arguments = self.matched(*arguments)
        like = arguments[0]
        text = self.declare(f"llvm.{name}.{like.mangled}", like.type, arguments)
        return self.pure(text, like.element, like.width, *arguments)

    def splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if not value.ref.startswith("%"):
            return Value(f"splat ({value})", value.element, width)
        vector = vector_type(value.element, width)
        first = self.pure(
            f"insertelement {vector} poison, {value}, i32 0", value.element, width, value
        )
        return self.shuffle(first, None, [0] * width)

    def matched(self, *values: Value) -> tuple[Value, ...]:
        width = max([value.width for value in values])
        return tuple([self.splat(value, width) for value in values])

    def shuffle(self, first: Value, second: Value | None, lanes: Sequence[int]) -> Value:
        second = second or Value("poison", first.element, first.width)
        if len(lanes) == 1:
            return self.pure(f"extractelement {first}, i32 {lanes[0]}", first.element, 1, first)
        text = f"shufflevector {first}, {second}, {constants(lanes, 'i32')}"
        return self.pure(text, first.element, len(lanes), first, second)

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Join vectors of one width, whose number is a power of two."""
        while len(parts) > 1:
            lanes = range(2 * parts[0].width)
            parts = [self.shuffle(a, b, lanes) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]

    def binary(self, op: str, left: Value, right: Value) -> Value:
        if left.width != right.width:
            left, right = self.matched(left, right)
        element = "i1" if "cmp" in op else left.element
        return self.pure(f"{op} {left}, {right.ref}", element, left.width, left, right)

    def convert(self, op: str, value: Value, element: str) -> Value:
        text = f"{op} {value} to {vector_type(element, value.width)}"
        return self.pure(text, element, value.width, value)

    def freeze(self, value: Value) -> Value:
        return self.pure(f"freeze {value}", value.element, value.width, value)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        condition, then, otherwise = operands = self.matched(condition, then, otherwise)
        text = f"select {condition}, {then}, {otherwise}"
        return self.pure(text, then.element, then.width, *operands)

    def both(self, first: Value | None, second: Value | None) -> Value | None:
        """The conjunction of two masks, where None lets every lane through."""
        return self.binary("and", first, second) if first and second else first or second

    def any_lane(self, mask: Value) -> Value:
        return self.across("or", mask)

    def across(self, op: str, vector: Value) -> Value:
        """Reduce the lanes of an integer vector to a scalar."""
        if vector.width == 1:
            return vector
        text = self.declare(f"llvm.vector.reduce.{op}.{vector.mangled}", vector.element, [vector])
        return self.pure(text, vector.element, 1, vector)

    @contextmanager
    def counted_loop(self, count: Value) -> Iterator[Value]:
        """The `xor`, which costs no instruction, hides the counter from LLVM's strength reduction.
        Addresses are already a hoisted base plus an index, and that pass takes a fifth of its time.
        """
        label = f"loop{next(self._numbers)}"
        counter = Value(f"%{label}.i", "i64", 1, self.depth + 1)
        with self._scope(is_branch=False) as lines:
            yield counter
        self._scopes[-1].lines += [
            f"  %{label}.any = icmp sgt {count}, 0",
            f"  br i1 %{label}.any, label %{label}.start, label %{label}.end",
            f"{label}.start:\n  br label %{label}\n{label}:",
            f"  %{label}.n = phi i64 [0, %{label}.start], [%{label}.next, %{label}.latch]",
            f"  {counter.ref} = xor i64 %{label}.n, 0",
            *lines,
            f"  br label %{label}.latch\n{label}.latch:",
            f"  %{label}.next = add nuw nsw i64 %{label}.n, 1",
            f"  %{label}.done = icmp eq i64 %{label}.next, {count.ref}",
            f"  br i1 %{label}.done, label %{label}.end, label %{label}\n{label}.end:",
        ]

    @contextmanager
    def claiming_loop(self, claim: str) -> Iterator[Value]:
        """Repeat for as long as the instruction `claim` gives a number that is not negative."""
        label = f"task{next(self._numbers)}"
        task = Value(f"%{label}.i", "i64", 1, self.depth + 1)
        with self._scope(is_branch=False) as lines:
            yield task
        self._scopes[-1].lines += [
            f"  br label %{label}\n{label}:\n  {task.ref} = {claim}",
            f"  %{label}.done = icmp slt {task}, 0",
            f"  br i1 %{label}.done, label %{label}.end, label %{label}.body\n{label}.body:",
            *lines,
            f"  br label %{label}\n{label}.end:",
        ]

    def branch(self, condition: Value, rare: bool = False) -> Iterator[bool]:
        """Yields True while the taken side is to be written, then False for the other side."""
        label = f"if{next(self._numbers)}"
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rare else ""
        text = [f"  br {condition}, label %{label}.True, label %{label}.False{weights}"]
        for side in (True, False):
            with self._scope(is_branch=True) as lines:
                yield side
            text += [f"{label}.{side}:", *lines, f"  br label %{label}.end"]
        self._scopes[-1].lines += [*text, f"{label}.end:"]

    def usually(self, holds: Value, usual: Callable[[], Value], rare: Callable[[], Value]) -> Value:
        """The value of one of two branches, which these functions write."""
        slot = None
        for is_rare in self.branch(self.binary("xor", holds, constant(1, "i1")), rare=True):
            value = rare() if is_rare else usual()
            slot = slot or self.alloca(value.type)
            self.do(f"store {value}, {slot}")
        assert slot is not None
        return self.load(slot, value.element, value.width)

    @contextmanager
    def _scope(self, is_branch: bool) -> Iterator[list[str]]:
        self._scopes.append(_Scope(is_branch))
        yield self._scopes[-1].lines
        for text in self._scopes.pop().known:
            del self._known[text]
