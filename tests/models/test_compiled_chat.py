"""The manual's recipe for Hugging Face's `generate`."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from model_runs import CountingBackend

pytestmark = pytest.mark.usefixtures("fresh_torch")

SIZES = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, **HEADS),
    "gpt2": hf.GPT2Config(vocab_size=99, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5),
    "mistral": hf.MistralConfig(**SIZES, **HEADS, sliding_window=4096),
}


def follow_the_recipe(model, backend):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    recipe = re.search(r"^config = CompileConfig.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    # `generate` copies its config, which would make a new back end of anything but a function.
    names = {"model": model, "backend": lambda *a: backend(*a), "CompileConfig": hf.CompileConfig}
    exec(recipe.replace('"axloom"', "backend"), names | {"torch": torch})


@pytest.mark.parametrize(("name", "has_batches"), [("gpt2", False), *((n, True) for n in CONFIGS)])
@pytest.mark.slow_when(has_batches=[True])
def test_a_whole_chat_compiles_once_and_batches_twice(name, has_batches):
    def words(batch, length):
        return torch.randint(3, 99, (batch, length))

    def reply(ids, count, padding=0):
        mask = torch.ones_like(ids)
        mask[1:, :padding] = 0
        settings = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        got, wanted = (m.generate(ids, attention_mask=mask, **settings) for m in (model, eager))
        assert torch.equal(got, wanted)
        return got

    eager = hf.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
    follow_the_recipe(model := copy.deepcopy(eager), backend := CountingBackend())
    history = words(1, 0)
    for length, count in [(2, 3), (1, 4), (9, 2), (30, 6), (300, 5)]:
        history = reply(torch.cat([history, words(1, length)], 1), count)
    reply(words(1, 1), 4)
    assert backend.compilations == 1
    if has_batches:
        for batch, length, padding in [(2, 7, 3), (4, 1, 0), (3, 400, 20), (1, 450, 0)]:
            reply(words(batch, length), 4, padding)
        assert backend.compilations <= 3
