"""How far rounding moves MiniLM's embeddings of English sentences. The race's tokens are random."""

import torch
import transformers as hf
from engines import fresh_state
from model_suite import MINILM, MODELS

from axloom.cli.subjects import Code

SENTENCES = [
    "The train to Edinburgh leaves from platform four at half past nine.",
    "How do I reset my password?",
    "She whisked the eggs and folded in the flour a little at a time.",
    "Interest rates rose for the third month in a row, and house prices fell.",
    "A hash table finds a key in constant time on average.",
    "Thanks!",
    "The patient was given antibiotics and sent home after two days.",
    "Nobody in the village could remember a colder winter, or a longer one.",
]


@fresh_state()
def print_cosine(name, engines):
    tokens = hf.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    mask = tokens["attention_mask"]
    code = Code(MODELS["minilm_1x32"]()[0], (tokens["input_ids"], mask))
    want, got = ((engines[e].prepare(code)() * mask[..., None]).sum(1) for e in ("eager", name))
    cosines = torch.cosine_similarity(want, got)
    figures = f"mean {cosines.mean():.5f}; worst {cosines.min():.5f}"
    print(f"{name}: cosine with eager's embeddings of sentences: {figures}")
