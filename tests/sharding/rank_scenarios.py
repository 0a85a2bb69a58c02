"""What each rank runs: `rank_scenarios.py FOLDER WORLD:SCENARIO,...`, under torchrun.

Imports take longer than the scenarios, so each process forks its share of each world's ranks.
"""

import contextlib
import copy
import fcntl
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from idle_work import collect_seldom, skip_dynamos_logs
from tiny_models import BERT_GLOBS, DATA_GLOBS, LLAMA_GLOBS, bert, gpt2, llama, tokens
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recomputed

import axloom
from axloom import costs
from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.sharding import links, processes, rank_calls, tracing
from axloom.runtime import cache
from axloom.runtime.cpu import code
from axloom.sharding import shared_memory

FOLDER, RANK, WORLD = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train_beside_one_process(mesh, shardings):
    reference = bert(layers=1)
    model = axloom.parallelize(copy.deepcopy(reference), tokens(), mesh=mesh, shardings=shardings)
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    with torch.no_grad():
        for ours, theirs in zip(
            model(tokens()).values(), reference(tokens()).values(), strict=True
        ):
            assert_close(whole(ours), theirs, **CLOSE)
    optimisers = [
        torch.optim.AdamW(each.parameters(), 1e-3, eps=1e-4) for each in (model, reference)
    ]
    target = torch.randn(4, 6, 32)
    for step in range(10):
        losses = []
        for each, optimiser in zip((model, reference), optimisers):
            optimiser.zero_grad()
            losses.append((whole(each(tokens(seed=step))[0]) - target).square().mean())
            losses[-1].backward()
        assert_close(*losses, **CLOSE)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            assert_close(whole(ours.grad), theirs.grad, **CLOSE)  # The pooler's are None.
        for optimiser in optimisers:
            optimiser.step()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(whole(ours), theirs, **CLOSE)
    return model


def require_own_share(model, devices):
    cut = ("query", "key", "value", "intermediate.dense", "output.dense.weight")
    for name, parameter in model.named_parameters():
        held = parameter.to_local().untyped_storage().nbytes()
        assert held == 4 * parameter.numel() // (devices if any(c in name for c in cut) else 1), (
            name
        )


def tensor_parallel():
    require_own_share(train_beside_one_process(axloom.Mesh(model=WORLD), BERT_GLOBS), WORLD)


def data_parallel():
    model = train_beside_one_process(axloom.Mesh(data=WORLD), DATA_GLOBS)
    part = tokens().chunk(WORLD)[RANK]
    placed = DTensor.from_local(part, model.pooler.dense.bias.device_mesh, [Shard(0)])
    with torch.no_grad():
        assert model(placed)[0].placements == (Shard(0),)
        assert_close(model(placed)[0].to_local(), model(tokens())[0].to_local())


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(6, dtype=torch.cfloat))
        self.register_buffer("turns", torch.randn(4, 1, dtype=torch.cfloat))

    def forward(self, z):
        return z * self.turns * self.gain, z.abs().sum(1)


