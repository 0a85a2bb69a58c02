"""The loop of one call of `generate`: feed the model, choose each row's token, see which end."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import numpy as np

from axloom.errors import ArgumentError
from axloom.language.prompts import Mask, check_fits
from axloom.language.sampling import Sampler, Tokens
from axloom.language.settings import Settings
from axloom.language.steps import Sequences, Steps
from axloom.language.text import Text


class Decoding:
    def __init__(
        self,
        steps: Steps,
        text: Text,
        sequences: Sequences,
        ids: Tokens,
        mask: Mask,
        settings: Settings,
        most: int,
    ) -> None:
        """`sequences` may have been fed the start of `ids`. Rows end at the length `most`."""
        self.sequences, self.settings, self.most = sequences, settings, most
        self.prompt = self.length = ids.shape[1]
        self.live = list(range(len(ids)))
        """The rows that have not met an end token or a stop string."""
        self.lengths = [self.prompt] * len(ids)
        """Of each row, without the padding that follows its end."""
        self._tokens, self._mask, self._text = ids, mask, text
        self._context = steps.context or math.inf
        self._sampler = Sampler(settings, steps.vocabulary, self.prompt, most)
        pads = [] if settings.pad_token_id is None else [settings.pad_token_id]
        if not (pads := [*pads, *settings.eos_token_id]) and settings.stop_strings and len(ids) > 1:
            raise ArgumentError("with stop_strings, a batch needs a pad_token_id")
        self.pad = pads[0] if pads else 0
        check_fits(self.prompt, self._context)
        if self.prompt >= most:
            raise ArgumentError(
                f"the prompt has {self.prompt:,} tokens, and max_length is {most:,}, which counts "
                "them too. Pass max_new_tokens."
            )
        shortest = min(self._sampler.least, most) if settings.eos_token_id else most
        if not settings.stop_strings and settings.max_time is None:
            self._check_room(shortest)

    @property
    def tokens(self) -> Tokens:
        return self._tokens[:, : self.length]

    def __iter__(self) -> Iterator[list[int]]:
        """Adds a column to `tokens`, and gives the rows that got a token in it."""
        settings, sequences, choose = self.settings, self.sequences, self._sampler.choose
        deadline = math.inf if settings.max_time is None else time.monotonic() + settings.max_time
        padding = self._mask.argmax(axis=1).tolist()
        fed, last = sequences.length, np.zeros((len(padding), 1), np.int64)
        sequences.longest = self.most
        logits = sequences.extend(self._tokens[:, fed:], self._mask[:, fed:])
        while True:
            length, rows, going_on = self.length, self.live, []
            if length == self._tokens.shape[1]:
                room = np.full((len(last), min(length + 64, self.most - length)), self.pad)
                self._tokens = np.concatenate([self._tokens, room], axis=1)
            for row in rows:
                tokens = self._tokens[row]
                token = choose(logits[row], tokens[:length], padding[row])
                tokens[length] = last[row, 0] = token
                self.lengths[row] = length + 1
                is_stopped = settings.stop_strings and self._stops(
                    tokens[padding[row] : length + 1]
                )
                if not (is_stopped or token in settings.eos_token_id):
                    going_on.append(row)
            self.length, self.live = length + 1, going_on
            yield rows
            if not going_on or self.length == self.most or time.monotonic() > deadline:
                return
            self._check_room(self.length + 1)
            # A row that has ended is fed its last token again: its pad may be no token at all.
            logits = sequences.extend(last)

    def _stops(self, tokens: Tokens) -> bool:
        """Whether a stop string ends in the last token. A token holds at least one byte."""
        strings = self.settings.stop_strings
        tail = tokens[-4 * max(map(len, strings)) - 1 :].tolist()
        before = self._text.decode(tail[:-1], False).rstrip("\N{REPLACEMENT CHARACTER}")
        whole = self._text.decode(tail, False)
        return any(each in whole[max(len(before) - len(each) + 1, 0) :] for each in strings)

    def _check_room(self, length: int) -> None:
        """The last token is never fed, so it needs no place in the context."""
        if length - 1 > self._context:
            raise ArgumentError(
                f"the reply runs past the model's context of {self._context:,} tokens, of which "
                f"the prompt takes {self.prompt:,}. Pass max_new_tokens="
                f"{self._context + 1 - self.prompt} or fewer, or shorten the prompt."
            )
