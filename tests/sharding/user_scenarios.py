"""What a user does with a sharded model besides calling it. `rank_scenarios.py` runs these."""

import copy
import datetime
import sys
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import transformers
from tiny_models import DATA_GLOBS, LLAMA_GLOBS, llama, tokens
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recomputed

import axloom
from axloom.errors import FallbackWarning, RankError, ShardingError
from axloom.frontend.torch.sharding import saving, segmented
from axloom.frontend.torch.sharding.segmented import SegmentedDTensor
from axloom.sharding import cuts, placement

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_copy(reference, *args, shardings, dim="model", **options):
    mesh = axloom.Mesh(**{dim: dist.get_world_size()})
    model = copy.deepcopy(reference)
    return axloom.parallelize(model, *args, mesh=mesh, shardings=shardings, **options)


def assert_same_state(model, reference):
    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    assert_close(state, dict(reference.state_dict()), **CLOSE)


def assert_same_gradients(function, model, reference):
    losses = []
    for each in (model, reference):
        each.zero_grad()
        losses.append(whole(function(each)).sin().sum())
        losses[-1].backward()
    assert_close(*losses, **CLOSE)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad, **CLOSE)


def saving_and_loading(folder):
    reference = llama(layers=1, tie_word_embeddings=True)
    globs = {**LLAMA_GLOBS, "lm_head.weight": ("model", None)}
    model = sharded_copy(reference, tokens(), shardings=globs)
    model.save_pretrained(folder / "tied")
    loaded = type(model).from_pretrained(folder / "tied")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_state(loaded, reference)
    model.resize_token_embeddings(50)
    with pytest.raises(ShardingError, match="Resize the model before"):
        model.resize_token_embeddings(54)
    torch.manual_seed(dist.get_rank())  # The first rank's values count.
    model.load_state_dict(type(model)(reference.config).state_dict())
    torch.manual_seed(0)
    assert_same_state(model, type(model)(reference.config))
    with pytest.raises(RuntimeError, match=r"size mismatch for model\.norm\.weight"):
        model.load_state_dict({"model.norm.weight": torch.ones(3)}, strict=False)
    torch.save(model.state_dict(), folder / f"shards-{dist.get_rank()}")
    dist.barrier()
    model.load_state_dict(torch.load(folder / f"shards-{dist.get_rank()}"))
    with pytest.raises(ShardingError, match="another rank's shard"):
        model.load_state_dict(torch.load(folder / f"shards-{1 - dist.get_rank()}"))
    replicated = sharded_copy(reference, tokens(), shardings=DATA_GLOBS, dim="data")
    if dist.get_rank() == 0:
        patience = mock.patch.object(saving, "_PATIENCE", datetime.timedelta(milliseconds=50))
        with patience, pytest.raises(RankError, match="Make the call on every rank"):
            model.save_pretrained(folder / "alone")
        replicated.save_pretrained(folder / "alone")
    dist.barrier()
    replicated(tokens())
    if dist.get_rank() == 0:
        time.sleep(0.3)  # The others must wait for this save, and not take the last one for it.
    replicated.save_pretrained(folder / "together")
    assert (folder / "together" / "model.safetensors").exists()
    model.save_pretrained(folder / "again")
    for name, saved in (("alone", reference), ("again", model)):
        assert_same_state(saved, type(model).from_pretrained(folder / name))


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(50, 8), nn.Parameter(torch.randn(8))
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))

    def forward(self, ids):
        return self.decode(self.mlp(self.table(ids)))

    def decode(self, hidden):
        return (hidden * self.scale) @ self.table.weight.T

    @torch.no_grad()
    def forget(self, row):
        self.table.weight.data[row] = 0
        self.table.weight.mul_(0.5)
        self.scale.copy_(self.table.weight[0])


