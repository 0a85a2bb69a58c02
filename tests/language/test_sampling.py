"""The choice of a token, against Hugging Face's own logits processors on random logits."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

from axloom.errors import ArgumentError
from axloom.language.sampling import Sampler, candidates
from axloom.language.settings import settings_of


@functools.cache
def any_model():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=4))


def processed(given, tokens, scores, prompt, most, padding=0):
    config = hf.GenerationConfig(**{"top_k": 50 if "do_sample" in given else None, **given})
    config.max_length = most
    any_model()._prepare_special_tokens(config, True, "cpu")
    mask = {"attention_mask": (torch.arange(prompt) >= padding)[None]}
    processors = any_model()._get_logits_processor(config, prompt, device="cpu", model_kwargs=mask)
    return processors(torch.tensor(tokens)[None], torch.tensor(scores)[None])[0]


ADJUSTMENTS = [
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.7},
    *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 30)),
    {"bad_words_ids": [[2], [5], [1, 3], [0, 1, 2], [3, 2]], "eos_token_id": 2},
    {"min_length": 6, "eos_token_id": [2, 7]},
    {"min_new_tokens": 4, "eos_token_id": 2},
    {"forced_bos_token_id": 4, "begin_suppress_tokens": [1, 6]},
    {"forced_eos_token_id": [5, 3], "suppress_tokens": [3, 8]},
    {"begin_suppress_tokens": [0]},
    {"remove_invalid_values": True, "no_repeat_ngram_size": 2, "suppress_tokens": [1]},
]


@pytest.mark.parametrize("given", ADJUSTMENTS, ids=str)
@pytest.mark.parametrize(("prompt", "padding"), [(1, 0), (3, 2)])
def test_penalties_and_bans_give_the_same_bits(given, prompt, padding):
    random, most = np.random.default_rng(0), 24
    sampler = Sampler(settings_of({}, given, 10), 10, prompt, most)
    tokens = random.integers(0, 4, most)
    tokens[:padding] = 9
    for length in range(prompt, most):
        scores = random.normal(size=10).astype(np.float32)
        expected = processed(given, tokens[:length], scores, prompt, most, padding)
        sampler.adjust(scores, tokens[:length], padding)
        np.testing.assert_array_equal(scores, expected)


FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 2000, "temperature": 3.0},
    {"top_k": 0, "temperature": 0.6},
    {"top_k": 0, "top_p": 0.9},
    {"top_k": 0, "top_p": 0.0},
    {"top_k": 0, "min_p": 0.05, "temperature": 1.5},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.1, "temperature": 0.7},
    {"min_p": 1.0},
]


@pytest.mark.parametrize("given", FILTERS, ids=str)
@pytest.mark.parametrize("vocabulary", [7, 1500, 5003])
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_filters_leave_the_same_distribution(given, vocabulary, has_ties):
    random, given = np.random.default_rng(vocabulary), {**given, "do_sample": True}
    for _ in range(4):
        scores = random.normal(0, 2, vocabulary).astype(np.float32)
        scores = (scores * 2).round() / 2 if has_ties else scores
        scores[random.integers(vocabulary, size=3)] = -np.inf
        expected = processed(given, [0], scores, 1, 9).softmax(-1).numpy()
        settings = settings_of({}, given, vocabulary)
        tokens, weights = candidates(scores.copy(), scores.max(), settings)
        tokens = np.arange(vocabulary) if tokens is None else tokens
        tokens, weights = tokens[weights > 0], weights[weights > 0]
        # Which of several equal tokens top-p drops depends on PyTorch's unstable sort.
        ours, theirs = scores[tokens].argsort(), np.argsort(scores[kept := expected.nonzero()[0]])
        np.testing.assert_array_equal(scores[tokens][ours], scores[kept][theirs])
        np.testing.assert_allclose(weights[ours] / weights.sum(), expected[kept][theirs], rtol=1e-4)


@pytest.mark.parametrize("top_k", [0, 50])
def test_tokens_are_drawn_with_their_probabilities(top_k):
    tokens, odds = [0, 1023, 1024, 2499], [0.5, 0.3, 0.15, 0.05]
    scores = np.full(2500, -np.inf, np.float32)
    scores[tokens] = np.log(odds)
    sampler = Sampler(settings_of({}, {"do_sample": True, "seed": 1, "top_k": top_k}, 5), 5, 1, 9)
    drawn = [sampler.choose(scores.copy(), np.zeros(2, np.int64), 0) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(drawn)[tokens] / 4000, odds, atol=0.02)
    assert set(drawn) == set(tokens)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    ("scores", "cause"), [([1, np.nan, 2], "hold nan"), ([-np.inf] * 3, "ruled out")]
)
def test_logits_with_no_best_token_are_an_error(scores, cause, do_sample):
    sampler = Sampler(settings_of({}, {"do_sample": do_sample}, 3), 3, 1, 9)
    with pytest.raises(ArgumentError, match=cause):
        sampler.choose(np.array(scores, np.float32), np.zeros(2, np.int64), 0)
