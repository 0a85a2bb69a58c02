"""Hugging Face models, unchanged, at sizes that compile in a moment."""

import torch
import transformers

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
BERT_GLOBS = {"*.query.weight": ("model", None), "*.intermediate.dense.weight": ("model", None)}
LLAMA_GLOBS = {"*.q_proj.weight": ("model", None), "*.up_proj.weight": ("model", None)}
DATA_GLOBS = {"input_ids": ("data", None)}


def bert(layers=2, **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(**{**SIZES, **settings}, num_hidden_layers=layers)
    return transformers.BertModel(config).eval()


def llama(layers=2, **settings):
    torch.manual_seed(0)
    settings = {**SIZES, "num_key_value_heads": 2, **settings}
    config = transformers.LlamaConfig(**settings, num_hidden_layers=layers)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2(layers=2):
    torch.manual_seed(0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=layers, n_head=4, **ends)
    return transformers.GPT2LMHeadModel(config).eval()


def mixtral(layers=2):
    torch.manual_seed(0)
    sizes = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "num_hidden_layers": layers}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).eval()


def tokens(batch=4, length=6, seed=0):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(seed))
