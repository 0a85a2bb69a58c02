"""A handler inside compiled code catches an error that depends on data, as in eager."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from axloom.errors import FallbackWarning

pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning"),
]


def named(attempt, x, i):
    try:
        return attempt(x, i)
    except (IndexError, RuntimeError):
        return x * 9


def suppressed(attempt, x, i):
    with contextlib.suppress(Exception):
        return attempt(x, i)
    return x * 9


def of_another_class(attempt, x, i):
    try:
        return attempt(x, i)
    except AttributeError:
        return x * 9


@pytest.mark.parametrize(
    ("handler", "attempt"),
    [
        (named, lambda x, i: x[i]),
        (named, lambda x, i: F.embedding(i, x)),
        (named, lambda x, i: i // (i - 5)),
        (named, lambda x, i: torch.linalg.cholesky(x * (3 - i))),
        (suppressed, lambda x, i: x.index_select(0, i)),
    ],
)
def test_the_handler_runs(handler, attempt):
    compiled, x = torch.compile(handler, backend="axloom"), torch.eye(2)
    with pytest.warns(FallbackWarning) as caught:
        for i in torch.tensor([[1], [5]]):
            torch.testing.assert_close(compiled(attempt, x, i), handler(attempt, x, i))
    assert "handles an error" in str(caught[0].message) and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("handler", "attempt", "settings"),
    [
        (named, lambda x, i: x[1] * i[0], {}),
        (of_another_class, lambda x, i: x[i], {}),
        (named, lambda x, i: x[i], {"fullgraph": True}),
        (named, lambda x, i: x[i], {"options": {"strict": True}}),
    ],
)
def test_code_stays_compiled_if_nothing_is_caught_or_it_must(handler, attempt, settings):
    arguments = attempt, torch.eye(2), torch.tensor([1])
    compiled = torch.compile(handler, backend="axloom", **settings)
    torch.testing.assert_close(compiled(*arguments), handler(*arguments))
