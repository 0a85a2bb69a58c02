"""Tiny versions of what `check_models.py` runs."""

import copy

import pytest
import torch
import transformers as hf
from architectures import ENCODER, TINY, llama
from model_runs import errors, generated, labelled_batches, losses

import axloom

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.parametrize("name", TINY)
@pytest.mark.slow_when(name=["whisper"])
def test_a_model_compiles_whole_and_is_as_accurate_as_eager(name):
    ours, eagers = errors(*TINY[name]())
    assert ours <= 4 * eagers


def test_generation_with_the_default_cache():
    prompt = {"input_ids": torch.randint(3, 99, (1, 5))}
    expected, actual, compilations = generated(llama(32, 1, 4, 99), prompt, 8, "default")
    assert torch.equal(actual, expected) and compilations <= 3


def test_generation_updates_a_static_cache_in_place():
    model = llama(256, 1, 4, 99).eval()
    caches = [hf.StaticCache(model.config, max_cache_len=1 << 14) for _ in range(2)]
    versions, token = (model, torch.compile(model, backend="axloom")), torch.tensor([[7]])
    for cache in caches:
        model(torch.tensor([[3, 4, 5]]), past_key_values=cache)
    for _ in range(3):
        expected, actual = (v(token, past_key_values=c).logits for v, c in zip(versions, caches))
        torch.testing.assert_close(actual, expected)
    eagers, ours = (cache.layers[0] for cache in caches)
    torch.testing.assert_close((ours.keys, ours.values), (eagers.keys, eagers.values))
    report = axloom.explain(lambda: model(token, past_key_values=caches[1]).logits, strict=True)
    assert sum(kernel.bytes_written for kernel in report.kernels) < ours.keys.nbytes / 8


def test_fine_tuning_follows_eagers_loss():
    sizes = {"vocab_size": 400, "intermediate_size": 24, **ENCODER}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(problem_type="single_label_classification", **sizes, **dropouts)
    model, batches = hf.BertForSequenceClassification(config), labelled_batches(30, 8, 8, 400)
    with torch.enable_grad():
        expected, actual = (losses(copy.deepcopy(model), batches, c, 1e-2) for c in (False, True))
    assert expected[-1] < expected[0] / 2
    assert actual == pytest.approx(expected, abs=1e-3)