def submodules_and_methods(folder):
    torch.manual_seed(0)
    reference, hidden = Coder(), torch.randn(4, 8)
    globs = {"table.weight": ("model", None), "mlp.0.weight": ("model", None)}
    model = sharded_copy(reference, tokens(), shardings=globs)
    for function in (
        lambda each: each.table(tokens()),
        lambda each: each.mlp[2](each.mlp[0](hidden)),
        lambda each: each.decode(each.mlp(hidden)),
        lambda each: each(tokens()),
    ):
        assert_same_gradients(function, model, reference)
    assert model.mlp[0](hidden).placements == (Shard(1),)
    assert_close(copy.deepcopy(model.mlp)(hidden), reference.mlp(hidden), **CLOSE)
    for each in (model, reference):
        each.forget(30)
    assert_same_state(model, reference)


class Edited(Coder):
    def rows(self, count):
        return self.table.weight[:count]

    def raw(self):
        return {"table": self.table.weight.data, "scale": self.scale.data}

    def reset(self):
        nn.init.normal_(self.table.weight)
        self.scale.data.uniform_()

    @torch.no_grad()
    def write_in_every_way(self):
        self.table.weight[31].data.zero_()
        self.table.weight.requires_grad_(False)
        self.table.weight.numpy()[32] = 2
        self.table.weight.requires_grad_(True)
        self.table.weight.data += self.scale
        self.scale.data = self.table.weight[3] * 2
        self.table.weight.sum()
        self.table.weight.data = self.table.weight * 0.5
        self.table.weight += self.table.weight.mean()

    def restore(self, state):
        self.table.load_state_dict(state)

    def mask_gradient(self):
        self.table.weight.grad = self.table.weight.grad * (torch.arange(50) % 2)[:, None]

    def grow(self):
        self.table.weight.data = torch.zeros(60, 8)


def writes_to_weights(folder):
    torch.manual_seed(0)
    reference, rank = Edited(), dist.get_rank()
    model = sharded_copy(reference, tokens(), shardings={"table.weight": ("model", None)})
    kept = []
    for each in (model, reference):
        torch.manual_seed(rank if each is model else 0)  # The first rank's values count.
        each.restore({"weight": torch.randn(50, 8)})
        assert_close(
            whole(each.table.weight), torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
        )
        each.reset()
        each.write_in_every_way()
        rows, raw = each.rows(30), each.raw()
        whole(each(tokens())).sin().sum().backward()
        each.mask_gradient()
        torch.optim.AdamW(each.parameters(), 0.1, eps=1e-2, fused=True).step()
        with torch.no_grad():
            rows[20:].mul_(3)
            raw["table"].T[2] += 1
            raw["scale"].neg_()
            each.table.weight.mul_(0.5)
        kept.append([rows + 0, whole(each.mlp(rows)), copy.deepcopy(raw["table"])])
    assert_close(*kept, **CLOSE)
    assert_same_state(model, reference)
    torch.save(model.raw(), folder / f"raw-{rank}")
    assert_close(torch.load(folder / f"raw-{rank}"), reference.raw(), **CLOSE)
    assert_same_gradients(lambda each: each.decode(each.mlp(each.rows(5))), model, reference)
    with pytest.raises(ShardingError, match="Resize the model before"):
        model.grow()


