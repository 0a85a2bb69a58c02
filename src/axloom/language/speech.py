"""The start tokens and the result of a model that transcribes speech, such as Whisper.

A generation config is such a model's if it has the key `return_timestamps`.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from axloom.errors import ArgumentError
from axloom.language.sampling import Tokens
from axloom.language.steps import Sequences
from axloom.shipping import fields

_TABLES = "lang_to_id", "task_to_id", "language_codes", "no_timestamps_token_id"
CHOICES = "language", "task", "is_multilingual", "forced_decoder_ids"
"""The settings that choose the start tokens."""


class Speech:
    def __init__(self, config: dict[str, Any], vocabulary: int) -> None:
        """Takes its own keys out of `config`."""

        def tokens_in(table: Any) -> dict[str, int]:
            named = fields.typed(table, dict).items()
            return {fields.text(k): fields.integer(v, 0, vocabulary - 1) for k, v in named}

        languages, tasks, codes, plain = (config.pop(name, {}) for name in _TABLES)
        self._languages, self._tasks = tokens_in(languages), tokens_in(tasks)
        self._codes = {k: fields.text(v) for k, v in fields.typed(codes, dict).items()}
        self._no_timestamps = None if plain == {} else fields.integer(plain, 0, vocabulary - 1)
        self._defaults = {name: config.pop(name, None) for name in CHOICES}

    def start_tokens(
        self, first: Tokens, sequences: Sequences, choices: Mapping[str, Any]
    ) -> list[list[Any]]:
        """Each row's first token, then its language, its task, and that it has no timestamps.
        To detect the language, `first` is fed to `sequences`."""
        language, task, is_multilingual, forced = (self._defaults | dict(choices)).values()
        after: list[Any] = []
        if language is None and task is None:
            after = _forced_tokens(forced or [])
        elif is_multilingual is False or not self._languages:
            raise ArgumentError("the model is not multilingual, so it takes no language or task")
        else:
            task = "transcribe" if task is None else task
            if not (isinstance(task, str) and task in self._tasks):
                raise ArgumentError(f"task is {reprlib.repr(task)}, not one of {list(self._tasks)}")
            after = [None, self._tasks[task]]
        if self._no_timestamps is not None and after[-1:] != [self._no_timestamps]:
            after = [*(after or [None]), self._no_timestamps]
        spoken, *rest = after or [None]
        if language is not None:
            languages = self._named(language, len(first))
        elif spoken is None and self._languages:
            known = np.array(sorted(self._languages.values()))
            languages = known[sequences.extend(first)[:, known].argmax(axis=1)].tolist()
        else:
            languages = [spoken] * len(first)
        rows = zip(first[:, 0].tolist(), languages)
        return [[token for token in (*row, *rest) if token is not None] for row in rows]

    def transcripts(self, rows: list[Tokens], ends: tuple[int, ...], pad: int) -> Tokens:
        """From each row's new tokens. Hugging Face leaves out the start and end tokens."""
        rows = [row[:-1] if row[-1] in ends else row for row in rows]
        result = np.full((len(rows), max(map(len, rows))), pad, np.int64)
        for place, row in zip(result, rows):
            place[: len(row)] = row
            if self._no_timestamps is not None:
                is_timestamp = row > self._no_timestamps
                if (is_timestamp[1:] & is_timestamp[:-1]).any():
                    raise ArgumentError(
                        "the model cut the audio into segments by timestamps, which axloom does "
                        "not support. Add the timestamps' ids to suppress_tokens."
                    )
        return result

    def _named(self, language: Any, batch: int) -> list[int]:
        """One name for all rows, or one for each."""
        names = language if isinstance(language, list | tuple) else [language] * batch
        if len(names) != batch:
            raise ArgumentError(f"language has {len(names)} entries, for a batch of {batch}")
        tokens = []
        for name in names:
            key = name.lower() if isinstance(name, str) else ""
            key = key if key in self._languages else f"<|{self._codes.get(key, key)}|>"
            if key not in self._languages:
                known = ", ".join(each.strip("<|>") for each in self._languages)
                raise ArgumentError(f"language is {reprlib.repr(name)}, not one of {known}")
            tokens.append(self._languages[key])
        return tokens


def _forced_tokens(forced: Any) -> list[Any]:
    """`[[1, None], [2, 50359]]` forces the task, and leaves the language open."""
    try:
        places, tokens = [place for place, _ in forced], [token for _, token in forced]
    except (TypeError, ValueError):
        places, tokens = [None], []
    if places != list(range(1, len(tokens) + 1)):
        raise ArgumentError(
            f"forced_decoder_ids is {reprlib.repr(forced)}, but must be pairs of a position and a "
            "token, for the positions 1, 2 and so on"
        )
    return tokens
