"""A Llama's time for each token under `generate`: cut over several processes, and eager in one.

torchrun --standalone --nproc-per-node 2 benchmarks/sharded_generation.py
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
import transformers

import axloom

GLOBS = {"*.q_proj.weight": ("model", None), "*.up_proj.weight": ("model", None)}


def llama(width, layers):
    torch.manual_seed(0)
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2}
    sizes = {"vocab_size": 4096, "hidden_size": width, "intermediate_size": 4 * width}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, ids, tokens):
    return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)


def seconds(model, ids, tokens, threads):
    """With no `threads`, this rank only waits."""
    dist.barrier()
    start = time.perf_counter()
    if threads:
        torch.set_num_threads(threads)
        generate(model, ids, tokens)
    return (time.perf_counter() - start) / tokens


def race(engines, ids, tokens, rounds):
    times = [[seconds(m, ids, tokens, n) for m, n in engines.values()] for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*times)))
    if dist.get_rank() == 0:
        for name, median in zip(engines, medians):
            print(f"{name:28}{median * 1e3:7.2f} ms a token{median / medians[0]:7.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    ranks, is_first = dist.get_world_size(), dist.get_rank() == 0
    whole, ids = llama(settings.width, settings.layers), torch.randint(4096, (1, 16))
    mesh = axloom.Mesh(model=ranks)
    sharded = axloom.parallelize(copy.deepcopy(whole), ids, mesh=mesh, shardings=GLOBS)
    assert torch.equal(*(generate(model, ids, 8) for model in (sharded, whole)))
    engines = {
        f"axloom, {ranks} processes": (sharded, 1),
        "eager, 1 thread": (whole, 1 * is_first),
        f"eager, {ranks} threads": (whole, ranks * is_first),
    }
    race(engines, ids, settings.tokens, settings.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