def complex_numbers():
    torch.manual_seed(0)
    reference, z = Spectral(), torch.randn(4, 6, dtype=torch.cfloat, requires_grad=True)
    mesh, shardings = axloom.Mesh(m=WORLD), {"gain": ("m",)}
    model = axloom.parallelize(copy.deepcopy(reference), z, mesh=mesh, shardings=shardings)
    assert model.gain.to_local().shape == (6 // WORLD,)
    found = []
    for each in (model, reference):
        results = [whole(result) for result in each(z)]
        gradients = torch.autograd.grad(results[0].abs().sum() + results[1].sum(), (z, each.gain))
        found.append([*results, *map(whole, gradients)])
    assert_close(*found, **CLOSE)


def two_by_two():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    require_own_share(train_beside_one_process(mesh, {**BERT_GLOBS, **DATA_GLOBS}), 2)


def language_model(mesh, shardings, **settings):
    """Its vocabulary is odd, and its embedding is tied."""
    reference = llama(1, vocab_size=51, tie_word_embeddings=True, use_cache=False)
    model, ids = copy.deepcopy(reference), tokens()
    settings |= {"kwargs": {"labels": ids.clone()}, "shardings": shardings}
    return axloom.parallelize(model, ids, mesh=mesh, **settings), reference


def backward(model, ids):
    model(ids, labels=ids.clone()).loss.backward()


def require_same_gradients(model, reference, are_reduced=True):
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert ours.grad.placements == ours.placements or not are_reduced
        assert_close((whole(ours), whole(ours.grad)), (theirs, theirs.grad), **CLOSE)


def fsdp():
    """With four ranks, beside tensor parallelism. Then gradients are accumulated."""
    mesh = axloom.Mesh(data=2, model=WORLD // 2)
    with mock.patch.object(costs, "BUCKET_BYTES", 8192):
        model, reference = language_model(mesh, {**LLAMA_GLOBS, **DATA_GLOBS}, fsdp="data")
        for name, parameter in model.named_parameters():
            share = 1 if "norm" in name else 2 if "embed" in name else WORLD
            assert parameter.to_local().numel() <= (parameter.numel() + 32) // share
        optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
        for seed in range(2):
            for each, optimiser in zip((model, reference), optimisers):
                backward(each, tokens(seed=seed))
                optimiser.step()
            require_same_gradients(model, reference)
        with model.no_sync():
            backward(model, tokens(seed=2))
        for each, seed in ((model, 3), (reference, 2), (reference, 3)):
            backward(each, tokens(seed=seed))
        require_same_gradients(model, reference)


def fused_weights_accumulate():
    """A weight that is cut by segments is also stored cut, and its gradient is partial."""
    reference, mesh = gpt2(1), axloom.Mesh(data=2, model=WORLD // 2)
    reference.config.use_cache = False
    globs, example = {"*.c_attn.weight": (None, "model"), **DATA_GLOBS}, {"labels": tokens()}
    model = copy.deepcopy(reference)
    axloom.parallelize(model, tokens(), kwargs=example, mesh=mesh, shardings=globs, fsdp="data")
    for each, seed in itertools.product((model, reference), range(4)):
        with each.no_sync() if each is model and seed % 2 == 0 else contextlib.nullcontext():
            backward(each, tokens(seed=seed))
    require_same_gradients(model, reference)


@contextlib.contextmanager
def bytes_sent():
    sent, start = [], links.SharedLink.start

    def counting(link, kind, buffers, *rest):
        sent.extend(buffer.nbytes for buffer in buffers)
        return start(link, kind, buffers, *rest)

    with mock.patch.object(links.SharedLink, "start", counting):
        yield sent


def accumulation():
    """One batch is too small to cut, and code outside the model adds a gradient of its own."""
    for settings in ({}, {"fsdp": "data"}):
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 63), nn.Linear(63, 1))
        mesh, globs = axloom.Mesh(data=WORLD), {"input": ("data", None)}
        model = copy.deepcopy(reference)
        axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs, **settings)
        optimisers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, reference)]

        def step(batches, unsynced, penalty=0, model=model, reference=reference):
            for each, (k, ids) in itertools.product((model, reference), enumerate(batches)):
                with each.no_sync() if each is model and k < unsynced else contextlib.nullcontext():
                    extra = penalty * whole(each[1].weight.square().sum()) if penalty else 0
                    (whole(each(ids)).sin().mean() + extra).backward()

        with bytes_sent() as sent:
            step([tokens(seed=seed) for seed in range(4)], unsynced=3)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        assert settings or weights <= sum(sent) < 1.1 * weights
        require_same_gradients(model, reference)
        step([tokens(), tokens(batch=1), tokens(length=3), tokens(batch=1)], 3, penalty=0.1)
        require_same_gradients(model, reference)
        step([tokens()], unsynced=1)
        for optimiser in optimisers:
            optimiser.zero_grad()
        step([tokens(seed=1), tokens(seed=2)], unsynced=2)
        require_same_gradients(model, reference, are_reduced=False)
        for each, optimiser in zip((model, reference), optimisers):
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimiser.step()
        require_same_gradients(model, reference)
        step([tokens()], unsynced=1)
        for each in (model, reference):
            each[0].requires_grad_(False)
        step([tokens()], unsynced=0)
        require_same_gradients(model, reference)
    model.float()
    on_one_rank = model.no_sync() if RANK else contextlib.nullcontext()
    with pytest.raises(RankError, match="disagree"), on_one_rank:
        model(tokens())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.real = nn.Linear(4, 5, dtype=torch.bfloat16)
        self.turns = nn.Parameter(torch.randn(3, 4, dtype=torch.cfloat))

    def forward(self, x):
        return self.real(x.bfloat16()).float().sum(), (x[:, None] * self.turns).abs().sum()


