"""Keeps the state of finished calls, so that a conversation's next turn feeds only what is new."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from axloom import costs
from axloom.language.sampling import Tokens
from axloom.language.steps import Sequences


@dataclass(eq=False)
class Conversation:
    sequences: Sequences
    tokens: Tokens
    """The prompt and the reply. All but the last have been fed."""
    prompt: int
    """The length of the prompt."""

    def shared_with(self, prompt: Tokens, is_chat: bool) -> int:
        """How many of the prompt's tokens need not be fed. A prompt that is not a chat must go on
        into the reply: a benchmark that repeats its prompt means to time it."""
        length = min(len(prompt), len(self.tokens))
        (different,) = (prompt[:length] != self.tokens[:length]).nonzero()
        same = int(different[0]) if len(different) else length
        if not is_chat and same <= self.prompt:
            return 0
        return min(same, self.sequences.length, len(prompt) - 1)


class Conversations:
    """Each call takes one state out and puts one back, so no two threads share one, and there are
    never more than have been in use at once. Each change is one atomic step on a list."""

    def __init__(self) -> None:
        self._idle: list[Conversation] = []
        """The oldest first."""

    def take(self, prompt: Tokens, is_chat: bool) -> Sequences | None:
        """A state that has been fed the start of `prompt`. If none has, the oldest is dropped."""
        shares = [(each.shared_with(prompt, is_chat), each) for each in self._idle.copy()]
        for shared, each in sorted(shares, key=lambda pair: -pair[0]):
            with contextlib.suppress(ValueError):  # Another thread has taken it.
                self._idle.remove(each)
                is_whole = shared == each.sequences.length
                fits = shared and (is_whole or each.sequences.crop(shared))
                return each.sequences if fits else None
        return None

    def keep(self, conversation: Conversation) -> None:
        self._idle.append(conversation)
        del self._idle[: -costs.KEPT_CONVERSATIONS]