def new_data(folder):
    reference, x = Fused(), torch.randn(4, 8)
    model = copy.deepcopy(reference)
    earlier = model.down.weight
    axloom.parallelize(model, x, mesh=axloom.Mesh(model=2), shardings=FUSED_GLOBS)
    for each, weight in ((model, earlier), (reference, reference.down.weight)):
        weight.data = weight.data.clamp(-0.1, 0.1)
        each(x).sum().backward()
        for parameter in each.parameters():
            parameter.grad.data = parameter.grad.data.clamp(-1, 1)
            parameter.data = parameter.data - 0.1 * parameter.grad
        for table in (each.down.weight.data.T, each.down.weight.grad.T, each.qkv.weight.data):
            table[1].zero_()
            table[7] = table[2]
            table[3:8:2] = 1
            table[2:9][0].neg_()
        each.down.weight.data.add_(each.down.weight.grad)
        flat = nn.utils.parameters_to_vector(each.qkv.parameters())
        nn.utils.vector_to_parameters(flat * 2, each.qkv.parameters())
    assert isinstance(model.qkv.weight.placements[0], segmented.SegmentShard)
    other = distribute_tensor(x, model.down.weight.device_mesh, [Shard(0)])
    assert type(other[1]) is DTensor and torch.equal(whole(other[1]), x[1])
    assert_same_state(model, reference)
    assert_same_gradients(lambda each: each(x), model, reference)


class ScaledSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return torch.from_numpy(np.sin(x.detach().numpy())) * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = (each.detach().numpy() for each in ctx.saved_tensors)
        by_x, by_scale = gradient.numpy() * np.cos(x) * scale, (gradient.numpy() * np.sin(x)).sum(0)
        return torch.from_numpy(by_x), torch.from_numpy(by_scale)


scaled_sine = ScaledSine.apply


class Gated(nn.Module):
    """It has every kind of break, and the first is between the two weights that Megatron cuts."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = (
            nn.Linear(8, 12),
            nn.Linear(12, 8),
            nn.Parameter(torch.ones(8)),
        )
        self.experts, self.peaks = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), []

    def forward(self, x):
        hidden = self.up(x)
        hidden[:, 0] = 1
        self.peaks.append(round(hidden.max().item(), 2))
        y = self.down(scaled_sine(hidden, self.up.bias)) * self.gain
        y = y + torch.from_numpy(np.tanh(y.detach().numpy()))
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return y.index_add(0, rows, self.experts[int(x.sum() > 0)](y[rows]))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gated = nn.Linear(8, 8), Gated()

    def forward(self, x):
        return recomputed(
            lambda x: self.gated(x) * self.first.bias, self.first(x), use_reentrant=False
        )


def graph_breaks(folder):
    torch.manual_seed(0)
    reference, x, globs = Gated(), torch.randn(6, 8), {"up.weight": ("model", None)}
    with pytest.raises(ShardingError, match=r"depends on the contents(.|\n)*self\.peaks\.append"):
        sharded_copy(reference, x, shardings=globs, strict=True)
    with pytest.warns(FallbackWarning, match=r"graph break(.|\n)*self\.peaks\.append"):
        model = sharded_copy(reference, x, shardings=globs)
    assert model.down.weight.placements == (Shard(1),)
    for given in (x, -x, -x.abs()):
        assert_same_gradients(lambda each, given=given: each(given), model, reference)
    assert model.peaks == reference.peaks
    if dist.get_rank():
        model.experts = model.experts[::-1]
    with pytest.raises(RankError):
        model(x)
    model.peaks = None if dist.get_rank() else []
    with pytest.raises(AttributeError if dist.get_rank() else RankError):
        model(x)
    reference = Checkpointed()
    for globs in ({"*.up.weight": ("model", None)}, {"x": ("model", None)}, "auto"):
        with pytest.warns(FallbackWarning, match="graph break"):
            model = sharded_copy(reference, x, shardings=globs)
        assert_same_gradients(lambda each: each(x), model, reference)


class Noisy(nn.Linear):
    def forward(self, x, limit=None):
        y = super().forward(x)
        return y if limit is None or y.max() < limit else y + torch.rand(y.shape)


class Reading(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)) * self.read(y.detach())


def ways_to_read_values(folder):
    torch.manual_seed(0)
    reference, x = Reading(8, 6), torch.randn(4, 8)
    for reference.read in (
        lambda y: y[0].tolist()[0],
        lambda y: float(f"{y.sum():.1f}"),
        lambda y: torch.tensor([y[0, 0], y[1, 1]]).sum(),
        lambda y: y[y > 0].mean(),
        lambda y: float(np.median(y)),
    ):
        with pytest.warns(FallbackWarning, match="graph break"):
            model = sharded_copy(reference, x, shardings={"weight": ("model", None)})
        assert model.bias.placements == (Shard(0),)
        assert_same_gradients(lambda each: each(x), model, reference)


def a_later_graph_break(folder):
    torch.manual_seed(0)
    reference, x = Noisy(8, 6), torch.randn(4, 8)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        model = sharded_copy(reference, x, shardings={"weight": ("model", None)})
    torch.manual_seed(dist.get_rank())
    with pytest.warns(FallbackWarning, match="y.max"):
        result = model(x, limit=-9)
    torch.manual_seed(0)
    assert_close(result, reference(x, limit=-9), **CLOSE)
    assert model(x).placements == (Shard(1),)
    with pytest.raises(RankError):
        model(x, limit=9 if dist.get_rank() else -9)


class Fused(nn.Module):
    """It has unequal segments, and equal ones."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.qkv, self.out = nn.Linear(8, 16), nn.Linear(4, 8)
        self.gate_up, self.down = nn.Linear(8, 24), nn.Linear(12, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).split([8, 4, 4], -1)
        x = x + self.out((q.view(-1, 4, 2).sum(-1) * k).tanh() * v)
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up)


