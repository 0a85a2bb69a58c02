"""A sharded call that was compiled before is only traced, and never gets another call's plan."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from numpy_harness import run_python
from torch import nn
from torch.testing import assert_close

import axloom
from axloom.errors import AxloomError
from axloom.frontend.torch.sharding import tracing
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.planning import Planner
from axloom.options import Options
from axloom.runtime.cache import cache_entries

X = torch.arange(16.0).view(4, 4) / 8


@pytest.fixture(autouse=True, scope="module")
def own_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def translations(monkeypatch, tmp_path):
    """With an empty cache."""
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    made, translate = [], tracing.translate
    monkeypatch.setattr(tracing, "translate", lambda *a, **k: made.append(1) or translate(*a, **k))
    return made


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sharded(function, x=X, **options):
    return axloom.parallelize(Net(function), x, mesh=axloom.Mesh(m=1), **options)(x)


TRAINING = """
import sys, torch, axloom
from axloom import pipeline
from axloom.frontend.torch.sharding import tracing

if sys.argv[1] == "warm":
    del tracing.translate, pipeline.shard, pipeline.fuse

class Net(torch.nn.Sequential):
    def forward(self, x):
        heads = super().forward(x).view(4, 3, 4).transpose(0, 1)
        mixed = (heads @ heads.mT).softmax(-1) @ heads
        return mixed.transpose(0, 1).reshape(4, 12).logcumsumexp(0)  # It is left to PyTorch.

torch.manual_seed(0)
layers = torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Flatten()
net, x = Net(*layers), torch.randn(4, 2, 5)
axloom.parallelize(net, x, mesh=axloom.Mesh(m=1))
(y := net(x)).square().sum().backward()
print(y.tolist(), net[0].weight.grad.full_tensor().tolist(), net[1].running_mean.tolist())
"""


def test_a_second_process_neither_translates_nor_partitions_nor_fuses(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINING)
    cold = run_python(script, "cold", PYTHONHASHSEED="1")
    assert run_python(script, "warm", PYTHONHASHSEED="2") == cold


def rank_plan(x=X, device=(0,), mesh=2, glob=("m", None), mark=(None, None), strict=False):
    call = ModelCall(None, lambda x: axloom.shard(x * 2, *mark).sum(0), (x,), {})
    planner = Planner(axloom.Mesh(m=mesh), {"x": glob}, Options(strict=strict))
    return planner.first(call).for_rank(device)


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(5, 4)},
        {"x": X.double()},
        {"x": X.T},
        {"device": (1,)},
        {"mesh": 4},
        {"glob": (None, "m")},
        {"mark": (None, "m")},
        {"strict": True},
    ],
)
def test_each_thing_that_a_plan_depends_on_is_in_its_key(change, translations):
    first, again = rank_plan(), rank_plan()
    assert (again.fingerprint, again.inputs, len(translations)) == (
        first.fingerprint,
        first.inputs,
        1,
    )
    rank_plan(**change)
    assert len(translations) == 2


@pytest.mark.parametrize("numbers", [(1.0, 1 + 2**-40), (0.0, -0.0), (math.nan, -math.nan)])
def test_numbers_that_are_nearly_the_same_have_their_own_plans(numbers, translations):
    for count, number in enumerate(numbers, 1):
        result = sharded(lambda x, number=number: torch.full_like(x, number), X.double())
        assert_close(result, torch.full_like(result, number), rtol=0, atol=0, equal_nan=True)
        assert len(translations) == 2 * count


def test_the_values_of_constants_are_not_stored(translations):
    for value in (2.0, 3.0):
        assert_close(sharded(lambda x, value=value: x * torch.tensor([value] * 4)), X * value)
    assert len(translations) == 2


def test_a_plan_for_symbolic_sizes_is_stored_with_the_guards_of_its_translation(translations):
    def pooled(x):
        return nn.functional.adaptive_avg_pool1d(x, 2) + x.cumprod(1)[:, -2:]

    counts = []
    for _ in range(2):
        net = axloom.parallelize(Net(pooled), X, mesh=axloom.Mesh(m=1))
        for length in (4, 6, 8, 5):
            x = torch.linspace(0, 1, 3 * length).view(3, length)
            assert_close(net(x), pooled(x))
        counts.append(len(translations))
    assert counts[0] == counts[1]


def test_native_state_that_no_guard_sees_gets_no_stale_plan(monkeypatch, tmp_path):
    for name in ("a", "longer"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert_close(sharded(lambda x: x * len(os.getcwd())), X * len(os.getcwd()))


def test_a_custom_operator_is_translated_each_time(translations):
    @torch.library.custom_op("cached_plans::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    for count in (2, 4):
        assert_close(sharded(lambda x: twice(x) + 1), X * 2 + 1)
        assert len(translations) == count


def test_strict_still_refuses_a_fallback_whose_plan_is_stored():
    def ordered(x):
        return x.logcumsumexp(0)

    assert_close(sharded(ordered), ordered(X))
    with pytest.raises(AxloomError, match="logcumsumexp"):
        sharded(ordered, strict=True)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"4", b"2")])
def test_a_damaged_plan_is_made_again(damage, translations):
    for expected in (2, 4, 4):
        assert_close(sharded(torch.sin), X.sin())
        assert len(translations) == expected
        for entry in cache_entries() if expected == 2 else ():
            entry.write_bytes(damage(entry.read_bytes()))
