"""A sharded model follows whatever its code reads, and refuses what it could not repeat."""

import builtins
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import io
import itertools
import logging
import multiprocessing
import operator
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tiny_models import bert, llama, tokens
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import axloom
from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import tracing, variants

ONE, X = axloom.Mesh(m=1), torch.arange(8.0).view(2, 4) / 8
Sign = enum.IntEnum("Sign", {"PLUS": 1, "MINUS": -1})
SCALE, CALLS, SETTINGS = 1.0, 0, {"by": 1.0}
THIS = sys.modules[__name__]


@pytest.fixture(autouse=True, scope="module")
def own_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def own_globals(monkeypatch):
    for name in ("SCALE", "CALLS", "SETTINGS"):
        monkeypatch.setattr(THIS, name, copy.copy(getattr(THIS, name)))
    monkeypatch.setattr(builtins, "PUT_THERE", 1, raising=False)
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("TEST_SCALE", "1")


@pytest.fixture
def traces(monkeypatch):
    made, record = [], tracing._record
    monkeypatch.setattr(tracing, "_record", lambda *args: made.append(1) or record(*args))
    return made


class Net(nn.Module):
    def __init__(self, function, value=None):
        super().__init__()
        self.function, self.value = function, value

    def forward(self, x):
        return self.function(self, x)


@dataclasses.dataclass
class Config:
    scale: float = 1.0

    @property
    def doubled(self):
        return 2 * self.scale

    def __getitem__(self, key):
        return self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def closure(scale=1.0):
    return lambda: scale


def with_default():
    return lambda scale=1.0: scale


def own_class(**attributes):
    return type("Own", (), attributes)()


def imports_its_settings():
    import test_stale_models

    return test_stale_models.SCALE


def local_to_thread():
    (local := threading.local()).scale = 1.0
    return local


@axloom.kernel
def scaled(x):
    return axloom.compute(x.shape, lambda i, j: x[i, j] * SCALE)


def matched(config):
    match config:
        case Config(by):
            return by


def assign(value):
    return lambda m: setattr(m, "value", value)


def set_scale(m):
    m.value.scale = 2.0


def set_global(m):
    THIS.SCALE = 2.0


