import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim.sgd import sgd

import axloom
from axloom import pipeline
from axloom.runtime.cpu.machines import FAMILIES, host_target
from axloom.runtime.frozen import FrozenValues

pytestmark = pytest.mark.usefixtures("fresh_torch")


def frozen(model, dynamic=False, **options):
    options |= {"freeze": True, "strict": True}
    return torch.compile(model, backend="axloom", dynamic=dynamic, options=options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def computed(monkeypatch):
    """Weak references to the values that were computed from weights, a list for each time."""
    made = []

    class Watched(FrozenValues):
        def __init__(self, compute, *rest):
            def watched(weights):
                values = compute(weights)
                made.append([weakref.ref(value) for value in values])
                return values

            super().__init__(watched, *rest)

    monkeypatch.setattr(pipeline, "FrozenValues", Watched)
    return made


def perceptron():
    return nn.Sequential(nn.Linear(40, 200), nn.GELU(), nn.Linear(200, 96)).eval()


class Untransposed(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / 30)

    def forward(self, x):
        return x @ self.weight


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(48, 130), nn.Linear(48, 130)

    def forward(self, x):
        return nn.functional.silu(self.gate(x)) * self.up(x)


def normalised_convolutions():
    layers = [nn.Conv2d(8, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU(), nn.Conv2d(96, 80, 1)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(80), nn.Conv2d(80, 72, 3, stride=2, padding=1))
    model(torch.randn(4, 8, 7, 7) * 3 + 1)
    return model


MODELS = {
    "perceptron": (perceptron, (3, 11, 40)),
    "long sums": (lambda: nn.Linear(1100, 131), (13, 1100)),
    "many rows": (lambda: nn.Linear(24, 100), (701, 24)),
    "untransposed": (lambda: Untransposed(70, 257), (9, 70)),
    "batched": (lambda: Untransposed(3, 20, 150), (3, 17, 20)),
    "siblings": (Gated, (21, 48)),
    "transformer": (lambda: nn.TransformerEncoderLayer(96, 3, 192, batch_first=True), (2, 9, 96)),
    "convolutions": (normalised_convolutions, (2, 8, 7, 7)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_frozen_weights_are_prepared_once_and_give_eagers_result(name, dynamic, computed):
    build, shape = MODELS[name]
    model = build().eval()
    compiled = frozen(model, dynamic=None)
    for _ in range(2):
        x = torch.randn(shape)
        if dynamic and name != "batched":
            torch._dynamo.mark_dynamic(x, 0)
        assert_close(compiled(x), model(x))
    assert len(computed) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_panels_suit_each_vector_width(family, monkeypatch):
    own = host_target(2)
    like = replace(FAMILIES[family], triple=own.triple, cpu=own.cpu, features=own.features)
    monkeypatch.setattr(pipeline, "host_target", lambda cores: like)
    model, x = Gated().double(), torch.randn(21, 48).double()
    torch.testing.assert_close(frozen(model)(x), model(x))


def test_verify_checks_frozen_kernels():
    model, x = perceptron(), torch.randn(12, 40)
    assert_close(frozen(model, verify=True)(x), model(x))


def test_batch_norm_is_one_scale_and_one_shift():
    model, x = nn.Sequential(nn.BatchNorm1d(1000)).eval(), torch.randn(4, 1000)
    (kernel,) = axloom.explain(model, x, freeze=True).kernels
    assert (kernel.bytes_read, kernel.arithmetic) == (x.nbytes + 2 * 4000, 2 * x.numel())


def test_without_the_option_nothing_is_kept(computed):
    torch.compile(perceptron(), backend="axloom")(torch.randn(12, 40))
    assert not computed


def test_each_instance_of_a_class_has_its_own_values(computed):
    models, x = [Gated(), Gated()], torch.randn(21, 48)
    for model in models * 2:
        assert_close(frozen(model)(x), model(x))
    assert len(computed) == 2


def test_a_model_made_where_a_dead_one_lay_gets_its_own_values():
    x = torch.randn(21, 48)
    for _ in range(6):
        model = Gated()
        assert_close(frozen(model)(x), model(x))
        del model
        gc.collect()


def test_the_values_die_with_their_model_while_another_lives(computed):
    kept, dying, x = Gated(), Gated(), torch.randn(21, 48)
    frozen(kept)(x), frozen(dying)(x)
    del dying
    gc.collect()
    assert [any(value() is not None for value in made) for made in computed] == [True, False]


def test_a_write_that_pytorch_sees_is_noticed():
    model, x = Gated(), torch.randn(21, 48)
    compiled = frozen(model)
    compiled(x)
    model.load_state_dict(Gated().state_dict())
    assert_close(compiled(x), model(x))


def test_a_buffer_that_the_call_updates_is_not_frozen():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(8))

        def forward(self, x):
            scaled = self.total.sqrt() * x
            self.total += x.abs()
            return scaled

    eager, compiled = Running(), frozen(Running())
    for x in torch.randn(3, 8):
        assert_close(compiled(x), eager(x))


def test_a_result_that_follows_from_weights_alone_is_new_at_each_call():
    class Exponentials(Untransposed):
        def forward(self, x):
            return self.weight.exp(), x + 1

    model, x = Exponentials(5), torch.randn(5)
    compiled = frozen(model)
    compiled(x)[0].zero_()
    assert_close(compiled(x), model(x))


def test_training_ignores_the_option(computed):
    model, x = perceptron(), torch.randn(12, 40)
    with torch.enable_grad():
        frozen(model)(x).sum().backward()
    assert model[0].weight.grad.any() and not computed


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model, x = perceptron(), torch.randn(12, 40)
        assert_close(frozen(model)(x), model(x))


def step_fused(optimiser):
    def write(model, x):
        with torch.enable_grad():
            model(x).square().sum().backward()
        optimiser(model.parameters(), lr=0.1, fused=True).step()

    return write


def step_one_element(model, x):
    model[0].weight.grad = torch.zeros(64, 64)
    model[0].weight.grad[37, 11] = 5
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()


def step_without_an_optimiser(model, x):
    weights, gradients = [model[0].weight], [torch.randn(64, 64)]
    settings = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False}
    sgd(weights, gradients, [None], fused=True, lr=0.1, maximize=False, **settings)


def update_statistics(model, x):
    model.train()(x * 5 + 3)
    model.eval()


def update_statistics_for_inference(model, x):
    with torch.inference_mode():
        update_statistics(model, x)


UNCOUNTED_WRITES = {
    "fused AdamW": step_fused(torch.optim.AdamW),
    "fused Adagrad": step_fused(torch.optim.Adagrad),
    "fused, of one element": step_one_element,
    "fused, as a function": step_without_an_optimiser,
    "statistics": update_statistics,
    "statistics under inference_mode": update_statistics_for_inference,
    "data": lambda model, x: model[0].weight.data.mul_(0.5),
    "data, of one element of a vector": lambda model, x: model[1].running_var.data[41:42].add_(3),
    "numpy": lambda model, x: model[0].weight.detach().numpy().fill(0.5),
    "storage": lambda model, x: model[0].weight.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("name", UNCOUNTED_WRITES)
def test_a_write_that_pytorch_does_not_count_is_noticed(name, computed):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval(), torch.randn(32, 64)
    compiled = frozen(model)
    before = compiled(x)
    UNCOUNTED_WRITES[name](model, x)
    assert not torch.allclose(before, model(x), atol=1e-2)
    for _ in range(2):
        assert_close(compiled(x), model(x))
    assert len(computed) == 2


def test_a_write_to_weights_made_in_inference_mode_is_noticed():
    with torch.inference_mode():
        model, x = perceptron(), torch.randn(12, 40)
        compiled = frozen(model)
        compiled(x)
        model.load_state_dict(perceptron().state_dict())
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("fused", [False, True])
def test_a_compiled_step_is_noticed_and_another_models_is_not(fused, computed):
    models, x = [Gated(), Gated()], torch.randn(21, 48)
    for model in models:
        frozen(model)(x)
    optimiser = torch.optim.SGD(models[0].parameters(), lr=1, fused=fused)
    models[0].up.weight.grad = torch.zeros(130, 48)
    models[0].up.weight.grad[37, 11] = 5
    torch.compile(optimiser.step, backend="axloom")()
    for model in models:
        assert_close(frozen(model)(x), model(x))
    assert len(computed) == 3


def test_an_odd_number_of_repeated_bfloat16_weights_is_padded_with_zeros():
    weight = nn.Parameter(torch.ones(200, 11, dtype=torch.bfloat16), requires_grad=False)
    weight[:, 10] = torch.inf

    def model(x):
        return x @ weight.repeat_interleave(3, 1)[:, :31].T

    assert (frozen(model)(torch.ones(19, 31, dtype=torch.bfloat16)) == torch.inf).all()
