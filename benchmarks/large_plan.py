"""Plan a model of Llama 3 70B's shape, on the meta device, for 512 devices."""

import collections
import resource
import time
from unittest import mock

import torch
import transformers

import axloom
from axloom.frontend.torch.sharding import planning
from axloom.sharding import partition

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
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()
        ids = torch.empty(64, 2048, dtype=torch.int64)
    with (
        timing(planning, "trace", "tracing"),
        timing(planning.TracedCall, "translated", "tracing"),
        timing(partition, "label", "propagation"),
        timing(partition, "propose", "propagation"),
        timing(planning.pipeline, "shard", "propagation and partitioning"),
    ):
        plan = axloom.plan(model, ids, mesh=axloom.Mesh(data=64, model=8), shardings=GLOBS)
    print(*str(plan).splitlines()[:6], sep="\n")
    for heading, seconds in spent.items():
        print(f"{heading}: {seconds:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
