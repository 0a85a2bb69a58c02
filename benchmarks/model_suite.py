"""Pretrained models from Hugging Face, unchanged. Each builder returns ``(module, arguments)``."""

import torch
import transformers as hf


class Output(torch.nn.Module):
    """Calls a model with named inputs and returns its first output."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.fixed)[0]


def text(loader, name, batch, length, **fixed):
    model = loader.from_pretrained(name, dtype=torch.float32)
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length * 3 // 4 :] = 0
    module = Output(model, ("input_ids", "attention_mask"), **fixed).eval()
    return module, (torch.randint(1000, 20000, (batch, length)), mask)


def image(loader, name, batch, side=224):
    model = loader.from_pretrained(name, dtype=torch.float32)
    return Output(model, ("pixel_values",)).eval(), (torch.randn(batch, 3, side, side),)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "minilm_1x32": lambda: text(hf.AutoModel, MINILM, 1, 32),
    "minilm_16x128": lambda: text(hf.AutoModel, MINILM, 16, 128),
    "bert_1x128": lambda: text(hf.AutoModel, "google-bert/bert-base-uncased", 1, 128),
    "distilgpt2_1x64": lambda: text(
        hf.AutoModelForCausalLM, "distilbert/distilgpt2", 1, 64, use_cache=False
    ),
    "smollm2_1x32": lambda: text(
        hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 32, use_cache=False
    ),
    "vit_1x224": lambda: image(
        hf.AutoModelForImageClassification, "google/vit-base-patch16-224", 1
    ),
    "resnet50_1x224": lambda: image(hf.AutoModelForImageClassification, "microsoft/resnet-50", 1),
}