CHANGES = {
    "numpy scalar": (lambda: np.float64(1), lambda v: v, assign(np.cos(1.0))),
    "enum": (lambda: Sign.PLUS, int, assign(Sign.MINUS)),
    "partial": (
        lambda: functools.partial(max, 1),
        lambda v: v(0),
        assign(functools.partial(max, 2)),
    ),
    "keyword": (
        lambda: functools.partial(pow, exp=1),
        lambda v: v(2),
        lambda m: m.value.keywords.update(exp=2),
    ),
    "global": (int, lambda v: SCALE, set_global),
    "import": (int, lambda v: imports_its_settings(), set_global),
    "globals": (lambda: "SCALE", lambda v: globals()[v], set_global),
    "jit": (lambda: axloom.jit(lambda a: a * SCALE), lambda v: float(v(np.ones(1))[0]), set_global),
    "sys.modules": (int, lambda v: sys.modules[__name__].SCALE, set_global),
    "sys.argv": (int, lambda v: len(sys.argv), lambda m: sys.argv.append("-v")),
    "builtin": (int, lambda v: PUT_THERE, lambda m: setattr(builtins, "PUT_THERE", 2)),  # noqa: F821
    "back end's flag": (
        int,
        lambda v: 1 + torch.backends.cudnn.benchmark,
        lambda m: setattr(torch.backends.cudnn, "benchmark", True),
    ),
    "shared memory": (
        lambda: multiprocessing.Value("d", 1),
        lambda v: v.value,
        lambda m: setattr(m.value, "value", 2),
    ),
    "dict item": (int, lambda v: SETTINGS["by"], lambda m: SETTINGS.update(by=2.0)),
    "new key": (dict, lambda v: v.get("by", 1), lambda m: m.value.update(by=2.0)),
    "long list": (lambda: [1] * 99, sum, lambda m: m.value.__setitem__(50, 2)),
    "set": (set, lambda v: 1 + ("a" in v), lambda m: m.value.add("a")),
    "deque": (lambda: collections.deque([1, 2]), lambda v: v[0], lambda m: m.value.rotate()),
    "closure": (
        closure,
        lambda v: v(),
        lambda m: setattr(m.value.__closure__[0], "cell_contents", 2),
    ),
    "default": (with_default, lambda v: v(), lambda m: setattr(m.value, "__defaults__", (2,))),
    "class attribute": (
        lambda: own_class(scale=1),
        lambda v: v.scale,
        lambda m: setattr(type(m.value), "scale", 2),
    ),
    "shadowing": (lambda: own_class(scale=1), lambda v: v.scale, set_scale),
    "method": (
        lambda: own_class(get=lambda _: 1),
        lambda v: v.get(),
        lambda m: setattr(type(m.value), "get", lambda _: 2),
    ),
    "new attribute": (own_class, lambda v: getattr(v, "scale", 1), set_scale),
    "config": (Config, lambda v: v.scale, set_scale),
    "nested": (
        lambda: [{"a": Config()}],
        lambda v: v[0]["a"].scale,
        lambda m: setattr(m.value[0]["a"], "scale", 2),
    ),
    "property": (Config, lambda v: v.doubled, set_scale),
    "special method": (Config, lambda v: v[0], set_scale),
    "match": (Config, matched, set_scale),
    "function's attribute": (closure, lambda v: getattr(v, "scale", 1), set_scale),
    "compared": (types.SimpleNamespace, lambda v: v == types.SimpleNamespace(), set_scale),
    "read-only view": (
        lambda: types.MappingProxyType(SETTINGS),
        lambda v: v["by"],
        lambda m: SETTINGS.update(by=2.0),
    ),
    "slots": (Slotted, lambda v: v.scale, set_scale),
    "namespace": (lambda: types.SimpleNamespace(scale=1), lambda v: v.scale, set_scale),
    "computed name": (
        lambda: own_class(s1=1),
        lambda v: getattr(v, f"s{len('a')}"),
        lambda m: setattr(m.value, "s1", 2),
    ),
    "name in a variable": (
        Config,
        lambda v: sum(getattr(v, n) for n in ["SCALE".lower()]),
        set_scale,
    ),
    "vars": (Config, lambda v: sum(vars(v).values()), set_scale),
    "asdict": (Config, lambda v: sum(dataclasses.asdict(v).values()), set_scale),
    "attrgetter": (
        lambda: (operator.attrgetter("scale"), Config()),
        lambda v: v[0](v[1]),
        lambda m: setattr(m.value[1], "scale", 2),
    ),
    "cached": (
        lambda: functools.cache(Config),
        lambda v: v().scale,
        lambda m: setattr(m.value(), "scale", 2),
    ),
    "weak": (
        lambda: (weakref.ref(c := Config()), c),
        lambda v: v[0]().scale,
        lambda m: setattr(m.value[1], "scale", 2),
    ),
    "thread-local": (local_to_thread, lambda v: v.scale, set_scale),
    "context variable": (
        lambda: contextvars.ContextVar("s", default=1),
        lambda v: v.get(),
        lambda m: m.value.set(2),
    ),
    "environment": (
        int,
        lambda v: float(os.getenv("TEST_SCALE")),
        lambda m: os.environ.update(TEST_SCALE="2"),
    ),
    "array": (lambda: np.ones(4, np.float32), torch.tensor, lambda m: m.value.fill(2)),
    "array's sum": (lambda: np.ones(4), lambda v: float(v.sum()), lambda m: m.value.fill(2)),
    "tensor in a dict": (
        lambda: {"t": torch.ones(4)},
        lambda v: v["t"],
        lambda m: m.value.update(t=torch.zeros(4)),
    ),
    "tensor's data": (
        lambda: torch.ones(4),
        lambda v: v,
        lambda m: setattr(m.value, "data", torch.zeros(1)),
    ),
    "distribution": (
        lambda: torch.distributions.Normal(torch.ones(4), 1, False),
        lambda v: v.mean,
        lambda m: setattr(m.value, "loc", torch.zeros(4)),
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_plan_notices_what_its_code_reads(case):
    make, read, change = CHANGES[case]
    net = Net(lambda m, x: x * read(m.value), make())
    plan, before = axloom.plan(net, X, mesh=ONE), net(X)
    assert_close(plan.simulate(X), before)
    change(net)
    assert not torch.equal(net(X), before)
    if case in ("array", "tensor in a dict", "distribution"):  # The graph is as it was.
        assert_close(plan.simulate(X), net(X))
    else:
        with pytest.raises(ShardingError, match="another call"):
            plan.simulate(X)


@pytest.mark.parametrize("case", ["numpy scalar", "enum", "partial", "dict item", "config"])
def test_a_sharded_model_sees_what_its_code_reads(case):
    make, read, change = CHANGES[case]
    net = axloom.parallelize(Net(lambda m, x: x * read(m.value), make()), X, mesh=ONE)
    net(X)
    change(net)
    assert_close(net(X), X * read(net.value))


def test_an_item_that_moves_to_the_next_list_is_noticed():
    net = Net(lambda m, x: x * len(m.value[0]) + len(m.value[1]), [[1, 2], [3]])
    axloom.parallelize(net, X, mesh=ONE)(X)
    net.value[1].insert(0, net.value[0].pop())
    assert_close(net(X), X + 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: scaled(x),
        lambda m, x: checkpoint(lambda x: x * SCALE, x, use_reentrant=False),
        lambda m, x: torch.no_grad()(lambda: x * SCALE)(),
    ],
)
def test_a_global_is_followed_into_code_that_a_library_calls(function):
    net = axloom.parallelize(Net(function), X, mesh=ONE)
    net(X)
    set_global(net)
    assert_close(net(X), X * 2)


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_a_plain_tensor_is_read_at_each_call(shape, traces):
    net = axloom.parallelize(Net(lambda m, x: x * (m.value + 1), torch.ones(shape)), X, mesh=ONE)
    net(X)
    net.value.add_(1)
    assert_close(net(X), X * 3)
    assert len(traces) == 2


def test_attributes_of_tensors_and_settings_of_pytorch_are_read():
    def function(m, x):
        is_strict = torch.are_deterministic_algorithms_enabled()
        return x * getattr(m.value, "gain", 1) + is_strict + 2 * torch.is_grad_enabled()

    net = axloom.parallelize(Net(function, nn.Parameter(torch.ones(1), False)), X, mesh=ONE)
    assert_close(net(X), X + 2)
    net.value.gain = 3
    assert_close(net(X), X * 3 + 2)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(net(X), X * 3 + 3)
    finally:
        torch.use_deterministic_algorithms(False)


def test_what_the_code_does_not_read_may_change_freely(traces):
    net = axloom.parallelize(Net(lambda m, x: x * m.value.scale * SCALE, Config()), X, mesh=ONE)
    for step in range(3):
        net.steps_taken, net.losses, net.value.steps_taken, THIS.CALLS = step, [step], step, step
        with net.register_forward_hook(lambda *call: None):
            net(X)
    assert len(traces) == 2
    for THIS.SCALE in (2.0, 1.0, 2.0):
        assert_close(net(X), X * SCALE)
    assert len(traces) == 3


@pytest.mark.parametrize("make", [bert, llama])
def test_a_hugging_face_model_follows_its_config(make, traces):
    model = axloom.parallelize(make(1), tokens(), mesh=ONE)
    traces.clear()
    with torch.no_grad():
        assert model(tokens()).hidden_states is None
        model(tokens(seed=1))
        assert len(traces) == 1
        model.config.output_hidden_states = True
        assert len(model(tokens()).hidden_states) == 2


def test_a_plan_outlasts_a_change_that_has_no_effect():
    plan = axloom.plan(lambda x: x * SETTINGS["by"], X, mesh=ONE)
    SETTINGS["other"] = 2.0
    assert_close(plan.simulate(X), X)


def count(m, x):
    global CALLS
    CALLS += 1
    return CALLS


@pytest.mark.parametrize(
    ("value", "effect", "message"),
    [
        (None, count, r"(?s)changes global CALLS.*stale_models\.py:\d+  return CALLS"),
        ([], lambda m, x: m.value.append(1) or len(m.value), "changes model.value"),
        (collections.Counter(), lambda m, x: m.value.update("a") or m.value["a"], "model.value"),
        (np.zeros(1), lambda m, x: torch.tensor(np.add(m.value, 1, out=m.value)), "model.value"),
        (itertools.count(), lambda m, x: next(m.value), "changes model.value"),
        (iter([1, 2, 3]), lambda m, x: next(m.value), "changes model.value"),
        ((k for k in range(3)), lambda m, x: next(m.value), "changes model.value"),
        (random.Random(0), lambda m, x: m.value.random(), "changes model.value"),
        (np.random.default_rng(0), lambda m, x: m.value.random(), "changes model.value"),
        (None, lambda m, x: np.random.default_rng().random(), r"(?s)urandom.*stale_models\.py"),
        ([1], lambda m, x: m.value.pop() if m.value else 0, "changes model.value"),
        (None, lambda m, x: x.grad, "uses a tensor's `grad`"),
        (None, lambda m, x: time.perf_counter(), r"(?s)uses perf_counter.*stale_models\.py:\d+"),
    ],
)
def test_an_effect_that_decides_the_result_is_refused(value, effect, message):
    with pytest.raises(ShardingError, match=message):
        axloom.plan(Net(lambda m, x: x + effect(m, x), value), X, mesh=ONE)


def test_an_answer_from_the_operating_system_is_asked_again(tmp_path, monkeypatch):
    net = Net(lambda m, x: x * len(os.path.basename(os.getcwd())), None)
    axloom.parallelize(net, X, mesh=ONE)
    for name in ("a", "bcd"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert_close(net(X), X * len(name))


@pytest.mark.parametrize(
    ("effect", "made", "message"),
    [
        (count, lambda m: CALLS, r"(?s)it changes global CALLS.*stale_models\.py:\d+"),
        (lambda m, x: m.value.append(x.shape), lambda m: len(m.value), "it changes model.value"),
    ],
)
def test_any_other_effect_happens_once_a_call(effect, made, message, monkeypatch):
    net = Net(lambda m, x: (effect(m, x), x * m.weight)[1], [])
    net.weight = nn.Parameter(torch.ones(4))
    axloom.parallelize(net, X, mesh=ONE)
    before = made(net)
    net(X).sum().backward()
    monkeypatch.delattr(variants, "RankCall")  # Nothing is compiled again.
    with pytest.warns(UserWarning, match=message):
        for _ in range(5):
            net(X).sum().backward()
    assert made(net) == before + 6
    assert_close(whole(net.weight.grad), 6 * X.sum(0))


@pytest.mark.parametrize("read", [lambda p: p.read_text(), np.loadtxt, os.path.getsize])
def test_a_file_is_read_at_each_call(read, tmp_path):
    (path := tmp_path / "scale").write_text("1")
    net = axloom.parallelize(Net(lambda m, x: x * float(read(path))), X, mesh=ONE)
    assert_close(net(X), X)
    path.write_text("02")
    assert_close(net(X), X * 2)


def test_a_needless_change_at_each_step_is_named():
    net = axloom.parallelize(Net(lambda m, x: x * SETTINGS["by"]), X, mesh=ONE)
    with pytest.warns(UserWarning, match=r"SETTINGS\['step'\] keeps changing"):
        for SETTINGS["step"] in range(5):
            assert_close(net(X), X)


@pytest.mark.parametrize("scale", [lambda: SCALE, lambda: torch.tensor([SCALE] * 4)])
def test_a_change_inside_a_branch_is_followed(scale):
    def branching(m, x):
        return torch.ops.higher_order.cond(
            x.sum() > 0, lambda x: (x * scale(),), lambda x: (-x,), (x,)
        )[0]

    net = axloom.parallelize(Net(branching), X, mesh=ONE)
    net(X)
    set_global(net)
    assert_close(net(X), X * 2)


def test_messages_appear_when_the_code_is_traced(caplog):
    class Notebook(io.TextIOBase):
        shown = io.StringIO()

        def write(self, text):
            return self.shown.write(text)

    def talking(x):
        print("printed")
        logging.getLogger(__name__).warning("logged")
        return x * SCALE

    with contextlib.redirect_stdout(Notebook()):
        plan = axloom.plan(talking, X, mesh=ONE)
    assert (Notebook.shown.getvalue(), caplog.messages) == ("printed\n", ["logged"])
    set_global(None)
    with pytest.raises(ShardingError, match="global SCALE has changed"):
        plan.simulate(X)


def test_a_cache_may_be_filled():
    net = Net(lambda m, x: x * m.value.setdefault(len(x), 3), {})
    assert_close(axloom.parallelize(net, X, mesh=ONE)(X), X * 3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, config):
        ctx.config = config
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.config.scale, None


def hooked(m, x):
    if (y := x + 0).requires_grad:
        y.register_hook(lambda gradient: -gradient * m.value.scale)
    return y


@pytest.mark.parametrize("function", [hooked, lambda m, x: Reversed.apply(x, m.value)])
def test_what_backward_code_reads_must_last_until_that_pass(function):
    net = Net(lambda m, x: function(m, x) * SCALE, Config())
    x = X.clone().requires_grad_()
    axloom.parallelize(net, x, mesh=ONE)
    loss = net(x).sum()
    net.value.scale = 3.0
    with pytest.raises(ShardingError, match="scale has changed since the forward pass"):
        loss.backward()
    loss = net(x).sum()
    set_global(net)
    loss.backward()
    assert_close(x.grad, torch.full_like(x, -3))


def test_a_checkpoint_recomputes_with_what_the_forward_pass_read():
    def inner(x):
        with torch.no_grad():
            scale = imports_its_settings()
        return (x * scale).sin()

    x = X.clone().requires_grad_()
    net = axloom.parallelize(
        Net(lambda m, x: checkpoint(inner, x, use_reentrant=False)), x, mesh=ONE
    )
    loss = net(x).sum()
    set_global(net)
    loss.backward()
    assert_close(x.grad, X.cos())


def tied():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    net[3].weight = net[0].weight
    return net


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.AdamW, eps=0.1, foreach=True),
        functools.partial(torch.optim.Adagrad, eps=0.1),
    ],
)
def test_an_optimiser_made_before_sharding_trains(make, steps_before):
    results = []
    for is_sharded in (True, False):
        net = tied()
        optimiser = make(net.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)
        for step in range(3):
            net(X).square().mean().backward()
            if is_sharded and step == steps_before:
                axloom.parallelize(net, X, mesh=ONE)
            net(X + 1).square().mean().backward()
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        assert all(parameter in optimiser.state for parameter in net.parameters())
        results.append(list(map(whole, net.state_dict().values())))
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_an_optimiser_whose_state_cannot_be_cut_is_refused():
    net = tied()
    optimiser = torch.optim.Adafactor(net.parameters())
    net(X).sum().backward()
    optimiser.step()
    with pytest.raises(ShardingError, match="the optimiser Adafactor"):
        axloom.parallelize(net, X, mesh=ONE)
    assert type(net[0].weight) is nn.Parameter