def accumulation_in_other_dtypes():
    """Each backward pass leaves one head without a gradient."""
    torch.manual_seed(0)
    reference, x = TwoHeads(), torch.randint(5, (4, 4)) + 1.0
    settings = {"mesh": axloom.Mesh(data=WORLD), "shardings": {"x": ("data", None)}, "fsdp": "data"}
    model = axloom.parallelize(copy.deepcopy(reference), x, **settings)
    for each, step in itertools.product((model, reference), range(3)):
        with each.no_sync() if each is model and step < 2 else contextlib.nullcontext():
            each(x)[step % 2].backward()
    require_same_gradients(model, reference)


def both_links():
    """Each collective on buffers that are empty, small, and larger than a slot of shared memory."""
    shared, world = links.link_of(dist.group.WORLD, "cpu"), dist.group.WORLD
    assert isinstance(shared, links.SharedLink)
    layouts = [(0, torch.float32), (3, torch.int32), (5, torch.float64), (1, torch.int32)]
    layouts.append((costs.SHARED_SLOT_BYTES // 3, torch.float32))
    shifts, generator = [1, -1, 1, WORLD + 1, -1], torch.Generator().manual_seed(0)
    drawn = [torch.randint(99, (WORLD, WORLD, n), generator=generator).to(d) for n, d in layouts]
    expected = {
        "all_reduce": [x.sum(0, dtype=x.dtype)[:, 1:] for x in drawn],
        "reduce_scatter": [x.sum(0, dtype=x.dtype)[RANK] for x in drawn],
        "all_gather": drawn,
        "all_to_all": [x[:, RANK] for x in drawn],
        "halo_exchange": [x[(RANK - shift) % WORLD] for x, shift in zip(drawn, shifts)],
    }
    for link, (kind, wanted) in itertools.product(
        (shared, links.GroupLink(world)), expected.items()
    ):
        buffers = [x[RANK, :, kind == "all_reduce" :].contiguous() for x in drawn]
        results = [torch.full(x.shape, -1, dtype=x.dtype) for x in wanted]
        link.start(kind, buffers, results, shifts if kind == "halo_exchange" else ())()
        assert_close(results, wanted, rtol=0, atol=0)


def over_gloo():
    """Collectives are still in flight when the program goes on, and when a rank fails."""
    over_group = [links.GroupLink(dist.group.WORLD)] * 2
    with mock.patch.object(processes, "links_along", lambda _: over_group):
        for scenario in (fsdp, every_collective, one_rank_has_a_bad_index):
            scenario()


def on_a_simulated_gpu():
    """CUDA kernels, and the calls that NCCL would get. The tensors are still the CPU's."""
    sys.path.append(str(Path(__file__).parents[1] / "cuda"))
    from simulated_gpu import SimulatedDevice, SimulatedHost

    device, as_nccl = SimulatedDevice(), [links.GroupLink(dist.group.WORLD, "cuda")] * 2
    with (
        mock.patch.object(processes, "links_along", lambda _: as_nccl),
        mock.patch.object(processes, "host_of", lambda _: SimulatedHost(device)),
    ):
        mesh = axloom.Mesh(data=WORLD)
        model, reference = language_model(mesh, DATA_GLOBS, fsdp="data")
        for each in (model, reference):
            backward(each, tokens())
        require_same_gradients(model, reference)
    assert device.launches


def every_group_has_the_timeout():
    mesh = processes.device_mesh_for(axloom.Mesh(a=2, b=WORLD // 2), dist.group.WORLD)
    assert {links.timeout_of(group) for group in mesh.get_all_groups()} == {links.TIMEOUT}


def save_checkpoint():
    model = axloom.parallelize(
        bert(1), tokens(), mesh=axloom.Mesh(model=WORLD), shardings=BERT_GLOBS
    )
    checkpoint.save(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")


@torch.no_grad()
def load_checkpoint():
    reference = bert(1)
    with torch.device("meta"):
        model = bert(1)
    axloom.parallelize(model, tokens(), mesh=axloom.Mesh(model=WORLD), shardings=BERT_GLOBS)
    require_own_share(model, WORLD)
    with pytest.raises(ShardingError, match="position_ids is on the meta device"):
        model(tokens())
    for name, buffer in reference.embeddings.named_buffers():
        setattr(model.embeddings, name, buffer)
    with pytest.raises(ShardingError, match="has not been loaded"):
        model(tokens())
    checkpoint.load(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    assert_close(model(tokens())[0], reference(tokens())[0], **CLOSE)


class Mixed(nn.Module):
    """Uneven shards, every collective, a buffer updated in place, and a call left to PyTorch."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(11, 7), nn.Linear(7, 9), nn.Linear(9, 5)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, ids, scale):
        hidden = axloom.shard(self.table(ids), "m", None) * scale
        hidden = axloom.shard(self.down(axloom.shard(self.up(hidden), None, "m").tanh()), "m", None)
        hidden = self.norm(hidden * scale.square().mean())
        flags = axloom.shard(hidden > 0, None, "m")
        return hidden.logcumsumexp(0), hidden.max(0), flags, hidden.to(torch.bfloat16).sum(0)


def every_collective():
    torch.manual_seed(RANK)  # The first rank's weights count.
    model, mesh = Mixed(), axloom.Mesh(m=WORLD)
    torch.manual_seed(0)
    reference, ids, scale = Mixed(), torch.arange(9), torch.randn(9, 7)
    settings = {"mesh": mesh, "shardings": {"table.weight": ("m", None), "scale": ("m", None)}}
    kinds = {each.kind for each in axloom.plan(model, ids, scale, **settings).collectives}
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
    axloom.parallelize(model, ids, scale, **settings)
    results = []
    for each in (model, reference):
        given = scale.clone().requires_grad_()
        ordered, (peak, place), flags, rounded = each(ids, given)
        ((whole(ordered) * torch.arange(9.0)[:, None]).sum() + whole(peak).sum()).backward()
        gradients = [given.grad, *(parameter.grad for parameter in each.parameters())]
        results.append([*map(whole, (ordered, peak, place, flags, *gradients, *each.buffers()))])
        assert_close(whole(rounded).float(), torch.zeros(5), atol=0.05, rtol=0)
    assert_close(*results, rtol=1e-3, atol=1e-3)


def dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout())
    reference, x = torch.compile(copy.deepcopy(model), backend="axloom"), torch.randn(4, 8)
    axloom.parallelize(model, x, mesh=axloom.Mesh(m=WORLD), shardings={"0.weight": ("m", None)})
    torch.manual_seed(RANK)
    first, second = model(x), model(x)
    torch.manual_seed(0)
    assert_close(first, reference(x), **CLOSE)
    assert not torch.equal(first == 0, second == 0)

    class NoisyGradient(nn.Module):
        def forward(self, x):
            if (y := x * 2).requires_grad:
                y.register_hook(lambda gradient: torch.poisson(gradient * 9))  # Left to PyTorch.
            return y

    noisy = axloom.parallelize(NoisyGradient(), x.requires_grad_(), mesh=axloom.Mesh(m=WORLD))
    assert not torch.equal(*(torch.autograd.grad(noisy(x).sum(), x)[0] for _ in range(2)))


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    return model, copy.deepcopy(model)


def disagreement():
    model, reference = small_model()
    mesh, globs = axloom.Mesh(m=WORLD), {"1.weight": ("m", None)}
    with pytest.raises(RankError, match="disagree on the plan"):
        axloom.parallelize(model, tokens(), mesh=mesh, shardings={} if RANK else globs)
    with pytest.raises(ShardingError, match=f"the world has {WORLD} processes"):
        axloom.parallelize(model, tokens(), mesh=axloom.Mesh(m=3), shardings=globs)
    axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs)
    with pytest.raises(ShardingError, match="on a mesh already"):
        axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs)
    with pytest.raises(RankError, match="disagree on the plan"):
        model(tokens(batch=2 + RANK))
    with pytest.raises(RankError, match="different values"):
        model(tokens(seed=RANK))
    with pytest.raises(RankError, match="different values"):
        model((torch.arange(8192).view(4096, 2) == 1) * RANK)  # They differ in one element.
    with pytest.raises(RankError, match="different values"):
        (model(tokens()) * RANK).sum().backward()
    with pytest.raises(ShardingError, match="no second derivative"):
        model(tokens()).sum().backward(create_graph=True)
    with forward_ad.dual_level(), pytest.raises(ShardingError, match="no forward-mode"):
        model(tokens())
    shifting = nn.Sequential(nn.Identity())
    shifting[0].shift = torch.full((6,), RANK)
    shifting[0].register_forward_hook(lambda module, _, x: x + module.shift)
    with pytest.raises(RankError, match="different values"):
        axloom.parallelize(shifting, tokens(), mesh=mesh)(tokens())
    del shifting[0].shift
    shifting[0].register_buffer("shift", torch.zeros(6))
    shifting(tokens())
    shifting[0].shift.add_(RANK)
    with pytest.raises(RankError, match="different values"):
        shifting(tokens())
    with pytest.raises(
        ShardingError if RANK else RankError, match=r"cannot be traced|rank 1 failed"
    ):
        model(tokens().float() if RANK else tokens())
    other = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("other",))
    with pytest.raises(ShardingError, match="a plan has one mesh"):
        model(distribute_tensor(tokens(), other, [Replicate()]))
    loss = model(tokens()).sum()
    with pytest.raises(RankError, match="disagree on the plan"):
        loss.backward() if RANK else model(tokens())
    losses = [model(tokens(seed=seed)).sum() for seed in range(WORLD)]
    with pytest.raises(RankError, match="disagree on the plan"):
        losses[RANK].backward()
    loss = model(tokens()).sum()
    with torch.no_grad():
        model[2].weight.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert_close(model(tokens()), reference(tokens()), **CLOSE)


def among_other_tools():
    """Hooks, torch.compile, a checkpoint, clipping, accumulation and each kind of optimiser."""
    model, reference = small_model()
    for each in (model, reference):
        each[0].weight.requires_grad_(False)
        each[1].weight.register_hook(lambda gradient: gradient * 2)
        each[1].weight.decays = True
    mesh, globs = axloom.Mesh(m=WORLD), {"1.weight": ("m", None)}
    axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs)
    assert model[1].weight.decays
    for each in (model, reference):
        compiled = torch.compile(each, backend="eager")
        for kind in ("foreach", "fused"):
            optimiser = torch.optim.AdamW(each.parameters(), **{kind: True})
            optimiser.zero_grad()
            recomputed(each, tokens(seed=1)[:, :3], use_reentrant=False).sin().sum().backward()
            compiled(tokens()).square().sum().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 1)
            optimiser.step()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close((whole(ours), whole(ours.grad)), (theirs, theirs.grad), **CLOSE)


def an_earlier_optimiser():
    """The first rank's momentum counts, as its weights do."""
    model, reference = small_model()
    optimisers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, reference)]
    for seed in (RANK, 1, 2):
        for each, optimiser in zip((model, reference), optimisers):
            optimiser.zero_grad()
            is_first = not optimiser.state
            each(tokens(seed=0 if is_first and each is reference else seed)).sin().mean().backward()
            optimiser.step()
        if is_first:
            globs = {"1.weight": ("m", None)}
            axloom.parallelize(model, tokens(), mesh=axloom.Mesh(m=WORLD), shardings=globs)
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(whole(ours), theirs, **CLOSE)


def an_earlier_reference_to_a_cut_buffer():
    model = nn.BatchNorm1d(4).eval()
    x, mean = torch.arange(8.0).view(2, 4), model.running_mean
    axloom.parallelize(model, x, mesh=axloom.Mesh(m=WORLD), shardings={"running_mean": ("m",)})
    mean.add_(1)
    with pytest.raises(ShardingError, match="was running_mean before `parallelize`"):
        model(x)
    model.train()(x)
    assert_close(mean.full_tensor(), x.mean(0) / 10)


def ranks_in_another_order():
    model, reference = small_model()
    ranks, names = torch.arange(4).view(2, 2), ("a", "b")
    globs = {"1.weight": ("a", "b")}
    with pytest.raises(ShardingError, match="must rise"):
        axloom.parallelize(
            model, tokens(), mesh=DeviceMesh("cpu", ranks.flip(1), mesh_dim_names=names)
        )
    mesh = DeviceMesh("cpu", ranks.T, mesh_dim_names=names)
    axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs)
    assert_close(whole(model(tokens())), reference(tokens()), **CLOSE)
    other = DeviceMesh("cpu", ranks, mesh_dim_names=names)
    with pytest.raises(ShardingError, match="a plan has one mesh"):
        model(distribute_tensor(tokens(), other, [Shard(0), Replicate()]))


def one_rank_has_a_bad_index():
    model, reference = small_model()
    model.register_forward_hook(lambda *call: call[-1].sum(0))
    model = axloom.parallelize(
        nn.Sequential(model), tokens(), mesh=axloom.Mesh(m=WORLD), shardings={"input": ("m", None)}
    )
    bad = tokens()
    bad[-1, 0] = 50
    with pytest.raises(IndexError if RANK == WORLD - 1 else RankError):
        model(bad)
    assert_close(model(tokens()), reference(tokens()).sum(0), **CLOSE)


def summing_twice():
    torch.manual_seed(0)
    reference, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.randn(4, 8)
    mesh, globs = axloom.Mesh(m=WORLD), {"0.weight": ("m", None), "2.weight": ("m", None)}
    return axloom.parallelize(copy.deepcopy(reference), x, mesh=mesh, shardings=globs), reference, x


def ctrl_c():
    """It comes in each collective of a step in turn: to all ranks, and then to one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    model, reference, x = summing_twice()
    model(x).sum().backward()
    with bytes_sent() as sent:
        model(x).sum().backward()
    meet = shared_memory.SharedMemory._meet
    for pressed, moment in [*((range(WORLD), k) for k in range(len(sent))), ([0], 0), ([0], 2)]:
        meetings = itertools.count()

        def pressing(*args, due=moment if RANK in pressed else None, meetings=meetings):
            if next(meetings) == due:
                signal.raise_signal(signal.SIGINT)
            meet(*args)

        with (
            mock.patch.object(shared_memory.SharedMemory, "_meet", pressing),
            pytest.raises(KeyboardInterrupt if RANK in pressed else RankError),
        ):
            model(x).sum().backward()
        assert_close(model(x), reference(x), **CLOSE)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def saved_tensors_come_back_changed():
    """A hook changes their strides. A checkpoint repeats a call after other sizes have compiled."""
    model, reference, x = summing_twice()

    def by_columns(saved):
        return saved.t().contiguous().t() if type(saved) is torch.Tensor else saved

    for each in (model, reference):
        with torch.autograd.graph.saved_tensors_hooks(by_columns, lambda saved: saved):
            loss = each(x).sin().sum()
        loss.backward()
    run = rank_calls.RankCall.__call__
    with mock.patch.object(rank_calls.RankCall, "__call__", autospec=True, side_effect=run) as runs:
        for each in (model, reference):
            losses = [recomputed(each, x[:n], use_reentrant=False).sin().sum() for n in (4, 3)]
            sum(losses).backward()
    first, second, *again = (call.args[0].traced for call in runs.call_args_list)
    assert first is not second and again[0] is second and again[1] is first
    require_same_gradients(model, reference)


def two_threads():
    """They begin by tracing at once. Where the ranks' threads come in another order, both raise."""
    model, reference, x = summing_twice()

    def is_right(scale):
        with torch.no_grad(), contextlib.suppress(RankError):
            return torch.allclose(model(x * scale), reference(x * scale), **CLOSE)

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(is_right, [1] * 20))
        assert False not in threads.map(is_right, range(40))
    assert is_right(1)


def one_rank_is_warm():
    """Each rank has a cache of its own, and the last rank's is emptied and then damaged."""
    with mock.patch.dict(os.environ, AXLOOM_CACHE_DIR=str(FOLDER / f"cache-{RANK}")):
        for turn, spoil in enumerate(
            [None, Path.unlink, lambda entry: entry.write_text("?"), None]
        ):
            is_spoilt = spoil and RANK == WORLD - 1
            for entry in cache.cache_entries() if is_spoilt else ():
                spoil(entry)
            model, reference = small_model()
            with mock.patch.object(tracing, "translate", wraps=tracing.translate) as translate:
                mesh, globs = axloom.Mesh(m=WORLD), {"1.weight": ("m", None)}
                axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs)
                for each in (model, reference):
                    each(tokens()).sin().sum().backward()
            assert translate.call_count == (2 if is_spoilt or turn == 0 else 0)
            for ours, theirs in zip(model.parameters(), reference.parameters()):
                assert_close(whole(ours.grad), theirs.grad, **CLOSE)


def a_rank_dies():
    model, _ = small_model()
    axloom.parallelize(
        model, tokens(), mesh=axloom.Mesh(m=WORLD), shardings={"1.weight": ("m", None)}
    )
    loss = model(tokens()).sum()
    if RANK != WORLD - 1:
        with pytest.raises(RankError, match="died"):
            loss.backward()
    (FOLDER / f"a_rank_dies-{WORLD}-{RANK}").touch()
    os._exit(0)


def compiled_by_one_rank(key, make):
    """Ranks need the same kernel at the same moment, and would each compile it."""
    with (FOLDER / f"{key}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return cache.cached(key, make)


def in_int8():
    """It trains with whole weights, and inference rounds them again after each change."""
    torch.manual_seed(0)
    reference, x = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)), torch.randn(8, 64)
    settings = {"mesh": axloom.Mesh(model=WORLD), "shardings": {"0.weight": ("model", None)}}
    model = axloom.parallelize(copy.deepcopy(reference), x, precision="int8", **settings)

    @torch.no_grad()
    def check():
        assert 0.005 < (whole(model(x)) - reference(x)).norm() / reference(x).norm() < 0.02

    check()
    with pytest.warns(UserWarning, match="needs gradients"):
        for each in (model, reference):
            whole(each(x)).square().sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.003).step()
    check()
    with torch.no_grad():
        for each in (model, reference):
            each[1].weight.neg_()
    check()


