"""Chooses a row's next token from its logits, as Hugging Face's logits processors would.

A token of a small model takes about a millisecond, and sorting a vocabulary takes longer. So the
filters work on a shrinking list of candidates, and the penalties touch only the tokens they name.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from axloom.errors import ArgumentError
from axloom.language.settings import Settings

Tokens: TypeAlias = NDArray[np.int64]
Scores: TypeAlias = NDArray[np.float32]

_COLUMNS = 1024
"""Enough that few of the top tokens share a column, and that NumPy's loops are long."""


class Sampler:
    def __init__(self, settings: Settings, vocabulary: int, prompt: int, most: int) -> None:
        """`prompt` is the length of the prompt, and `most` the length at which rows end."""

        def known(tokens: Iterable[int]) -> Tokens:
            return np.array([each for each in tokens if 0 <= each < vocabulary], np.int64)

        self._settings, self._most = settings, most
        self._random = random.Random(settings.seed)
        new = settings.min_new_tokens
        self.least = settings.min_length if new is None else prompt + new
        """The length below which no end token is chosen."""
        self._begin = prompt + (prompt == 1 and settings.forced_bos_token_id is not None)
        self._ends = known(settings.eos_token_id)
        self._suppressed = known(settings.suppress_tokens)
        self._suppressed_first = known(settings.begin_suppress_tokens)
        self._bad_after: dict[tuple[int, ...], list[int]] = {}
        for *before, last in settings.bad_words_ids:
            if 0 <= last < vocabulary and (before or last not in settings.eos_token_id):
                self._bad_after.setdefault(tuple(before), []).append(last)
        self._bad_lengths = set(map(len, self._bad_after))

    def choose(self, scores: Scores, tokens: Tokens, padding: int) -> int:
        """`tokens` is the row so far, which begins with `padding` pads. Overwrites `scores`."""
        self.adjust(scores, tokens, padding)
        best = int(scores.argmax())  # The first NaN, if there is one.
        top = float(scores[best])
        if not top > -math.inf or (top == math.inf and self._settings.do_sample):
            cause = "every token is ruled out" if top < 0 else f"the logits hold {top}"
            raise ArgumentError(f"no token can be chosen for position {len(tokens)}: {cause}")
        if not self._settings.do_sample:
            return best
        chosen, weights = candidates(scores, top, self._settings)
        return self._draw(weights) if chosen is None else int(chosen[self._draw(weights)])

    def _draw(self, weights: Scores) -> int:
        """A running sum is slow, so among many a block is drawn first."""
        start = 0
        if len(weights) > _COLUMNS:
            blocks = np.add.reduceat(weights, np.arange(0, len(weights), _COLUMNS))
            start = self._draw(blocks) * _COLUMNS
        bounds = weights[start : start + _COLUMNS].cumsum(dtype=np.float64)
        return start + int(bounds.searchsorted(self._random.random() * bounds[-1], "right"))

    def adjust(self, scores: Scores, tokens: Tokens, padding: int) -> None:
        """The penalties and bans, in Hugging Face's order."""
        settings, length = self._settings, len(tokens)
        if (penalty := settings.repetition_penalty) != 1:
            seen = scores[tokens[padding:]]
            scores[tokens[padding:]] = np.where(seen < 0, seen * penalty, seen / penalty)
        if 0 < settings.no_repeat_ngram_size <= length:
            scores[_followers(tokens, settings.no_repeat_ngram_size - 1)] = -math.inf
        for size in self._bad_lengths:
            if size <= length:
                scores[self._bad_after.get(tuple(tokens[length - size :].tolist()), [])] = -math.inf
        if length < self.least:
            scores[self._ends] = -math.inf
        if length == 1 and settings.forced_bos_token_id is not None:
            _force(scores, [settings.forced_bos_token_id])
        if length == self._most - 1 and settings.forced_eos_token_id:
            _force(scores, list(settings.forced_eos_token_id))
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if settings.suppress_tokens:
            scores[self._suppressed] = -math.inf
        if length == self._begin:
            scores[self._suppressed_first] = -math.inf


def _force(scores: Scores, tokens: list[int]) -> None:
    scores.fill(-math.inf)
    scores[tokens] = 0


def _followers(tokens: Tokens, size: int) -> Tokens:
    """The tokens that have come after an earlier copy of the last `size` tokens."""
    count = len(tokens) - size
    matches = np.ones(count, bool)
    for k in range(size):
        matches &= tokens[k : k + count] == tokens[count + k]
    return tokens[size:][matches]


def candidates(scores: Scores, top: float, settings: Settings) -> tuple[Tokens | None, Scores]:
    """The tokens that top-k, top-p and min-p leave, or None for all, and their odds against the
    best token."""
    tokens = _top_k(scores, settings.top_k) if 0 < settings.top_k < len(scores) else None
    weights = scores if tokens is None else scores[tokens]
    with np.errstate(over="ignore", under="ignore"):
        weights -= np.float32(top)
        weights /= np.float32(settings.temperature)
        np.exp(weights, out=weights)
    if settings.top_p < 1:
        kept = _top_p(weights, settings.top_p)
        kept = kept.compress(weights[kept] >= settings.min_p)
    elif settings.min_p:
        (kept,) = (weights >= settings.min_p).nonzero()
    else:
        return tokens, weights
    return kept if tokens is None else tokens[kept], weights[kept]


def _top_k(scores: Scores, k: int) -> Tokens:
    """Those no lower than the k-th highest. With the scores laid out as a table, k columns have
    a maximum that reaches the k-th highest maximum, so no score below that can be among them."""
    rows, bound = len(scores) // _COLUMNS, -math.inf
    if rows and k <= _COLUMNS:
        maxima = scores[: rows * _COLUMNS].reshape(rows, _COLUMNS).max(axis=0)
        bound = np.partition(maxima, -k)[-k]
    (near,) = (scores >= bound).nonzero()
    values = scores[near]
    return near.compress(values >= np.partition(values, -k)[-k])


def _top_p(weights: Scores, p: float) -> Tokens:
    """Drops the least likely tokens for as long as they add up to at most 1 - p. Those below an
    equal share of that are sure to go, so only the rest are sorted."""
    spare = (1 - p) * float(weights.sum())
    is_near = weights >= min(spare / len(weights), 1)
    (near,) = is_near.nonzero()
    spare -= float((weights * ~is_near).sum())
    values = weights[near]
    rising = np.sort(values)
    dropped = min(int(rising.cumsum(dtype=np.float64).searchsorted(spare, "right")), len(near) - 1)
    is_kept = values >= rising[dropped]
    # The cut may fall among equals, of which any may go.
    (equal,) = (values == rising[dropped]).nonzero()
    is_kept[equal[: dropped - rising.searchsorted(rising[dropped])]] = False
    return near.compress(is_kept)
