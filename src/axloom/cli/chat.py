"""`axloom chat`: each line of input is a message, and the reply is printed as it is made."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from axloom import api
from axloom.cli import CommandError, UsageError, one_line
from axloom.errors import ArgumentError
from axloom.language.generation import Call, LanguageModel, parts_of
from axloom.language.settings import settings_of
from axloom.progress import progress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Every control character but tab and newline."""
_FOR_SAMPLING = "temperature", "top_k", "top_p", "min_p"


def chat(given: Namespace) -> None:
    conversation, is_typed = _Chat(given), sys.stdin.isatty()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if is_typed:
        conversation.get_ready()
        _note("Ctrl-C stops a reply, and Ctrl-D ends the chat")
    for line in filter(str.strip, _typed_lines() if is_typed else sys.stdin):
        try:
            conversation.answer(line.rstrip("\r\n"))
        except KeyboardInterrupt:
            print(flush=True)
            _note("the reply was stopped")
        except ArgumentError as error:
            if not is_typed:
                raise
            _note(f"error: {one_line(error)}")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` its editing keys.
    with contextlib.suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


class _Chat:
    def __init__(self, given: Namespace) -> None:
        model = api.load(given.file)
        if not isinstance(model, LanguageModel):
            raise CommandError(f"{given.file} does not generate text: export it with --generate")
        self._model, (steps, self._text, config) = model, parts_of(model)
        if steps.encoder_inputs[:1] not in ([], ["input_ids"]):
            raise CommandError(f"{given.file} takes {steps.encoder_inputs[0]}, not text")
        if not self._text.has_tokenizer:
            raise CommandError(f"{given.file} has no tokenizer, so it takes only token ids")
        if not self._text.has_chat_template:
            if given.system is not None:
                raise UsageError(f"{given.file} has no chat template, so it takes no --system")
            _note(f"{given.file} has no chat template, so each line is a prompt by itself")
        self._context = None if steps.encoder else steps.context
        self._system = [] if given.system is None else [{"role": "system", "content": given.system}]
        self._turns: list[dict[str, str]] = []
        self._settings, self._most = _settings_from(given), given.max_new_tokens
        try:
            settings_of(config, {**self._settings, "max_new_tokens": self._most}, steps.vocabulary)
        except ArgumentError as error:
            raise UsageError(str(error)) from None

    def get_ready(self) -> None:
        """The plans are compiled, and the tokenizer is read, before the user waits for a reply."""
        with progress("compiling"), contextlib.suppress(ArgumentError):
            self._model.generate("Hello there", **self._settings, max_new_tokens=1)

    def answer(self, line: str) -> None:
        turns, pieces = [*self._turns, {"role": "user", "content": line}], []
        if self._text.has_chat_template:
            turns, length = self._fitted(turns)
        else:
            length = len(self._text.encode(line))
        most = self._most
        if self._context and 0 < self._context + 1 - length < most:
            most = self._context + 1 - length
        prompt = self._system + turns if self._text.has_chat_template else line
        call = Call(self._model, prompt, {**self._settings, "max_new_tokens": most})
        try:
            with contextlib.closing(call.pieces()) as reply:
                for piece in reply:
                    pieces.append(piece)
                    print(harmless(piece), end="", flush=True)
        finally:
            self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
        print(flush=True)
        if call.decoding.live:
            cause = f"--max-new-tokens {most}" if most == self._most else "the end of the context"
            _note(f"the reply was cut by {cause}")

    def _fitted(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], int]:
        """The turns that leave room for a reply, and their tokens. Forgetting one changes the
        prefix, so that all is fed again: enough are dropped that it seldom happens."""
        length, first = len(self._text.encode_chat(self._system + turns)), 0
        if self._context and length + min(self._most, self._context // 4) > self._context:
            while length > self._context // 2 and first + 1 < len(turns):
                first += 2
                length = len(self._text.encode_chat(self._system + turns[first:]))
            if first and length <= self._context:
                _note(f"the context is full, so the oldest {first} messages are forgotten")
        return turns[first:], length


def _settings_from(given: Namespace) -> dict[str, Any]:
    """A flag for sampling turns it on, and a temperature of 0 turns it off."""
    names = *_FOR_SAMPLING, "repetition_penalty", "seed", "num_beams"
    settings = {name: getattr(given, name) for name in names if getattr(given, name) is not None}
    if settings.keys() & {*_FOR_SAMPLING}:
        settings["do_sample"] = given.temperature != 0
    return settings | {"num_return_sequences": 1}


def harmless(text: str) -> str:
    """A model must not move the cursor or talk to the terminal, so such characters are spelled."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _note(words: str) -> None:
    print(harmless(f"axloom: {words}"), file=sys.stderr, flush=True)
