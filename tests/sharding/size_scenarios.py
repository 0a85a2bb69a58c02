"""Sizes that change between calls, or differ between ranks. `rank_scenarios.py` runs these."""

import contextlib
import copy
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from tiny_models import LLAMA_GLOBS, SIZES, gpt2, llama, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional
from torch.testing import assert_close
from user_scenarios import CLOSE, assert_same_gradients, assert_same_state, sharded_copy, whole

import axloom
from axloom.errors import RankError
from axloom.frontend.torch.sharding import rank_calls, variants


@contextlib.contextmanager
def compilations():
    with mock.patch.object(variants, "RankCall", wraps=variants.RankCall) as made:
        yield made


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.is_timed = nn.Linear(8, 12), nn.Linear(12, 8), False

    def forward(self, x, scale):
        if self.is_timed:
            time.time()
        return self.down(self.up(x).tanh() * scale).mean(1)


def check_scaled(model, reference, batch, length, scale=0.5):
    x = torch.linspace(-2, 2, batch * length * 8).view(batch, length, 8)
    assert_same_gradients(lambda each: each(x, scale), model, reference)


def changing_sizes(folder):
    """Each axis is cut in turn, evenly and not."""
    reference, x = Scaled(), torch.ones(4, 6, 8)
    for globs in [{"x": ("m", None, None)}, {"x": (None, "m", None)}, {"up.weight": ("m", None)}]:
        model = sharded_copy(reference, x, 0.5, shardings=globs, dim="m")
        with compilations() as made:
            for step, sizes in enumerate([(4, 6), (4, 9), (3, 2), (7, 8)]):
                check_scaled(model, reference, *sizes, scale=0.5 + step)
        assert made.call_count == 2
    with pytest.raises(RankError, match="disagree on the plan"):
        model(x, 0.5 + dist.get_rank())
    losses = [model(x[:, :length].clone(), 0.5).sum() for length in (3, 4)]
    with pytest.raises(RankError, match="disagree on the plan"):
        losses[dist.get_rank()].backward()
    check_scaled(model, reference, 1, 5)


