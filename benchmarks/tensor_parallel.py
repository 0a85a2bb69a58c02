"""BERT over several processes: `axloom.parallelize` against DTensor's `parallelize_module`.

torchrun --standalone --nproc-per-node 2 benchmarks/tensor_parallel.py
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import axloom

GLOBS = {"*.query.weight": ("model", None), "*.intermediate.dense.weight": ("model", None)}
BY_HAND = {
    "attention.self.query": ColwiseParallel,
    "attention.self.key": ColwiseParallel,
    "attention.self.value": ColwiseParallel,
    "attention.output.dense": RowwiseParallel,
    "intermediate.dense": ColwiseParallel,
    "output.dense": RowwiseParallel,
}


def engines(whole, ids, mesh):
    styles = {f"encoder.layer.*.{name}": style() for name, style in BY_HAND.items()}
    by_hand = parallelize_module(copy.deepcopy(whole), mesh, styles)
    return {
        "axloom": axloom.parallelize(copy.deepcopy(whole), ids, mesh=mesh, shardings=GLOBS),
        "DTensor, eager": by_hand,
        "DTensor, Inductor": torch.compile(by_hand, dynamic=False),
    }


def seconds(model, ids):
    """Until the slowest rank has its result."""
    dist.barrier()
    start = time.perf_counter()
    model(ids)[0].sum().item()
    took = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--shapes", nargs="+", default=["1x128", "8x128"], help="batch x tokens")
    parser.add_argument("--rounds", type=int, default=15)
    settings = parser.parse_args()
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("model",))
    whole, racing = transformers.AutoModel.from_pretrained(settings.model).eval(), None
    torch.manual_seed(0)
    for shape in settings.shapes:
        ids = torch.randint(1000, 20_000, tuple(map(int, shape.split("x"))))
        racing, expected = racing or engines(whole, ids, mesh), whole(ids)[0]
        for model in racing.values():
            torch.testing.assert_close(model(ids)[0] + 0, expected, rtol=1e-3, atol=1e-3)
        rounds = [[seconds(m, ids) for m in racing.values()] for _ in range(settings.rounds)]
        medians = list(map(statistics.median, zip(*rounds)))
        if dist.get_rank() == 0:
            for name, median in zip(racing, medians):
                print(f"{shape:8}{name:20}{median * 1e3:9.1f} ms{median / medians[0]:7.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
