import numpy as np
import pytest
import torch
import torch.nn.functional as F
from edited_files import VERSION_1, version_1_arguments

import axloom
from axloom.errors import ArgumentError, ExportError


class Mixed(torch.nn.Module):
    """The model in `version_1.axloom`. It has every kind of operation."""

    def __init__(self):
        super().__init__()
        waves = torch.sin(torch.arange(200.0))
        self.table = torch.nn.Parameter(waves[:44].reshape(11, 4))
        self.filters = torch.nn.Parameter(waves[50:98].reshape(4, 4, 3))
        self.register_buffer("positions", waves[100:164].reshape(16, 4).clone())

    def forward(self, ids, extra):
        x = F.embedding(ids, self.table) + self.positions[: ids.shape[1]] + extra
        x = F.conv1d(x.mT, self.filters, padding=1).mT
        attention = torch.softmax(x @ x.mT / 8, dim=-1)
        totals = x.new_zeros(11).index_add(0, ids.flatten(), extra[..., 0].flatten())
        return {"y": (attention @ x).cumsum(1), "more": (extra.argmax(-1), totals)}


def assert_like_mixed(loaded, batch, length):
    arrays = version_1_arguments(batch, length)
    with torch.no_grad():
        want = Mixed()(*map(torch.from_numpy, arrays))
    got = loaded(arrays[0], extra=arrays[1])
    torch.testing.assert_close(torch.from_numpy(got["y"]), want["y"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tuple(map(torch.from_numpy, got["more"])), want["more"])


@pytest.mark.parametrize("sizes", [(3, 7), (1, 16)])
def test_a_version_1_file_still_opens(sizes):
    assert_like_mixed(axloom.load(VERSION_1), *sizes)


def test_a_free_size_keeps_the_limit_that_tracing_found(shipped):
    examples = map(torch.from_numpy, version_1_arguments(2, 5))
    loaded = shipped(Mixed(), *examples, dynamic={"ids": {1: "length"}, "extra": {1: "length"}})
    assert_like_mixed(loaded, 2, 16)
    with pytest.raises(ArgumentError, match="length=17, but the model needs length <= 16"):
        loaded(*version_1_arguments(2, 17))


def test_a_size_of_one_takes_its_own_branch_and_other_branches_are_refused(shipped):
    def f(x):
        return x.squeeze() * 2 if x.shape[0] % 3 != 0 else x

    loaded = shipped(f, torch.ones(1, 3), dynamic={"x": ("n", None)})
    for n in (1, 5):
        x = torch.randn(3, n).T
        np.testing.assert_array_equal(loaded(x), f(x).numpy(), strict=True)
    with pytest.raises(ArgumentError, match=r"n=6, but the model needs n != 3\*\(n // 3\)"):
        loaded(torch.ones(6, 3))


def test_a_decomposition_may_add_its_own_conditions(shipped):
    def f(x):
        return torch.stack([x, x.roll(3)])

    loaded = shipped(f, torch.ones(8), dynamic={"x": ("n",)})
    np.testing.assert_array_equal(loaded(torch.arange(11.0)), f(torch.arange(11.0)))


def test_keys_must_keep_their_order_only_if_the_model_depends_on_it(shipped):
    layer, given = torch.nn.Linear(2, 2), {"a": torch.ones(3, 2), "b": torch.zeros(3, 2)}
    swapped, dynamic = dict(reversed(given.items())), {"d.a": ("n", None), "d.b": ("n", None)}
    by_key = shipped(lambda d: layer(d["a"]) - d["b"], given, dynamic=dynamic)
    np.testing.assert_allclose(by_key(swapped), layer(given["a"]).detach(), atol=1e-6)
    with pytest.raises(ArgumentError, match="must come in the order"):
        shipped(lambda d: torch.cat(list(d.values())), given)(swapped)


def test_a_size_that_must_divide(shipped):
    loaded = shipped(lambda x: x.view(-1, 4).sum(1), torch.ones(8), dynamic={"x": ("n",)})
    np.testing.assert_array_equal(loaded(np.arange(12, dtype=np.float32)), [6, 22, 38])
    with pytest.raises(ArgumentError, match="n=13"):
        loaded(np.ones(13, np.float32))


def test_bfloat16_weights_tied_weights_and_named_results(shipped, tmp_path):
    first, second = (torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16) for _ in range(2))
    second.weight = first.weight

    def f(x):
        return second(first(x.bfloat16())).max(1)

    x = torch.randn(8, 64)
    got, want = shipped(f, x)(x), f(x)
    np.testing.assert_allclose(got.values, want.values.float().detach(), atol=2e-2, strict=True)
    assert got._fields == ("values", "indices")
    assert (tmp_path / "model.axloom").stat().st_size < 2 * first.weight.nbytes


