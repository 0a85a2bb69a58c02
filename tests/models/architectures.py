"""Models, each with the keyword arguments of one call.

`FULL` holds pretrained or full-size ones. `TINY` holds the same architectures, small and with
random weights, which need no download.
"""

from itertools import pairwise

import torch
import transformers as hf
from torch import nn


class UNet(nn.Module):
    """Goes up by a transposed convolution at even levels, and by interpolation at odd ones."""

    def __init__(self, widths):
        super().__init__()
        steps = list(pairwise(widths))
        self.downs = nn.ModuleList(_block(a, b) for a, b in [(3, widths[0]), *steps])
        self.ups = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(b, a, 1))
            if level % 2
            else nn.ConvTranspose2d(b, a, 2, stride=2)
            for level, (a, b) in enumerate(steps)
        )
        self.merges = nn.ModuleList(_block(2 * a, a) for a, _ in steps)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, pixel_values):
        x, skips = self.downs[0](pixel_values), []
        for down in self.downs[1:]:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.ups[::-1], self.merges[::-1]):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return (self.head(x),)


def _block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.SiLU(),
    )


def tokens(batch, length):
    """All but the first row end in padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask}


def _decoded(batch, length):
    return {"decoder_input_ids": torch.randint(3, 90, (batch, length))}


def _images(model, batch, side):
    """With random weights and no statistics for its batch norms, a model's output fades to 0."""
    pixels = {"pixel_values": torch.randn(batch, 3, side, side)}
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(8, 3, side, side))
    return model, pixels


def pretrained(loader, name, **settings):
    return loader.from_pretrained(name, dtype=torch.float32, **settings)


def llama(width, layers, heads, vocabulary):
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=2,
    )
    return hf.LlamaForCausalLM(config)


def _convnext(**sizes):
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(layer_scale_init_value=0.5, **sizes))


def _mobilenet(**sizes):
    return hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(**sizes))


FULL = {
    "t5-small": lambda: (
        pretrained(hf.T5ForConditionalGeneration, "google-t5/t5-small"),
        tokens(2, 24) | _decoded(2, 9),
    ),
    "whisper-tiny": lambda: (
        pretrained(hf.WhisperForConditionalGeneration, "openai/whisper-tiny"),
        {"input_features": torch.randn(1, 80, 3000) / 2} | _decoded(1, 9),
    ),
    "roberta-base": lambda: (
        pretrained(hf.RobertaForMaskedLM, "FacebookAI/roberta-base"),
        tokens(2, 24),
    ),
    "dinov2-small": lambda: _images(pretrained(hf.Dinov2Model, "facebook/dinov2-small"), 1, 224),
    "llama-gqa": lambda: (llama(512, 4, 8, 8000), tokens(2, 40)),
    "convnext": lambda: _images(_convnext(), 1, 224),
    "mobilenet-v2": lambda: _images(_mobilenet(), 1, 224),
    "u-net": lambda: _images(UNet([16, 32, 64, 128]), 2, 64),
}

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_T5 = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_WHISPER = {
    **{"vocab_size": 99, "num_mel_bins": 8, "d_model": 16, "max_source_positions": 10},
    **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
}

TINY = {
    "t5": lambda: (
        hf.T5ForConditionalGeneration(hf.T5Config(**_T5)),
        tokens(2, 8) | _decoded(2, 8),
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(hf.WhisperConfig(**_WHISPER)),
        {"input_features": torch.randn(1, 8, 20)} | _decoded(1, 10),
    ),
    "roberta": lambda: (
        hf.RobertaModel(hf.RobertaConfig(vocab_size=99, intermediate_size=24, **ENCODER)),
        tokens(2, 8),
    ),
    "dinov2": lambda: _images(hf.Dinov2Model(hf.Dinov2Config(image_size=56, **ENCODER)), 1, 42),
    "llama-gqa": lambda: (llama(32, 1, 4, 99), tokens(2, 8)),
    "convnext": lambda: _images(_convnext(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1]), 1, 32),
    "u-net": lambda: _images(UNet([4, 4, 4]), 1, 8),
}