def one_rank_traces_again(folder):
    reference = Scaled()
    model = sharded_copy(
        reference, torch.ones(4, 6, 8), 0.5, shardings={"up.weight": ("model", None)}
    )
    for length in (6, 9):
        check_scaled(model, reference, 4, length)
    with compilations() as made:
        if dist.get_rank() == 0:
            model.up.register_forward_hook(lambda *call: None)
        for length in (6, 5):
            check_scaled(model, reference, 4, length)
    assert not made.called
    model.is_timed = dist.get_rank() == 0  # That rank can no longer use symbols.
    for length in (5, 6, 5):
        check_scaled(model, reference, 4, length)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 1}
    config = transformers.T5Config(vocab_size=50, **sizes, decoder_start_token_id=0, dropout_rate=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def check_generation(reference, globs, example, settings):
    model = sharded_copy(reference, shardings=globs, kwargs=example)
    with mock.patch.object(
        rank_calls.pipeline, "compile_for_device", wraps=rank_calls.pipeline.compile_for_device
    ) as programs:
        for length, options in enumerate(settings, 5):
            mask = (torch.arange(length) >= torch.arange(2)[:, None]).long()
            given = {"inputs": tokens(2, length), "attention_mask": mask, **options}
            given |= {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
            found = []
            for each in (model, reference):
                torch.manual_seed(dist.get_rank() if each is model else 0)
                found.append(each.generate(**given, output_scores=True, pad_token_id=0))
            assert_close(found[0].sequences, found[1].sequences)
            assert_close(tuple(map(whole, found[0].scores)), found[1].scores, **CLOSE)
            cache = getattr(found[0].cache, "self_attention_cache", found[0].cache)
            assert cache.layers[0].keys.placements == (Shard(1),)
    graphs = [call.args[0] for call in programs.call_args_list]
    assert {e.kind for graph in graphs for e in rank_calls.exchanges_in(graph)} == {"all_reduce"}
    return len(graphs)


def generating(folder):
    globs = {**LLAMA_GLOBS, "lm_head.weight": ("model", None)}
    settings = [{}, {"do_sample": True}, {"num_beams": 3}]
    assert check_generation(llama(1), globs, {"input_ids": tokens()}, settings) == 3


def generating_with_gpt2(folder):
    globs = {"*.c_attn.weight": (None, "model"), "*.c_fc.weight": (None, "model")}
    assert check_generation(gpt2(1), globs, {"input_ids": tokens()}, [{}, {"num_beams": 2}]) == 3


def generating_with_t5(folder):
    globs = {"*.q.weight": ("model", None), "*.wi.weight": ("model", None)}
    example = {"input_ids": tokens(), "decoder_input_ids": tokens()}
    assert check_generation(t5(), globs, example, [{}, {"num_beams": 2}]) <= 7


def own_rows(tensor, mesh):
    placements = [Shard(0), *[Replicate()] * (mesh.ndim - 1)]
    return DTensor.from_local(tensor, mesh, placements)


def check_own_lengths(reference, steps, arguments, padded, loss_of, mesh=None, **options):
    """`arguments` makes a rank's, and `padded` those of one process from every rank's."""
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("data",))
    model = None
    with compilations() as made:
        for lengths in steps:
            everyones = [arguments(length, seed) for seed, length in enumerate(lengths)]
            own = {k: own_rows(v, mesh) for k, v in everyones[mesh.get_coordinate()[0]].items()}
            model = model or axloom.parallelize(
                copy.deepcopy(reference), kwargs=own, mesh=mesh, **options
            )
            given = {model: own, reference: padded(everyones)}
            assert_same_gradients(lambda m, given=given: loss_of(m(**given[m])), model, reference)
    assert_same_state(model, reference)
    return made.call_count


def with_padding(everyones):
    longest = {name: max(each[name].shape[1] for each in everyones) for name in everyones[0]}

    def pad(name, tensor):
        value = -100 if name == "labels" else 0
        return functional.pad(tensor, (0, longest[name] - tensor.shape[1]), value=value)

    return {name: torch.cat([pad(name, each[name]) for each in everyones]) for name in longest}


def text(length, seed):
    ids = tokens(2, length, seed)
    mask = torch.arange(length) < length - torch.arange(2)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def llama_on_own_lengths(folder):
    steps = (5, 5), (7, 7), (4, 9), (6, 3)
    assert check_own_lengths(llama(1).train(), steps, text, with_padding, lambda r: r.loss) == 2


def accumulating_on_own_lengths(folder):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("data",))
    reference, model = Rows(lambda rows: flat(rows).square().mean()), None
    for step, lengths in enumerate([(4, 9), (6, 3), (5, 7), (8, 4)]):
        everyones = [features(length, seed) for seed, length in enumerate(lengths)]
        own = {k: own_rows(v, mesh) for k, v in everyones[dist.get_rank()].items()}
        model = model or axloom.parallelize(copy.deepcopy(reference), kwargs=own, mesh=mesh)
        with model.no_sync() if step in (1, 2) else contextlib.nullcontext():
            model(**own).backward()
        assert model.up.weight.grad.placements[0].is_partial() == (step in (1, 2))
        reference(**listed(everyones)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(ours.grad.to_local(), theirs.grad, **CLOSE)


def bert_on_own_lengths(folder):
    torch.manual_seed(0)
    reference = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_hidden_layers=1))
    steps = (5, 8), (7, 4), (6, 6)
    assert check_own_lengths(reference.eval(), steps, text, with_padding, lambda r: r.loss) == 1


def t5_on_own_lengths(folder):
    def pair(length, seed):
        return {**text(length, seed), "labels": tokens(2, 12 - length, seed)}

    assert check_own_lengths(t5(), [(5, 8), (7, 3)], pair, with_padding, lambda r: r.loss) == 1