FUSED_GLOBS = {"qkv.weight": ("model", None), "gate_up.weight": ("model", None)}


def placed_as(tensor, other):
    if isinstance(other, DTensor):
        tensor = tensor.redistribute(placements=other.placements)
        assert tensor.to_local().shape == other.to_local().shape
    return tensor


def weights_in_segments(folder):
    reference, x, rank = Fused(), torch.randn(4, 8), dist.get_rank()
    model = sharded_copy(reference, x, shardings=FUSED_GLOBS).to("cpu")
    rows = [*range(4 * rank, 4 * rank + 4), *(at + 2 * rank for at in (8, 9, 12, 13))]
    assert_close(model.qkv.weight.to_local(), reference.qkv.weight[rows])
    for settings in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        optimisers = [
            torch.optim.AdamW(m.parameters(), 0.01, **settings) for m in (model, reference)
        ]
        assert_same_gradients(lambda each: each(x), model, reference)
        for each in (model, reference):
            each(-x).sum().backward()
        with mock.patch.object(SegmentedDTensor, "_gathered", side_effect=AssertionError):
            clip, foreach = nn.utils.clip_grad_norm_, settings.get("foreach")
            ours, theirs = (clip(m.parameters(), 1, foreach=foreach) for m in (model, reference))
            for optimiser in optimisers:
                optimiser.step()
        assert_close(whole(ours), theirs, **CLOSE)
        assert_same_state(model, reference)
    for function in (
        lambda w: w[5:11] * 2,
        lambda w: w @ w.T,
        lambda w: w.cumsum(0) + w,
        lambda w: w.norm(dim=1),
        lambda w: whole(w).flip(0),
        lambda w: w.double().flatten(),
        lambda w: w * placed_as(w.cumsum(0), w),
    ):
        assert_same_gradients(lambda each, f=function: f(each.qkv.weight), model, reference)
        assert_close(whole(function(model.qkv.weight)), function(reference.qkv.weight), **CLOSE)
    with torch.no_grad():
        weight = model.qkv.weight
        assert_close(
            weight.redistribute(placements=[Shard(0)]).to_local(), whole(weight).chunk(2)[rank]
        )
        rows = [each.qkv.weight[7:10] for each in (model, reference)]
        for each, view in zip((model, reference), rows):
            each.qkv.weight.mul_(each.qkv.bias[:, None])
            view.T[1].add_(1)
            each.qkv.weight.data.view(-1)[::3].neg_()
            each.qkv.weight[0] = each.qkv.weight[9]
        assert_close(whole(rows[0]), rows[1], **CLOSE)
    assert_same_state(model, reference)
    options = StateDictOptions(full_state_dict=True)
    assert_close(
        get_model_state_dict(model, options=options), dict(reference.state_dict()), **CLOSE
    )
    torch.save(copy.deepcopy(model.state_dict()), folder / f"fused-{rank}")
    for seed, from_first in ((2, False), (1, True)):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_first)
        set_model_state_dict(model, Fused(seed).state_dict(), options=options)
        assert_same_state(model, Fused(seed))
    values = torch.arange(128.0).view(16, 8)
    placed = distribute_tensor(values + rank, weight.device_mesh, weight.placements)
    assert placed.placements == weight.placements and torch.equal(whole(placed), values)
    layout = {"shape": weight.shape, "stride": weight.stride()}
    uncut = DTensor.from_local(values, weight.device_mesh, weight.placements, **layout)
    model.load_state_dict({"qkv.weight": uncut}, strict=False)  # As PEFT loads an adapter.
    assert torch.equal(whole(model.qkv.weight), values)
    model.load_state_dict(Fused(seed=1).state_dict())
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "fused")
    checkpoint.load(state := Fused().state_dict(), checkpoint_id=folder / "fused")
    assert_close(state, Fused(seed=1).state_dict())
    model.load_state_dict(torch.load(folder / f"fused-{rank}"))
    assert_same_state(model, reference)
    rounded = sharded_copy(reference, x, shardings=FUSED_GLOBS, precision="int8")
    with torch.no_grad():  # Weights are rounded again after each change.
        for _ in range(2):
            assert (rounded(x) - reference(x)).norm() < 0.02 * reference(x).norm()
            for each in (rounded, reference):
                each.gate_up.weight.mul_(-3)
                each.qkv.weight.data = -each.qkv.weight.data
    with mock.patch.object(segmented, "is_dispatched", return_value=False):
        model = sharded_copy(reference, x, shardings=FUSED_GLOBS)
    assert model.qkv.weight.placements == (Shard(0),)
    assert_close(model(x), reference(x), **CLOSE)