def test_a_recurrent_module_that_is_compiled_already(shipped):
    model, x = torch.nn.RNN(2, 3), torch.randn(2, 2)
    got = shipped(torch.compile(model, backend="eager"), x)(input=x)
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), model(x))


def takes_the_mode(x):
    return torch.mode(x + 1).values


def branches(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (
            takes_the_mode,
            torch.ones(4),
            r"mode cannot be exported.*\n.*_torch.py:\d+  return torch.mode",
        ),
        (branches, torch.ones(4), r"depends on the contents.*\n.*_torch.py:\d+  return x if"),
        (torch.nn.ReLU(), np.ones(4), "input is a numpy.ndarray.*\nUse tensors with PyTorch"),
        (torch.nn.Dropout(), torch.ones(4), "random numbers"),
        (torch.nn.BatchNorm1d(2), torch.ones(4, 2), "writes to running_mean"),
        (lambda x: x.add_(1), torch.ones(4), "writes to x"),
        (torch.nn.Linear(2, 2, device="meta"), torch.ones(2), "weight is on the meta device"),
        (lambda x: x, torch.ones(2, device="meta"), "x is on the meta device"),
        (lambda x: x, torch.ones(2).bfloat16(), "x is bfloat16"),
    ],
)
def test_refusals(shipped, tmp_path, capsys, model, example, message):
    with pytest.raises(ExportError, match=message):
        shipped(model, example)
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_a_size_that_the_code_fixes_is_refused(shipped):
    with pytest.raises(ExportError, match="the size 'n' cannot be free"):
        shipped(torch.nn.Linear(3, 2), torch.ones(3), dynamic={"input": ("n",)})


def test_dlpack_arguments_that_hide_something(shipped):
    loaded = shipped(lambda x: x + 1, np.ones(2, np.float32))
    np.testing.assert_array_equal(loaded(torch.ones(2)._neg_view()), [0, 0])
    with pytest.raises(ArgumentError, match=r"x cannot be read as float32\[2\].*detach"):
        loaded(torch.ones(2, requires_grad=True))


def test_a_roll_of_an_axis_padded_to_whole_windows_takes_a_free_size(shipped):
    def f(x):
        x = F.pad(x, (0, 0, 0, (4 - x.shape[1] % 4) % 4))
        return x.unflatten(1, (-1, 4)).softmax(2).flatten(1, 2).roll((2, -11), (1, 1))

    loaded = shipped(f, torch.randn(2, 18, 3), dynamic={"x": {1: "n"}})
    for n in (18, 13, 24, 6):
        x = torch.randn(2, n, 3)
        torch.testing.assert_close(torch.from_numpy(loaded(x)), f(x))


def test_the_error_for_an_empty_batch_states_the_least_size_of_any_graph(shipped):
    loaded = shipped(lambda x: -x, torch.ones(3, 2), dynamic={"x": ("batch", None)})
    with pytest.raises(ArgumentError, match=r"batch=0, but the model needs batch >= 1$"):
        loaded(torch.ones(0, 2))


@pytest.mark.slow
def test_swin_takes_a_free_batch(shipped):
    from transformers import SwinConfig, SwinModel

    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    model = SwinModel(SwinConfig(depths=[2], num_heads=[2], **sizes)).eval()
    loaded = shipped(model, torch.randn(2, 3, 16, 16), dynamic={"pixel_values": {0: "batch"}})
    for batch in (1, 3):
        x = torch.randn(batch, 3, 16, 16)
        torch.testing.assert_close(torch.from_numpy(loaded(x)[0]), model(x)[0].detach())


def test_sorts_and_searches_export_at_free_sizes_as_version_2(shipped, tmp_path):
    def f(x):
        return *x.topk(2), torch.searchsorted(x.sort().values, x), x.cummax(0).indices

    loaded = shipped(f, torch.randn(3, 9), dynamic={"x": ("rows", "columns")})
    assert b'"axloom.version":"2"' in (tmp_path / "model.axloom").read_bytes()
    for x in torch.randn(2, 2), torch.randn(5, 300):
        torch.testing.assert_close(tuple(map(torch.from_numpy, loaded(x))), f(x))
