"""Training and generation, where each engine needs a model of its own.

A workload is called with a function that compiles, and returns a function for one timed call.
"""

import copy

import torch
import transformers as hf
from model_suite import MINILM

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


def training(batch, length, autocast=False):
    """One step of AdamW. The loss that is checked is the third, so it depends on the gradients."""
    original = hf.AutoModelForSequenceClassification.from_pretrained(
        MINILM,
        dtype=torch.float32,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        problem_type="single_label_classification",
    ).train()
    ids, labels = torch.randint(1000, 20000, (batch, length)), torch.randint(2, (batch,))

    def prepare(compiled):
        model = copy.deepcopy(original)
        optimiser = torch.optim.AdamW(model.parameters(), 2e-5)
        forward, update = compiled(model), compiled(optimiser.step)

        @torch.enable_grad()
        def step():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = forward(input_ids=ids, labels=labels).loss
            loss.backward()
            update()
            optimiser.zero_grad()
            return loss.detach().bfloat16() if autocast else loss.detach()  # It sets the tolerance.

        step(), step()
        return step

    return prepare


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


LOOPS = {
    "minilm_training_16x128": lambda: (training(16, 128), ()),
    "minilm_autocast_16x128": lambda: (training(16, 128, autocast=True), ()),
    "smollm2_32_tokens": lambda: (generation(SMOLLM2, None), ()),
    "smollm2_32_tokens_static": lambda: (generation(SMOLLM2, "static"), ()),
}