def segments_on_another_mesh(folder):
    reference, x = Fused(seed=1), torch.randn(4, 8)
    with torch.device("meta"):
        model = Fused()
    axloom.parallelize(model, x, mesh=axloom.Mesh(model=4), shardings=FUSED_GLOBS)
    checkpoint.load(model.state_dict(), checkpoint_id=folder / "fused")
    assert_same_state(model, reference)
    assert_same_gradients(lambda each: each(x), model, reference)
    # Three heads divide unevenly, and another mesh dim cuts the same axis.
    mesh, values = init_device_mesh("cpu", (2, 2)), torch.arange(48.0).view(12, 4)
    placed = placement.Placement(placement.Shard(0, cuts.Cut(*n)) for n in ((12, 6), (3, 2)))
    part = values[placed.local_slices(values.shape, mesh.get_coordinate())]
    uneven = SegmentedDTensor.of(part, values.shape, placed, mesh)
    assert_close((whole(uneven * 2), whole(uneven.norm())), (values * 2, values.norm()))
    checkpoint.save({"values": uneven}, checkpoint_id=folder / "uneven")
    checkpoint.load(state := {"values": values * 0}, checkpoint_id=folder / "uneven")
    assert_close(state["values"], values)


def a_trainer_that_is_imported_later(folder):
    assert "transformers.trainer" not in sys.modules
    model = sharded_copy(nn.Linear(8, 6), torch.ones(4, 8), shardings={"input": ("model", None)})
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=3)
    ours, other = (transformers.Trainer(each, arguments) for each in (model, nn.Linear(8, 6)))
    assert (ours.args.train_batch_size, ours.args.should_save) == (6, dist.get_rank() == 0)
    assert type(other) is transformers.Trainer and other.args.train_batch_size == 3
