"""Whether plans run in the order of their predicted times, on real processes.

torchrun --standalone --nproc-per-node 2 benchmarks/predicted_order.py
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
import transformers

import axloom

ROWS = ("m", None)
PLANS = {
    "replicated": {"shardings": {}},
    "data parallel": {"shardings": {"input_ids": ROWS}},
    "FSDP": {"shardings": {"input_ids": ROWS}, "fsdp": "m"},
    "tensor parallel": {"shardings": {"*.q_proj.weight": ROWS, "*.up_proj.weight": ROWS}},
    "auto": {"shardings": "auto"},
}
CASES = {
    "serving 2x4": (2, 4, False, ("tensor parallel", "data parallel", "FSDP", "auto")),
    "serving 8x128": (8, 128, False, ("replicated", "tensor parallel", "data parallel", "auto")),
    "training 2x16": (2, 16, True, ("replicated", "tensor parallel", "FSDP", "auto")),
}
"""Batch, tokens, whether there is a backward pass, and the plans."""


def llama(layers):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8192, "hidden_size": 768, "intermediate_size": 2048}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def seconds(model, ids):
    """Until the slowest rank has its result."""
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    loss = model(ids, labels=ids).loss
    if loss.requires_grad:
        loss.backward()
    took = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def prepared(whole, ids, name):
    """The predicted seconds, and the model after its first call."""
    mesh = axloom.Mesh(m=dist.get_world_size())
    settings = {"mesh": mesh, "kwargs": {"labels": ids}, **PLANS[name]}
    plan = axloom.plan(whole, ids, backward=torch.is_grad_enabled(), **settings)
    model = axloom.parallelize(copy.deepcopy(whole), ids, **settings)
    torch.testing.assert_close(model(ids, labels=ids).loss, whole(ids, labels=ids).loss)
    seconds(model, ids)
    return plan.predicted.seconds, model


def race(case, plans, ids, rounds):
    times = [[seconds(model, ids) for _, model in plans.values()] for _ in range(rounds)]
    measured = dict(zip(plans, map(statistics.median, zip(*times))))
    by_hand = [name for name in plans if name != "auto"]
    agrees = sorted(by_hand, key=measured.get) == sorted(by_hand, key=lambda name: plans[name][0])
    if dist.get_rank() == 0:
        print(f"{case}: the plans by hand are {'' if agrees else 'NOT '}in the predicted order")
        for name, (predicted, _) in plans.items():
            print(f"  {name:16}{predicted * 1e3:8.1f} ms predicted{measured[name] * 1e3:8.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    whole = llama(given.layers)
    for case in given.cases:
        *shape, backward, names = CASES[case]
        ids = torch.randint(8192, shape)
        with torch.set_grad_enabled(backward):
            race(case, {name: prepared(whole, ids, name) for name in names}, ids, given.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
