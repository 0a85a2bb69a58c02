"""Chat templates, with the names and the results that Hugging Face gives them."""

from __future__ import annotations

import dataclasses
import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import numpy as np

from axloom.errors import ArgumentError, AxloomError, ModelFileError
from axloom.language.sandbox import Sandbox

_REASONING = ("reasoning_content", "thinking", "reasoning")
_LONGEST_COMPLAINT = 500


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._sandbox = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        self._sandbox.add_filter("tojson", _tojson)
        self._sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        self._special_tokens = special_tokens
        try:
            self._template = self._sandbox.compiled(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
            raise ModelFileError(f"the chat template is not valid: {_shown(error)}") from None

    def render(
        self, messages: Any, variables: Mapping[str, Any], edit: Callable[[str], str] = str
    ) -> str:
        """`edit` is applied to each of the caller's strings."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ArgumentError(f"a chat is a list of messages, not {reprlib.repr(messages)}")
        chat = [_message(_plain(message, edit)) for message in messages]
        given = {**self._special_tokens, **self._defaults, **_plain(variables, edit)}
        try:
            return self._sandbox.rendered(self._template, given | {"messages": chat}, len(chat))
        except AxloomError:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise ModelFileError(f"the chat template is not safe: {_shown(error)}") from None
        except Exception as error:
            problem = f"{type(error).__name__}: {_shown(error)}"
            raise ArgumentError(f"the chat template fails on these messages: {problem}") from None


def _message(given: Any) -> dict[str, Any]:
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise ArgumentError(
            f'a message is like {{"role": "user", "content": "Hello"}}, not {reprlib.repr(given)}'
        )
    message = {key: value for key, value in given.items() if value is not None}
    if len(message) == 1:
        raise ArgumentError(f"the message {reprlib.repr(given)} has no content")
    for key in _REASONING:  # Templates differ in which of these they read.
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _plain(value: Any, edit: Callable[[str], str]) -> Any:
    """A copy in JSON's types. A template could call the methods of any other object."""
    match value:
        case None | bool():
            return value
        case str():
            return edit(str.__str__(value))
        case np.generic():
            return _plain(value.item(), edit)
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case Mapping():
            return {_plain(key, str): _plain(item, edit) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, edit) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), edit)
    if callable(dump := getattr(value, "model_dump", None)):
        return _plain(dump(), edit)
    raise ArgumentError(f"a chat holds text, numbers, lists and dicts, not {reprlib.repr(value)}")


def _shown(text: object) -> str:
    """A stranger's text, made safe for a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:_LONGEST_COMPLAINT])


def _refuse(message: object) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {_shown(message)}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)