def run_rank(rank, world, scenarios):
    global RANK, WORLD
    if world != WORLD:  # In torchrun's own world, axloom makes the group.
        store = (FOLDER / f"store-{world}").as_uri()
        dist.init_process_group(
            "gloo", timeout=links.TIMEOUT, init_method=store, rank=rank, world_size=world
        )
    RANK, WORLD = rank, world
    for scenario in scenarios:
        gc.freeze()  # Each trace ends with a full collection.
        if "." in scenario:
            module, name = scenario.split(".")
            getattr(importlib.import_module(module), name)(FOLDER)
        else:
            globals()[scenario]()
        (FOLDER / f"{scenario}-{WORLD}-{RANK}").touch()
    dist.destroy_process_group()


def fork_ranks(world, scenarios):
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_rank, args=(r, world, scenarios)) for r in range(RANK, world, WORLD)]
    for rank in ranks:
        rank.start()
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        rank = running.pop(wait(running)[0])
        rank.join()
        if rank.exitcode:  # The other ranks would wait for it. torchrun stops the rest.
            for other in running.values():
                other.kill()
            sys.exit(1)


if __name__ == "__main__":
    collect_seldom()
    torch.set_num_threads(1)
    code.cached = compiled_by_one_rank
    # Much is imported at its first use.
    axloom.plan(bert(layers=1), tokens(), mesh=axloom.Mesh(model=2), shardings=BERT_GLOBS)
    skip_dynamos_logs()
    for argument in sys.argv[2:]:
        world, _, scenarios = argument.partition(":")
        fork_ranks(int(world), scenarios.split(","))