def test_any_other_holder_has_the_sharded_parameters():
    net = tied()
    parameters, mean = tuple(net.parameters()), net[1].running_mean
    axloom.parallelize(net, X, mesh=ONE)
    optimiser, before = torch.optim.SGD(parameters, 0.1), whole(net[0].weight).clone()
    net(X).square().mean().backward()
    nn.utils.clip_grad_norm_(parameters, 0.1)
    optimiser.step()
    assert not torch.equal(whole(net[0].weight), before)
    assert_close(parameters[0].full_tensor(), whole(net[0].weight))
    optimiser.zero_grad()
    assert net[0].weight.grad is None
    assert mean is net[1].running_mean
    with pytest.raises(ShardingError, match="optimiser's state or an average"):
        torch.zeros(4, 4).lerp_(parameters[0], 0.1)


def test_a_whole_buffer_goes_on_sharing_its_memory():
    net, values = Net(lambda m, x: x * m.gain), np.ones(4, np.float32)
    net.register_buffer("gain", torch.from_numpy(values))
    axloom.parallelize(net, X, mesh=ONE)(X)
    values[:] = 2
    assert_close(net(X), X * 2)


def test_a_parameter_that_the_code_reaches_through_a_list_trains():
    net = Net(lambda m, x: x * m.value[0])
    net.weight = nn.Parameter(torch.ones(4))
    net.value = [net.weight]
    axloom.parallelize(net, X, mesh=ONE)(X).sum().backward()
    torch.optim.SGD(net.parameters(), 1).step()
    assert_close(net(X), X * (1 - X.sum(0)))
    net.weight = nn.Parameter(torch.ones(4))
    with pytest.raises(ShardingError, match="none of its parameters"):
        net(X)


