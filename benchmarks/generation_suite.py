"""Generation, where each engine needs a model of its own.

A workload is called with a function that compiles, and returns a function for one timed call.
"""

import copy

import torch
import transformers as hf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


def generation(name, cache):
    """Greedy, after a short prompt."""
    original = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = hf.AutoTokenizer.from_pretrained(name)("The printing press", return_tensors="pt")
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

    def prepare(compiled):
        model = copy.deepcopy(original)
        model.forward = compiled(model.forward)
        return lambda: model.generate(**prompt, **settings, cache_implementation=cache)

    prepare.bytes_read = NEW_TOKENS * sum(weight.nbytes for weight in original.parameters())
    return prepare


GENERATION = {
    "smollm2_32_tokens": lambda: (generation(SMOLLM2, None), ()),
    "smollm2_32_tokens_static": lambda: (generation(SMOLLM2, "static"), ()),
}
