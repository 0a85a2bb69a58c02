"""Small generating models with their files, each exported once for all the tests."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers as hf
from tiny_tokenizers import tiny_tokenizer

import axloom
from axloom.shipping import container

CONTEXT, VOCABULARY = 160, 320
_FOLDER = tempfile.TemporaryDirectory()
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _decoder():
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": CONTEXT}
    config = hf.GPT2Config(**sizes, **_TOKENS, initializer_range=0.5, tie_word_embeddings=False)
    return hf.GPT2LMHeadModel(config), ()


def _translator():
    sizes = {"num_layers": 1, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2}
    config = hf.T5Config(**sizes, **_TOKENS, decoder_start_token_id=0, initializer_factor=3.0)
    return hf.T5ForConditionalGeneration(config), ()


def _transcriber():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sides.items()}
    sizes |= {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 24}
    config = hf.WhisperConfig(
        **sizes, **_TOKENS, d_model=16, decoder_start_token_id=3, init_std=1.0
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **{"pad_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3, "max_length": 24},
        lang_to_id={"<|en|>": 310, "<|fr|>": 311, "<|de|>": 312},
        task_to_id={"translate": 313, "transcribe": 314},
        no_timestamps_token_id=315,
        forced_decoder_ids=[[1, None], [2, 314]],
        suppress_tokens=[*range(100, 150), *range(316, 320)],
        begin_suppress_tokens=list(range(2, 60)),
        is_multilingual=True,
    )
    return model, (torch.ones(1, 4, 12),)


@functools.cache
def exported(kind):
    """The eager model and its file. `kind` is "decoder", "translator" or "transcriber"."""
    torch.manual_seed(0)
    model, examples = globals()[f"_{kind}"]()
    model.name_or_path = folder = Path(_FOLDER.name, kind).as_posix()
    tiny_tokenizer().save_pretrained(folder)
    axloom.export(model.eval(), *examples, path=(path := Path(folder, "m.axloom")), generate=True)
    return model, path


def with_documents(kind, path, **documents):
    """A copy of that file, with other documents. `None` takes one out."""
    contents = container.read(exported(kind)[1])
    kept = {k: v for k, v in (contents.documents | documents).items() if v is not None}
    path.write_bytes(container.to_bytes(replace(contents, documents=kept)))
    return path