def test_an_old_parameter_may_be_assigned_or_passed():
    net = Net(lambda m, x: x * m.value, nn.Parameter(torch.ones(4)))
    old = net.value
    axloom.parallelize(net, X, mesh=ONE)
    net.value = old
    net(old).sum().backward()
    assert_close(whole(old.grad), torch.full((4,), 2.0))


@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True)])
def test_a_model_is_sharded_in_inference_mode(modes):
    with torch.inference_mode(modes[0]):
        net = tied().eval()
    with torch.no_grad():
        expected = net(X)
    with torch.inference_mode(modes[1]):
        axloom.parallelize(net, X, mesh=ONE)
    with torch.inference_mode():
        assert_close(net(X), expected)


def test_a_mask_from_the_meta_device_must_be_loaded():
    net = Net(lambda m, x: x * m.mask)
    net.register_buffer("mask", torch.ones(4, dtype=torch.bool, device="meta"))
    axloom.parallelize(net, X, mesh=ONE)
    with pytest.raises(ShardingError, match="mask came from the meta device"):
        net(X)
    net.load_state_dict({"mask": torch.zeros(4, dtype=torch.bool)})
    assert not net(X).any()


def test_tracing_leaves_a_profiler_running():
    with cProfile.Profile() as profiler:
        axloom.plan(lambda x: x + 1, X, mesh=ONE)
        closure()
    assert closure.__code__ in [entry.code for entry in profiler.getstats()]
