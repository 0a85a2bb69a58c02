"""A Llama's training step on several processes: `axloom.parallelize(fsdp=...)` against FSDP2.

Each engine has processes of its own, so that their memory can be told apart, and they take turns.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import axloom

WARM_UP_STEPS = 3


def with_axloom(model, ids, mesh):
    cut = {"input_ids": ("data", None), "labels": ("data", None)}
    example = {"labels": ids.clone()}
    axloom.parallelize(model, ids, kwargs=example, mesh=mesh, shardings=cut, fsdp="data")
    return lambda: model(ids, labels=ids.clone()).loss


def with_fsdp2(model, ids, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    own = ids.chunk(mesh.size())[dist.get_rank()]
    return lambda: model(own, labels=own).loss


ENGINES = {"axloom": with_axloom, "FSDP2": with_fsdp2}


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def serve(engine, rank, settings, store, pipe):
    """Takes a step whenever it is asked to, and answers with its time, loss and peak memory."""
    torch.set_num_threads(settings.threads)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=settings.processes)
    mesh = init_device_mesh("cpu", (settings.processes,), mesh_dim_names=("data",))
    changes = {"num_hidden_layers": settings.layers} if settings.layers else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(settings.model, dtype=torch.float32, use_cache=False, **changes).train()
    torch.manual_seed(0)
    ids = torch.randint(1000, 20_000, tuple(map(int, settings.shape.split("x"))))
    forward = ENGINES[engine](model, ids, mesh)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    while pipe.recv():
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        dist.barrier()
        start = time.perf_counter()
        (loss := forward()).backward()
        optimiser.step()
        optimiser.zero_grad()
        pipe.send((time.perf_counter() - start, loss.item(), mebibytes("VmHWM")))
    dist.destroy_process_group()


def step(pipes):
    for pipe in pipes:
        pipe.send(True)
    seconds, losses, peaks = zip(*(pipe.recv() for pipe in pipes))
    return max(seconds), statistics.mean(losses), max(peaks)


def turns(teams, count):
    rounds = [[step(pipes) for pipes in teams.values()] for _ in range(count)]
    for ours, theirs in rounds:
        torch.testing.assert_close(ours[1], theirs[1], rtol=1e-3, atol=0)
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--shape", default="4x128", help="batch x tokens, over all processes")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each process")
    parser.add_argument("--rounds", type=int, default=7)
    settings, teams = parser.parse_args(), {engine: [] for engine in ENGINES}
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for engine, pipes in teams.items():
            for rank in range(settings.processes):
                ours, theirs = context.Pipe()
                arguments = engine, rank, settings, Path(folder, engine).as_uri(), theirs
                context.Process(target=serve, args=arguments, daemon=True).start()
                theirs.close()
                pipes.append(ours)
        turns(teams, WARM_UP_STEPS)
        steps = list(zip(*turns(teams, settings.rounds)))
        for pipe in (pipe for pipes in teams.values() for pipe in pipes):
            pipe.send(False)
        for process in multiprocessing.active_children():
            process.join()
    medians = [statistics.median(seconds for seconds, _, _ in each) for each in steps]
    for engine, median, each in zip(ENGINES, medians, steps):
        peak = max(peak for _, _, peak in each)
        print(f"{engine:8}{median * 1e3:9.1f} ms{median / medians[0]:7.2f}x{peak:9.0f} MiB at peak")


if __name__ == "__main__":
    main()
