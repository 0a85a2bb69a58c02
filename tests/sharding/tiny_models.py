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


def other_experts(kind):
    """One layer, with eight experts of which each token goes to two."""
    torch.manual_seed(0)
    sizes = {**SIZES, "num_hidden_layers": 1, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    narrow, ranks = {"moe_intermediate_size": 16}, {"q_lora_rank": 16, "kv_lora_rank": 16}
    heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    routing = {"n_routed_experts": 8, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1}
    sizes |= {
        "qwen3_moe": {"num_experts": 8, "head_dim": 8, **narrow},
        "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
        "deepseek_v3": {**narrow, **ranks, **heads, **routing},
    }[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(batch=4, length=6, seed=0):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(seed))
