"""Compiles a model with axloom, checks its answer against eager PyTorch, and times both.

With no argument the model is a small transformer that needs no download.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BACKEND = "axloom"
TOLERANCE = 2e-4
"""Of the largest magnitude in the answer."""

Inputs = dict[str, Any]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens) + self.positions))


def small_transformer() -> tuple[nn.Module, Inputs]:
    model = Transformer(vocabulary=1000, length=64, width=256, heads=4, layers=4)
    return model, {"tokens": torch.randint(1000, (2, 64))}


def pretrained(name: str) -> tuple[nn.Module, Inputs]:
    """A text encoder, causal language model or image model, and random inputs for it."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        raise ValueError("the demo has no inputs for an encoder-decoder model")
    # The class that the weights were saved from keeps the model's head.
    loader = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    model = loader.from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return model, {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *sides)}
    if model.main_input_name != "input_ids":
        raise ValueError(f"the demo has text and images for inputs, not {model.main_input_name}")
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, (1, 32))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return model, {**inputs, "use_cache": False} if model.can_generate() else inputs


def answer(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    output = model(**inputs)
    return output if isinstance(output, Tensor) else output[0]


def steady_times(models: list[Callable[..., Any]], inputs: Inputs) -> list[float]:
    """Each model's median seconds a call. They take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in models]
    deadline = time.perf_counter() + 2
    while len(times[0]) < 5 or time.perf_counter() < deadline:
        for model, taken in zip(models, times):
            start = time.perf_counter()
            model(**inputs)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="the name of a pretrained model on Hugging Face")
    name = parser.parse_args().model
    torch.manual_seed(0)
    try:
        model, inputs = pretrained(name) if name else small_transformer()
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        sys.exit(f"cannot load {name}: {reason}")
    model.eval()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"model       {name or 'a small transformer'} ({parameters / 1e6:.1f}M parameters)")

    expected = answer(model, inputs)
    start = time.perf_counter()
    compiled = torch.compile(model, backend=BACKEND)
    got = answer(compiled, inputs)
    print(f"compile     {time.perf_counter() - start:.1f} s, with the first call")

    if got.shape != expected.shape:
        sys.exit(f"MISMATCH: the answer has shape {got.shape}, and eager's {expected.shape}")
    difference = float((got - expected).abs().max() / expected.abs().max())
    if not difference <= TOLERANCE:  # A NaN fails too.
        sys.exit(f"MISMATCH: the answer differs from eager's by {difference:.1e} of its range")
    print(f"answer      agrees with eager to {difference:.1e} of its range")

    eager_time, compiled_time = steady_times([model, compiled], inputs)
    print(f"eager       {eager_time * 1e3:.2f} ms")
    print(f"{BACKEND:12}{compiled_time * 1e3:.2f} ms ({eager_time / compiled_time:.2f}x)")


if __name__ == "__main__":
    main()