class Rows(nn.Module):
    """It takes one batch, or a list of them for which it computes the same as for their rows."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.loss = nn.Parameter(torch.randn(16, 4)), loss
        self.mix, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        if isinstance(x, list):
            return self.loss([row for batch in x for row in self.hidden(batch)])
        return self.loss(self.hidden(x))

    def hidden(self, x):
        return self.down(self.up(x + self.mix(self.places[: x.shape[1]]).tanh()).tanh())


def flat(rows):
    return torch.cat(rows) if isinstance(rows, list) else rows.flatten(0, 1)


def pooled(rows):
    return torch.stack([row.mean(0) for row in rows]) if isinstance(rows, list) else rows.mean(1)


def features(length, seed):
    return {"x": torch.randn(3, length, 4, generator=torch.Generator().manual_seed(seed))}


def listed(everyones):
    return {"x": [each["x"] for each in everyones]}


def counts_over_own_lengths(folder):
    def loss(rows):
        centred = functional.batch_norm(flat(rows), None, None, training=True)
        spread = functional.mse_loss(centred.sin(), flat(rows).detach()) + flat(rows).var()
        return spread + (pooled(rows) @ pooled(rows).T).cos().mean() + flat(rows).amax()

    assert check_own_lengths(Rows(loss), [(3, 7), (9, 2)], features, listed, lambda r: r) == 1


class Along(nn.Module):
    """Each row's result depends on its own length. Like `Rows`, it also takes a list of batches."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)
        self.places, self.gain = nn.Embedding(16, 4), nn.Parameter(torch.randn(4))

    def forward(self, x):
        batches = [self.conv(each.mT) for each in (x if isinstance(x, list) else [x])]
        if isinstance(x, list):
            joined = self.norm(torch.cat([flat(each.mT) for each in batches]))
            parts = joined.split([each[:, 0].numel() for each in batches])
            return torch.cat([self.rows(part.view(3, -1, 4)) for part in parts])
        return self.rows(self.norm(batches[0]).mT)

    def rows(self, h):
        length = h.shape[1]
        h = h + self.places(torch.arange(length).flip(0)) * self.gain / length**0.5
        best = h.gather(1, h.argmax(1, keepdim=True))[:, 0]
        steps = (h[:, 1:] - h[:, :-1]).square().mean(1)
        return best + steps + h[:, -1] + (h.softmax(1) * h.cumsum(1)).sum(1) + h.std(1)


def along_own_lengths(folder):
    assert check_own_lengths(Along(), [(4, 7), (9, 5)], features, listed, lambda r: r) == 1
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("data",))
    columns = torch.ones(9, 40, 8)[: 5 + 3 * dist.get_rank(), :30]  # The batch comes second.
    x = DTensor.from_local(columns, mesh, [Shard(1)])
    dropped = axloom.parallelize(nn.Dropout(), x, mesh=mesh)(x).to_local()
    assert dropped.shape == columns.shape
    assert 0.9 < dropped.mean() < 1.1


def own_lengths_on_two_dims(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    options = {"mesh": mesh, "shardings": {"up.weight": ("model", None)}, "fsdp": "data"}
    reference = Rows(lambda rows: flat(rows).square().mean())
    assert (
        check_own_lengths(reference, [(3, 7), (9, 2)], features, listed, lambda r: r, **options)
        == 1
    )


def own_lengths_that_have_no_meaning(folder):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("data",))
    even, uneven = (own_rows(features(n, 0)["x"], mesh) for n in (4, 4 + 3 * dist.get_rank()))
    for loss, message in [
        (lambda h: h.mean(0).sin().sum(), r"(?s)4 or 7 long.*position by position.*size_scenarios"),
        (lambda h: h.flip(0).sum(1), "position by position"),
        (lambda h: h - h.sum() / h.shape[0] / h.shape[1], "depend on the length"),
        (lambda h: (h / torch.ones_like(h).sum()).sum(), "one rank's length"),
        (lambda h: h.flatten() * torch.arange(h.numel()), "positions of the whole batch"),
        (lambda h: h.sum() if h.shape[1] > 5 else h.mean(), r"needs \(axis 1 of x\) >= 6"),
        (lambda h: (h.sum(), h.numel()), "returns or branches on a number"),
        (lambda h: h.sum() * (2 if h.numel() == 132 else 3), "returns or branches on a number"),
        (lambda h: (h.sum(1), torch.arange(h.shape[1]).sum()), "depend on the length"),
    ]:
        model = axloom.parallelize(Rows(loss), even, mesh=mesh)
        with torch.no_grad(), pytest.raises(RankError, match=message):
            model(uneven)
    with pytest.raises(RankError, match="equally many rows"):
        model(own_rows(torch.ones(2 + dist.get_rank(), 4, 4), mesh))
    assert_close(whole(model(even)[0]), Rows(loss)(whole(even))[0], **CLOSE)
