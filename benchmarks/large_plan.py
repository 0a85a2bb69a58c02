"""Plan a model of Llama 3 70B's shape, on the meta device, for 512 devices."""

import argparse
import collections
import resource
import time
from unittest import mock

import torch
import transformers

import axloom
from axloom.frontend.torch.sharding import planning

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
GLOBS = {
    "*.q_proj.weight": ("model", None),
    "*.up_proj.weight": ("model", None),
    "input_ids": ("data", None),
}
BY_HAND = {"shardings": GLOBS}
spent = collections.Counter()


def timing(module, name, heading):
    function = getattr(module, name)

    def timed(*args, **kwargs):
        start = time.process_time()
        result = function(*args, **kwargs)
        spent[heading] += time.process_time() - start
        return result

    return mock.patch.object(module, name, timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--auto", action="store_true", help="search, with no annotation")
    parser.add_argument("--memory", type=float, default=40, help="GiB a device, for --auto")
    parser.add_argument("--backward", action="store_true")
    given = parser.parse_args()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()
        ids = torch.empty(64, 2048, dtype=torch.int64)
    searching = {"shardings": "auto", "memory": given.memory * 2**30}
    settings = {"mesh": axloom.Mesh(data=64, model=8), "backward": given.backward}
    with (
        timing(planning, "trace", "tracing"),
        timing(planning.TracedCall, "translated", "tracing"),
        timing(planning.pipeline, "shard", "planning"),
    ):
        plan = axloom.plan(model, ids, **settings, **(searching if given.auto else BY_HAND))
    start = time.process_time()
    assert plan.collectives  # The reshards are placed when they are first asked for.
    spent["planning"] += time.process_time() - start
    start = time.process_time()
    print(str(plan).partition("Inputs:")[0])
    spent["printing, with the checks of its recipes"] = time.process_time() - start
    for heading, seconds in spent.items():
        print(f"{heading}: {seconds:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
